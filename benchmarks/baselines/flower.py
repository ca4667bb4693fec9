"""Flower's fastest mode, `start_server`, with its FedAvg and TLS. Runs in its own environment."""

import sys
from pathlib import Path

import flwr
import numpy as np

from benchmarks.harness import workload


def build_network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    width = workload.HIDDEN_WIDTHS["small"]
    return nn.Sequential(
        nn.Linear(workload.INPUT_COUNT, width), nn.ReLU(), nn.Linear(width, workload.CLASS_COUNT)
    )


class NoOpClient(flwr.client.NumPyClient):
    def __init__(self, model_size, device_index):
        self.deltas = [
            workload.create_synthetic_delta(int(np.prod(shape)), device_index).reshape(shape)
            for shape in workload.get_tensor_shapes(model_size)
        ]

    def fit(self, parameters, config):
        updated = [tensor + delta for tensor, delta in zip(parameters, self.deltas, strict=True)]
        return updated, workload.EXAMPLES_PER_DEVICE, {}


class TrainingClient(flwr.client.NumPyClient):
    def __init__(self, directory, device_index, example_count):
        import torch

        self.network = build_network()
        arrays = workload.load_standardised(directory, device_index)
        self.x, self.y = (torch.tensor(array[:example_count]) for array in arrays)
        torch.optim.SGD(self.network.parameters())  # its lazy imports belong to the start-up

    def fit(self, parameters, config):
        import torch

        network, tensors = self.network, map(torch.from_numpy, parameters)
        network.load_state_dict(dict(zip(network.state_dict(), tensors, strict=True)))
        optimiser = torch.optim.SGD(network.parameters(), workload.LEARNING_RATE)
        for rows in torch.randperm(len(self.y)).split(workload.BATCH_SIZE):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(network(self.x[rows]), self.y[rows].long()).backward()
            optimiser.step()
        return [tensor.numpy() for tensor in network.state_dict().values()], len(self.y), {}


class LoggingFedAvg(flwr.server.strategy.FedAvg):
    round_directory = None  # if set, it receives each global model

    def configure_fit(self, server_round, parameters, client_manager):
        instructions = super().configure_fit(server_round, parameters, client_manager)
        if server_round == 1:  # that call has waited for all devices
            workload.log_event("job initialised")
        return instructions

    def aggregate_fit(self, server_round, results, failures):
        assert not failures
        self.latest_parameters, metrics = super().aggregate_fit(server_round, results, failures)
        if self.round_directory:
            tensors = flwr.common.parameters_to_ndarrays(self.latest_parameters)
            np.savez(self.round_directory / f"round-{server_round}.npz", *tensors)
        workload.log_event("round committed")
        return self.latest_parameters, metrics


def run_server(directory, settings):
    rng = np.random.default_rng(0)
    initial_tensors = [
        (rng.uniform(-1, 1, shape) * (len(shape) - 1) / shape[-1] ** 0.5).astype("f4")
        for shape in workload.get_tensor_shapes(settings.model_size)
    ]
    strategy = LoggingFedAvg(
        fraction_evaluate=0,
        min_fit_clients=settings.device_count,
        min_available_clients=settings.device_count,
        initial_parameters=flwr.common.ndarrays_to_parameters(initial_tensors),
    )
    strategy.round_directory = directory if settings.saves_rounds else None
    certificate, key = ((directory / name).read_bytes() for name in ("tls.crt", "tls.key"))
    flwr.server.start_server(
        server_address=workload.BASELINE_ADDRESS,
        config=flwr.server.ServerConfig(settings.round_count),
        strategy=strategy,
        certificates=(certificate, certificate, key),
    )
    if settings.example_count:
        tensors = flwr.common.parameters_to_ndarrays(strategy.latest_parameters)
        test_data = workload.load_standardised(directory, "test")
        workload.log_event("job done", accuracy=workload.compute_accuracy(tensors, *test_data))


def run_device(directory, settings, device_index):
    if settings.example_count:
        client = TrainingClient(directory, device_index, settings.example_count)
    else:
        client = NoOpClient(settings.model_size, int(device_index))
    flwr.client.start_client(
        server_address=workload.BASELINE_ADDRESS,
        client=client.to_client(),
        root_certificates=(directory / "tls.crt").read_bytes(),
    )


if __name__ == "__main__":
    role, directory, settings_json, *arguments = sys.argv[1:]
    run_role = {"server": run_server, "device": run_device}[role]
    run_role(Path(directory), workload.Workload.from_json(settings_json), *arguments)
