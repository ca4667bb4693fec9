"""Logs that are damaged, rotated and appended to."""

import gzip
import random

import numpy as np
import pytest
from support.factories import make_job, make_table_dataset

from edge_agent.data.dataset import Dataset
from edge_agent.data.holdout import HoldoutSplit
from edge_agent.data.readers import registry, table_cache
from edge_agent.data.readers.directory_scan import scan_files
from edge_agent.data.readers.record_parser import RecordParser
from edge_agent.data.readers.registry import DatasetSource, read_dataset
from edge_agent.data.score_store import SplitScoreStore
from edge_agent.data.selection import ColumnSelection
from mec_core.data.schema import Schema
from mec_core.job.plan import Plan

HEADER = "time,heat,state\n"
SELECTION = ColumnSelection("state")
SCHEMA = Schema(shape=(1,), classes=("heating", "idle"), mean=(0,), scale=(1,))


def format_rows(start, stop):
    """Row `index` is at minute `index`, and has a reading that depends on it."""
    times = np.datetime64("2026-03-01T00:00") + np.arange(start, stop).astype("m8[m]")
    rows = zip(range(start, stop), times, strict=True)
    return "".join(f"{time},{i * 37 % 100}.5,{['idle', 'heating'][i % 2]}\n" for i, time in rows)


def get_row_indices(dataset):
    indices = ((dataset.times - 1772323200) / 60).astype(int)
    assert (dataset.x[:, 0] == indices * 37 % 100 + 0.5).all()
    return indices.tolist()


@pytest.mark.parametrize(
    "damage",
    [
        "\0" * 300,
        "2026-03-01T01:40,2" + "\0" * 300,
        "2026-03-01T01:40,21" + format_rows(500, 501),
        "2026-03-01T01:40,21.5,\n",
        "2026-03-01T01:40,21.5,hea\n",
        '2026-03-01T01:40,"21\n',
        "2026-03-0" + HEADER,
        "\0" * (3 << 19),
    ],
    ids=["NUL", "cut, NUL", "merged", "no label", "cut label", "quote", "cut, header", "long NUL"],
)
def test_a_damaged_record_is_skipped_counted_and_reported(tmp_path, damage):
    text = HEADER + format_rows(0, 100) + damage + format_rows(100, 200)
    splits = make_table_dataset(tmp_path, text, label="state")
    assert get_row_indices(splits.train) == list(range(200))
    assert 1 <= splits.skipped_count <= 1 + len(damage) // 2**20
    assert any("skipped" in note for note in splits.notes)


def test_a_quoted_cell_may_span_lines(tmp_path):
    splits = make_table_dataset(tmp_path, 'a,note,y\n1,"two\nlines",0\n2,x,1\n')
    assert (splits.train.x[:, 0].tolist(), splits.skipped_count) == ([1, 2], 0)


def test_an_unfinished_line_waits_until_it_is_finished(tmp_path):
    path, text = tmp_path / "log.csv", HEADER + format_rows(0, 10)
    for length in range(len(text) - len(format_rows(9, 10)) + 1, len(text) - 1):
        path.write_text(text[:length])
        source = DatasetSource(path)
        splits = source.read(SELECTION)
        assert (len(splits.train), splits.skipped_count) == (9, 0) and "waits" in splits.notes[0]
        path.write_text(text)
        assert get_row_indices(source.read(SELECTION).train) == list(range(10))


@pytest.mark.parametrize(
    "names",
    [
        ["log.csv.10.gz", "log.csv.2.gz", "log.csv.1", "log.csv"],
        ["log.csv-20260301.gz", "log.csv-20260302", "log.csv.2026-03-03", "log.csv"],
        ["2026/9/log.csv", "2026/10/log.csv", "2026/11/a.csv.gz", "2027/1/log.csv"],
    ],
)
@pytest.mark.parametrize("has_times", [True, False])
def test_rotated_and_nested_logs_are_read_in_time_order(tmp_path, names, has_times):
    for index, name in enumerate(names):
        header = HEADER if index in (1, 2) else ""  # as after copytruncate
        rows = format_rows(10 * index, 10 * index + 10)
        content = (
            header + rows if has_times else header.replace("time", "a") + rows.replace("2026-", "x")
        )
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content.encode()) if ".gz" in name else content.encode())
    (tmp_path / "sensors.csv").write_text("name,pin\nheat,4\n")
    splits = read_dataset(tmp_path, SELECTION)
    assert splits.train.x[:, -1].tolist() == [index * 37 % 100 + 0.5 for index in range(40)]
    assert "sensors.csv has no column 'state'" in splits.notes[0]
    if "log.csv" in names:
        assert len(read_dataset(tmp_path / "log.csv", SELECTION).train) == 40


def test_a_truncated_archive_gives_its_readable_rows(tmp_path):
    content = gzip.compress((HEADER + format_rows(0, 500)).encode())
    (tmp_path / "log.csv.gz").write_bytes(content[:-200])
    splits = read_dataset(tmp_path, SELECTION)
    assert 300 < len(get_row_indices(splits.train)) < 500 and splits.skipped_count == 1


class RotatingLog:
    """Keeps three files. The oldest is compressed, as with logrotate's `delaycompress`."""

    def __init__(self, directory):
        directory.mkdir()
        self.paths = [directory / name for name in ("log.csv", "log.csv.1", "log.csv.2.gz")]
        self.paths[0].write_text(HEADER)
        self.starts, self.row_count = [0], 0

    def append(self, count):
        with self.paths[0].open("a") as file:
            file.write(format_rows(self.row_count, self.row_count + count))
        self.row_count += count

    def rotate(self):
        if self.paths[1].exists():
            self.paths[2].write_bytes(gzip.compress(self.paths[1].read_bytes()))
        self.paths[0].replace(self.paths[1])
        self.paths[0].write_text(HEADER)
        self.starts = [*self.starts[-2:], self.row_count]


@pytest.mark.parametrize("split", ["time", "random"])
def test_each_record_is_parsed_once_and_never_changes_sides(tmp_path, monkeypatch, split):
    parsed_counts, parse = [], RecordParser.parse
    monkeypatch.setattr(table_cache, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(
        RecordParser, "parse", lambda p, b: parsed_counts.append(len(b.records)) or parse(p, b)
    )
    rng, log = random.Random(0), RotatingLog(tmp_path / "logs")
    plan, trained, held_out = Plan(job=make_job(split=split), data=SCHEMA), set(), set()
    log.append(300)
    for step in range(40):
        if step % 10 == 0:  # a restart
            source = None
            source = DatasetSource(tmp_path / "logs", tmp_path / "cache")
            store = SplitScoreStore(tmp_path / "splits")
        dataset = source.read(SELECTION).train
        indices = np.array(get_row_indices(dataset))
        assert indices.tolist() == list(range(log.starts[0], log.row_count))
        holdout = HoldoutSplit(dataset, 1, None, store)
        trained.update(indices[holdout.get_training_rows(plan)])
        held_out.update(indices[holdout.get_evaluation_rows(plan)])
        assert sum(parsed_counts) == log.row_count
        log.append(rng.randrange(1, 80))
        if step % 4 == 3:
            log.rotate()
    assert not trained & held_out and 0.07 < len(held_out) / log.row_count < 0.13
    span_count = sum(index - 1 not in held_out for index in held_out)
    assert (span_count <= len(held_out) / 15) == (split == "time")
    assert (tmp_path / "cache/table.v1.records").stat().st_size <= 2 * 32 * len(dataset)


def test_a_rotation_between_the_scan_and_the_read_loses_no_rows(tmp_path, monkeypatch):
    log, scans = RotatingLog(tmp_path / "logs"), []
    log.append(50)

    def scan_and_rotate(path):
        scans.append(scan_files(path))
        if len(scans) == 1:
            log.rotate()
            log.append(10)
        return scans[-1]

    monkeypatch.setattr(registry, "scan_files", scan_and_rotate)
    assert get_row_indices(read_dataset(tmp_path / "logs", SELECTION).train) == list(range(60))


def test_identical_records_are_split_and_a_torn_store_keeps_their_scores(tmp_path):
    plan = Plan(job=make_job(), data=SCHEMA)

    def get_held_out_rows(count):
        dataset = Dataset(np.zeros((count, 1)), np.zeros(count), record_keys=np.ones(count, "u8"))
        holdout = HoldoutSplit(dataset, 1, None, SplitScoreStore(tmp_path))
        return holdout.get_evaluation_rows(plan).tolist()

    expected = get_held_out_rows(200)
    with (tmp_path / "random.v1").open("ab") as file:
        file.write(b"torn")
    assert 10 < len(expected) < 30 and get_held_out_rows(300)[: len(expected)] == expected


def test_the_cache_follows_an_edit_and_survives_corruption(tmp_path):
    (path := tmp_path / "log.csv").write_text(HEADER + format_rows(0, 50))
    source = DatasetSource(path, tmp_path / "cache")
    source.read(SELECTION)
    path.write_text(path.read_text().replace("00:20,40.5", "00:20,41.5") + format_rows(50, 51))
    expected = source.read(SELECTION).train.x.copy()
    assert len(expected) == 51 and expected[20, 0] == 41.5
    for name in ("table.v1.records", "table.v1.json"):
        source.close()
        with (tmp_path / "cache" / name).open("r+b") as file:
            file.write(bytes(2000))
        source = DatasetSource(path, tmp_path / "cache")
        assert (source.read(SELECTION).train.x == expected).all()


def test_a_time_split_holds_out_the_end_of_each_recording(tmp_path):
    text = "take,a,y\n" + "".join(f"{i // 50},{i * 7 % 13},0\n" for i in range(100))
    dataset = make_table_dataset(tmp_path, text, group_by="take").train
    plan = Plan(job=make_job(split="time"), data=SCHEMA)
    rows = HoldoutSplit(dataset, 1, None).get_evaluation_rows(plan)
    assert rows.tolist() == [*range(45, 50), *range(95, 100)]
    assert [column.name for column in dataset.header.columns] == ["a"]
