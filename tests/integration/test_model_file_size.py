"""A saved model holds its weights once, and a killed save leaves nothing that accumulates."""

import numpy as np
import pytest
import torch
from support.recording_fleet import make_plan_and_weights
from torch import nn

from edge_agent.training.plugin_export import export_module
from mec_core.export import serialisation
from mec_core.tensors.graph_weights import restore_weights, strip_weights
from mec_core.tensors.weights import Layout, TensorSpec, Weights


@pytest.mark.system
def test_traced_graph_refers_to_the_weights():
    module = nn.Sequential(
        nn.Conv2d(16, 128, 5), nn.BatchNorm2d(128), nn.Flatten(), nn.Linear(128, 400)
    ).eval()
    tensors = {name: t.numpy() for name, t in module.state_dict().items() if t.is_floating_point()}
    layout = Layout.from_specs([TensorSpec(name, array.shape) for name, array in tensors.items()])
    weights = Weights.from_tensors(layout, tensors)
    graph = export_module(module, (16, 5, 5), torch.zeros(0, 16, 5, 5))
    stripped_graph = strip_weights(graph, weights)
    assert len(stripped_graph) < weights.vector.nbytes / 10
    assert restore_weights(stripped_graph, weights) == graph == restore_weights(graph, weights)


def test_save_removes_the_remains_of_a_killed_save(tmp_path):
    (plan, weights), path = make_plan_and_weights(), tmp_path / "model.safetensors"
    (tmp_path / ".model.safetensors.draft").write_bytes(bytes(1 << 20))
    serialisation.save_model(path, plan, weights)
    assert list(tmp_path.iterdir()) == [path]
    assert np.array_equal(serialisation.load_model(path).weights.vector, weights.vector)


def test_arrays_of_every_type_and_shape_round_trip(tmp_path):
    arrays = {
        f"{dtype}{shape}": np.arange(np.prod(shape), dtype=int).reshape(shape).astype(dtype).T
        for dtype in ("?", "u1", "i1", "f2", "i2", "u4", "f4", "i8", "u8", "f8")
        for shape in [(), (0, 2), (3,), (3, 5)]
    }
    serialisation.save_model(tmp_path / "model", *make_plan_and_weights(), arrays, 'a "nöte"')
    model = serialisation.load_model(tmp_path / "model")
    assert model.note == 'a "nöte"'
    for name, array in arrays.items():
        np.testing.assert_array_equal(model.arrays[name], array, strict=True)
