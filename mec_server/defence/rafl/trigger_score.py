"""The trigger score: an update's energy in one input direction that most updates do not use.

*Energy* is a sum of squares. docs/backdoors.md describes the method and its limits.
"""

import numpy as np

from mec_core.tensors.weights import Array, Floats

# Added to each median energy before whitening, as a fraction of the mean of those energies.
FREQUENCY_ENERGY_FLOOR = 0.03
INPUT_ENERGY_FLOOR = 0.3
LOCAL_INPUT_FRACTION = 0.01  # of the inputs, over which the local energy is summed
RIDGE = 0.1  # as a fraction of the energy that white noise of the same size has in one direction
GROUP_FRACTION = 0.3  # of a batch: the updates that cannot explain each other
MAX_BATCH_SIZE = 12  # updates that are regressed on each other, so that total time stays linear
MIN_ENERGY = 1e-12


def compute_trigger_scores(sketches: Floats, reference: Array) -> Array:
    """Return the largest of each update's peak, local and residual energy, over typical ones.

    `sketches` is a result of `sketch_inputs`, for at least three updates. The updates at the
    indices `reference` define what is typical.
    """
    if not _compute_median(sketches.any(axis=(1, 2))[reference].astype(int)):
        return np.ones(len(sketches))  # most updates leave the sampled units unchanged
    whitened = compute_whitened_sketches(sketches, reference)
    energies, rotations = np.linalg.eigh(whitened @ whitened.swapaxes(1, 2))
    combinations = rotations[:, None, :, -1]  # of the rows, for each update's strongest direction
    local_energies = compute_local_energies((combinations @ whitened)[:, 0])
    # Assigning the updates in order of energy spreads the attackers evenly over the batches.
    order, batch_count = np.argsort(energies[:, -1]), -(-len(sketches) // MAX_BATCH_SIZE)
    residual_energies = np.empty(energies.shape)
    for offset in range(batch_count):
        batch = order[offset::batch_count]
        residual_energies[batch] = compute_residual_energies(whitened[batch], combinations[batch])
    views = energies, local_energies[:, None], residual_energies
    return np.asarray(np.max([_compute_relative_energies(v, reference) for v in views], axis=0))


def compute_whitened_sketches(sketches: Floats, reference: Array) -> Floats:
    """Divide each frequency along the inputs, and then each input, by its median magnitude.

    The median sketch of the result has unit energy.
    """
    spectra = np.fft.rfft(sketches, norm="ortho").astype(np.complex64, copy=False)
    part_energies = _sum_row_energies(spectra.view(np.float32))  # real and imaginary, alternating
    frequency_energies = part_energies[reference, ::2] + part_energies[reference, 1::2]
    spectra *= _compute_scales(frequency_energies, FREQUENCY_ENERGY_FLOOR)
    whitened: Floats = np.fft.irfft(spectra, sketches.shape[2], norm="ortho").astype(
        np.float32, copy=False
    )
    input_energies = _sum_row_energies(whitened)[reference]
    scales = _compute_scales(input_energies, INPUT_ENERGY_FLOOR)
    whitened *= scales / np.sqrt(_compute_median(input_energies @ np.square(scales)) + MIN_ENERGY)
    return whitened


def compute_local_energies(directions: Floats) -> Floats:
    """Return the energy of each row of `directions` in its few largest inputs."""
    count = max(1, round(LOCAL_INPUT_FRACTION * directions.shape[1]))
    energies: Floats = np.partition(np.square(directions), -count)[:, -count:].sum(axis=1)
    return energies


def compute_residual_energies(sketches: Floats, combinations: Floats) -> Array:
    """Regress each sketch on those outside its group, and return the residual's eigenvalues.

    An update's group is itself and the updates that best explain its strongest direction, which
    is `combinations` times its rows. Attackers that share a trigger would otherwise explain each
    other. With K = Gram + ridge × I, the residuals of a group have the Gram matrix
    (K⁻¹[group, group])⁻¹ − ridge × I, a Schur complement, so one inverse serves all groups.
    """
    update_count, row_count, input_count = sketches.shape
    rows, ridge = sketches.reshape(-1, input_count), RIDGE * update_count / input_count
    precision = np.linalg.inv(rows @ rows.T + ridge * np.eye(len(rows)))
    coefficients = combinations @ precision.reshape(update_count, row_count, -1)
    overlaps = np.square(coefficients).reshape(update_count, update_count, row_count).sum(axis=2)
    np.fill_diagonal(overlaps, np.inf)
    groups = np.argsort(-overlaps, axis=1)[:, : round(GROUP_FRACTION * update_count), None]
    indices = (groups * row_count + np.arange(row_count)).reshape(update_count, -1)
    blocks = precision[indices[:, :, None], indices[:, None, :]]
    inverse_columns = np.linalg.solve(blocks, np.eye(indices.shape[1], row_count)[None])
    return np.asarray(np.linalg.eigvalsh(inverse_columns[:, :row_count]) - ridge)


def _compute_relative_energies(energies: Array, reference: Array) -> Array:
    """Divide each update's largest energy, the last in its row, by a typical update's.

    The typical energy is the upper quartile, estimated as if log-normal from the lower half, which
    has no trigger. The divisor is at least the update's second energy: a trigger adds one
    direction, while few examples or a noisy sensor add many.
    """
    ordered = np.sort(energies[reference, -1]).astype(float).clip(MIN_ENERGY)
    typical_energy = _compute_median(ordered) ** 2 / ordered[len(ordered) // 4]
    return np.asarray(
        energies[:, -1] / energies[:, :-1].astype(float).max(1, initial=typical_energy)
    )


def _compute_scales(energies: Floats, floor_fraction: float) -> Floats:
    medians = _compute_median(energies)
    scales: Floats = (medians + (floor_fraction * medians.mean() + MIN_ENERGY)) ** -0.5
    return scales


def _sum_row_energies(sketches: Floats) -> Floats:
    energies: Floats = np.einsum("urd,urd->ud", sketches, sketches)
    return energies


def _compute_median(values: Array) -> Array:
    """Return the median along the first axis. For few updates `np.median` is slower."""
    ordered, count = np.sort(values, axis=0), len(values)
    return np.asarray((ordered[(count - 1) // 2] + ordered[count // 2]) / 2)
