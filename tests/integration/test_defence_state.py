"""The default defence on any layout, and the state that it stores."""

import numpy as np
import pytest
from support.defence_federations import (
    CLASS_COUNT,
    LOGISTIC_LAYOUT,
    SoftmaxFederation,
    get_signals,
)
from support.round_updates import RAFL_DEFENCE, make_round_updates, run_defence

from mec_core.tensors.weights import Layout, TensorSpec
from mec_server.defence.rafl.history_table import MAX_ROW_COUNT, HistoryTable

TENSOR_SHAPES = {
    "one value": [(1,)],
    "scalar": [()],
    "regression": [(1, 5), (1,)],
    "two classes": [(2, 5), (2,)],
    "no bias": [(4, 200)],
    "convolutions": [(4, 1, 3, 3), (4,), (4,), *[(4, 4, 3, 3)] * 6, (3, 4), (3,)],
    "several chunks": [(300, 500), (300,), (5, 300), (5,)],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("update_count", [1, 3, 20])
@pytest.mark.parametrize("shapes", TENSOR_SHAPES.values(), ids=TENSOR_SHAPES)
def test_valid_updates_give_finite_results_for_any_layout(shapes, update_count):
    layout = Layout(tuple(TensorSpec(str(index), shape) for index, shape in enumerate(shapes)))
    noise, state = np.random.default_rng(0).normal(size=(update_count, layout.size)), {}
    one_non_zero = noise * (np.arange(update_count) == 0)[:, None]
    zeros = 0 * noise
    for rows in (zeros, noise, 1e11 * noise, 1e-25 * noise, one_non_zero, zeros + 1, -noise):
        round_updates = make_round_updates(rows, layout, state=state)
        screening = RAFL_DEFENCE.screen(round_updates)
        assert all(np.isfinite([*v.signals.values()]).all() for v in screening.verdicts)
        if any(verdict.accepted for verdict in screening.verdicts):
            aggregation = RAFL_DEFENCE.aggregate(round_updates, screening)
            state = aggregation.state
            assert sum(aggregation.shares) == pytest.approx(1)
            assert all(np.isfinite(array).all() for array in (aggregation.delta, *state.values()))


@pytest.mark.parametrize("output_count", [3, CLASS_COUNT])
def test_labels_are_compared_only_if_the_last_dense_layer_is_the_output_layer(output_count):
    rows = np.random.default_rng(0).normal(size=(5, LOGISTIC_LAYOUT.size))
    round_updates = make_round_updates(rows, LOGISTIC_LAYOUT, output_count=output_count)
    screening, aggregation = run_defence(round_updates)
    assert ("mismatch" in screening.verdicts[0].signals) == (output_count == CLASS_COUNT)
    assert ("progress.output" in aggregation.state) == (output_count == CLASS_COUNT)


def test_identical_updates_are_accepted_and_not_clipped():
    row = np.random.default_rng(0).normal(size=500)
    screening, aggregation = run_defence(make_round_updates([row] * 10))
    assert all(verdict.accepted for verdict in screening.verdicts)
    np.testing.assert_allclose(aggregation.delta, row, rtol=1e-4)


def test_buffers_are_not_screened_and_use_the_median():
    layout = Layout((TensorSpec("weight", (100,)), TensorSpec("variance", (2,), role="buffer")))
    rows = 1 + 0.3 * np.random.default_rng(0).normal(size=(5, 102))
    rows[:, 100:] = np.array([500, 600, 700, 800, -1e9])[:, None]
    screening, aggregation = run_defence(make_round_updates(rows, layout))
    assert all(verdict.accepted for verdict in screening.verdicts)
    assert aggregation.delta[100:].tolist() == [600, 600]


def test_defence_is_deterministic_and_does_not_modify_its_input_state():
    federation = SoftmaxFederation(10)
    federation.run_rounds(2)
    for array in federation.state.values():
        array.flags.writeable = False
    rows = [federation.compute_update(*dataset) for dataset in federation.datasets]
    first, second = (
        run_defence(make_round_updates(rows, LOGISTIC_LAYOUT, state=federation.state))
        for _ in range(2)
    )
    assert first[0].verdicts == second[0].verdicts
    np.testing.assert_equal(vars(first[1]), vars(second[1]))


def test_state_keys_and_types_match_the_stored_format():
    federation = SoftmaxFederation(10)
    federation.run_rounds(2)
    assert {key: array.dtype.name for key, array in federation.state.items()} == {
        "history.v1.name_hashes": "uint64",
        "history.v1.last_rounds": "int64",
        "history.v1.class_masks": "bool",
        "history.v1.quantised_means": "int8",
        **dict.fromkeys(["history.v1.statistics", "history.v1.mean_scales"], "float32"),
        "progress.norms": "float64",
        **dict.fromkeys(["progress.course", "progress.movement", "progress.output"], "float32"),
        **dict.fromkeys(["vae.encode", "vae.latent", "vae.decode", "vae.output"], "float32"),
    }


@pytest.mark.parametrize("stored_width", [128, 1024])
def test_history_of_the_earlier_format_is_migrated(stored_width):
    federation = SoftmaxFederation(10, 3, labels_per_device=10)
    federation.datasets[:3] = [(x, CLASS_COUNT - 1 - y) for x, y in federation.datasets[:3]]
    federation.run_rounds(8)
    table = HistoryTable.from_state(federation.state, CLASS_COUNT)
    federation.state = {k: v for k, v in federation.state.items() if not k.startswith("history")}
    federation.state |= {
        "records.name": table.name_hashes,
        "records.seen": np.full(10, 8, np.int32),
        "records.suspicion": np.float32([2] * 3 + [0] * 7),
        "records.give": np.zeros((10, 2), np.float32),
        "records.scale": table.mean_scales,
        "records.levels": table.quantised_means[:, :stored_width],
    }
    assert federation.measure_rejection_rates(1) == (1, 0)
    assert get_signals(federation, "response").all() == (stored_width == 1024)
    assert not any(key.startswith("records") for key in federation.state)


def test_state_size_is_bounded_under_device_churn():
    rng, state = np.random.default_rng(0), {}
    layout = Layout((TensorSpec("weight", (9000,)),))
    for number in range(6):
        indices = range(300 * number, 300 * number + 300)
        rows = 1 + rng.standard_normal((300, 9000), np.float32)
        round_updates = make_round_updates(rows, layout, indices, round_number=number, state=state)
        state = run_defence(round_updates)[1].state
    assert sum(array.nbytes for array in state.values()) < 1_250_000
    assert len(state["history.v1.last_rounds"]) == MAX_ROW_COUNT
    assert state["history.v1.last_rounds"].min() == 2
