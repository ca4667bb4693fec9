from types import SimpleNamespace

import pytest

from mec_server.jobs import committer
from mec_server.jobs.committer import CheckpointCommitter


def submit_rounds(round_count, commit, may_batch=True):
    with CheckpointCommitter(commit, lambda: may_batch) as checkpoint_committer:
        for number in range(1, round_count + 1):
            checkpoint_committer.submit(SimpleNamespace(round=number, report=number))


@pytest.mark.parametrize(
    ("may_batch", "expected_files"), [(True, [1, 2, 3, 100, 200, 250]), (False, range(1, 251))]
)
def test_fast_rounds_are_batched_after_a_burst_and_no_report_is_lost(
    monkeypatch, may_batch, expected_files
):
    monkeypatch.setattr(committer, "MAX_BURST_COMMIT_COUNT", 3)
    monkeypatch.setattr(committer, "COMMITS_PER_SECOND", 1e-4)
    files, reports = [], []

    def commit(checkpoint, earlier_reports):
        files.append(checkpoint.round)
        reports.extend([*earlier_reports, checkpoint.report])

    submit_rounds(250, commit, may_batch)
    assert files == list(expected_files)
    assert reports == list(range(1, 251))


@pytest.mark.parametrize("round_count", [2, 9])
def test_no_round_is_committed_after_one_that_failed(round_count):
    files = []

    def commit(checkpoint, earlier_reports):
        if checkpoint.round == 2:
            raise OSError("disk full")
        files.append(checkpoint.round)

    with pytest.raises(OSError, match="disk full"):
        submit_rounds(round_count, commit)
    assert files == [1]
