"""Exports a plug-in to ONNX, and verifies the graph against torch."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn

from mec_core.errors import MecflError
from mec_core.tensors.onnx_builder import OPSET, OnnxGraphBuilder

VERIFIED_BATCH_SIZES = (1, 3, 8)
TOLERANCE = 1e-3  # relative to the largest output, and at least 1
DYNAMO_OPSET = 18  # the oldest that torch.export's exporter writes

_INPUTS, _OUTPUTS = OnnxGraphBuilder.MODEL_INPUTS, OnnxGraphBuilder.TRACED_OUTPUTS
_Exporter = Callable[[nn.Module, torch.Tensor], bytes]


class ExportError(MecflError):
    """No exporter produced a graph that computes what the module does."""


def export_module(module: nn.Module, shape: tuple[int, ...], real_inputs: torch.Tensor) -> bytes:
    """Return a graph that matches `module` on random inputs and on any `real_inputs`.

    The exporters see only random inputs, so that the error message cannot contain data.
    """
    # The exporter registers a fake CUDA device. If autograd first ran after that, it would start a
    # thread for the device, and then refuse to run in any fork of this process.
    with torch.enable_grad():
        torch.autograd.backward(torch.ones((), requires_grad=True))
    causes = []
    for exporter in _list_exporters():
        try:
            with _discard_exporter_output():
                graph = exporter(module, _draw_inputs(2, shape))
        except Exception as error:
            causes.append(_describe_root_cause(error))
            continue
        if not (cause := find_graph_error(graph, module, shape, real_inputs)):
            return graph
        causes.append(cause)
    raise ExportError(causes[0])


def find_graph_error(
    graph: bytes, module: nn.Module, shape: tuple[int, ...], real_inputs: torch.Tensor
) -> str:
    """Return how `graph` differs from `module`, or "" if it does not."""
    from edge_agent.onnx_session import create_inference_session

    # Shifted and scaled inputs take the other branch of most data-dependent conditions.
    random_inputs = _draw_inputs(max(VERIFIED_BATCH_SIZES), shape)
    samples = [random_inputs, random_inputs / 4 + 0.5, random_inputs / 4 - 0.5, real_inputs]
    batches = [sample[:size] for sample in samples for size in VERIFIED_BATCH_SIZES]
    batches += [real_inputs, *(row[None] for row in real_inputs)]
    session = None
    for batch in (batch for batch in batches if len(batch)):
        try:
            with torch.no_grad():
                expected = module(batch.clone()).numpy()
        except IndexError:  # random inputs can lie outside an embedding's range
            continue
        try:
            session = session or create_inference_session(graph)
            actual = np.asarray(session.run([_OUTPUTS], {_INPUTS: batch.numpy()})[0])
        except Exception:  # onnxruntime's exceptions have no common base class
            actual = np.zeros(0)
        if actual.shape != expected.shape:
            return f"its graph fails on a batch of {len(batch)}; use x.flatten(1), not len(x)"
        tolerance = TOLERANCE * max(1, float(np.abs(np.nan_to_num(expected)).max()))
        if not np.allclose(actual, expected, 0, tolerance, True):
            return "its graph's outputs differ from torch's; use torch.where, not `if` on a tensor"
    return ""


def _draw_inputs(count: int, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


def _list_exporters() -> list[_Exporter]:
    """Older Jetsons have a torch with only the TorchScript exporter."""
    if torch.__version__ >= "2.6" and find_spec("onnxscript"):
        return [_export_with_dynamo, _export_with_torchscript]
    return [_export_with_torchscript]


def _export_with_dynamo(module: nn.Module, inputs: torch.Tensor) -> bytes:
    program = torch.onnx.export(
        module,
        (inputs,),
        input_names=[_INPUTS],
        output_names=[_OUTPUTS],
        dynamic_shapes=({0: torch.export.Dim("examples")},),
        opset_version=DYNAMO_OPSET,
        dynamo=True,
        optimize=False,  # folded weights would no longer equal the stored tensors
        verbose=False,
    )
    assert program is not None
    return bytes(program.model_proto.SerializeToString())


def _export_with_torchscript(module: nn.Module, inputs: torch.Tensor) -> bytes:
    buffer, options = io.BytesIO(), {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(
        module,
        (inputs,),
        buffer,  # type: ignore[arg-type]
        input_names=[_INPUTS],
        output_names=[_OUTPUTS],
        dynamic_axes={_INPUTS: [0], _OUTPUTS: [0]},
        opset_version=OPSET,
        do_constant_folding=False,
        **options,  # type: ignore[arg-type]
    )
    return buffer.getvalue()


@contextmanager
def _discard_exporter_output() -> Iterator[None]:
    """Exporters print warnings and partial graphs. Verification replaces them."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)


def _describe_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.120}"
