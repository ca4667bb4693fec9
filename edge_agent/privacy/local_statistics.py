"""A device's responses to federated statistics queries, before noise and masking.

Each record contributes to a response independently, by at most the query's sensitivity. The
exception is a job that trains without noise, whose scaling leaves out outliers.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from edge_agent.data.dataset import Dataset
from mec_core.privacy.queries import (
    DIGIT_BITS,
    EXPONENT_COUNT,
    LABEL_COLUMN,
    MIN_EXPONENT,
    LogHistogramQuery,
    MinMaxQuery,
    MomentsQuery,
    PrefixCountQuery,
    SumQuery,
    count_feature_quantities,
    count_quantities,
    to_ordinals,
)
from mec_core.tensors.weights import Array


def compute_statistic(query: SumQuery, dataset: Dataset) -> Array:
    """Return the exact response of `dataset` to a query that involves no model."""
    match question := query.question:
        case PrefixCountQuery():
            return _count_prefixes(question, dataset, is_noisy=bool(query.job.privacy_unit))
        case MinMaxQuery():
            return _mark_reached_digits(question, query, dataset)
        case LogHistogramQuery():
            return _sum_over_blocks(_compute_log_histogram, query, dataset)
        case MomentsQuery():
            return _sum_over_blocks(partial(_compute_moments, question), query, dataset)
    return np.array([len(dataset)], float)


def _count_prefixes(question: PrefixCountQuery, dataset: Dataset, is_noisy: bool) -> Array:
    row_by_prefix = {prefix: row for row, prefix in enumerate(question.prefixes)}
    counts = np.zeros((len(row_by_prefix), question.symbol_count))
    length = question.prefix_length
    for column in {column for column, _ in row_by_prefix}:
        key = None if column == LABEL_COLUMN else column
        for value, count in dataset.count_shareable_values(key, is_noisy).items():
            symbols = (len(value.encode()), *value.encode())
            row = row_by_prefix.get((column, symbols[:length]))
            if row is not None and length < len(symbols) and symbols[length] < counts.shape[1]:
                counts[row, symbols[length]] += count
    return counts.ravel()


def _mark_reached_digits(question: MinMaxQuery, query: SumQuery, dataset: Dataset) -> Array:
    maxima = np.full((2, count_quantities(query.data)), -np.inf, np.float32)  # of x, and of -x
    for block, span in _iter_blocks(query, dataset):
        for maximum, values in zip(maxima, (block, -block), strict=True):
            maximum[span] = np.fmax(maximum[span], np.fmax.reduce(values, axis=(0, 2)))
    shift = 32 - DIGIT_BITS * (question.digit_count + 1)
    local_prefixes = to_ordinals(maxima.ravel())[:, None] >> shift
    candidates = (np.array(question.prefixes)[:, None] << DIGIT_BITS) + np.arange(1 << DIGIT_BITS)
    return np.asarray((local_prefixes >= candidates).ravel(), float)


def _compute_log_histogram(block: Array, span: slice) -> Array:
    _, quantity_count, pixel_count = block.shape
    bin_count = 2 * EXPONENT_COUNT
    exponents = (np.frexp(block)[1] - MIN_EXPONENT).clip(0, EXPONENT_COUNT - 1) * (block != 0)
    bins = np.where(block < 0, EXPONENT_COUNT - 1 - exponents, EXPONENT_COUNT + exponents)
    bins += bin_count * np.arange(quantity_count)[:, None]
    counts = np.bincount(bins[~np.isnan(block)], minlength=bin_count * quantity_count)
    return np.asarray(counts.reshape(-1, bin_count) / pixel_count)


def _compute_moments(question: MomentsQuery, block: Array, span: slice) -> Array:
    centre, radius = np.array(question.centre[span]), np.array(question.radius[span])
    scaled = (block - centre[:, None]) / radius[:, None]
    is_present = ~np.isnan(scaled)
    scaled = np.where(is_present, scaled.clip(-1, 1), 0)
    sums = [terms.sum(axis=(0, 2)) for terms in (is_present, scaled, scaled * scaled)]
    return np.asarray(np.stack(sums, axis=1) / scaled.shape[2])


def _sum_over_blocks(
    compute_rows: Callable[[Array, slice], Array], query: SumQuery, dataset: Dataset
) -> Array:
    """Sum the results of `compute_rows`, which has one row per quantity, and flatten them."""
    totals: dict[int, Array] = {}
    for block, span in _iter_blocks(query, dataset):
        totals[span.start] = totals.get(span.start, 0) + compute_rows(block, span)
    return np.concatenate(list(totals.values()), axis=None)


def _iter_blocks(query: SumQuery, dataset: Dataset) -> Iterator[tuple[Array, slice]]:
    """Yield arrays of shape (records, quantities, pixels), each with its span of quantities."""
    schema = query.data
    if feature_count := count_feature_quantities(schema):
        low, high = _get_inlier_bounds(query, dataset)[..., None]
        for rows in dataset.iter_chunks(np.arange(len(dataset))):
            block = dataset.get_numeric_features(rows, schema).reshape(len(rows), feature_count, -1)
            block[(block < low) | (block > high)] = np.nan
            yield block, slice(0, feature_count)
    if target_count := len(schema.target_scalings):
        yield dataset.regression_targets.reshape(-1, target_count, 1), slice(feature_count, None)


def _get_inlier_bounds(query: SumQuery, dataset: Dataset) -> Array:
    """Return the lower and the upper bounds of the values that count, for each numeric column."""
    if not query.job.rounds or query.job.privacy_unit:
        return np.array([-np.inf, np.inf])
    if not dataset.header:
        return dataset.inlier_bounds
    indices = [dataset.header.column_indices[column.key] for column in query.data.numeric_columns]
    return dataset.inlier_bounds[:, indices]
