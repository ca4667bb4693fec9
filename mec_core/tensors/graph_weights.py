"""Replaces the weights in a traced ONNX graph by references, so that a file stores them once."""

import onnx
import xxhash

from mec_core.tensors.weights import Weights

_REFERENCE_PREFIX = "mecfl/tensor:"


def strip_weights(graph: bytes, weights: Weights) -> bytes:
    """Return `graph` without the data of each initialiser that equals a tensor of `weights`."""
    model = onnx.load_from_string(graph)
    name_by_hash = {
        xxhash.xxh3_128_digest(tensor.tobytes()): name
        for name, tensor in weights.to_tensors().items()
    }
    for initialiser in model.graph.initializer:
        if initialiser.raw_data and (
            name := name_by_hash.get(xxhash.xxh3_128_digest(initialiser.raw_data))
        ):
            initialiser.ClearField("raw_data")
            initialiser.doc_string = _REFERENCE_PREFIX + name
    return bytes(model.SerializeToString())


def restore_weights(graph: bytes, weights: Weights) -> bytes:
    """Invert `strip_weights`. A graph without references is unchanged."""
    model, tensors = onnx.load_from_string(graph), weights.to_tensors()
    for initialiser in model.graph.initializer:
        if initialiser.doc_string.startswith(_REFERENCE_PREFIX):
            name = initialiser.doc_string.removeprefix(_REFERENCE_PREFIX)
            initialiser.raw_data = tensors[name].tobytes()
            initialiser.ClearField("doc_string")
    return bytes(model.SerializeToString())
