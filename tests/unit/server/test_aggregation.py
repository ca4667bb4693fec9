"""The baseline aggregators, compared with direct implementations of their definitions."""

from dataclasses import replace

import numpy as np
import pytest
from support.round_updates import make_round_updates, run_defence

from mec_core.job.config import Job
from mec_core.job.defence_names import BUILT_IN_DEFENCES
from mec_core.reasons import ReasonCode
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.weights import Layout, TensorSpec
from mec_server.aggregation import chunked
from mec_server.defence.registry import create_defence

ROBUST_DEFENCE_NAMES = [name for name in BUILT_IN_DEFENCES if name not in ("none", "fedavg")]
RNG = np.random.default_rng(0)
ROWS = np.float32(1 + RNG.normal(size=(10, 1300)) * RNG.uniform(0.3, 1, (10, 1)))
ROWS[:2] *= -50  # two outliers, as many as the default `assumed_attackers` tolerates


@pytest.fixture(autouse=True)
def minimal_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "MAX_CHUNK_VALUES", 1)


def aggregate_updates(defence_name, round_updates):
    return run_defence(round_updates, create_defence(Job(name="test", defence=defence_name)))[1]


def compute_distances(rows):
    return np.linalg.norm(rows[:, None] - rows, axis=2)


def compute_trimmed_mean(rows):
    return np.sort(rows, axis=0)[2:-2].mean(axis=0)


def sort_by_krum_score(rows):
    scores = np.square(np.sort(compute_distances(rows), axis=1)[:, 1:7]).sum(axis=1)
    return rows[np.argsort(scores)]


def compute_arc_nnm(rows):
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    clipped = rows * np.minimum(1, np.sort(norms, axis=0)[-4] / norms)
    neighbours = np.argsort(compute_distances(clipped), axis=1)[:, :8]
    return compute_trimmed_mean(clipped[neighbours].mean(axis=1))


def compute_centred_clipping(rows):
    centre, radius = 0, np.median(np.linalg.norm(rows, axis=1))
    for _ in range(3):
        distances = np.linalg.norm(rows - centre, axis=1, keepdims=True)
        centre = centre + ((rows - centre) * np.minimum(1, radius / distances)).mean(axis=0)
    return centre


REFERENCE_IMPLEMENTATIONS = {
    "median": lambda rows: np.median(rows, axis=0),
    "trimmed-mean": compute_trimmed_mean,
    "krum": lambda rows: sort_by_krum_score(rows)[0],
    "multi-krum": lambda rows: sort_by_krum_score(rows)[:8].mean(axis=0),
    "centred-clipping": compute_centred_clipping,
    "arc-nnm": compute_arc_nnm,
}


@pytest.mark.parametrize("name", REFERENCE_IMPLEMENTATIONS)
def test_baseline_matches_reference_implementation(name):
    delta = aggregate_updates(name, make_round_updates(ROWS)).delta
    np.testing.assert_allclose(delta, REFERENCE_IMPLEMENTATIONS[name](ROWS), atol=1e-4)


def test_unit_vectors_from_geometric_median_sum_to_zero():
    offsets = ROWS - aggregate_updates("geometric-median", make_round_updates(ROWS)).delta
    unit_vectors = offsets / np.linalg.norm(offsets, axis=1, keepdims=True)
    assert np.linalg.norm(unit_vectors.sum(axis=0)) < 1e-3


def test_multi_krum_rejects_outliers_with_its_reason_code():
    defence = create_defence(Job(name="test", defence="multi-krum"))
    verdicts = defence.screen(make_round_updates(ROWS)).verdicts
    codes = [verdict.reason and verdict.reason.code for verdict in verdicts]
    assert codes == [ReasonCode.NOT_SELECTED_BY_KRUM] * 2 + [None] * 8


def test_fedavg_weights_by_example_count():
    round_updates = make_round_updates([[0, 4], [4, 0]])
    first, second = round_updates.updates
    updates = [replace(first, example_count=3 * second.example_count), second]
    result = aggregate_updates("fedavg", replace(round_updates, updates=updates))
    assert (result.delta.tolist(), result.shares) == ([1, 3], [0.75, 0.25])


@pytest.mark.parametrize("name", ROBUST_DEFENCE_NAMES)
def test_outliers_have_bounded_effect_on_weights_and_buffers(name):
    layout = Layout((TensorSpec("weight", (1290,)), TensorSpec("mean", (10,), role="buffer")))
    delta = aggregate_updates(name, make_round_updates(ROWS, layout, encoding="int8")).delta
    assert delta[:1290].mean() > 0.4
    assert delta[1290:].mean() > 0.4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("update_count", [1, 2, 3])
@pytest.mark.parametrize("name", BUILT_IN_DEFENCES)
def test_zero_updates_give_zero_delta(name, update_count):
    result = aggregate_updates(name, make_round_updates(np.zeros((update_count, 5))))
    assert result.delta.tolist() == [0] * 5
    assert sum(result.shares) == pytest.approx(1)


@pytest.mark.parametrize("encoding", ["float32", "int8", "sparse"])
@pytest.mark.parametrize("start, stop", [(0, 1300), (3, 9), (511, 1025), (1024, 1300)])
def test_decoded_slice_equals_slice_of_decoded_vector(encoding, start, stop):
    delta = encode_vector(ROWS[5], encoding)
    expected = delta.decode()[start:stop]
    np.testing.assert_array_equal(delta.decode_slice(start, stop), expected)
