"""The label mismatch, on updates whose raised rows are noisy class means."""

import numpy as np
import pytest

from mec_core.tensors.compression import encode_vector
from mec_core.tensors.weights import Layout, TensorSpec
from mec_server.defence.rafl.label_mismatch import (
    compute_label_mismatches,
    project_on_other_updates,
)
from mec_server.defence.rafl.model_structure import infer_model_structure

CLASS_COUNT, FEATURE_COUNT = 10, 200
STRUCTURE = infer_model_structure(
    Layout((TensorSpec("weight", (CLASS_COUNT, FEATURE_COUNT)), TensorSpec("bias", (CLASS_COUNT,))))
)
# All classes share one large direction, as the outputs of a ReLU do.
CLASS_MEANS = 2 + np.random.default_rng(0).normal(size=(CLASS_COUNT, FEATURE_COUNT))


def compute_update(rng, true_class, label):
    errors = np.eye(CLASS_COUNT)[label] - 1 / CLASS_COUNT
    features = CLASS_MEANS[true_class] + rng.normal(0, 0.3, FEATURE_COUNT)
    return np.float32([*np.outer(errors, features).ravel(), *errors])


def compute_mismatches(rows, output_step=None):
    deltas = [encode_vector(row, "int4") for row in rows]
    rng = np.random.default_rng(0)
    return compute_label_mismatches(deltas, STRUCTURE, np.ones(len(rows)), output_step, rng)


@pytest.mark.parametrize("scale", [0.1, 1, 100])
def test_only_a_false_label_mismatches_whatever_the_scale_of_its_update(scale):
    rng = np.random.default_rng(1)
    rows = [compute_update(rng, label, label) for label in np.arange(30) % CLASS_COUNT]
    mismatches = compute_mismatches([scale * compute_update(rng, 2, 7), *rows])
    assert mismatches[0] == 2
    assert mismatches[1:].max() < 1


def test_a_small_round_is_compared_with_the_earlier_steps():
    rng = np.random.default_rng(2)
    output_step = sum(compute_update(rng, label, label) for label in range(CLASS_COUNT))
    rows = [compute_update(rng, *pair) for pair in [(2, 7), (0, 0), (1, 1)]]
    assert (compute_mismatches(rows, output_step) > 1).tolist() == [True, False, False]
    assert compute_mismatches(rows).max() < 1


@pytest.mark.parametrize("seed", range(5))
def test_projections_equal_those_on_templates_that_omit_the_update(seed):
    rng = np.random.default_rng(seed)
    prototypes, weights = rng.normal(size=(6, 4, 20)), rng.random((6, 4, 5))
    projections = project_on_other_updates(prototypes, weights)
    for index in range(6):
        others = np.arange(6) != index
        templates = np.einsum("upc,upf->cf", weights[others], prototypes[others])
        expected = prototypes[index] @ templates.T / np.linalg.norm(templates, axis=1)
        np.testing.assert_allclose(projections[index], expected)
