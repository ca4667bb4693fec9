"""The baseline and the results by class of jobs whose evaluation is masked or noisy."""

import numpy as np
import pytest
from support.datasets import make_blobs
from support.recording_fleet import RecordingFleet, make_outer_loop, run_to_completion

from edge_agent.data.dataset import Dataset
from mec_server.privacy import budget

NOISY_KEYS = {"epsilon": 8, "holdout": 0.5, "rounds": 2, "batch_size": 500, "learning_rate": 0.5}


def make_unlearnable_dataset(seed, row_count=200):
    """Three quarters of the labels are 0, whatever the features."""
    return Dataset(make_blobs(seed, row_count).x[:, :2], (np.arange(row_count) % 4 == 0) * 1)


def test_masked_job_has_its_baseline_and_matrix_in_the_last_round_only():
    loop = make_outer_loop(RecordingFleet(3), protection="sealed", rounds=2, evaluate_every=1)
    first, last = (report.quality for report in run_to_completion(loop))
    assert first == {"examples": last["examples"], "baseline": {}, "beats_baseline": None}
    assert last["beats_baseline"] and 1 / 3 <= last["baseline"]["accuracy"] < 0.6
    assert np.sum(last["confusion"]["counts"]) == last["examples"]


@pytest.mark.parametrize(
    ("make_dataset", "baseline", "beats_baseline"),
    [(make_blobs, 1 / 3, True), (make_unlearnable_dataset, 0.75, False)],
)
def test_noisy_job_is_compared_with_its_baseline(make_dataset, baseline, beats_baseline):
    fleet = RecordingFleet([make_dataset(seed, 3000) for seed in range(2)])
    report = run_to_completion(make_outer_loop(fleet, **NOISY_KEYS))[-1]
    quality = report.quality
    assert quality["is_noisy"] and quality["beats_baseline"] is beats_baseline
    assert quality["baseline"]["accuracy"] == pytest.approx(baseline, abs=0.08)
    assert all(
        row["recall_low"] <= row["recall"] <= row["recall_high"] for row in quality["classes"]
    )
    assert "confusion" not in quality and report.epsilon <= 8


def test_job_whose_noise_was_calibrated_for_one_query_still_ends_with_its_accuracy(monkeypatch):
    monkeypatch.setattr(budget, "EVALUATION_QUERY_COUNT", 1)
    fleet = RecordingFleet([make_blobs(seed, 3000) for seed in range(2)])
    report = run_to_completion(make_outer_loop(fleet, **NOISY_KEYS))[-1]
    assert report.final and report.epsilon <= 8 and report.meta["accuracy"] > 0.5
