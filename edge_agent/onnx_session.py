"""Sessions of onnxruntime, with its telemetry and its busy-waiting turned off."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import

import onnxruntime


def create_inference_session(graph: bytes, thread_count: int = 0) -> onnxruntime.InferenceSession:
    """Return a CPU session for `graph`. A `thread_count` of 0 means all cores."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised, and need not be logged too
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
