"""Starts mecfl or a baseline with one process for each device, on the data in a directory."""

import socket
import subprocess
import sys
import time

import numpy as np

from benchmarks.harness.federation import enrol_device, start_server
from benchmarks.harness.process_monitor import BASELINE_ENVIRONMENT
from benchmarks.harness.workload import BASELINE_PORT, CLASS_COUNT
from edge_agent.data.dataset import Dataset
from edge_agent.data.readers.registry import read_dataset

SHARD_COUNT = 10


def write_datasets(directory, data_path, shard_size):
    """Write ten shards and a test set: from `data_path`, or else of noisy class prototypes."""
    train_size = SHARD_COUNT * shard_size
    if data_path:
        splits = read_dataset(data_path)
        train, test = splits.train, splits.test
    else:
        rng = np.random.default_rng(0)
        y = rng.integers(CLASS_COUNT, size=train_size + 2000)
        prototypes = rng.normal(128, 6, (CLASS_COUNT, 1, 28, 28))
        x = rng.normal(prototypes[y], 40).clip(0, 255).astype("u1")
        train, test = Dataset(x[2000:], y[2000:]), Dataset(x[:2000], y[:2000])
    for index in range(SHARD_COUNT):
        shard = train[np.arange(shard_size) + index * shard_size]
        np.savez(directory / f"{index}.npz", x=shard.x, y=shard.y)
    np.savez(directory / "test.npz", x=test.x, y=test.y)
    images = train.x[:train_size]
    np.savez(directory / "scaling.npz", mean=images.mean(), std=images.std())


def write_certificate(directory):
    """Write the self-signed certificate that the baselines use."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key "
        "-out tls.crt -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)


def start_baseline(monitor, module_name, directory, workload, python=sys.executable):
    """Start the server and the devices of `benchmarks.baselines.MODULE_NAME`, which then train."""
    command = python, "-m", f"benchmarks.baselines.{module_name}"
    arguments = directory, workload.to_json()
    monitor.start_server(*command, "server", *arguments, environment=BASELINE_ENVIRONMENT)
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", BASELINE_PORT)):
                break
        assert monitor.server.poll() is None, monitor.server.stdout.read()
        time.sleep(0.1)
    for index in range(workload.device_count):
        monitor.start_device(
            *command, "device", *arguments, index, environment=BASELINE_ENVIRONMENT
        )


def start_federation(monitor, state_root, directory, device_count, agent_command):
    """Start a server and its agents, and return an operator's client once all are attached."""
    client = start_server(monitor, state_root / "server")
    for index in range(device_count):
        enrol_device(client, state_root / str(index), directory / f"{index}.npz")
        monitor.start_device(*agent_command, state_root / str(index))
    monitor.wait_for_event("device attached", device_count)
    return client
