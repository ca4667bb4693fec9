import csv
import io
import json
import re
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.factories import make_fleet, make_job, train_job
from support.recording_fleet import RecordingFleet
from support.series import format_log_lines, make_series
from support.wait import wait_until
from torch import nn

from edge_agent.data.dataset import Dataset
from edge_agent.data.selection import ColumnSelection
from edge_agent.inference.follow import follow_log
from edge_agent.inference.inputs import parse_json_inputs, read_inputs
from edge_agent.inference.outputs import build_predictions_json, write_predictions_csv
from edge_agent.inference.predictor import Predictor
from edge_agent.inference.windowed import LogPredictor, collect_window_predictions
from edge_agent.training.batches import iter_batches, select_examples
from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.personalisation import personalise_model
from edge_agent.training.registry import get_trainer
from mec_core.data.schema import Column, TableHeader
from mec_core.deployment import ModelCheckReply
from mec_core.errors import ConfigError, DataError
from mec_core.export.serialisation import save_model
from mec_server.deployment.quality_check import evaluate_replies
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.rounds.fleet import TooFewDevicesError


def train_on_series(datasets=None, **keys):
    job = make_job(**{"defence": "rafl", "window": 16} | keys)
    return train_job(job, make_fleet(*(datasets or map(make_series, range(3)))))


def load_predictor(directory, plan, weights):
    save_model(directory / "model", plan, weights)
    return Predictor(directory / "model")


def compute_metrics(plan, weights, dataset):
    return plan.task.pool_metrics([evaluate_model(plan, weights, dataset)])


def remove_labels(dataset):
    return replace(dataset, y=np.full(len(dataset), np.nan))


@pytest.fixture(scope="module")
def detector():
    """An anomaly detector that is calibrated for the device with `make_series(0)`."""
    datasets = [remove_labels(make_series(seed)) for seed in range(3)]
    final = train_on_series(datasets, task="anomaly")
    return final.plan, InMemoryLearner("d0", datasets[0]).calibrate_model(final.plan, final.weights)


def make_faulty_series():
    """`heat` rises by 3 deviations from row 301, and a label marks those rows."""
    dataset = make_series(0, row_count=800)[np.arange(400, 800)]
    dataset.x[300:, 1] += 3
    return replace(dataset, y=(np.arange(400) >= 300).astype(float))


@pytest.mark.parametrize(
    "model", ["cnn", "lstm:8", "conv:4 relu average-pool global-pool", "forest:9"]
)
def test_a_window_classifier_learns_what_one_row_cannot_show(tmp_path, model):
    rate = {} if model == "cnn" else {"learning_rate": 0.03}
    final, dataset = train_on_series(model=model, stride=2, epochs=3, **rate), make_series(1)
    accuracy = compute_metrics(final.plan, final.weights, dataset)["accuracy"]
    assert accuracy > 0.7

    result = collect_window_predictions(
        load_predictor(tmp_path, final.plan, final.weights), [dataset]
    )
    assert result["rows"] == list(range(16, 401))
    assert np.mean((np.array(result["predictions"], int) == dataset.y[15:])[::2]) == accuracy


def test_a_forecast_beats_the_last_value_and_its_export_has_the_same_error(tmp_path):
    header = TableHeader(
        columns=(*make_series(0).header.columns, Column(name="mode", categories=("a", "b")))
    )
    datasets = [
        replace(d, x=np.c_[d.x, d.y].astype("f4"), header=header)
        for d in map(make_series, range(4))
    ]
    datasets[0].x[::17, 0] = np.nan
    final = train_on_series(datasets[:3], task="forecast", horizon=3, targets=["Flow"], epochs=5)
    assert final.report.meta["skill"] > 0.3

    metrics = compute_metrics(final.plan, final.weights, datasets[3])
    predictor = load_predictor(tmp_path, final.plan, final.weights)
    result = collect_window_predictions(predictor, [datasets[3]])
    flow, scale = datasets[3].x[:, 0], final.plan.data.scale[0]
    future = np.lib.stride_tricks.sliding_window_view(flow[16:], 3)
    errors = np.array(result["predictions"])[:-3, :, 0] - future
    assert result["targets"] == ["flow"]
    assert np.mean((errors / scale) ** 2) == pytest.approx(metrics["scaled_mse"], rel=1e-3)
    baseline_errors = (flow[15:-3, None] - future) / scale
    assert np.mean(baseline_errors**2) == pytest.approx(metrics["baseline_scaled_mse"], rel=1e-3)


def test_an_anomaly_raises_an_alarm_that_names_its_channel(tmp_path, detector):
    dataset, stream = make_faulty_series(), io.StringIO()
    metrics = compute_metrics(*detector, dataset)
    assert metrics["f1"] > 0.9 and metrics["roc_auc"] > 0.95 and metrics["false_alarm_rate"] < 0.02

    (log := tmp_path / "log.csv").write_text("".join(format_log_lines(dataset)))
    predictor = load_predictor(tmp_path, *detector)
    write_predictions_csv(predictor, read_inputs(log, predictor.schema), stream)
    rows = list(csv.DictReader(io.StringIO(stream.getvalue())))
    alarms = [row for row in rows if row["alarm"] == "1" and int(row["row"]) > 300]
    assert len(alarms) == round(100 * metrics["recall"])
    assert all(row["channels"].startswith("heat") and float(row["score"]) > 1 for row in alarms)


def test_the_false_alarm_rate_of_stationary_data_is_within_the_stated_one():
    noise = np.random.default_rng(0).normal(size=(2, 6000, 3)).astype(np.float32)
    training_data, new_data = (Dataset(x, np.zeros(len(x))) for x in noise)
    final = train_on_series([training_data], task="anomaly", false_alarm_rate=0.05, rounds=1)
    weights = InMemoryLearner("d", training_data).calibrate_model(final.plan, final.weights)
    assert 0.02 < compute_metrics(final.plan, weights, new_data)["false_alarm_rate"] < 0.07


def test_a_cyclic_channel_alarms_for_as_long_as_it_is_outside_its_range(tmp_path):
    steps = np.arange(3000)
    x = np.random.default_rng(0).normal(0, 0.05, (3000, 2)) + np.sin(steps / 40)[:, None]
    training_data = Dataset(x[:2000].astype("f4"), np.zeros(2000))
    new_data = Dataset(x[2000:].astype("f4"), (steps[:1000] >= 500).astype(float))
    new_data.x[500:, 0] += 15
    final = train_on_series([training_data], task="anomaly", rounds=2)
    weights = InMemoryLearner("d", training_data).calibrate_model(final.plan, final.weights)
    metrics = compute_metrics(final.plan, weights, new_data)
    assert metrics["recall"] > 0.99 and metrics["false_alarm_rate"] < 0.02
    result = collect_window_predictions(load_predictor(tmp_path, final.plan, weights), [new_data])
    assert all(result["predictions"][-490:])


def test_the_deployment_check_of_a_detector_names_its_false_alarm_rate(detector):
    faulty_rows = make_faulty_series()[np.arange(300, 400)]
    for dataset, relation in (make_series(0), "within"), (faulty_rows, "over"):
        counts = evaluate_model(*detector, remove_labels(dataset))
        result = evaluate_replies(detector[0], [ModelCheckReply(candidate=counts)])
        assert result.passed == (relation == "within")
        assert re.fullmatch(f"its false alarm rate of .* is {relation} .* 25%", result.detail)


def test_a_detector_is_not_fitted_again_to_the_rows_that_calibrate_it(detector):
    learner = InMemoryLearner("d1", remove_labels(make_series(1)))
    assert personalise_model(learner, *detector, 1) is detector[1]


def test_labels_do_not_change_a_detector_and_calibration_stays_on_the_device(detector):
    labelled = train_on_series(task="anomaly")
    plan, calibrated = detector
    size = plan.update_size
    assert np.array_equal(labelled.weights.vector[:size], calibrated.vector[:size])
    assert calibrated.vector[size:].any() and not labelled.weights.vector[size:].any()


def test_batches_of_any_size_give_the_same_predictions(tmp_path, detector):
    predictor, dataset = load_predictor(tmp_path, *detector), make_faulty_series()
    dataset = replace(dataset, groups=np.arange(400) // 130)
    results = [
        list(LogPredictor(predictor).predict_batches(dataset[rows] for rows in parts))
        for parts in ([np.arange(400)], np.split(np.arange(400), [1, 2, 20, 135, 140]))
    ]
    (rows, scores), (split_rows, split_scores) = (
        [np.concatenate([r for r, _ in result]), np.concatenate([o[1] for _, o in result])]
        for result in results
    )
    assert len(rows) == 3 * 115 and np.array_equal(rows, split_rows)
    assert scores == pytest.approx(split_scores, abs=1e-5)


def test_json_rows_give_one_prediction_per_complete_window(tmp_path, detector):
    predictor = load_predictor(tmp_path, *detector)
    rows = [{"flow": flow, "heat": heat} for flow, heat in make_faulty_series().x[-16:].tolist()]

    def predict(rows):
        inputs = parse_json_inputs(json.dumps(rows).encode(), predictor.schema)
        return build_predictions_json(predictor, inputs)

    result = predict(rows)
    assert (result["rows"], result["predictions"], result["channels"]) == (
        [16],
        [True],
        ["flow", "heat"],
    )
    with pytest.raises(DataError, match="requires 16 consecutive rows"):
        predict(rows[1:])


def test_follow_predicts_as_the_log_grows_rotates_and_gets_a_new_model(tmp_path, detector):
    header, *lines = format_log_lines(make_faulty_series())
    (log := tmp_path / "log.csv").write_text(header + "".join(lines[:20]) + lines[20][:25])
    predictors, stream, stop = (
        [load_predictor(tmp_path, *detector)],
        io.StringIO(),
        threading.Event(),
    )
    arguments = log, lambda: predictors[-1], ColumnSelection(), stream, stop

    def append_and_wait(text, last_row):
        with log.open("a") as file:
            file.write(text)
        wait_until(lambda: f"\n{last_row}," in stream.getvalue(), 10)

    (thread := threading.Thread(target=follow_log, args=arguments)).start()
    try:
        append_and_wait("", 20)
        append_and_wait(lines[20][25:] + "".join(lines[21:30]), 30)
        log.rename(tmp_path / "log.csv.1")
        append_and_wait(header + "".join(lines[30:60]), 60)
        predictors.append(load_predictor(tmp_path, *detector))
        append_and_wait("".join(lines[60:]), 400)
    finally:
        stop.set()
        thread.join()
    rows = list(csv.DictReader(io.StringIO(stream.getvalue())))
    assert [int(row["row"]) for row in rows] == list(range(16, 401)) and rows[-1]["alarm"] == "1"


def test_a_device_with_another_sampling_rate_is_refused_with_the_reason():
    report = train_on_series(
        [make_series(0), make_series(1), make_series(2, period=2)], rounds=1
    ).report
    assert list(report.absent) == ["d2"] and "a row every 2 s" in report.absent["d2"]


def test_data_that_cannot_work_is_refused_with_the_reason():
    with pytest.raises(ConfigError, match="the target 'flux' is not a numeric feature"):
        train_on_series(task="forecast", targets=["flux"])
    with pytest.raises(TooFewDevicesError, match="no 500 consecutive rows"):
        train_on_series(window=500)


@pytest.mark.parametrize(
    "keys", [{"model": "cnn"}, {"model": "lstm:4"}, {"task": "forecast"}, {"task": "anomaly"}]
)
def test_under_dp_sgd_a_record_is_one_window(keys):
    datasets = [make_series(seed) for seed in range(3)]
    declared = create_initial_checkpoint(
        make_job(window=16, **keys), make_fleet(*datasets)
    ).plan.data
    job = make_job(window=16, epsilon=50, clip=1e-3, declared=declared, rounds=1, **keys)
    final = train_job(job, make_fleet(*datasets))
    plan, examples = final.plan, select_examples(final.plan, datasets[0], np.arange(400))
    assert np.diff(examples).min() == plan.task.count_window_rows(job)
    assert len(InMemoryLearner("d", datasets[0]).load_dataset(job, None)) == len(examples)

    gradient = get_trainer(job).create_private_gradient(plan, torch.tensor(final.weights.vector))
    batches = (next(iter_batches(plan, datasets[0], examples[:count], 4)) for count in (4, 3))
    total, without_last = (
        gradient.sum_clipped_gradients(*map(torch.from_numpy, batch)) for batch in batches
    )
    assert (total - without_last).norm() == pytest.approx(job.clip, rel=1e-2)


def test_the_lstm_layer_matches_torch():
    plan = (initial := train_on_series(model="lstm:5", rounds=1)).plan
    tensors = {name: torch.tensor(tensor) for name, tensor in initial.weights.to_tensors().items()}
    reference = nn.LSTM(2, 5, batch_first=True)
    state = {f"weight_{part}_l0": tensors[f"0.weight_{part}"] for part in ("ih", "hh")}
    reference.load_state_dict(
        state | {"bias_ih_l0": tensors["0.bias"], "bias_hh_l0": torch.zeros(20)}
    )
    inputs = torch.randn(3, 2, 16, generator=torch.Generator().manual_seed(0))
    expected = (
        reference(inputs.transpose(1, 2))[0][:, -1] @ tensors["1.weight"].T + tensors["1.bias"]
    )
    actual = get_trainer(plan.job).create_forward_function(plan, initial.weights)(inputs.numpy())
    assert np.allclose(actual, expected.detach().numpy(), atol=1e-4)


@pytest.mark.parametrize("task", ["forecast", "anomaly"])
def test_a_device_far_from_the_fleets_level_with_drift_and_missing_values_works(tmp_path, task):
    datasets = [make_series(seed) for seed in range(3)]
    dataset = datasets[2]
    dataset.x[:, 1] += 5000 + np.arange(400) / 5
    dataset.x[::7, 0] = dataset.x[3::11, 1] = np.nan
    final = train_on_series(datasets, task=task, rounds=2)
    plan = final.plan
    weights = InMemoryLearner("d2", dataset).calibrate_model(plan, final.weights)
    result = collect_window_predictions(load_predictor(tmp_path, plan, weights), [dataset])
    metrics = compute_metrics(plan, weights, remove_labels(dataset))
    if task == "anomaly":
        assert np.mean(result["predictions"]) == pytest.approx(metrics["false_alarm_rate"])
        assert metrics["false_alarm_rate"] < 0.02 and max(result["scores"]) > 0.3
    else:
        errors = (np.array(result["predictions"])[:-1, 0] - dataset.x[16:]) / plan.data.scale
        assert np.nanmean(errors**2) == pytest.approx(metrics["scaled_mse"], rel=1e-2)
        assert metrics["scaled_mse"] < 5


@pytest.mark.parametrize("task", ["forecast", "anomaly"])
def test_a_masked_job_without_labels_learns_and_reports_its_metrics(task):
    fleet = RecordingFleet([remove_labels(make_series(seed)) for seed in range(3)])
    final = train_job(
        make_job(task=task, window=16, protection="sealed", defence="none", epochs=5), fleet
    )
    assert final.report.meta["skill"] > 0.05 and final.plan.data.sample_period == 1
