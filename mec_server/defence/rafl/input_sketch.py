"""Sketches of the input directions that a layer's update uses.

Gradient descent changes a dense or convolutional layer by a sum of outer products, each of an
error vector and one of the layer's inputs. Every row of the update, and every combination of
rows, is therefore a combination of the inputs that the device trained on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from mec_core.tensors.compression import EncodedVector
from mec_core.tensors.weights import Floats, Layout
from mec_server.defence.rafl.sketch import MIN_NORM

SKETCH_ROW_COUNT = 6
MAX_SAMPLED_ROW_COUNT = 24  # of a layer, so that the cost does not grow with its output count
MIN_LAYER_SIZE = 128  # weights; a smaller layer's score is dominated by sampling noise


@dataclass(frozen=True)
class WeightMatrix:
    """A weight tensor as a matrix with a row for each output unit or filter."""

    start: int  # its offset in the flat vector
    row_count: int
    input_count: int


def select_weight_matrices(layout: Layout) -> list[WeightMatrix]:
    """Return the first layer, which reads the trigger, and the layer with the most inputs.

    In a convolutional network the latter is usually the first dense layer, whose inputs still
    have a position.
    """
    matrices = [
        WeightMatrix(layout.spans[tensor.name].start, tensor.shape[0], math.prod(tensor.shape[1:]))
        for tensor in layout.tensors
        if tensor.role == "trained" and len(tensor.shape) > 1 and tensor.size >= MIN_LAYER_SIZE
    ]
    if not matrices:
        return []
    return list(dict.fromkeys([matrices[0], max(matrices, key=lambda matrix: matrix.input_count)]))


def sketch_inputs(deltas: Sequence[EncodedVector], matrix: WeightMatrix, rng: Generator) -> Floats:
    """Return random combinations of the rows, with shape (updates, sketch rows, inputs).

    Each update's sketch has unit norm, so that the size of the update does not matter.
    """
    row_count = min(matrix.row_count, MAX_SAMPLED_ROW_COUNT)
    start = matrix.start + int(rng.integers(matrix.row_count - row_count + 1)) * matrix.input_count
    stop = start + row_count * matrix.input_count
    combinations = rng.standard_normal((row_count, min(row_count, SKETCH_ROW_COUNT)))
    projection = np.linalg.qr(combinations)[0].T.astype(np.float32)
    sketches = np.empty((len(deltas), len(projection), matrix.input_count), np.float32)
    for delta, sketch in zip(deltas, sketches, strict=True):
        np.matmul(projection, delta.decode_slice(start, stop).reshape(row_count, -1), out=sketch)
        sketch /= max(float(np.linalg.norm(sketch)), MIN_NORM)
    return sketches
