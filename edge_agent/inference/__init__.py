"""Answers from the device's own model, through onnxruntime: no torch, and no server."""
