"""The workload that all systems run. Flower's environment imports it, so it needs only NumPy."""

import json
from dataclasses import asdict, dataclass

import numpy as np

HIDDEN_WIDTHS = {"small": 100, "large": 10_816}  # 79,510 and 8,598,730 parameters
INPUT_COUNT = 784
CLASS_COUNT = 10
EXAMPLES_PER_DEVICE = 600
BATCH_SIZE = 32
LEARNING_RATE = 0.05
BASELINE_PORT = 8080
BASELINE_ADDRESS = f"localhost:{BASELINE_PORT}"


@dataclass(frozen=True)
class Workload:
    """The settings of a baseline's processes, which receive them as one argument."""

    model_size: str
    device_count: int
    round_count: int
    example_count: int  # that a device trains on; with 0 it adds a fixed vector to the model
    saves_rounds: bool = False  # whether the server writes each global model to round-N.npz

    def to_json(self):
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text):
        return cls(**json.loads(text))


def get_tensor_shapes(model_size):
    width = HIDDEN_WIDTHS[model_size]
    return [(width, INPUT_COUNT), (width,), (CLASS_COUNT, width), (CLASS_COUNT,)]


def count_parameters(model_size):
    return sum(int(np.prod(shape)) for shape in get_tensor_shapes(model_size))


def create_synthetic_delta(size, device_index):
    """Return an update that needs no training: a common part plus a device-specific part."""
    delta = np.random.default_rng(0).standard_normal(size, "f4")
    delta += np.random.default_rng(device_index + 1).standard_normal(size, "f4")
    delta *= 1e-4
    return delta


def load_standardised(directory, name):
    data, scaling = np.load(directory / f"{name}.npz"), np.load(directory / "scaling.npz")
    inputs = (data["x"].reshape(-1, INPUT_COUNT) - scaling["mean"]) / scaling["std"]
    return inputs.astype("f4"), data["y"]


def compute_accuracy(tensors, inputs, labels):
    w1, b1, w2, b2 = tensors
    predictions = (np.maximum(inputs @ w1.T + b1, 0) @ w2.T + b2).argmax(1)
    return float((predictions == labels).mean())


def log_event(name, **fields):
    """Print an event as a mecfl server logs it, for `ProcessMonitor`."""
    print(json.dumps({"event": name, **fields}), flush=True)
