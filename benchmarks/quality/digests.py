"""Print the final model digest of one seeded simulation for each kind of job.

A refactoring must leave every digest unchanged. Digests depend on the processor and on the version
of torch, so compare two commits on one computer:

    python -m benchmarks.quality.digests > before.txt
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import mecfl

PLUGIN_SOURCE = """
from torch import nn

def build_model(input_shape, output_count):
    hidden = [nn.Linear(input_shape[0], 16), nn.BatchNorm1d(16), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(16, output_count))
"""
JOBS = {
    "dense": {"model": "mlp:32"},
    "dense-adam-sparse": {"model": "mlp:32", "optimiser": "adam", "compression": "sparse"},
    "cnn": {"model": "cnn", "data": "images.npz"},
    "plug-in": {"model": "plugin:digest", "data": "table.csv", "label": "state"},
    "forest": {"model": "forest"},
    "regression": {"model": "mlp:16", "task": "regression", "data": "table.csv", "label": "load"},
    "sealed": {"model": "logistic", "protection": "sealed", "attack": "none"},
    "clusters": {"model": "logistic", "auto_cluster": True, "attack": "label-flip"},
}


def write_inputs(directory: Path) -> None:
    """Write a table, an image array and an installed plug-in to `directory`."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1200, 3))
    rows = (
        f"{a:.4f},{b:.4f},{c:.4f},{2 * a - b:.4f},{'on' if a + c > 0 else 'off'}\n"
        for a, b, c in features
    )
    (directory / "table.csv").write_text("a,b,c,load,state\n" + "".join(rows))
    labels = rng.integers(3, size=600)
    images = rng.normal(size=(3, 12, 12))[labels] + rng.normal(size=(600, 12, 12))
    np.savez(directory / "images.npz", x=images.astype(np.float32), y=labels)
    (directory / "digest_plugin.py").write_text(PLUGIN_SOURCE)
    distribution = directory / "digest_plugin-1.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: digest-plugin\nVersion: 1\n")
    entry_points = "[mecfl.models]\ndigest = digest_plugin:build_model\n"
    (distribution / "entry_points.txt").write_text(entry_points)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        os.chdir(directory)
        sys.path.append(directory)
        for name, options in JOBS.items():
            result = mecfl.simulate(rounds=12, seed=1, **options)
            print(f"{name:20}{result.model_digest}", flush=True)


if __name__ == "__main__":
    main()
