"""Readiness notification and journal output under systemd."""

import os
import socket
import subprocess
import sys

from support.datasets import make_blobs
from support.wait import wait_until


def test_agent_notifies_readiness_and_status(testbed, server, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0mecfl-test-{os.getpid()}")
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@mecfl-test-{os.getpid()}")
        testbed.start_agent(server, "pi", testbed.write_dataset("data", make_blobs(0)))
        expected = f"READY=1\nWATCHDOG=1\nSTATUS=attached to {server.name}"
        wait_until(lambda: systemd.recv(4096).decode() == expected)


def test_journal_gets_one_line_per_event_with_its_priority(tmp_path):
    script = """
import structlog
from mec_core.system.log_config import configure_logging
configure_logging()
structlog.get_logger().warning("detached", device="pi", reason="two\\n<0>lines", empty=None)
try: 1 / 0
except Exception: structlog.get_logger().exception("fault")
"""
    with (journal := tmp_path / "journal").open("w") as stream:
        variable = {"JOURNAL_STREAM": f"{journal.stat().st_dev}:{journal.stat().st_ino}"}
        subprocess.run([sys.executable, "-c", script], stderr=stream, env=os.environ | variable)
    first, *rest = journal.read_text().splitlines()
    assert first == r'<4>detached device=pi reason="two\n<0>lines"'
    assert rest[0] == "<3>fault"
    assert rest[-1] == "<3>ZeroDivisionError: division by zero"
