"""Building what a scenario describes: the job, each device's data, test data and the adversary."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from edge_agent.data.dataset import Dataset
from mec_core.data.schema import Schema
from mec_core.errors import ConfigError
from mec_core.job.config import Job
from mec_core.job.privacy_rules import DEVICE_LEVEL_PRIVACY_MODES
from mec_core.tasks.registry import TASKS
from mec_server.initialisation.schema_merge import merge_summaries
from mec_server.privacy.guarantees import describe_guarantees
from mecfl.backbones.preparation import prepare_job_backbone
from mecfl.simulator.attacks.adversary import SIMULATED_DEFENCES, Adversary, derive_secret_seed
from mecfl.simulator.local_code import find_local_code, register_local_code
from mecfl.simulator.scenario import Scenario
from mecfl.simulator.sources import assign_applications, load_simulation_data


@dataclass(frozen=True)
class SimulationEnvironment:
    """An *application* is one of the scenario's data sets, identified by its path."""

    job: Job
    defence_name: str  # the job's, or one of `SIMULATED_DEFENCES`
    device_datasets: Mapping[str, Dataset]
    application_by_device: Mapping[str, str]
    test_datasets: Mapping[str, Sequence[Dataset]]  # by application
    device_test_datasets: Mapping[str, Dataset]  # empty unless the partition is `files`
    example_count: int  # valid records read
    skipped_count: int  # damaged records
    adversary: Adversary
    availability: float  # the fraction of the time for which each device is online
    uses_local_code: bool  # the job's model or defence is registered only in this process

    @property
    def secret_seed(self) -> int:
        return derive_secret_seed(self.job.seed)

    @property
    def initial_weights_path(self) -> Path | None:
        return Path(self.job.start_from) if self.job.start_from else None


def build_scenario_job(scenario: Scenario, declared: Schema | None = None) -> tuple[Job, str]:
    """Return the job and the name of its defence, which may exist only in simulations.

    A job that requires a declared schema and has none gets `declared`. If that is None it gets a
    placeholder, so that the job can be validated before any data is read.
    """
    keys = (
        {"name": "demo"} | scenario.read_job_keys() | register_local_code(find_local_code(scenario))
    )
    keys = prepare_job_backbone(keys)
    simulated_defence = keys.pop("defence") if keys.get("defence") in SIMULATED_DEFENCES else None
    if start_from := keys.get("start_from"):
        job_file = None if "start_from" in scenario.job_keys else scenario.job_file
        keys["start_from"] = _resolve_weights_path(str(start_from), job_file)
    elif keys.get("privacy") in DEVICE_LEVEL_PRIVACY_MODES:
        keys.setdefault("declared", declared or _create_placeholder_schema(str(keys.get("task"))))
    job = Job.parse(keys, str(scenario.job_file or "the options"))
    if simulated_defence and (job.protection == "sealed" or job.privacy == "central"):
        raise ConfigError(
            f'defence = "{simulated_defence}" cannot run, because a job with protection = "sealed" '
            'or privacy = "central" screens no updates; remove --defence'
        )
    return job, simulated_defence or job.defence


def generate_device_names(scenario: Scenario) -> list[str]:
    return list(assign_applications(scenario))


def build_environment(scenario: Scenario) -> SimulationEnvironment:
    """Read and partition the data, and choose the attackers. Notes are printed to stderr."""
    job, defence_name = build_scenario_job(scenario)
    if not job.rounds:
        raise ConfigError("--rounds is 0, which leaves nothing to simulate; give 1 or more")
    data = load_simulation_data(scenario, job)
    device_names = list(data.device_datasets)
    if job.privacy_unit == "device":  # the test split stands for an operator's public sample
        samples = itertools.chain.from_iterable(data.test_datasets.values())
        summaries = {f"test {n}": sample.summarise(job.task) for n, sample in enumerate(samples)}
        job, _ = build_scenario_job(scenario, merge_summaries(summaries)[0])
    if guarantees := describe_guarantees(job, len(device_names)):
        print(guarantees, file=sys.stderr)

    adversary = Adversary.from_scenario(scenario, device_names, job.seed)
    return SimulationEnvironment(
        job=job,
        defence_name=defence_name,
        device_datasets=adversary.poison_datasets(data.device_datasets, job),
        application_by_device=data.application_by_device,
        test_datasets=data.test_datasets,
        device_test_datasets=data.device_test_datasets,
        example_count=data.example_count,
        skipped_count=data.skipped_count,
        adversary=adversary,
        availability=scenario.availability,
        uses_local_code=bool(find_local_code(scenario)),
    )


def _create_placeholder_schema(task_name: str) -> Schema:
    """An absent or unknown `task_name` gets two classes; `Job.parse` reports an unknown one."""
    schema = Schema(shape=(1,), classes=("0", "1"), mean=(0,), scale=(1,))
    return TASKS[task_name].create_placeholder_schema(schema) if task_name in TASKS else schema


def _resolve_weights_path(start_from: str, job_file: Path | None) -> str:
    """A path that was given in `job_file` is relative to that file."""
    path = Path(job_file).parent / start_from if job_file else Path(start_from)
    if path.suffix != ".safetensors" or not path.is_file():
        raise ConfigError(
            f"start_from: {path} is not a .safetensors file; `mecfl export` writes one"
        )
    return str(path.absolute())
