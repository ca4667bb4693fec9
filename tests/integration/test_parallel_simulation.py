"""Simulations whose devices run in several processes."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from support.datasets import make_blobs
from support.recording_fleet import make_plan_and_weights, make_train_request
from support.wait import wait_until

import mecfl
from edge_agent.training.threads import get_thread_count, set_thread_count
from edge_agent.training.torch_backend import apply_thread_count
from edge_agent.worker.request_handler import RequestHandler
from mec_core.errors import ConfigError, MecflError
from mec_server.rounds.fleet import collect_replies
from mecfl.simulator.parallel_fleet import ParallelFleet, partition_devices
from mecfl.simulator.worker_process import count_usable_cores

TRAIN_REQUEST = make_train_request(*make_plan_and_weights())
SCRIPT_WITHOUT_MAIN_GUARD = """
import multiprocessing, torch, mecfl

print("started")
process_counts = []

def average(updates, example_counts):
    process_counts.append(1 + len(multiprocessing.active_children()))
    return updates.mean(0)

for workers in (1, 2):
    result = mecfl.simulate(
        model=lambda shape, outputs: torch.nn.Sequential(
            torch.nn.Conv2d(1, 32, 3), torch.nn.Flatten(), torch.nn.Dropout(),
            torch.nn.Linear(32 * 36, outputs),
        ),
        defence=average, attack=lambda own, *_: own / 2, rounds=4, epochs=3, workers=workers,
    )
    print(result.model_digest, process_counts[-1])
"""


class FunctionHandler(RequestHandler):
    def __init__(self, function):
        self.handle_request = lambda request: function()


@pytest.fixture
def fork_immediately(monkeypatch):
    monkeypatch.setattr("mecfl.simulator.parallel_fleet.MIN_TOTAL_SECONDS", 0)
    monkeypatch.setattr("mecfl.simulator.parallel_fleet.MIN_SECONDS_PER_ROUND", 0)


def create_fleet(**functions):
    """Devices alternate between this process and a worker, starting with this process."""
    handlers = {name: FunctionHandler(function) for name, function in functions.items()}
    return closing(ParallelFleet(handlers, dict.fromkeys(handlers, 1), worker_count=2))


def request_training(fleet, names):
    return collect_replies(fleet, dict.fromkeys(names, TRAIN_REQUEST), 0)


@pytest.mark.parametrize(
    "options",
    [
        {"attack": "alie", "participation": 0.7, "partition": "unbalanced"},
        {"schedule": "async", "availability": 0.8},
        {"protection": "sealed"},
    ],
)
def test_result_does_not_depend_on_the_process_count(options, tmp_path, fork_immediately):
    dataset = make_blobs(0, row_count=600)
    np.savez(path := tmp_path / "blobs.npz", x=dataset.x, y=dataset.y)
    serial, parallel = (
        mecfl.simulate(data=path, devices=6, model="logistic", rounds=3, workers=count, **options)
        for count in (1, 3)
    )
    assert parallel.model_digest == serial.model_digest
    assert parallel.personal_metrics == serial.personal_metrics
    assert parallel.bytes_per_round == serial.bytes_per_round
    assert not multiprocessing.active_children()


@pytest.mark.timeout(60)
def test_cnn_trains_in_a_fork_after_this_process_used_several_threads(fork_immediately):
    """The threads of OpenMP's pool do not exist in a fork, which would wait for them forever."""
    options = {"model": "conv:8 relu", "devices": 2, "rounds": 1, "attack": "none"}
    expected_digest = mecfl.simulate(workers=1, **options).model_digest
    set_thread_count(2)
    try:
        apply_thread_count()
        torch.ones(1 << 20).sum()
        assert mecfl.simulate(workers=2, **options).model_digest == expected_digest
        assert get_thread_count() == 2
    finally:
        set_thread_count(1)
        apply_thread_count()


def test_devices_stay_in_their_process_and_reply_in_order(fork_immediately):
    with create_fleet(a=os.getpid, b=os.getpid, c=os.getpid, d=os.getpid) as fleet:
        first, second = request_training(fleet, "abcd"), request_training(fleet, "dcba")
    assert first == second
    assert list(second) == list("dcba")
    assert first["a"] == first["c"] == os.getpid() != first["b"] == first["d"]
    assert not psutil.pid_exists(first["b"])


def test_short_simulation_does_not_fork():
    with create_fleet(a=os.getpid, b=os.getpid) as fleet:
        assert request_training(fleet, "ab")["b"] == os.getpid()


def test_devices_stay_local_if_a_fork_cannot_train(fork_immediately, monkeypatch):
    monkeypatch.setattr("mecfl.simulator.worker_process._can_run_autograd", lambda: False)
    with create_fleet(a=os.getpid, b=os.getpid) as fleet:
        assert request_training(fleet, "ab")["b"] == os.getpid()
        assert not multiprocessing.active_children()


def test_workers_error_is_raised_and_the_fleet_stays_usable(fork_immediately):
    class LocalError(MecflError):  # cannot be pickled
        pass

    def raise_error():
        raise LocalError("no data")

    with create_fleet(a=os.getpid, b=raise_error, c=os.getpid, d=lambda: "d") as fleet:
        with pytest.raises(MecflError, match="no data"):
            request_training(fleet, "abcd")
        assert request_training(fleet, "d") == {"d": "d"}


def test_dead_worker_is_reported(fork_immediately):
    with (
        create_fleet(a=os.getpid, b=lambda: os._exit(3)) as fleet,
        pytest.raises(MecflError, match=r"exit code 3.*--workers 1"),
    ):
        request_training(fleet, "ab")


def test_core_count_follows_the_affinity_mask_and_is_one_in_a_pool():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert count_usable_cores(None) == 1
    finally:
        os.sched_setaffinity(0, cores)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count_usable_cores, 4).result() == 1


def test_devices_are_balanced_by_example_count():
    assert partition_devices({"a": 1, "b": 5, "c": 2, "d": 2}, 2) == [["b"], ["c", "d", "a"]]


def test_invalid_worker_count_is_refused():
    with pytest.raises(ConfigError, match="--workers is 0"):
        mecfl.simulate(workers=0)


@pytest.mark.system
def test_script_without_main_guard_passes_lambdas(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, script], text=True, env=environment)
    _, digest, *_ = words = output.split()
    assert words == ["started", digest, "1", digest, "2"]


@pytest.mark.system
def test_workers_end_when_the_simulation_is_killed():
    command = [sys.executable, "-m", "mecfl", "simulate", "--rounds=10000", "--epochs=20"]
    with subprocess.Popen([*command, "--workers=3"]) as process:
        try:
            wait_until(lambda: len(psutil.Process(process.pid).children()) == 2, 120)
            workers = psutil.Process(process.pid).children()
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_alive, workers)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
