"""A device that the defence accepts with a much lower weight is shown, and does not score."""

import csv

import pytest
from playwright.sync_api import expect
from support.browser import assert_no_overflow, find_card, get_login_url, read_table
from support.datasets import make_blobs

from edge_agent.data.dataset import Dataset

pytestmark = pytest.mark.system

DEFENCE_SOURCE = """
from mec_server.aggregation.base import Defence, ScreeningResult, Verdict
from mec_server.aggregation.mean import aggregate_fedavg

def screen(round_updates):
    trusts = [0.3 if update.sender == "suspect" else 0.9 for update in round_updates.updates]
    return ScreeningResult([Verdict(True, None, {"trust": trust}) for trust in trusts], {})

defence = Defence(screen, aggregate_fedavg)
"""


@pytest.fixture
def server(testbed, monkeypatch):
    (metadata := testbed.directory / "site/doubting-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: doubting\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[mecfl.defences]\ndoubting = doubting:defence")
    (metadata.parent / "doubting.py").write_text(DEFENCE_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(metadata.parent), prepend=":")
    return testbed.start_server()


def test_reduced_device_needs_attention_and_does_not_score(testbed, server, page, tmp_path):
    testbed.start_devices(server, 3)
    blobs = make_blobs(3)
    testbed.start_device(server, "suspect", Dataset(blobs.x, (blobs.y + 1) % 3))
    server.run_job("j", defence="plugin:doubting", rounds=6)
    job = server.get_job("j")
    assert job["accuracy"] > 0.85  # a quarter of the labels would be wrong if "suspect" scored
    assert "scored by 3 of 4 boards" in job["deployment"]["detail"]
    output = server.run_mecfl("explain", "suspect").stdout
    assert "to 30% of its usual value" in output and "~~~~~~" in output

    page.goto(get_login_url(server))
    expect(find_card(page, "Needs attention").locator("li")).to_contain_text(["6 of 6 reduced"])
    html_path, _, updates_path = server.client.report("j", tmp_path / "report.html")
    page.goto(html_path.as_uri())
    assert page.locator(".map .row .cell.reduced").get_attribute("d").count("M") == 6
    assert read_table(find_card(page, "Devices"))["suspect"][:3] == ["0", "6", "0"]
    assert_no_overflow(page)
    rows = csv.DictReader(updates_path.read_text().splitlines())
    assert {row["device"] for row in rows if row["reduced"] == "True"} == {"suspect"}
