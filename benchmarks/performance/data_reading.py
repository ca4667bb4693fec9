"""CPU time of a device's first read, and of a round on static and on growing data.

python -m benchmarks.performance.data_reading table [ROWS]
python -m benchmarks.performance.data_reading images [FILES]
"""

import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from edge_agent.data.selection import ColumnSelection
from edge_agent.state_directory import AgentSettings, AgentStateDirectory
from edge_agent.training.file_backed_learner import FileBackedLearner
from edge_agent.worker.request_handler import RequestHandler
from mec_core.job.config import Job
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mecfl.simulator.fleet import SimulatedFleet

REPEAT_COUNT = 3


class GrowingTable:
    """A CSV of a date, six numbers, a category and a label."""

    default_count, label, categorical = 1_000_000, "state", ("mode",)

    def __init__(self, directory):
        self.path, self._count = directory / "log.csv", 0
        self._rng = np.random.default_rng(0)
        self.path.write_text("date,a,b,c,d,e,f,mode,state\n")

    def add_examples(self, count):
        seconds = np.arange(self._count, self._count + count).astype("m8[s]")
        times = (np.datetime64("2026-03-01T00:00:00") + seconds).astype(str).tolist()
        self._count += count
        with self.path.open("a") as file:
            for stamp, values in zip(times, self._rng.normal(20, 5, (count, 6)), strict=True):
                numbers = ",".join(map("{:.2f}".format, values.tolist()))
                mode, state = "low" if values[0] < 20 else "high", "on" if values[1] < 20 else "off"
                file.write(f"{stamp},{numbers},{mode},{state}\n")


class GrowingImages:
    """1080p JPEGs in two classes. They are hard links to one file, to spare the disk."""

    default_count, label, categorical = 10_000, None, ()

    def __init__(self, directory):
        self.path, self._count, self._original = directory / "images", 0, directory / "a.jpg"
        pixels = np.random.default_rng(0).integers(256, size=(135, 240, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((1920, 1080)).save(self._original)
        for label in "01":
            (self.path / label).mkdir(parents=True)

    def add_examples(self, count):
        for index in range(self._count, self._count + count):
            (self.path / f"{index % 2}/{index}.jpg").hardlink_to(self._original)
        self._count += count


def measure_cpu_seconds(action):
    start = time.process_time()
    action()
    return time.process_time() - start


def run_benchmark(directory, data, example_count):
    data.add_examples(example_count)
    (state_directory := AgentStateDirectory(directory / "state")).path.mkdir()
    settings = AgentSettings("d", str(data.path), data.label, categorical=data.categorical)
    state_directory.save_settings(settings)
    job = Job(name="reading")

    def start_learner():
        return FileBackedLearner(
            "d", data.path, ColumnSelection.from_settings(settings), 0, state_directory
        )

    print(
        f"first read: {measure_cpu_seconds(lambda: start_learner().load_dataset(job, None)):.2f} s"
    )
    learner = start_learner()
    print(f"after a restart: {measure_cpu_seconds(lambda: learner.load_dataset(job, None)):.2f} s")
    checkpoint = create_initial_checkpoint(job, SimulatedFleet({"d": RequestHandler("d", learner)}))

    def run_round():
        learner.compute_update(checkpoint.plan, checkpoint.weights, 1)

    run_round()
    static_seconds, growing_seconds = [], []
    for _ in range(REPEAT_COUNT):
        static_seconds.append(measure_cpu_seconds(run_round))
        data.add_examples(math.ceil(static_seconds[-1]))  # one for each second of a round
        growing_seconds.append(measure_cpu_seconds(run_round))
    static, growing = map(statistics.median, (static_seconds, growing_seconds))
    print(f"round: {static:.2f} s static, {growing:.2f} s growing, ratio {growing / static:.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    data_type = {"table": GrowingTable, "images": GrowingImages}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as name:
        count = int(sys.argv[2]) if sys.argv[2:] else data_type.default_count
        run_benchmark(Path(name), data_type(Path(name)), count)
