"""Models, data and helpers for the tests of tasks and model families."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from edge_agent.data.dataset import Dataset
from edge_agent.onnx_session import create_inference_session
from edge_agent.training import plugin_export
from edge_agent.training.tracing import trace_model
from mec_core.export.onnx_export import export_onnx
from support.datasets import make_blobs
from support.factories import install_plugins, make_fleet

PLUGIN_MODEL = "plugin:mixed-tensors"


class MixedTensorModule(nn.Module):
    """Has frozen, shared, unused, scalar, integer, boolean and reassigned tensors."""

    def __init__(self, shape, output_count):
        super().__init__()
        self.frozen = nn.Linear(shape[0], 8).requires_grad_(False)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, output_count)
        self.unused = nn.Linear(1, 1)
        self.alias = self.head
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("mask", torch.arange(8) > 0)
        self.register_buffer("batch_count", torch.tensor(0.0))

    def forward(self, x):
        if self.training:
            self.batch_count = self.batch_count + 1
        return self.gain * self.alias(self.norm(self.frozen(x))[:, self.order] * self.mask)


def use_fast_exporter(monkeypatch):
    """Torch's current ONNX exporter takes seconds per model, so only system tests use it."""
    exporters = [plugin_export._export_with_torchscript]
    monkeypatch.setattr(plugin_export, "_list_exporters", lambda: exporters)


def install_mixed_tensor_plugin(monkeypatch, directory):
    use_fast_exporter(monkeypatch)
    entry_points = {"mixed-tensors": "support.models:MixedTensorModule"}
    install_plugins(monkeypatch, directory, Path(__file__).parents[1], entry_points)


def make_blob_fleet(device_count=3):
    return make_fleet(*map(make_blobs, range(device_count)))


def make_integer_label_dataset(seed):
    """Return data whose labels, 1 and 2, are valid both as classes and as numbers."""
    blobs = make_blobs(seed, class_count=2)
    return Dataset(blobs.x, blobs.y + 1)


def preprocess_all_inputs(dataset, plan):
    return dataset.preprocess_inputs(np.arange(len(dataset)), plan.data)


def run_onnx_export(plan, weights, dataset):
    """Return the outputs of the exported model for the raw inputs of `dataset`."""
    session = create_inference_session(export_onnx(plan, weights, trace_model(plan, weights)))
    return session.run(None, {"x": dataset.x})
