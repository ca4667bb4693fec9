"""The demo: start a server, enrol agents, and train one job, as an operator would."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

from edge_agent.data.dataset import Dataset
from edge_agent.data.readers.arrays import write_npz
from edge_agent.enrolment import enrol_device
from edge_agent.state_directory import AgentStateDirectory
from mec_core.errors import MecflError
from mec_core.pki.identity import OPERATOR_IDENTITY_FILENAME
from mec_server.federation.bootstrap import load_or_create_identity
from mec_server.rounds.report import REPORT_ADAPTER, RoundReport
from mec_server.storage.checkpoint_store import read_checkpoint
from mec_server.storage.database import Database
from mec_server.storage.state_directory import ServerStateDirectory
from mecfl.client import Client
from mecfl.demo.malicious_agent import ADVERSARY_FILE
from mecfl.demo.testbed import DemoTestbed
from mecfl.simulator.attacks.backdoor import BACKDOOR_ATTACKS
from mecfl.simulator.environment import SimulationEnvironment
from mecfl.simulator.result import (
    ClusterRun,
    SimulationResult,
    build_simulation_result,
)
from mecfl.simulator.scoring import compute_test_score

MAX_DEVICES = 100  # each takes two processes and about 300 MiB


@contextmanager
def run_demo(
    environment: SimulationEnvironment,
    print_message: Callable[[str], None],
    on_round: Callable[[RoundReport], None],
) -> Iterator[tuple[SimulationResult, DemoTestbed]]:
    """Train the job and yield its result. The processes run until the context exits."""
    _validate_demo_scenario(environment)
    with DemoTestbed() as testbed:
        state = testbed.server_state
        _start_server(testbed, state, environment.secret_seed)
        print_message("A server is up on loopback, with a new certificate authority.")
        with Client(state) as client:
            print_message(f"Watch it at {client.dashboard()['login_url']}")
            _start_agents(testbed, client, environment)
            print_message(
                f"{len(environment.device_datasets)} agents enrolled and attached over mutual TLS."
            )
            if attackers := sorted(environment.adversary.attackers):
                print_message(
                    f"Unknown to the server, these are attackers: {', '.join(attackers)}."
                )
            histories = _train_job(testbed, client, environment, on_round)
            runs = [
                _fetch_run(testbed, client, environment, *model_id)
                for model_id in histories.items()
            ]
        yield build_simulation_result(environment, runs), testbed


def _validate_demo_scenario(environment: SimulationEnvironment) -> None:
    if environment.defence_name != environment.job.defence:
        raise MecflError(
            f"no real server can run --defence {environment.defence_name}; use `mecfl simulate`"
        )
    if environment.uses_local_code:
        raise MecflError("FILE.py:FUNCTION runs only in a simulation; use `mecfl simulate`")
    if environment.availability < 1:
        raise MecflError("a demo's agents are always online; use `mecfl simulate`")
    if not environment.adversary.is_independent:
        raise MecflError("that attack needs the honest devices' updates; use `mecfl simulate`")
    has_files = all(d.image_paths is not None for d in environment.device_datasets.values())
    if environment.job.backbone and not has_files:
        raise MecflError("a demo with `backbone` requires image files; give --data DIRECTORY")
    if environment.job.backbone and environment.adversary.attack in BACKDOOR_ATTACKS:
        raise MecflError("a demo with `backbone` cannot add a trigger; use `mecfl simulate`")
    if len(environment.device_datasets) > MAX_DEVICES:
        raise MecflError(f"a demo has at most {MAX_DEVICES} devices; use `mecfl simulate`")
    if environment.job.min_devices > len(environment.device_datasets):
        raise MecflError(f"the job needs {environment.job.min_devices} devices; raise --devices")


def _start_server(testbed: DemoTestbed, state: Path, secret_seed: int) -> None:
    state.mkdir()
    state_directory = ServerStateDirectory(state)
    load_or_create_identity(state_directory)
    with closing(Database(state_directory.database_file)) as database:
        # The simulator's seed, so that the demo and a simulation give the same digest.
        database.set_setting("secret", str(secret_seed))
    testbed.start_process(
        "server", "mec_server", "run", "--state", state, "--listen", "127.0.0.1:0"
    )
    testbed.wait_until((state / OPERATOR_IDENTITY_FILENAME).exists, "starting the server")


def _start_agents(testbed: DemoTestbed, client: Client, environment: SimulationEnvironment) -> None:
    token = client.token(uses=len(environment.device_datasets), cluster=environment.job.cluster)

    def enrol_agent(name: str) -> None:
        if environment.job.backbone:  # the data set has features, which the agent must compute
            data = testbed.directory / f"{name}-images"
            _create_image_links(data, environment.device_datasets[name])
        else:
            data = testbed.directory / f"{name}.npz"
            write_npz(data, environment.device_datasets[name])
        enrol_device(AgentStateDirectory(testbed.directory / name), token, data, name)

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(enrol_agent, environment.device_datasets))
    for name in environment.device_datasets:
        state, is_attacker = testbed.directory / name, name in environment.adversary.attackers
        if is_attacker:
            (state / ADVERSARY_FILE).write_bytes(pickle.dumps(environment.adversary))
        testbed.start_process(
            name,
            "mecfl.demo.malicious_agent" if is_attacker else "edge_agent",
            "run",
            "--state",
            state,
        )
    testbed.wait_until(lambda: all(d["online"] for d in client.status()["devices"]), "attaching")


def _create_image_links(directory: Path, dataset: Dataset) -> None:
    """Create a subdirectory for each label of `dataset`, with a link to each of its image files."""
    assert dataset.image_paths is not None
    for index, (path, label) in enumerate(zip(dataset.image_paths, dataset.y, strict=True)):
        link = directory / str(label) / f"{index:08}{Path(path).suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path(path).absolute())


def _train_job(
    testbed: DemoTestbed,
    client: Client,
    environment: SimulationEnvironment,
    on_round: Callable[[RoundReport], None],
) -> dict[str, list[RoundReport]]:
    histories: dict[str, list[RoundReport]] = {}
    client.submit(environment.job.model_dump(mode="json") | {"adapt_to_speed": False})
    for row in client.follow(environment.job.name):
        testbed.check_processes()
        if row["state"] == "waiting":  # every device is attached, so the wait would never end
            raise MecflError(row["detail"])
        for model_id in row["tracks"]:
            history = histories.setdefault(model_id["name"], [])
            for report in client.history(
                model_id["name"], after=history[-1].round if history else 0
            ):
                history.append(REPORT_ADAPTER.validate_python(report))
                on_round(history[-1])
    return histories


def _fetch_run(
    testbed: DemoTestbed,
    client: Client,
    environment: SimulationEnvironment,
    model_id: str,
    history: list[RoundReport],
) -> ClusterRun:
    path = testbed.directory / "final.safetensors"
    client.download(model_id, path)
    final = read_checkpoint(path)
    members = frozenset(name for report in history for name in report.verdicts)
    with threadpool_limits(1):
        return ClusterRun(
            members, final, history, {final.round: compute_test_score(environment, final, members)}
        )
