"""Fixed-size summaries of the updates, computed in one pass. Most checks read only these.

An update's direction is a count sketch (Charikar et al., 2002) of all its trainable values, which
preserves cosines and covers every coordinate. The secret seed determines the sketch's signs and
the sampled coordinates.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from mec_core.messages import Update
from mec_core.tensors.compression import BLOCK_SIZE, BLOCKS_PER_CHUNK
from mec_core.tensors.weights import Array, Floats, Layout
from mec_server.aggregation.base import RoundUpdates
from mec_server.defence.rafl.model_structure import ModelStructure, infer_model_structure

FINE_WIDTH, MEDIUM_WIDTH, COARSE_WIDTH = 8192, 1024, 128  # a cosine's error is about 1 / √width
LAYER_SAMPLE_SIZE = 256  # coordinates of each layer that are ranked
MIN_NORM = 1e-20

_CHUNK_SIZE = BLOCKS_PER_CHUNK * BLOCK_SIZE


@dataclass(frozen=True)
class UpdateSketch:
    """All that the checks need of one update. The arrays describe it scaled to unit length."""

    norm: float
    direction: Floats  # the count sketch
    sample: Floats  # the sampled coordinates of each layer, then the output biases


@dataclass(frozen=True)
class UpdateSketches:
    """The `UpdateSketch` fields of a round. Each array has a row for each update."""

    structure: ModelStructure
    example_counts: Array
    norms: Array
    directions: Floats
    layer_samples: list[Floats]
    bias_changes: Floats  # no columns unless the outputs can be classes

    @cached_property
    def medium_directions(self) -> Floats:
        return normalise_rows(reduce_sketch_width(self.directions, MEDIUM_WIDTH))

    @cached_property
    def coarse_directions(self) -> Floats:
        return normalise_rows(reduce_sketch_width(self.medium_directions, COARSE_WIDTH))


def sketch_update(update: Update, layout: Layout, secret_seed: int) -> UpdateSketch:
    """Decode `update` once, a chunk at a time, and return its sketch."""
    projection = _draw_projection(layout, secret_seed)
    direction = np.zeros(projection.width, np.float32)
    indices, squared_norm = projection.sorted_indices, 0.0
    sample = np.empty(len(indices), np.float32)
    for span, chunk in update.delta.iter_chunks():
        if span.start >= layout.trainable_size:
            break
        chunk = chunk[: layout.trainable_size - span.start]
        squared_norm += float(chunk @ chunk)
        start, stop = indices.searchsorted((span.start, span.stop))
        sample[start:stop] = chunk[indices[start:stop] - span.start]
        projection.add_chunk(chunk, span.start, direction)
    norm = squared_norm**0.5
    scale = np.float32(1 / max(norm, MIN_NORM))
    return UpdateSketch(norm, direction * scale, sample[projection.sample_order] * scale)


def sketch_updates(round_updates: RoundUpdates) -> UpdateSketches:
    """Stack the sketches in `round_updates.prepared`, and compute those that it lacks."""
    layout, secret_seed = round_updates.layout, round_updates.secret_seed
    sketches = [
        prepared
        if isinstance(prepared := round_updates.prepared.get(update.sender), UpdateSketch)
        else sketch_update(update, layout, secret_seed)
        for update in round_updates.updates
    ]
    samples = np.array([sketch.sample for sketch in sketches])
    group_ends = _draw_projection(layout, secret_seed).group_ends
    *layer_samples, bias_changes = np.split(samples, group_ends[:-1], axis=1)
    return UpdateSketches(
        structure=infer_model_structure(layout),
        example_counts=np.array([max(u.example_count, 1) for u in round_updates.updates], float),
        norms=np.array([sketch.norm for sketch in sketches]),
        directions=np.array([sketch.direction for sketch in sketches]),
        layer_samples=layer_samples,
        bias_changes=bias_changes,
    )


def normalise_rows(rows: Array) -> Floats:
    """Scale to unit length along the last axis. A row of zeros is unchanged."""
    norms = np.sqrt(np.einsum("...i,...i->...", rows, rows))
    normalised: Floats = rows / np.maximum(norms, MIN_NORM)[..., None]
    return normalised


def compute_row_cosines(left: Array, right: Array) -> Array:
    """Return the cosine between each row of `left` and the same row of `right`."""
    cosines: Array = np.einsum("ij,ij->i", normalise_rows(left), normalise_rows(right))
    return cosines


def compute_median(values: Array) -> float:
    """Return the median of a vector. For a short one, `np.median` takes ten times as long."""
    ordered = np.sort(values)
    return (float(ordered[len(ordered) // 2]) + float(ordered[(len(ordered) - 1) // 2])) / 2


def reduce_sketch_width(sketches: Floats, width: int) -> Floats:
    """Sum consecutive segments of length `width`, which gives a count sketch of that width."""
    reduced: Floats = sketches.reshape(*sketches.shape[:-1], -1, width).sum(axis=-2)
    return reduced


def _choose_sketch_width(layout: Layout) -> int:
    widths = MEDIUM_WIDTH, 2 * MEDIUM_WIDTH, 4 * MEDIUM_WIDTH
    return next((width for width in widths if width >= layout.trainable_size), FINE_WIDTH)


@dataclass(frozen=True)
class _Projection:
    """The secret random choices, which are the same for all updates of a job.

    Coordinate `i` has the sign `offset_signs[i % len(offset_signs)] * segment_signs[i // width]`.
    """

    width: int
    offset_signs: Floats
    segment_signs: Floats
    sorted_indices: Array  # of the sampled coordinates
    sample_order: Array  # rearranges the values at `sorted_indices` into groups
    group_ends: list[int]

    def add_chunk(self, chunk: Floats, start: int, sketch: Floats) -> None:
        """Add to `sketch` the count sketch of `chunk`, whose first coordinate is `start`."""
        signed = chunk * self.offset_signs[: len(chunk)]
        segment_count, remainder = divmod(len(chunk), self.width)
        segment_signs = self.segment_signs[start // self.width :]
        if segment_count:
            segments = signed[: segment_count * self.width].reshape(segment_count, self.width)
            sketch += segment_signs[:segment_count] @ segments
        if remainder:
            sketch[:remainder] += segment_signs[segment_count] * signed[-remainder:]


@lru_cache(8)
def _draw_projection(layout: Layout, secret_seed: int) -> _Projection:
    """Stored sketches depend on the signs, so they must remain the generator's first draws."""
    rng, structure = np.random.default_rng(secret_seed), infer_model_structure(layout)
    sizes = min(layout.trainable_size, _CHUNK_SIZE), layout.trainable_size // FINE_WIDTH + 1
    offset_signs, segment_signs = (rng.choice(np.array([-1, 1], np.float32), n) for n in sizes)
    groups = [
        span.start + rng.choice(len(span), min(LAYER_SAMPLE_SIZE, len(span)), replace=False)
        for span in structure.layer_spans
    ]
    groups.append(np.array(structure.output_bias_span, int))
    sorted_indices, sample_order = np.unique(np.concatenate(groups), return_inverse=True)
    return _Projection(
        width=_choose_sketch_width(layout),
        offset_signs=offset_signs,
        segment_signs=segment_signs,
        sorted_indices=sorted_indices,
        sample_order=sample_order,
        group_ends=np.cumsum([len(group) for group in groups]).tolist(),
    )
