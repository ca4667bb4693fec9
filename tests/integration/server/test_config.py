"""Configuration files, option precedence and shell completion."""

import os
from pathlib import Path

import pytest
from support.testbed import get_error_line, run_command

from edge_agent import cli as agent_cli
from edge_agent.policy import OwnerPolicy, read_policy
from mec_core.cli.config_file import read_config_file
from mec_core.errors import MecflError
from mec_server import cli as server_cli

CONFIG_DIRECTORY = Path(__file__).parents[3] / "packaging/etc"


def test_option_overrides_environment_which_overrides_file(tmp_path):
    (config := tmp_path / "server.toml").write_text('listen = "file:x"')

    def get_startup_error(*options, **variables):
        command = ["mec-server", "run", "--state", tmp_path / "state", "--config", config, *options]
        return get_error_line(run_command(*command, check=False, env=os.environ | variables))

    assert "'file:x'" in get_startup_error()
    assert "'variable:x'" in get_startup_error(MECFL_LISTEN="variable:x")
    assert "'option:x'" in get_startup_error("--listen", "option:x", MECFL_LISTEN="variable:x")


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ('lisen = ":1"', "did you mean 'listen'"),
        ("listen = 7470", "text in quotes"),
        ("peers = [1]", "a list"),
        ("certificate_days = true", "a number above 0"),
        ("certificate_days = nan", "a number above 0"),
        (r'dashboard_key = "a\u0000"', "a path"),
        ("listen = :7470", "line 1"),
    ],
)
def test_invalid_setting_error_names_file_and_remedy(tmp_path, line, remedy):
    (config := tmp_path / "server.toml").write_text(line)
    with pytest.raises(MecflError, match=f"{config}.*{remedy}"):
        read_config_file(config, server_cli.CONFIG_KEYS)


def test_config_accepts_one_peer_and_a_relative_path(tmp_path):
    (config := tmp_path / "server.toml").write_text('peers = "a"\ndashboard_key = "key.pem"')
    expected = {"peers": ["a"], "dashboard_key": tmp_path / "key.pem"}
    assert read_config_file(config, server_cli.CONFIG_KEYS) == expected


def test_packaged_config_files_list_every_key_and_set_none(tmp_path):
    def write_uncommented(name):
        lines = (CONFIG_DIRECTORY / name).read_text().splitlines()
        (tmp_path / name).write_text("\n".join(line[1:] for line in lines if line[1:2].isalpha()))
        return tmp_path / name

    for name, keys in ("server.toml", server_cli.CONFIG_KEYS), ("agent.toml", agent_cli.KEYS):
        assert read_config_file(CONFIG_DIRECTORY / name, keys) == {}
        assert read_config_file(write_uncommented(name), keys).keys() == keys.keys()
    assert read_policy(CONFIG_DIRECTORY / "policy.toml") == OwnerPolicy()
    assert read_policy(path := write_uncommented("policy.toml")) == OwnerPolicy()
    assert all(f"{key} =" in path.read_text() for key in vars(OwnerPolicy()))


@pytest.mark.parametrize("program", ["edge-agent", "mec-server"])
def test_shell_completes_commands(program):
    variable = f"_{program}_COMPLETE".upper().replace("-", "_")
    completion_variables = {
        variable: "complete_bash",
        "COMP_WORDS": f"{program} do",
        "COMP_CWORD": "1",
    }
    assert run_command(program, env=os.environ | completion_variables).stdout.split() == ["doctor"]
