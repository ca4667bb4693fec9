"""Factories for jobs, tables, plug-ins and simulated fleets."""

from pathlib import Path

import tomli

from edge_agent.data.readers.registry import read_dataset
from edge_agent.data.selection import ColumnSelection
from edge_agent.training.learner import InMemoryLearner
from edge_agent.worker.request_handler import RequestHandler
from mec_core.job.config import Job
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop
from mecfl.simulator.fleet import SimulatedFleet

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def make_job(**keys):
    return Job.parse({"name": "test", "rounds": 3, "defence": "fedavg", **keys}, "the job")


def make_table_dataset(directory, text, name="log.csv", label="y", **selection):
    (directory / name).write_bytes(text.encode())
    return read_dataset(directory / name, ColumnSelection(label, **selection))


def make_fleet(*datasets):
    return SimulatedFleet(
        {
            f"d{index}": RequestHandler(f"d{index}", InMemoryLearner(f"d{index}", dataset))
            for index, dataset in enumerate(datasets)
        }
    )


def train_job(job, fleet, initial_checkpoint=None):
    checkpoint = initial_checkpoint or create_initial_checkpoint(job, fleet)
    return create_outer_loop(checkpoint, fleet, secret_seed=0).run()


def install_plugins(monkeypatch, directory, source, entry_points):
    """Write the metadata that `pip install` would, visible to this process and its children."""
    (directory / "plugins-1.dist-info").mkdir()
    (directory / "plugins-1.dist-info/METADATA").write_text("Name: plugins\nVersion: 1\n")
    lines = ["[mecfl.models]", *(f"{name} = {target}" for name, target in entry_points.items())]
    (directory / "plugins-1.dist-info/entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(directory)
    monkeypatch.syspath_prepend(source)
    monkeypatch.setenv("PYTHONPATH", f"{directory}:{source}", prepend=":")


def install_example_plugins(monkeypatch, directory):
    source = EXAMPLES_DIRECTORY / "custom-model"
    project = tomli.loads((source / "pyproject.toml").read_text())["project"]
    install_plugins(monkeypatch, directory, source, project["entry-points"]["mecfl.models"])
