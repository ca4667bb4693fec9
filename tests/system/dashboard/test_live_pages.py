"""The pages of a running job with an attacker and hostile text, in a browser."""

import re
import time

import pytest
from playwright.sync_api import expect
from support.browser import assert_no_overflow, find_card, get_login_url
from support.dashboard import (
    FORMULA_NAME,
    HOSTILE_REFUSAL_TEXT,
    SCRIPT_NAME,
    start_mixed_fleet,
)
from support.datasets import make_blobs
from support.testbed import Testbed
from support.wait import wait_until

pytestmark = pytest.mark.system

LONG_NAME = "W" * 64


def delay_reply(request, reply):
    time.sleep(0.3)
    return reply


@pytest.fixture(scope="module")
def live_server(tmp_path_factory):
    with Testbed(tmp_path_factory.mktemp("live_server")) as testbed:
        server = testbed.start_server()
        start_mixed_fleet(testbed, server)
        testbed.start_device(server, LONG_NAME, make_blobs(7), tamper=delay_reply)
        server.killable_agent = testbed.start_agent(
            server, "killable", testbed.write_dataset("killable", make_blobs(8))
        )
        server.client.submit(name="blobs", model="logistic", rounds=5000, evaluate_every=1)
        wait_until(lambda: server.get_job("blobs")["round"] >= 3, 120)
        yield server


def assert_hostile_text_is_escaped(page):
    expect(page.locator("main")).to_contain_text(SCRIPT_NAME)
    expect(page.locator("main")).to_contain_text(FORMULA_NAME)
    expect(page.locator("main")).to_contain_text(HOSTILE_REFUSAL_TEXT)
    assert page.evaluate("() => window.hacked") is None
    assert page.locator("#page script, img").count() == 0


def test_overview_updates_curve_and_device_conditions(live_server, page):
    page.goto(get_login_url(live_server))
    curve = find_card(page, "blobs").locator(".plot .line.solid")
    point_count = curve.get_attribute("d").count("L")
    wait_until(lambda: curve.get_attribute("d").count("L") > point_count)

    attacker = find_card(page, "Needs attention").locator("li", has_text=SCRIPT_NAME)
    expect(attacker.locator(".badge")).to_have_text("rejected")
    reasons = {
        r["verdicts"][SCRIPT_NAME]["reason"] for r in live_server.client.history("blobs")
    } - {""}
    expect(attacker).to_contain_text(re.compile("|".join(reasons), re.IGNORECASE))

    state = find_card(page, "Devices").locator("tr", has_text="killable").locator(".badge")
    expect(state).to_have_text("online")
    live_server.killable_agent.kill()
    expect(state).to_have_text("offline")
    assert_hostile_text_is_escaped(page)
    assert_no_overflow(page)

    attacker.get_by_role("link").click()
    expect(find_card(page, "Diagnosis")).to_contain_text("update was rejected in round")
    assert page.title().startswith(SCRIPT_NAME) and page.evaluate("() => window.hacked") is None
    assert_no_overflow(page)


def test_selecting_a_round_shows_its_evidence(live_server, page):
    page.goto(f"{get_login_url(live_server)}#job=blobs")
    expect(page.locator(".map .row.flagged").first).to_contain_text(SCRIPT_NAME)
    assert_hostile_text_is_escaped(page)
    assert_no_overflow(page)
    page.locator(".map .selectable").first.click(position={"x": 3, "y": 10})
    expect(page).to_have_url(re.compile(r"round=\d+"))
    round_number = int(page.url.rpartition("=")[2])
    expect(page.get_by_role("heading", name="Evidence")).to_have_text(
        f"Evidence in round {round_number}"
    )
    report = next(live_server.client.history("blobs", after=round_number - 1))
    rejected = sum(not verdict["accepted"] for verdict in report["verdicts"].values())
    charts = live_server.client.view("job", "blobs", round_number)["evidence"]["charts"]
    assert charts and rejected
    for title in (*(chart["label"] for chart in charts), "Weights"):
        crosses = page.get_by_role("img", name=re.compile(f"^{re.escape(title)}$", re.IGNORECASE))
        assert crosses.locator(".cross").get_attribute("d").count("M") == rejected
    find_card(page, "Weights").locator(".plot").hover(position={"x": 45, "y": 170})
    expect(page.get_by_role("tooltip")).to_contain_text("0% of the step")


def test_search_box_keeps_focus_while_the_page_updates(live_server, page):
    page.goto(get_login_url(live_server))
    search, progress = page.get_by_role("searchbox"), page.locator(".metrics .progress")
    search.press_sequentially("cm")
    expect(progress).not_to_have_text(progress.text_content())
    page.keyboard.type("d")
    expect(find_card(page, "Devices").locator("td.title")).to_have_text([FORMULA_NAME])
    expect(search).to_have_value("cmd")
    page.get_by_role("link", name="Audit log").click()
    expect(page.locator("main")).to_contain_text(f"Enrolled {SCRIPT_NAME}")
    assert_no_overflow(page)


def test_report_opens_without_a_server(live_server, page, tmp_path):
    live_server.run_mecfl("report", "blobs", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(find_card(page, "Weights").locator(".plot .cross")).to_be_visible()
    expect(find_card(page, "Devices").locator("td.title").first).to_have_text(SCRIPT_NAME)
    assert_hostile_text_is_escaped(page)
    assert_no_overflow(page)


def test_overview_shows_setup_steps_and_connection_loss(testbed, server, page):
    page.goto(get_login_url(server))
    expect(page.locator("main")).to_contain_text("mecfl token")
    assert_no_overflow(page)
    testbed.enrol(server, "first")
    expect(find_card(page, "No jobs yet")).to_contain_text(re.compile("--label.*mecfl submit"))
    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not respond")
    assert_no_overflow(page)
    server.start()
    expect(page.get_by_role("alert")).to_have_count(0)
