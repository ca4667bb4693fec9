"""RAFL's CIFAR-10 experiment: 100 devices with two shards each, of which 40 flip their signs.

    python -m benchmarks.quality.cifar_sign_flip CIFAR10_DIRECTORY [KEY=VALUE ...]

Each KEY=VALUE replaces an option of `mecfl.simulate`. Settings are chosen by `validation_accuracy`,
which is on the devices' held-out examples.
"""

import json
import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import mecfl
from benchmarks.quality.tuning import parse_option, read_cpu_seconds

FLEET_OPTIONS = {"devices": 100, "partition": "shards:2", "attack": "sign-flip", "attackers": 0.4}
JOB_KEYS = {
    "rounds": 260,
    "cooldown": 130,
    "learning_rate": 0.02,
    "beta": 2,
    "participation": 0.2,
    "server_momentum": 0.8,
    "evaluate_every": 0,
}
FULL_SOFTMAX_WEIGHT = 0.15


class RestrictedSoftmaxCnn(nn.Sequential):
    """Two convolutions, trained mostly with a softmax over only the classes in the batch.

    A device with two classes then teaches the model to tell those apart, and not that the other
    eight never occur. The devices' updates no longer mostly cancel. The full softmax keeps a small
    weight: without it no update lowers an absent class, and the defence detects a flip far later.
    """

    def __init__(self, shape, output_count):
        channel_count, height, width = shape
        # The stride avoids activations at full resolution, which would take half of the time.
        convolutions = nn.Conv2d(channel_count, 32, 4, 2, 1), nn.Conv2d(32, 64, 3, 1, 1)
        layers = []
        for convolution in convolutions:
            nn.init.kaiming_normal_(convolution.weight)
            layers += [convolution, nn.MaxPool2d(2), nn.ReLU()]
        output_layer = nn.Linear(64 * (height // 8) * (width // 8), output_count)
        super().__init__(*layers, nn.Flatten(), output_layer)

    def forward(self, inputs):
        return super().forward(inputs.to(memory_format=torch.channels_last))  # twice as fast

    def compute_loss(self, outputs, targets):
        is_absent = torch.bincount(targets, minlength=outputs.shape[1]) == 0
        logits = outputs.masked_fill(is_absent, -torch.inf)
        losses = (cross_entropy(each, targets, reduction="none") for each in (logits, outputs))
        return torch.lerp(*losses, FULL_SOFTMAX_WEIGHT)


def main():
    overrides = dict(map(parse_option, sys.argv[2:]))
    options = FLEET_OPTIONS | JOB_KEYS | {"model": RestrictedSoftmaxCnn}
    result = mecfl.simulate(data=sys.argv[1], **options | overrides)
    row = {
        "validation_accuracy": result.history[-1].meta["accuracy"],
        "test_accuracy": result.accuracy,
        "true_positive_rate": result.true_positive_rate,
        "false_positive_rate": result.false_positive_rate,
        "cpu_minutes": read_cpu_seconds() / 60,
    }
    print(json.dumps(overrides | row))


if __name__ == "__main__":
    main()
