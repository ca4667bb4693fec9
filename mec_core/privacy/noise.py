"""Clipping and noise: the Gaussian mechanism (Dwork and Roth, 2014, appendix A)."""

import os

import numpy as np

from mec_core.tensors.weights import Array, Floats

MAX_STANDARD_NORMAL_SAMPLE = 9  # the Box-Muller transform of 53 random bits cannot exceed this
_CHUNK_LENGTH = 1 << 15


def clip_norm(vector: Floats, max_norm: float) -> Floats:
    """Return `vector` scaled to an L2 norm of at most `max_norm`.

    A non-finite vector becomes zeros, because an error would reveal something about the data.
    """
    norm = float(np.sqrt(np.einsum("i,i->", vector, vector, dtype=float)))
    if not np.isfinite(norm):
        return np.zeros_like(vector)
    return vector * np.float32(max_norm / max(norm, max_norm))


def add_gaussian_noise(values: Array, standard_deviation: float) -> None:
    """Add independent Gaussian noise to each of `values`, in place (Box and Muller, 1958).

    Predictable noise could be subtracted, so the source is `os.urandom` and there is no seed.
    """
    for start in range(0, len(values), _CHUNK_LENGTH):
        chunk = values[start : start + _CHUNK_LENGTH]
        pair_count = (len(chunk) + 1) // 2
        bits = np.frombuffer(os.urandom(16 * pair_count), np.uint64).reshape(2, -1)
        uniform = ((bits >> np.uint64(11)) + np.uint64(1)) / 2.0**53  # in (0, 1]
        radius = standard_deviation * np.sqrt(-2 * np.log(uniform[0]))
        angle = 2 * np.pi * uniform[1]
        chunk += np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[: len(chunk)]
