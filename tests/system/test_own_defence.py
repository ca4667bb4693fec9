"""The example defence on a real server, and a faulty defence."""

import json

import pytest
import tomli
from support.factories import EXAMPLES_DIRECTORY
from support.testbed import run_command

import mecfl

pytestmark = pytest.mark.system

EXAMPLE_DIRECTORY = EXAMPLES_DIRECTORY / "custom-defence"


@pytest.fixture
def installed_defences(monkeypatch, tmp_path):
    """Write the metadata that `pip install` would, for the example and for a faulty defence."""
    project = tomli.loads((EXAMPLE_DIRECTORY / "pyproject.toml").read_text())["project"]
    entry_points = project["entry-points"]["mecfl.defences"] | {"faulty": "math:sqrt"}
    (metadata := tmp_path / "site/defences-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: defences\nVersion: 1\n")
    lines = ["[mecfl.defences]", *(f"{name} = {target}" for name, target in entry_points.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.setenv("PYTHONPATH", f"{metadata.parent}:{EXAMPLE_DIRECTORY}", prepend=":")


def test_faulty_defence_fails_its_job_and_the_next_job_runs(installed_defences, testbed):
    server = testbed.start_server()
    testbed.start_devices(server, 3)
    (path := testbed.directory / "job.toml").write_text('name = "j"\ndefence = "plugin:faulty"')
    result = server.run_mecfl("submit", path, "--wait", check=False)
    assert "plugin:faulty failed to aggregate round 1: TypeError" in result.stderr
    server.run_mecfl("submit", EXAMPLE_DIRECTORY / "job.toml", "--wait")
    assert server.get_job("own-defence")["accuracy"] > 0.9


def test_example_gives_one_digest_in_compare_and_on_a_real_server(installed_defences, tmp_path):
    arguments = ["--devices", 5, "--attackers", 0.2, "--rounds", 6, "--model", "logistic", "--json"]
    output = run_command("mecfl", "demo", "--defence", "plugin:cosine-filter", *arguments).stdout
    comparison = mecfl.compare(
        defence=f"{EXAMPLE_DIRECTORY / 'example_defences.py'}:cosine_filter",
        attack="sign-flip",
        attackers=0.2,
        devices=5,
        rounds=6,
        model="logistic",
        workers=1,
        out=tmp_path / "comparison",
    )
    (cell,) = comparison.outcomes.values()
    assert json.loads(output)["model_digest"] == cell.model_digest
    assert cell.scores["true_positive_rate"] == 1
