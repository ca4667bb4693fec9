"""The files of `mecfl report`: their columns, last round, mode and owner."""

import csv
import os

import pytest

from mecfl.reporting.job_report import write_report
from mecfl.reporting.output_files import write_output_file


class RunningRegression:
    """A job that has 2 rounds when its view is read, and 3 by the time of every other call."""

    def view(self, kind, name, round_number=0):
        job = {"metric": "r2", "tracks": [{"name": name}]}
        return {"job": job, "track": name, "span": [1, 2], "map": {"rounds": [1, 2]}}

    def figures(self, model_id):
        return [{"round": n, "accuracy": -8.5, "personal_accuracy": 0.5} for n in (1, 2, 3)]

    def history(self, model_id):
        absences = {"absent": {"pi": "offline"}, "absent_codes": {"pi": "no_reply"}}
        scores = {"meta": {"r2": -8.5, "rmse": 3.0}, "personal": {}}
        scores["quality"] = {"examples": 40, "baseline": {"r2": 0.0}, "beats_baseline": False}
        outcome = {"accepted": True, "reason": "", "signals": {"=new signal": 0.5}}
        outcome |= {"code": None, "in_group": False, "effort": 1.0, "epsilon": 0.0}
        return [
            {"round": n, "verdicts": {"nano": outcome} if n > 1 else {}, **absences, **scores}
            for n in (1, 2, 3)
        ]


def test_files_end_at_the_same_round_and_name_the_metric(tmp_path):
    _, *csv_paths = write_report(RunningRegression(), "heat", tmp_path / "report.html")
    rounds, updates = (list(csv.DictReader(path.read_text().splitlines())) for path in csv_paths)
    assert rounds[-1] == {"job": "heat", "round": "2", "r2": "-8.5", "personal_r2": "0.5"} | {
        "rmse": "3.0",
        "baseline_r2": "0.0",
        "examples": "40",
        "beats_baseline": "False",
    }
    signals = [(row["round"], row["'=new signal"]) for row in updates]
    assert signals == [("1", ""), ("2", "0.5"), ("2", "")]


def test_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    with pytest.raises(KeyError), write_output_file(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyError
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_file_belongs_to_the_user_who_ran_sudo(tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_UID", "1234")
    monkeypatch.setenv("SUDO_GID", "4321")
    with write_output_file(path := tmp_path / "report.html") as temporary_path:
        temporary_path.write_text("new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321)
