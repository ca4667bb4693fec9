"""Device conditions, curve downsampling and the response cache."""

import time

from mec_server.dashboard.app import ResponseCache
from mec_server.monitoring.device_status import add_conditions
from mec_server.monitoring.history import MAX_CURVE_POINTS, HistoryReader
from mec_server.monitoring.totals import VerdictTotalsReader
from mec_server.rounds.report import REPORT_ADAPTER, RoundReport, UpdateOutcome
from mec_server.storage.database import Database
from mec_server.storage.round_metrics import insert_round_metrics


def test_lateness_is_relative_to_the_cluster_median():
    def make_row(cluster, round_seconds, busy_seconds):
        defaults = {"state": "working", "verdict": "accepted", "refusal": ""}
        return defaults | {
            "cluster": cluster,
            "round_seconds": round_seconds,
            "busy_seconds": busy_seconds,
        }

    fast, slow = [make_row("a", 1, 20), make_row("a", 1, 90)], [make_row("b", 60, 90)]
    rows = add_conditions([*fast, *slow, make_row("new", None, 90)])
    assert [row["condition"] for row in rows] == ["well", "late", "well", "well"]


def test_long_curve_is_downsampled_to_means(tmp_path):
    database = Database(tmp_path / "test.sqlite")
    with database.transaction() as connection:
        for round_number in range(1, 1001):
            meta = {"accuracy": round_number / 1000} if round_number % 10 == 0 else {}
            verdicts = {"d": UpdateOutcome(round_number % 5 > 0)}
            insert_round_metrics(
                connection, "j", RoundReport(round_number, "", verdicts=verdicts, meta=meta)
            )
        connection.execute("INSERT INTO rounds VALUES ('j', 1000, 1, '{}')")
    curve = HistoryReader(database).get_curve("j")
    assert len(curve["round"]) == MAX_CURVE_POINTS and curve["round"][-1] == 1000
    assert curve["accuracy"][-2:] == [None, 1] and set(curve["rejected"]) == {0.2}


def test_map_and_totals_follow_a_report_that_a_merge_replaces(tmp_path):
    history = HistoryReader(database := Database(tmp_path / "test.sqlite"))
    totals, honest = VerdictTotalsReader(history), {"honest": UpdateOutcome(True)}

    def store_report(round_number, verdicts):
        report = RoundReport(round_number, "", verdicts=verdicts, seconds=0.5)
        with database.transaction() as connection:
            row = round_number, REPORT_ADAPTER.dump_json(report)
            connection.execute("REPLACE INTO rounds VALUES ('j', ?, 1, ?)", row)
            insert_round_metrics(connection, "j", report)

    for round_number in range(1, 21):
        store_report(round_number, honest)
        assert totals.count_verdicts("j").counts["honest"]["accepted"] == round_number
    for count, round_number in enumerate((20, 2), 1):
        store_report(round_number, honest | {"remote": UpdateOutcome(False)})
        assert history.get_round_results("j", 20)[round_number]["remote"].verdict == "rejected"
        device_totals = totals.count_verdicts("j")
        assert device_totals.counts["honest"]["accepted"] == 20
        assert device_totals.counts["remote"]["rejected"] == count
        assert device_totals.last_rejected_rounds["remote"] == 20


def test_expensive_response_is_cached():
    def render_slowly():
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
        return b"first"

    cache = ResponseCache()
    assert (
        cache.get_or_render("key", render_slowly)
        == cache.get_or_render("key", lambda: b"second")
        == b"first"
    )
    assert cache.get_or_render("other", lambda: b"second") == b"second"
