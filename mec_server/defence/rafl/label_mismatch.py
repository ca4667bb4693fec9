"""The label mismatch: a device gives one label to examples that the fleet gives another.

Training adds an example's features to its class's row of the output layer. A row that an update
raises is thus a *prototype* of the device's examples of that class. It is compared with each
class's *template*, a sum of the fleet's rows. Unlike a cosine between whole updates, the result
does not depend on which classes a device holds, so it suits fleets with label skew.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from mec_core.tensors.compression import EncodedVector
from mec_core.tensors.weights import Array, Floats
from mec_server.defence.rafl.model_structure import ModelStructure
from mec_server.defence.rafl.sketch import normalise_rows

MIN_CLASS_COUNT = 3  # two classes have opposite rows, so each prototype matches one of them
MAX_PROTOTYPE_COUNT = 4  # of one update
WHITENED_DIRECTION_COUNT = 8
WHITENING_ENERGY_FRACTION = 0.05  # a direction with this part of all energy loses half of it
# The mismatch is 1 if two values both reach their first bound, and 2 at their second. They are the
# cosine with another class, less 1 / √(feature count), and its gap to that with the labelled class.
OTHER_COSINE_BOUNDS = 0.45, 0.55
COSINE_GAP_BOUNDS = 0.2, 0.4
# Cosines shrink if the other updates' prototypes of the labelled class total less than this norm.
FULL_TEMPLATE_NORM = 0.7  # that of one prototype of a device with two classes
MIN_SQUARED_NORM = 1e-4  # of a template


def compute_label_mismatches(
    deltas: Sequence[EncodedVector],
    structure: ModelStructure,
    update_weights: Array,
    output_step: Floats | None,
    rng: Generator,
) -> Array:
    """Return each update's mismatch with two kinds of template, whichever is higher.

    One is the sum of the other updates' prototypes times `update_weights`, which scaled updates
    cannot dominate. The other is `output_step`, the sum of all global steps, for a small round.
    """
    classes, prototypes = _extract_prototypes(deltas, structure)
    whiten_rows = _create_whitening(prototypes, rng)
    prototypes = _normalise_updates(whiten_rows(prototypes))
    is_labelled = classes[..., None] == np.arange(len(structure.output_bias_span))
    weights = is_labelled * update_weights.astype(np.float32)[:, None, None]
    norms = np.linalg.norm(prototypes, axis=2, keepdims=True)
    # Without a template of its own class, a prototype would match the most similar other class.
    template_norms = (weights * norms).sum(axis=(0, 1)) - weights * norms
    confidence = (template_norms * is_labelled).sum(axis=2, keepdims=True) / FULL_TEMPLATE_NORM
    projections = [project_on_other_updates(prototypes, weights) * confidence.clip(0, 1)]
    if output_step is not None:
        templates = structure.split_output_rows(output_step)
        templates = normalise_rows(whiten_rows(templates - templates.mean(axis=0)))
        projections.append(prototypes @ templates.T)

    # An update's cosines are means over its prototypes, weighted by their squared norms.
    weighted_cosines = np.array(projections) * norms
    own_cosines = (weighted_cosines * is_labelled).sum(axis=(2, 3))
    other_cosines = (weighted_cosines * ~is_labelled).max(axis=3).sum(axis=2)
    mismatches: Array = np.minimum(
        _normalise_to_bounds(other_cosines - prototypes.shape[2] ** -0.5, OTHER_COSINE_BOUNDS),
        _normalise_to_bounds(other_cosines - own_cosines, COSINE_GAP_BOUNDS),
    ).max(axis=0)
    return mismatches


def project_on_other_updates(prototypes: Floats, weights: Floats) -> Floats:
    """Return each prototype's component along each class's template, without its own update.

    `weights` and the result are updates × prototypes × classes. A template is a weighted sum of
    prototypes, so removing an update's own part takes only inner products, and linear time.
    """
    sums: Floats = np.tensordot(weights, prototypes, axes=((0, 1), (0, 1)))
    products = prototypes @ sums.T
    other_products = products - prototypes @ prototypes.swapaxes(1, 2) @ weights
    # For the own part v, ‖sum − v‖² = ‖sum‖² − v · sum − v · (sum − v).
    own_terms = (weights * (products + other_products)).sum(axis=1)
    squared_norms = np.maximum(np.square(sums).sum(axis=1) - own_terms, MIN_SQUARED_NORM)
    components: Floats = other_products / np.sqrt(squared_norms)[:, None]
    return components


def _extract_prototypes(
    deltas: Sequence[EncodedVector], structure: ModelStructure
) -> tuple[Array, Floats]:
    """Return the classes whose biases each update raises most, and their rows.

    The rows are updates × prototypes × features. One whose bias did not rise is zero.
    """
    span, classes, selected_rows = structure.output_span, [], []
    for delta in deltas:
        rows = structure.split_output_rows(delta.decode_slice(span.start, span.stop))
        classes.append(np.argsort(-rows[:, -1])[:MAX_PROTOTYPE_COUNT])
        selected_rows.append(rows[classes[-1]])
    prototypes = np.array(selected_rows)
    return np.array(classes), _normalise_updates(prototypes * (prototypes[..., -1:] > 0))


def _normalise_updates(prototypes: Floats) -> Floats:
    """Scale each update's prototypes to a joint norm of 1."""
    return normalise_rows(prototypes.reshape(len(prototypes), -1)).reshape(prototypes.shape)


def _create_whitening(prototypes: Floats, rng: Generator) -> Callable[[Floats], Floats]:
    """Return a function that shrinks rows along the principal directions of `prototypes`.

    All classes share a few strong directions, such as the mean feature, which would dominate the
    cosines. A randomised range finder (Halko et al., 2011) finds them in linear time.
    """
    rows = prototypes.reshape(-1, prototypes.shape[2])
    sample = rows.T @ rng.standard_normal((len(rows), WHITENED_DIRECTION_COUNT), np.float32)
    basis = np.linalg.qr(rows.T @ (rows @ sample))[0]
    coordinates = rows @ basis
    energies, rotation = np.linalg.eigh(coordinates.T @ coordinates)
    directions, half_energy = basis @ rotation, WHITENING_ENERGY_FRACTION * len(prototypes)
    shared_energies = (energies - 1).clip(0)  # one update has an energy of 1
    reductions = 1 - (1 + shared_energies / half_energy) ** -0.5
    return lambda matrix: matrix - (matrix @ directions * reductions) @ directions.T


def _normalise_to_bounds(values: Array, bounds: tuple[float, float]) -> Array:
    """Map the two `bounds` linearly to 1 and 2, and clip the result to between 0 and 2."""
    return np.asarray(1 + (values - bounds[0]) / (bounds[1] - bounds[0])).clip(0, 2)
