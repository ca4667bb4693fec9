"""The sketches and ranks that the default defence computes from updates."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import rankdata
from support.round_updates import make_round_updates

from mec_core.tensors.weights import Layout, TensorSpec
from mec_server.defence.rafl.outlier_checks import compute_column_ranks
from mec_server.defence.rafl.sketch import normalise_rows, sketch_update, sketch_updates

LARGE_LAYOUT = Layout((TensorSpec("weight", (300, 1000)), TensorSpec("bias", (300,))))


def test_tied_values_get_their_mean_rank():
    rows = np.random.default_rng(0).integers(-2, 3, (9, 40)).astype(np.float32)
    expected = (rankdata(rows, axis=0) - 0.5) / 9
    np.testing.assert_allclose(compute_column_ranks(rows), expected, rtol=1e-6)


@pytest.mark.parametrize("encoding", ["float32", "int4", "sparse"])
def test_sketches_preserve_norms_cosines_and_biases(encoding):
    rows = np.random.default_rng(0).normal(size=(4, LARGE_LAYOUT.size)).cumsum(axis=0) + 1
    round_updates = make_round_updates(rows, LARGE_LAYOUT, encoding=encoding)
    decoded = np.array([update.delta.decode() for update in round_updates.updates])
    directions = normalise_rows(decoded)
    sketches = sketch_updates(round_updates)
    np.testing.assert_allclose(sketches.norms, np.linalg.norm(decoded, axis=1), rtol=1e-4)
    np.testing.assert_allclose(sketches.bias_changes, directions[:, -300:], rtol=1e-3)
    cosines = sketches.directions @ sketches.directions.T
    np.testing.assert_allclose(cosines, directions @ directions.T, atol=0.05)


@pytest.mark.parametrize("index", [0, 131_071, 131_072, 299_999, 300_299])
def test_sketch_covers_coordinates_at_chunk_and_tensor_boundaries(index):
    row = np.zeros(LARGE_LAYOUT.size)
    row[index] = 3
    sketches = sketch_updates(make_round_updates([row], LARGE_LAYOUT))
    assert np.abs(sketches.directions).sum() == pytest.approx(1)


def test_prepared_sketches_equal_those_computed_in_the_round():
    rows = np.random.default_rng(0).normal(size=(2, LARGE_LAYOUT.size))
    round_updates = make_round_updates(rows, LARGE_LAYOUT)
    update = round_updates.updates[1]
    prepared = {update.sender: sketch_update(update, LARGE_LAYOUT, round_updates.secret_seed)}
    sketches = sketch_updates(replace(round_updates, prepared=prepared))
    np.testing.assert_equal(vars(sketches), vars(sketch_updates(round_updates)))


def test_different_secret_seeds_give_independent_sketches_and_samples():
    rows = np.random.default_rng(0).normal(size=(1, LARGE_LAYOUT.size))
    first, second = (
        sketch_updates(make_round_updates(rows, LARGE_LAYOUT, secret_seed=seed)) for seed in (1, 2)
    )
    assert abs(np.vdot(first.directions, second.directions)) < 0.05
    assert np.intersect1d(first.layer_samples[0], second.layer_samples[0]).size < 20
