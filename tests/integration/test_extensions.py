"""A task and a model family can each be added in one file, with no change to any other."""

from pathlib import Path

import numpy as np
import pytest
from support.datasets import make_blobs
from support.log_regression_task import register_task
from support.models import run_onnx_export
from support.ridge_family import register_family

from edge_agent.data.dataset import Dataset
from mec_core.export.serialisation import load_model

# Python imports `sitecustomize` at start-up, which registers both in the server's process.
SITE_CUSTOMISATION = """
from operator import setitem
from support.log_regression_task import register_task
from support.ridge_family import register_family
register_task(setitem)
register_family(setitem)
"""


@pytest.fixture
def extended_server(testbed, monkeypatch, tmp_path):
    register_task(monkeypatch.setitem)
    register_family(monkeypatch.setitem)
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMISATION)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[1]}", prepend=":")
        return testbed.start_server()


def make_exponential_dataset(seed):
    x = make_blobs(seed, feature_count=3).x
    return Dataset(x, np.exp(1 + x[:, 0] / 4))


def test_a_new_task_and_a_new_family_train_over_grpc(testbed, extended_server, tmp_path):
    for index in range(3):
        testbed.start_device(extended_server, f"d{index}", make_exponential_dataset(index))
    test_data = make_exponential_dataset(9)
    for name, keys in {
        "new-family": {"model": "ridge", "rounds": 2},
        "built-in-family": {"model": "linear", "rounds": 4, "epochs": 10},
        "masked": {"model": "ridge", "rounds": 2, "protection": "sealed"},
    }.items():
        reports = extended_server.run_job(name, task="log-regression", **keys)
        assert reports[-1]["meta"]["within_10_percent"] > 0.9
        assert extended_server.get_job(name)["accuracy"] == reports[-1]["meta"]["within_10_percent"]

        extended_server.client.export(name, path := tmp_path / f"{name}.safetensors")
        model = load_model(path)
        (predictions,) = run_onnx_export(model.plan, model.weights, test_data)
        assert predictions == pytest.approx(test_data.y, rel=0.1)
