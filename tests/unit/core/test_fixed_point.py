"""The words of masked sums never overflow, and decode to the weighted mean."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.recording_fleet import make_plan_and_weights

from mec_core.privacy.fixed_point import (
    MAX_16_BIT_MEMBER_COUNT,
    MAX_WEIGHT_CHANGE,
    UpdateEncoding,
    decode_statistics,
    encode_statistics,
    get_masked_size,
    select_ranges,
)
from mec_core.privacy.secagg.neighbour_graph import MAX_MEMBER_COUNT

PLAN, _ = make_plan_and_weights(mean_example_count=10**7, protection="sealed", model="mlp:4")
TENSOR_COUNT = len(PLAN.update_layout.tensors)


@pytest.mark.parametrize(
    ("member_count", "ranges"),
    [(count, ()) for count in (3, 4, 5, 1000, MAX_MEMBER_COUNT)]
    + [(count, (2.0,) * TENSOR_COUNT) for count in (3, 64, MAX_16_BIT_MEMBER_COUNT)],
)
def test_sums_of_updates_do_not_overflow(member_count, ranges):
    encoding = UpdateEncoding(PLAN, member_count, ranges)
    delta = np.resize(np.array([1e11, -1e11, 0.5], "f4"), PLAN.update_size)
    words = encoding.encode_update(delta, 10**9, rounding_seed=0)
    assert words.nbytes == 4 * get_masked_size(PLAN, ranges)
    total = encoding.decode_sum(words * words.dtype.type(member_count))
    limit = ranges[0] if ranges else MAX_WEIGHT_CHANGE
    assert total.mean == pytest.approx(delta.clip(-limit, limit), abs=0.01 if ranges else 1e-6)
    assert total.example_count == 3 * 10**7 * member_count
    assert total.magnitude_sums.tolist() == [MAX_WEIGHT_CHANGE * member_count] * TENSOR_COUNT


@pytest.mark.parametrize("member_count", [3, 4, 5, 1000, MAX_MEMBER_COUNT])
def test_sums_of_statistics_do_not_overflow(member_count):
    words = encode_statistics(np.array([1e30, -3.0]), member_count)
    large, small = decode_statistics(words * np.uint64(member_count))
    assert large > 1e10
    assert small == -3 * member_count


@given(st.integers(3, MAX_16_BIT_MEMBER_COUNT), st.integers(0, 2**32))
def test_each_tensor_keeps_its_relative_precision(member_count, seed):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-5, 0, TENSOR_COUNT)
    scale_by_value = np.repeat(scales, [tensor.size for tensor in PLAN.update_layout.tensors])
    deltas = (rng.uniform(-1, 1, (member_count, PLAN.update_size)) * scale_by_value).astype("f4")
    counts = rng.integers(10**6, 2 * 10**7, member_count)
    encoding = UpdateEncoding(PLAN, member_count, select_ranges(PLAN, scales, member_count))
    words = [encoding.encode_update(deltas[i], counts[i], i) for i in range(member_count)]
    mean = encoding.decode_sum(np.sum(words, axis=0, dtype="u2")).mean
    assert np.all(abs(mean - np.average(deltas, 0, counts)) < 0.02 * scale_by_value)


@pytest.mark.parametrize(
    ("keys", "member_count"),
    [
        ({"compression": "float32"}, 3),
        ({"privacy": "distributed", "epsilon": 8, "start_from": "public.safetensors"}, 3),
        ({}, MAX_16_BIT_MEMBER_COUNT + 1),
    ],
)
def test_exact_device_level_private_and_large_sums_use_32_bits(keys, member_count):
    plan, _ = make_plan_and_weights(protection="sealed", model="mlp:4", **keys)
    assert select_ranges(plan, np.ones(TENSOR_COUNT), member_count) == ()
