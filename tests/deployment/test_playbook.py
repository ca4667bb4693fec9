"""The Ansible playbook, over SSH, on blank hosts with no internet."""

import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest
from support.containers import REPOSITORY_ROOT, Container, build_artifact, make_csv_text
from support.namespaces import run_process
from support.wait import wait_until

from mec_core.wire.tokens import TOKEN_PREFIX

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]


@contextmanager
def record_command_lines():
    """Sample the command lines of all descendants, containers included, 4 times a second."""
    seen, stop = set(), threading.Event()

    def watch():
        while not stop.wait(0.25):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    seen.add(" ".join(process.cmdline()))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


def test_the_playbook_brings_up_a_testbed_and_then_changes_nothing(network, tmp_path):
    dist = {
        build_artifact(target).parent for target in ("mec-server:amd64", "edge-agent:amd64", "pc")
    }.pop()
    hosts = {name: Container(network, name) for name in ("server", "peer", "packaged", "bundled")}
    run_process("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key := tmp_path / "key")
    for seed, host in enumerate(hosts.values()):
        host.write_file("/home/pi/.ssh/authorized_keys", key.with_suffix(".pub").read_text())
        host.write_file("/srv/my data.csv", make_csv_text(seed))
    entry = {name: {"ansible_host": host.address} for name, host in hosts.items()}
    entry["bundled"]["mecfl_bundle"] = "pc"
    variables = {"ansible_user": "pi", "mecfl_data": "/srv/my data.csv", "mecfl_label": "kind"}
    inventory = {
        "all": {"vars": variables | {"mecfl_dist": str(dist)}},
        "servers": {"hosts": {name: entry.pop(name) for name in ("server", "peer")}},
        "boards": {"hosts": entry},
    }
    (tmp_path / "inventory.json").write_text(json.dumps(inventory))
    laptop = network.add_host("laptop")

    def run_playbook(*options):
        ssh = "-F none -o UserKnownHostsFile=/dev/null -o ControlMaster=auto -o ControlPersist=10"
        settings = {"HOST_KEY_CHECKING": "0", "SSH_ARGS": ssh, "HOME": str(tmp_path / "ansible")}
        environment = os.environ | {f"ANSIBLE_{name}": value for name, value in settings.items()}
        environment["LC_ALL"] = "C.UTF-8"
        playbook = REPOSITORY_ROOT / "packaging/ansible/testbed.yml"
        command = ["ansible-playbook", "-vvv", "-i", "inventory.json", "--key-file", key, playbook]
        done = subprocess.run(
            [*laptop.prefix, *command, *options],
            cwd=tmp_path, env=environment, input="", capture_output=True, text=True,
        )  # fmt: skip
        (tmp_path / "ansible.log").write_text(output := done.stdout + done.stderr)
        assert TOKEN_PREFIX not in output
        recap = re.findall(
            r"^(\w+) +: ok=\d+ +changed=(\d+) +unreachable=0 +failed=(\d)", output, re.M
        )
        return {name: (changed != "0", failed != "0") for name, changed, failed in recap}, output

    with record_command_lines() as seen:
        assert run_playbook()[0] == dict.fromkeys(hosts, (True, False))
    assert any("edge-agent join -" in line for line in seen)
    assert not any(TOKEN_PREFIX in line for line in seen)
    for host in hosts.values():
        assert TOKEN_PREFIX not in host.read_journal("")
    server = hosts["server"]
    wait_until(lambda: server.get_online_devices() == {"packaged", "bundled"})
    wait_until(lambda: [peer["online"] for peer in server.get_status()["servers"]] == [True, True])
    server.submit_job("job", 3, "--wait")

    daemons = [(host, "edge-agent" if n in entry else "mec-server") for n, host in hosts.items()]
    before = [host.get_unit_property(program, "MainPID") for host, program in daemons]
    assert run_playbook()[0] == dict.fromkeys(hosts, (False, False))
    assert [host.get_unit_property(program, "MainPID") for host, program in daemons] == before

    outcome, output = run_playbook("--limit", "packaged", "-e", "mecfl_data=/srv/missing.csv")
    assert outcome["packaged"][1]
    assert "/srv/missing.csv is not a file" in output
