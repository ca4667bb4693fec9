"""The metrics and the example alert rules, checked with promtool."""

import re
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest
from support.dashboard import (
    fetch_page,
    start_mixed_fleet,
)
from support.namespaces import run_process

pytestmark = pytest.mark.system

ALERT_RULES = files("mec_server.monitoring") / "alerts.yml"


def test_promtool_accepts_the_metrics_and_the_rules(testbed, server):
    initial_metrics = fetch_page(server.dashboard, "/metrics")[1]
    start_mixed_fleet(testbed, server)
    server.run_job("blobs")
    for metrics in (initial_metrics, fetch_page(server.dashboard, "/metrics")[1]):
        subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
        used = set(re.findall(r"mecfl_\w+", ALERT_RULES.read_text()))
        assert used <= set(re.findall(r"^# TYPE (\S+)", metrics, re.MULTILINE))
    run_process("promtool", "check", "rules", "--lint-fatal", ALERT_RULES)
    run_process("promtool", "test", "rules", Path(__file__).with_name("alert_cases.yml"))
