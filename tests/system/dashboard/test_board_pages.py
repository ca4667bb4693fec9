"""What the pages and commands say about each board: its reason, its totals and the advice."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect
from support.browser import assert_no_overflow, find_card, get_login_url, read_table
from support.datasets import make_blobs
from support.factories import make_table_dataset
from support.testbed import Testbed
from support.wait import wait_until

from edge_agent.state_directory import AgentStateDirectory
from mec_core.messages import Update
from mec_core.wire.enrolment import enrol_with_token
from mec_core.wire.tokens import EnrolmentToken
from mecfl.study_client import StudyClient, parse_fleet_study

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    with Testbed(tmp_path_factory.mktemp("boards")) as testbed:
        yield testbed


@pytest.fixture(scope="module")
def server(testbed):
    return testbed.start_server()


def start_table_device(testbed, server, name, header, cluster):
    table = f"{header},y\n" + "1,2,x\n3,5,z\n" * 30
    dataset = make_table_dataset(testbed.directory, table).train
    return testbed.start_device(server, name, dataset, cluster)


def join_again(testbed, server, name, cluster):
    """Join with a new key, as a reinstalled board does."""
    path = AgentStateDirectory(testbed.directory / f"{name}-reinstalled").identity_path
    token = EnrolmentToken.decode(server.client.token(), "device")
    enrol_with_token(token, path, name, cluster, [server.address])


def expect_diagnosis(server, page, name, text):
    page.goto(f"{get_login_url(server)}#device={name}")
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    expect(find_card(page, "Diagnosis")).to_contain_text(text)


def test_every_server_explains_each_board_that_blocks_a_job_or_study(testbed, server, page):
    peer = testbed.start_peer(server)
    for name, header in {
        "t1": "a,b",
        "t2": "a,b",
        "t3": "a,b",
        "no-a": "b,c",
        "no-b": "a,d",
    }.items():
        start_table_device(testbed, server, name, header, "tables")
    server.client.submit(name="blocked", cluster="tables", min_devices=5)
    expected = {"no-a": "'a'", "no-b": "'b'"}
    patterns = [re.compile(f"{name}unusable.*{expected[name]}") for name in expected]
    for host in (peer, server):
        page.goto(get_login_url(host))
        items = find_card(page, "Needs attention").locator("li")
        expect(items).to_have_text(patterns)
    devices, output = read_table(find_card(page, "Devices")), server.run_mecfl("status").stdout
    find_card(page, "Jobs").get_by_role("link", name="blocked").click()
    reasons = read_table(find_card(page, "Not taking part"))
    assert list(reasons) == list(expected)
    for name, column in expected.items():
        assert column in reasons[name][-1] and column in devices[name][-1]
        assert re.search(rf"^{name} .*unusable.*{column}", output, re.MULTILINE)
    assert_no_overflow(page)

    server.run_mecfl("stop", "blocked")  # before round 1
    page.get_by_role("link", name="Overview").click()
    expect(find_card(page, "Needs attention")).to_contain_text("All devices are healthy")

    with StudyClient(server.state) as client:
        client.start_study(
            parse_fleet_study({"name": "search", "cluster": "tables", "min_devices": 5})
        )
        expect(items).to_have_text(patterns)
        for host in (peer, server):
            for name, column in expected.items():
                texts = [finding["text"] for finding in host.client.explain(name)["findings"]]
                assert re.match(f"The waiting study cannot use the device.*{column}", texts[0])
        output = server.run_mecfl("explain", "no-a").stdout
        assert "The study search is waiting" in output and "trains" not in output
        assert server.get_device("t1")["condition"] == "well"
        client.stop_study("search")
    assert server.get_device("no-a")["condition"] == "well"
    peer.kill()
    server.client.steer_device(peer.name, "revoke")


def test_old_rejections_and_rollbacks_stay_visible(testbed, server, page, tmp_path):
    def forge_early_updates(request, reply):
        is_early = isinstance(reply, Update) and reply.round_number <= 3
        return replace(reply, example_count=0) if is_early else reply

    testbed.start_devices(server, 2, cluster="long", prefix="long")
    testbed.start_device(server, "early", make_blobs(2), "long", tamper=forge_early_updates)
    server.run_job("long", cluster="long", rounds=70, defence="fedavg", evaluate_every=0)
    server.client.steer_device("early", "quarantine")
    server.client.steer_job("long", "rollback", 68)
    wait_until(lambda: server.client.view("job", "long")["map"]["rollbacks"] == [68])
    server.client.wait("long")

    expect_diagnosis(server, page, "early", "mecfl pardon early")
    expect(page.locator(".map .row.flagged .summary")).to_contain_text("3 of 68 rejected")
    assert "65 accepted, 0 reduced, 3 rejected" in server.run_mecfl("explain", "early").stdout
    html_path, *_ = server.client.report("long", tmp_path / "report.html")
    for url in (f"{server.dashboard}#job=long", html_path.as_uri()):
        page.goto(url)
        expect(page.locator(".map .row .rollback")).to_have_count(3)
        page.get_by_role("link", name="3 of 68 rejected").click()
        expect(find_card(page, "Verdicts")).to_contain_text("Rounds 1 to 10")
        expect(find_card(page, "Reasons")).to_contain_text("3 times: early")
        expect(page.locator(".map .row .rollback")).to_have_count(0)
        expect(page.locator(".map .axis .summary")).to_have_text("Whole job")
    *counts, reason = read_table(find_card(page, "Devices"))["early"]
    assert counts == ["65", "0", "3", "0"] and reason


def test_advice_fits_a_never_started_revoked_or_rejoined_board(testbed, server, page):
    testbed.enrol(server, "unstarted", "spare")
    join_again(testbed, server, "unstarted", "spare")  # another board with the same host name
    expect_diagnosis(server, page, "unstarted", "edge-agent run")
    expect(find_card(page, "Diagnosis")).not_to_contain_text("joined again")

    testbed.start_device(server, "reinstalled", make_blobs(0), "spare").stop()
    wait_until(lambda: server.get_device("reinstalled")["left_at"])
    expect_diagnosis(server, page, "reinstalled", "Check its power")
    join_again(testbed, server, "reinstalled", "spare")
    expect_diagnosis(server, page, "reinstalled", re.compile("as reinstalled-2.*mecfl revoke"))

    testbed.enrol(server, "stolen", "spare")
    server.client.steer_device("stolen", "revoke")
    expect_diagnosis(server, page, "stolen", "join it with a new token")
    join_again(testbed, server, "stolen", "spare")
    expect_diagnosis(server, page, "stolen", "is called stolen-2")


def test_advice_for_an_unreadable_policy_names_the_file(testbed, server, page):
    (testbed.directory / "misconfigured").mkdir()
    (testbed.directory / "misconfigured" / "policy.toml").write_text("max_celsius = hot\n")
    testbed.start_device(server, "misconfigured", make_blobs(0), "spare")
    expect_diagnosis(server, page, "misconfigured", "must correct policy.toml")


def test_search_finds_devices_that_are_online(testbed, server, page):
    testbed.start_device(server, "connected", make_blobs(0), "spare")
    testbed.enrol(server, "disconnected", "spare")
    page.goto(get_login_url(server))
    page.get_by_role("searchbox").fill("online")
    names = find_card(page, "Devices").locator("td.title")
    expect(names).to_have_count(len(server.get_online_devices()))
    assert set(names.all_text_contents()) == server.get_online_devices()


def test_audit_times_have_a_zone(server, page):
    page.goto(f"{get_login_url(server)}#audit=log")
    expect(page.locator("tbody td.fixed").first).to_have_text(re.compile(r":\d\d (GMT|UTC)"))
    assert re.match(r"\S+ \S+ [+-]\d{4} ", server.run_mecfl("audit").stdout)


def test_advice_for_an_expired_board_changes_when_it_is_readmitted(testbed, page):
    server = testbed.start_server("short-lived", "--certificate-days", 6 / 86_400)
    testbed.enrol(server, "shelved")
    expect_diagnosis(server, page, "shelved", "mecfl readmit shelved")
    wait_until(lambda: server.client.steer_device("shelved", "readmit"))
    expect(find_card(page, "Diagnosis")).to_contain_text("is readmitted")
    expect(find_card(page, "Diagnosis")).not_to_contain_text("mecfl readmit")


def test_pages_show_retraining_cycles_and_what_a_board_serves_and_skips(testbed, server, page):
    rows = "".join(f"{number % 2 * 4 + number % 3},{'xz'[number % 2]}\n" for number in range(400))
    (log := testbed.directory / "logger.csv").write_text(f"a,y\n{rows}1,x,1,z\n{rows}")
    testbed.start_agent(server, "logger", log, "--label", "y", "--cluster", "logs")
    server.run_job("cycles", cluster="logs", retrain_every="1s")
    with log.open("a") as file:
        file.write(rows)
    wait_until(lambda: server.get_job("cycles")["rounds"] == 6)
    server.client.wait("cycles")
    server.client.steer_job("cycles", "stop")

    page.goto(f"{get_login_url(server)}#models=all")
    state, *cells = read_table(find_card(page, "Retraining cycles"))["cycles"]
    assert (state, cells[:3]) == ("deployed", ["2", "6", "accuracy 100.0%"])
    assert_no_overflow(page)
    expect_diagnosis(server, page, "logger", "serves cycles round 6")
    expect(find_card(page, "Diagnosis")).to_contain_text("records skipped by the device: 1.")
    output = server.run_mecfl("devices").stdout
    assert re.search(r"^logger .* 1 +cycles round 6", output, re.MULTILINE)
