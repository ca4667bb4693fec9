"""The arm64 agent as it is shipped, on an emulated Cortex-A72 (a Pi 4's), with a native server."""

import csv
import os
import shutil

import pytest
from support.containers import CACHE_DIRECTORY, build_artifact, build_debian_root, make_csv_text
from support.namespaces import run_process
from support.testbed import DaemonProcess
from support.wait import wait_until

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

# onnxruntime reads this as it loads, and crashes on the description of an x86 processor.
CPUINFO = """processor\t: {}
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""


def fetch_qemu():
    """Unpack qemu without installing it, which would register it with the kernel."""
    if not (binary := CACHE_DIRECTORY / "qemu/usr/bin/qemu-aarch64-static").exists():
        fetch = 'mkdir -p "$0" && cd "$0" && apt-get download qemu-user-static && dpkg -x ./*.deb .'
        run_process("sh", "-c", fetch, CACHE_DIRECTORY / "qemu")
    return binary


def emulate(link, python, root):
    """Make `link` an emulated Python with `link` as argv[0], so that its children are emulated."""
    link.unlink(missing_ok=True)
    link.write_text(
        f'#!/bin/sh\nexec {fetch_qemu()} -cpu cortex-a72 -L {root} -0 {link} {python} "$@"\n'
    )
    link.chmod(0o755)
    return link


def unpack_package(root):
    run_process("dpkg-deb", "--extract", build_artifact("edge-agent:arm64"), root / "package")
    prefix = root / "package/usr/lib/edge-agent"
    (prefix / "pyvenv.cfg").write_text(f"home = {root}/usr/bin\n")
    return emulate(prefix / "bin/python", root / "usr/bin/python3.11", root)


def test_an_arm64_agent_enrols_trains_and_predicts(testbed, server, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    run_process("cp", "-a", build_debian_root(arch="arm64"), root := tmp_path / "root")
    testbed.on_exit(lambda: shutil.rmtree(root))
    run_process("rm", "-rf", root / "proc")  # it may be a link to this host's
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text("".join(map(CPUINFO.format, range(os.cpu_count()))))
    python = unpack_package(root)
    assert run_process(python, "-c", "import platform; print(platform.machine())") == "aarch64\n"

    (data := tmp_path / "data.csv").write_text(make_csv_text(0))
    agent, state = [python, "-m", "edge_agent"], tmp_path / "pi"
    choices = ["--data", data, "--label", "kind", "--name", "pi", "--state", state]
    run_process(*agent, "join", server.client.token(), *choices)
    print(run_process(*agent, "doctor", "--state", state))
    daemon = testbed.start_daemon(DaemonProcess(state, [*agent, "run"]))
    wait_until(lambda: server.get_online_devices() == {"pi"}, 300)
    server.client.submit({"name": "job", "model": "mlp:16", "rounds": 10})
    wait_until(lambda: server.get_job("job")["state"] == "done", 900)
    wait_until(lambda: not daemon.list_children())

    data.write_text(new := make_csv_text(1))
    predictions = csv.reader(run_process(*agent, "predict", data, "--state", state).splitlines())
    labels = [row.rpartition(",")[2] for row in new.splitlines()]
    is_correct = [kind in row for kind, row in zip(labels, predictions, strict=True)][1:]
    print(f"accuracy {sum(is_correct) / len(is_correct):.3f}")
    assert sum(is_correct) / len(is_correct) > 0.9
