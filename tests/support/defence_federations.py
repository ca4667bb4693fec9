"""Small federations that train a linear model in NumPy, under the default defence."""

import numpy as np

from mec_core.job.config import Job
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.weights import Layout, TensorSpec
from mec_server.defence.registry import create_defence
from support.round_updates import EXAMPLE_COUNT, RAFL_DEFENCE, make_round_updates

CLASS_COUNT, IMAGE_WIDTH = 10, 16
LOGISTIC_LAYOUT = Layout(
    (TensorSpec("weight", (CLASS_COUNT, IMAGE_WIDTH**2)), TensorSpec("bias", (CLASS_COUNT,)))
)


class SoftmaxFederation:
    """Trains on images of Gaussian blobs. The first `attacker_count` devices are the attackers."""

    layout, defence = LOGISTIC_LAYOUT, RAFL_DEFENCE

    def __init__(self, device_count=30, attacker_count=0, labels_per_device=2, encoding="int4"):
        self.rng = np.random.default_rng(0)
        self.attacker_count, self.encoding = attacker_count, encoding
        grid = np.mgrid[:IMAGE_WIDTH, :IMAGE_WIDTH].reshape(2, -1, 1, 1)
        centres = self.rng.uniform(3, IMAGE_WIDTH - 3, (2, 1, CLASS_COUNT, 3))
        blobs = np.exp(-np.square(grid - centres).sum(axis=0) / 10).sum(axis=2).T
        self.class_means = blobs - blobs.mean(axis=0)
        self.datasets = []
        for index in range(device_count):
            label_stride = 1 + 2 * (index // CLASS_COUNT % 2)
            labels = (index + np.arange(labels_per_device) * label_stride) % CLASS_COUNT
            self.datasets.append(self.sample_examples(np.resize(labels, EXAMPLE_COUNT)))
        self.test_set = self.sample_examples(np.arange(1000) % CLASS_COUNT)
        self.reset_training()

    def reset_training(self):
        self.weights = np.zeros(self.layout.size, np.float32)
        self.residuals = np.zeros((len(self.datasets), self.layout.size), np.float32)
        self.state, self.round_number = {}, 0
        self.verdicts, self.aggregation = [], None  # of the latest round

    def sample_examples(self, labels):
        variation = self.rng.normal(0, 0.25, (len(labels), CLASS_COUNT)) @ self.class_means
        noise = self.rng.normal(0, 0.1, variation.shape)
        return self.class_means[labels] + variation + noise, labels

    def compute_update(self, x, y):
        weights = self.weights.copy()
        weight, bias = LOGISTIC_LAYOUT.split(weights).values()
        for batch in self.rng.permutation(len(y)).reshape(3, -1):
            odds = np.exp(x[batch] @ weight.T + bias)
            error = np.eye(CLASS_COUNT)[y[batch]] - odds / odds.sum(axis=1, keepdims=True)
            weight += 0.3 * error.T @ x[batch] / len(batch)
            bias += 0.3 * error.mean(axis=0)
        return weights - self.weights

    def run_round(self, attack=None, sample_size=None, pardoned_devices=(), example_counts=None):
        """Return for each device 1 if it was rejected, 0 if accepted and NaN if not sampled."""
        self.round_number += 1
        rows = np.array([self.compute_update(*dataset) for dataset in self.datasets])
        pairs = zip(rows, self.residuals, strict=True)
        rows = np.array([encode_vector(row, self.encoding, r).decode() for row, r in pairs])
        if attack:
            own, honest = np.split(rows, [self.attacker_count])
            rows[: self.attacker_count] = attack(own, honest, self.round_number, self.rng)
        indices = np.sort(self.rng.permutation(len(rows))[:sample_size])
        round_updates = make_round_updates(
            rows[indices],
            self.layout,
            indices,
            example_counts=example_counts,
            round_number=self.round_number,
            state=self.state,
            pardoned_devices=frozenset(pardoned_devices),
        )
        screening = self.defence.screen(round_updates)
        self.state, self.verdicts = screening.state, screening.verdicts
        if any(verdict.accepted for verdict in self.verdicts):
            self.aggregation = self.defence.aggregate(round_updates, screening)
            self.weights += self.aggregation.delta
            self.state = self.aggregation.state
        rejections = np.full(len(rows), np.nan)
        rejections[indices] = [not verdict.accepted for verdict in self.verdicts]
        return rejections

    def run_rounds(self, round_count, attack=None, **options):
        """Return the results of `run_round`, as rounds × devices."""
        return np.array([self.run_round(attack, **options) for _ in range(round_count)])

    def measure_rejection_rates(self, round_count, attack=None, **options):
        """Run rounds, and return the rejected fractions of malicious and of honest updates."""
        rejections = self.run_rounds(round_count, attack, **options)
        malicious, honest = np.split(rejections, [self.attacker_count], axis=1)
        return np.nanmean(malicious), np.nanmean(honest)

    @property
    def accuracy(self):
        weight, bias = LOGISTIC_LAYOUT.split(self.weights).values()
        x, y = self.test_set
        return np.mean((x @ weight.T + bias).argmax(axis=1) == y)


class TableFederation(SoftmaxFederation):
    """Five features, whose mean differs between devices, and two classes or a numeric target."""

    TRUE_WEIGHT = np.array([1.0, -1.0, 0.5, 0.0, 0.0])

    def __init__(self, task, device_count, attacker_count=0):
        self.rng = np.random.default_rng(0)
        self.attacker_count, self.encoding = attacker_count, "float32"
        self.defence = create_defence(Job(name="test", task=task))
        self.output_count = 2 if task == "classification" else 1
        shapes = {"weight": (self.output_count, 5), "bias": (self.output_count,)}
        self.layout = Layout(tuple(TensorSpec(name, shape) for name, shape in shapes.items()))
        self.datasets = []
        for _ in range(device_count):
            x = self.rng.normal(self.rng.normal(0, 0.4, 5), 1, (EXAMPLE_COUNT, 5))
            y = x @ self.TRUE_WEIGHT + self.rng.normal(0, 0.4, EXAMPLE_COUNT)
            self.datasets.append((x, y))
        self.reset_training()

    def compute_update(self, x, y):
        weight, bias = self.layout.split(self.weights).values()
        outputs = x @ weight.T + bias
        if self.output_count == 1:
            error = 0.2 * (y[:, None] - outputs)
        else:
            odds = np.exp(outputs)
            error = np.column_stack([y <= 0, y > 0]) - odds / odds.sum(axis=1, keepdims=True)
        return 0.5 * np.float32([*(error.T @ x / len(y)).ravel(), *error.mean(axis=0)])

    @property
    def accuracy(self):
        """The cosine between the learned and the true weights."""
        rows = self.layout.split(self.weights)["weight"]
        weight = rows[-1] - rows[:-1].sum(axis=0)
        return weight @ self.TRUE_WEIGHT / np.linalg.norm(weight) / np.linalg.norm(self.TRUE_WEIGHT)


def get_signals(federation, name):
    return np.array([verdict.signals[name] for verdict in federation.verdicts])
