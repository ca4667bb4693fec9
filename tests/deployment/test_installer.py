"""The installer, on a system that is too old for the package, and with no internet."""

import sys
from pathlib import Path

import pytest
from support.containers import REPOSITORY_ROOT, Container, build_artifact, make_csv_text
from support.namespaces import run_process
from support.testbed import get_error_line
from support.wait import wait_until

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

INSTALL = "sh /root/edge-agent/install.sh"
LIBRARIES = "lib/python3.11/site-packages"


def test_a_bundle_makes_a_device_of_bullseye(network):
    server = network.start_server(network.add_host("server"))
    board = Container(network, "pi", [build_artifact("pc"), build_artifact("jetpack4")], "bullseye")
    assert board.run("python3 -V").startswith("Python 3.9")
    board.run("tar -xf /mnt/*jetpack4.tar -C /srv --exclude=python --exclude='*.whl'")
    assert "is for jetpack4" in get_error_line(board.run_unchecked("sh /srv/edge-agent/install.sh"))

    board.run(f"tar -xf /mnt/*pc.tar -C /root; umask 077; {INSTALL}")
    board.write_file("/srv/data.csv", make_csv_text(0))
    board.run("edge-agent join - --data /srv/data.csv --label kind", server.client.token())
    wait_until(lambda: server.get_online_devices() == {"pi"})
    server.run_job("job")
    found = board.run_doctor("edge-agent")
    assert all(text.startswith("ok") for text in found.values()), found

    before = board.get_unit_property("edge-agent", "MainPID")
    assert board.run(INSTALL) == "edge-agent is up to date."
    assert board.get_unit_property("edge-agent", "MainPID") == before

    board.write_file("/etc/mecfl/agent.toml", "# mine")
    board.run(f"echo '# newer' >>/root/edge-agent/systemd/edge-agent.service; {INSTALL}")
    assert board.get_unit_property("edge-agent", "MainPID") not in ("0", before)
    assert board.run("cat /etc/mecfl/agent.toml") == "# mine"
    wait_until(lambda: board.get_unit_property("edge-agent", "StatusText").startswith("attached"))

    board.run(f"{INSTALL} --uninstall; test -e /var/lib/edge-agent/identity.json")
    assert board.run("find /opt /usr/local /etc/systemd -name 'edge-agent*'") == ""


def test_a_checkout_keeps_a_vendors_cuda_torch(network, tmp_path):
    """The vendor's is a CPU torch, relabelled. A directory of wheels replaces the index."""
    (index := tmp_path / "index").mkdir()
    run_process(sys.executable, "-m", "pip", "download", "--quiet", "--dest", index, "hatchling")
    run_process(
        "git", "-C", REPOSITORY_ROOT, "checkout-index", "--all", f"--prefix={tmp_path}/mecfl/"
    )
    board = Container(network, "orin", [build_artifact("pc"), index, tmp_path / "mecfl"])
    board.write_file(
        "/etc/pip.conf", "[global]\nno-index = true\nfind-links = /srv/wheels /mnt/index"
    )
    board.write_file("/etc/nv_tegra_release", "# R36 (release)")
    board.run(f"""
        tar -xf /mnt/*pc.tar -C /srv --strip-components=1
        /srv/python/bin/python3 -m pip install --quiet --no-compile torch
        cd /srv/python/{LIBRARIES}
        sed -i "s/^cuda.*/cuda = '12.6'/" torch/version.py
        sed -i 's/^Version: .*/Version: 2.8.0a0+nv25.6/' torch-*.dist-info/METADATA
        mv torch-*.dist-info torch-2.8.0a0+nv25.6.dist-info
    """)
    install = "sh /mnt/mecfl/packaging/install.sh --python /srv/python/bin/python3"
    assert "Keeping the CUDA torch 2.8.0a0+nv25.6" in board.run(install)
    where = board.run("/opt/edge-agent/venv/bin/python -c 'import torch; print(torch.__file__)'")
    assert Path(where).is_relative_to("/srv/python")
    assert board.run(install).endswith("up to date.")
    assert "does not use this Jetson's GPU" in board.run_doctor("edge-agent")["torch"]
