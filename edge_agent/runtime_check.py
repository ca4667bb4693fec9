"""The `doctor` check of onnxruntime, which computes the board's predictions."""

import signal
import subprocess
import sys

from mec_core.errors import MecflError

TIMEOUT_SECONDS = 120

_INFERENCE_SCRIPT = """
from edge_agent.onnx_session import create_inference_session
import numpy, onnx.parser, onnxruntime
model = onnx.parser.parse_model('''
    <ir_version: 8, opset_import: ["" : 17]>
    square (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }
''')
session = create_inference_session(model.SerializeToString())
(y,) = session.run(None, {"x": numpy.ones((2, 2), numpy.float32)})
if not (y == 2).all():
    raise SystemExit("a matrix product is wrong")
print(onnxruntime.__version__)
"""


def check_onnxruntime() -> str:
    """Run a small graph in a subprocess, since some builds abort at import on a Jetson."""
    remedy = (
        "the board cannot serve predictions; install another onnxruntime release or, on a Jetson, "
        "bring all cores online with `nvpmodel`"
    )
    command = [sys.executable, "-c", _INFERENCE_SCRIPT]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, cwd="/", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise MecflError(
            f"onnxruntime did not finish in {TIMEOUT_SECONDS} s, so {remedy}"
        ) from None
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        if result.returncode < 0:
            cause = signal.strsignal(-result.returncode) or cause
        raise MecflError(f"onnxruntime fails ({cause}), so {remedy}")
    return f"{result.stdout.split()[-1]} runs a model on the CPU"
