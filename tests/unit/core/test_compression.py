import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mec_core.tensors.compression import (
    BLOCK_SIZE,
    BLOCKS_PER_CHUNK,
    EncodedVector,
    encode_vector,
    get_encoded_size,
    sum_vectors,
)
from mec_core.tensors.quantisation import SPARSE_VALUES_PER_BLOCK
from mec_core.tensors.weights import Layout, TensorSpec

ENCODINGS = st.sampled_from(["float32", "int8", "int4", "sparse"])
SIZES = st.integers(1, 3 * BLOCK_SIZE) | st.sampled_from(
    [BLOCKS_PER_CHUNK * BLOCK_SIZE + offset for offset in (-1, 0, 1)]
)


@st.composite
def draw_vector(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    scale = draw(st.sampled_from([0, 1e-20, 1e-3, 1e6]))
    return (rng.standard_normal(draw(SIZES)) * scale).astype(np.float32)


@given(draw_vector(), ENCODINGS)
def test_encoding_and_size_determine_the_byte_count(vector, encoding):
    encoded = encode_vector(vector, encoding)
    assert encoded.data.nbytes == get_encoded_size(encoding, vector.size)
    assert encoded.is_valid()


@given(draw_vector())
def test_float32_is_exact(vector):
    assert np.array_equal(encode_vector(vector, "float32").decode(), vector)


@given(draw_vector(), st.sampled_from([("int8", 127), ("int4", 7)]))
def test_error_is_within_half_a_quantisation_step(vector, case):
    encoding, max_level = case
    error = np.abs(encode_vector(vector, encoding).decode() - vector)
    assert error.max() <= np.abs(vector).max() / max_level * 0.501


def test_int4_has_the_specified_byte_order():
    vector = np.zeros(BLOCK_SIZE, np.float32)
    vector[[0, 1, 256, 257]] = 7, -1, -7, 2
    assert bytes(encode_vector(vector, "int4").data[:7]) == np.float32(1).tobytes() + b"\x79\xf2\0"


@given(draw_vector(), ENCODINGS, st.data())
def test_slice_equals_that_of_the_decoded_vector(vector, encoding, data):
    layout = Layout((TensorSpec("weight", (vector.size - 1,)), TensorSpec("bias", (1,))))
    encoded = encode_vector(vector, encoding, layout=layout)
    start, stop = sorted(data.draw(st.integers(0, vector.size)) for _ in range(2))
    assert np.array_equal(encoded.decode_slice(start, stop), encoded.decode()[start:stop])


@given(draw_vector(), ENCODINGS)
def test_adding_in_chunks_equals_adding_the_decoded_vector(vector, encoding):
    encoded, total = encode_vector(vector, encoding), np.ones_like(vector)
    encoded.add_to(total)
    assert np.array_equal(total, 1 + encoded.decode())


@given(draw_vector(), st.sampled_from(["int8", "int4", "sparse"]))
def test_error_feedback_preserves_the_sum(vector, encoding):
    residual = np.zeros_like(vector)
    sent = sum(encode_vector(vector, encoding, residual).decode() for _ in range(4))
    assert np.allclose(sent + residual, 4 * vector, atol=1e-5 * np.abs(vector).max())


@given(draw_vector(), st.lists(ENCODINGS, min_size=1, max_size=2), st.sampled_from([0, 1, 3, 17]))
def test_sum_of_vectors_equals_that_of_their_decoded_values(vector, encodings, count):
    layout = Layout((TensorSpec("weight", (vector.size - 1,)), TensorSpec("bias", (1,))))
    vectors = [
        encode_vector(np.roll(vector, index), encodings[index % len(encodings)], layout=layout)
        for index in range(count)
    ]
    factors = np.linspace(-1, 2, count).tolist()
    expected = sum(each.decode() * factor for each, factor in zip(vectors, factors, strict=True))
    total = sum_vectors(vectors, factors, vector.size)
    assert total.shape == vector.shape
    assert np.allclose(total, expected, atol=1e-4 * np.abs(vector).max())


def test_sparse_keeps_the_largest_of_each_block():
    vector = np.random.default_rng(0).permutation(np.arange(10, 10 + BLOCK_SIZE, dtype=np.float32))
    assert np.array_equal(
        encode_vector(vector, "sparse").decode() != 0,
        vector >= 10 + BLOCK_SIZE - SPARSE_VALUES_PER_BLOCK,
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(draw_vector(), ENCODINGS, st.sampled_from([np.nan, np.inf, -np.inf, 1e30]))
def test_one_non_finite_or_huge_value_invalidates_a_vector(vector, encoding, value):
    vector[vector.size // 2] = value
    assert not encode_vector(vector, encoding).is_valid()


@given(st.integers(0, 2**32), st.integers(1, 2 * BLOCK_SIZE), ENCODINGS)
def test_random_bytes_are_invalid_or_decode_to_finite_values(seed, size, encoding):
    data = np.random.default_rng(seed).integers(
        256, size=get_encoded_size(encoding, size), dtype="u1"
    )
    encoded = EncodedVector(encoding, size, data)
    assert not encoded.is_valid() or np.isfinite(encoded.decode()).all()


NETWORK_LAYOUT = Layout(
    (
        TensorSpec("0.weight", (200, 784)),
        TensorSpec("0.bias", (200,)),
        TensorSpec("1.weight", (10, 200)),
        TensorSpec("1.bias", (10,)),
        TensorSpec("norm.running_var", (2000,), role="buffer"),
    )
)


def test_int4_keeps_biases_and_running_statistics_exact_and_out_of_the_scales():
    vector = np.random.default_rng(0).standard_normal(NETWORK_LAYOUT.size, np.float32)
    tensors, residual = NETWORK_LAYOUT.split(vector), np.zeros_like(vector)
    exact_names = "0.bias", "1.bias", "norm.running_var"
    for name in exact_names:
        tensors[name] *= np.geomspace(1e-6, 1e6, tensors[name].size, dtype=np.float32)
    encoded, total = encode_vector(vector, "int4", residual, layout=NETWORK_LAYOUT), 0 * vector
    encoded.add_to(total)
    assert encoded.is_valid()
    assert np.array_equal(vector - total, residual)
    assert np.abs(residual).max() < 0.4
    assert not any(NETWORK_LAYOUT.split(residual)[name].any() for name in exact_names)


@pytest.mark.parametrize("input_count", [64, 784])
def test_int4_with_its_table_is_over_seven_and_a_half_times_smaller(input_count):
    shapes = (100, input_count), (100,), (10, 100), (10,)
    layout = Layout(tuple(TensorSpec(str(index), shape) for index, shape in enumerate(shapes)))
    vector = np.ones(layout.size, np.float32)
    assert vector.nbytes / encode_vector(vector, "int4", layout=layout).data.nbytes > 7.5


def test_int4_of_a_tiny_model_is_exact():
    layout = Layout((TensorSpec("weight", (3, 50)), TensorSpec("bias", (3,))))
    vector = np.geomspace(1e-6, 1e6, layout.size, dtype=np.float32)
    assert np.array_equal(encode_vector(vector, "int4", layout=layout).decode(), vector)


@given(st.lists(st.integers(0, 12) | st.just(2**32 - 1), max_size=8), st.integers(0, 3))
def test_any_table_is_invalid_or_decodes_to_finite_values(words, extra_byte_count):
    table = np.array(words, "<u4").tobytes() + bytes(extra_byte_count)
    data = bytes(encode_vector(np.ones(10, np.float32), "int4").data) + table
    encoded = EncodedVector("int4", 10, np.frombuffer(data, np.uint8))
    assert not encoded.is_valid() or np.isfinite(encoded.decode()).all()


@pytest.mark.parametrize(
    ("header", "values", "is_valid"),
    [
        ([1, 8, 10], [1, 2], True),
        ([1, 8, 10], [1, np.nan], False),
        ([1, 8, 10], [1], False),
        ([1, 9, 11], [1, 2], False),
        ([2, 3, 4, 3, 4], [1, 2], False),
        ([9, 8, 10], [1, 2], False),
    ],
)
def test_table_needs_ordered_spans_and_a_finite_value_for_each_index(header, values, is_valid):
    blocks = encode_vector(np.ones(10, np.float32), "int4").data
    table = np.array(header, "<u4").view(np.uint8), np.array(values, "<f4").view(np.uint8)
    assert EncodedVector("int4", 10, np.concatenate([blocks, *table])).is_valid() is is_valid
