"""Whole studies on simulated devices."""

import csv
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_digits
from support.datasets import make_blobs
from typer.testing import CliRunner

import mecfl
from mec_core.errors import MecflError
from mec_core.export.serialisation import load_model
from mec_core.messages import EvaluationReply, Refusal, TrainRequest, Update
from mec_core.reasons import Reason, ReasonCode
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.compression import encode_vector
from mec_server.monitoring.study_status import build_study_status
from mec_server.rounds.fleet import FleetDecorator
from mec_server.tuning.config import COSTS, StudyConfig
from mec_server.tuning.search import run_study
from mec_server.tuning.state import StudyState
from mec_server.tuning.study_store import StudyStore
from mec_server.tuning.successive_halving import MAX_INITIAL_FAILURES
from mecfl.cli import app
from mecfl.simulator.environment import build_environment
from mecfl.simulator.scenario import Scenario
from mecfl.simulator.tuning_backend import SimulatedBackend

SMALL_STUDY_KEYS = {"budget_rounds": 24, "objectives": ["score", "cpu_seconds"]}
REFUSAL = Refusal(Reason(ReasonCode.OTHER, "too hot"))


class SimulatedCrash(BaseException):
    pass


class TamperingFleet(FleetDecorator):
    """Replaces each reply with `tamper(name, request, reply)`."""

    def __init__(self, fleet, tamper):
        super().__init__(fleet)
        self._tamper, self._requests = tamper, {}

    def send_requests(self, requests):
        self._requests |= requests
        self._fleet.send_requests(requests)

    def iter_replies(self, timeout):
        for name, reply in self._fleet.iter_replies(timeout):
            yield name, self._tamper(name, self._requests[name], reply)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Writes blobs.npz to the working directory."""
    monkeypatch.chdir(tmp_path)
    dataset = make_blobs(0, row_count=1000)
    np.savez("blobs.npz", x=dataset.x, y=dataset.y)
    return dataset


@pytest.fixture
def store(dataset, tmp_path, monkeypatch):
    """An empty study store. Also disables the memory probe, which is a slow subprocess."""
    monkeypatch.setattr(
        "mecfl.simulator.tuning_backend.measure_peak_memory_mib", lambda plan, dataset: 1
    )
    return StudyStore(tmp_path / "study")


def run_small_study(store, tamper=lambda name, request, reply: reply, **keys):
    """Start or resume a study on five simulated devices."""
    if not store.state_path.exists():
        store.save_state(StudyState(StudyConfig.from_keys(SMALL_STUDY_KEYS | keys, "the study")))
    backend = SimulatedBackend(build_environment(Scenario(["blobs.npz"], devices=5)))
    fleet = TamperingFleet(backend.get_fleet(), tamper)
    backend.get_fleet = lambda restart_workers=False: fleet
    return run_study(store, backend)


def run_mecfl(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_tune_searches_and_pick_exports_the_model_and_its_job(dataset, tmp_path):
    options = ["--data", "blobs.npz", "--devices", "4", "--budget-rounds", "40", "--out", "s"]
    options += ["--objective", "score,model_kib,traffic_mib"]
    study = json.loads(run_mecfl("tune", *options, "--json"))
    assert study["accuracy"] > 0.95
    assert 30 <= study["rounds_spent"] <= 40
    assert study["chosen"] == study["pareto"][0]["number"]
    assert list(study["left_out"]) == ["cnn"]
    assert Counter(trial["state"] for trial in study["trials"])["stopped"] >= 3
    assert [row["device"] for row in study["baselines"]] == [f"device-{n}" for n in "1234"]
    assert all(row["memory_mib"] > 30 and row["alone"] > 0.5 for row in study["baselines"])
    assert (tmp_path / "s/pareto.png").stat().st_size > 10_000
    with (tmp_path / "s/trials.csv").open() as file:
        assert len(list(csv.DictReader(file))) == len(study["trials"])
    assert f"Chose trial {study['chosen']}" in run_mecfl("tune", *options)

    run_mecfl("pick", "s", "best.onnx")
    for file_name in ("first.safetensors", "first.toml"):
        run_mecfl("pick", "s", file_name, "--trial", "1")
    modes = {(tmp_path / name).stat().st_mode for name in ("first.toml", "s/trials.csv")}
    assert len(modes) == 1  # both follow the umask
    simulation = mecfl.simulate(job_file=tmp_path / "first.toml", data="blobs.npz", devices=4)
    assert simulation.rounds == study["trials"][0]["rounds"]
    assert load_model(tmp_path / "first.safetensors").plan.job.model == "mlp:100"
    with pytest.raises(MecflError, match="other settings"):
        run_mecfl("tune", *options, "--seed", "1")
    with pytest.raises(MecflError, match="trial 999 has no model"):
        run_mecfl("pick", "s", "x.onnx", "--trial", "999")


def test_fleet_study_modules_do_not_import_torch():
    modules = [
        "mec_server.tuning.search",
        "mecfl.study_client",
        "mecfl.reporting.study_report",
        "mecfl.reporting.plot_style",
        "mecfl.experiments.trial_export",
    ]
    code = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_crash_loses_only_the_running_segment_and_refunds_no_rounds(store):
    round_counts = Counter()

    def crash_in_ninth_round(name, request, reply):
        if isinstance(request, TrainRequest):
            round_counts[name] += 1
            if (name, round_counts[name]) == ("device-1", 9):
                raise SimulatedCrash
        return reply

    with pytest.raises(SimulatedCrash):
        run_small_study(store, crash_in_ninth_round, participation=1, space={"epochs": [1, 2]})
    scores_before = [trial.scores[:1] for trial in store.load_state().trials[:3]]
    state = run_small_study(store, crash_in_ninth_round)
    assert state.status == "done"
    assert round_counts["device-1"] <= state.rounds_spent <= 24
    assert [trial.scores[:1] for trial in state.trials[:3]] == scores_before


def test_study_keeps_the_default_jobs_model_unless_a_trial_is_clearly_better(store):
    """Every searched trial gets worse updates, so only the default job can be chosen."""

    def reverse_searched_updates(name, request, reply):
        if isinstance(request, TrainRequest) and request.model.plan:
            seed_by_plan[request.model.plan_id] = request.model.plan.job.seed
        if not isinstance(reply, Update) or seed_by_plan[request.model.plan_id] == 0:
            return reply
        return replace(reply, delta=encode_vector(-reply.delta.decode(), reply.delta.encoding))

    seed_by_plan = {}
    state = run_small_study(store, reverse_searched_updates, rounds=6, model="logistic")
    default_job = mecfl.simulate(data="blobs.npz", devices=5, rounds=6, model="logistic")
    assert len(state.trials) > 3
    assert store.load_checkpoint(state.chosen_trial)[0].weights.digest == default_job.model_digest
    assert "default job's settings" in build_study_status(state)["choice_reason"]


def test_default_job_makes_up_for_the_rounds_that_the_search_took(store):
    state = run_small_study(store, model="logistic", budget_rounds=100, objectives=["score"])
    (continuation,) = (trial for trial in state.trials if trial.parent == state.default_trial)
    default_rounds = state.get_trial(state.default_trial).rounds
    epoch_count = default_rounds + (continuation.rounds - default_rounds) * continuation.job.epochs
    assert (default_rounds, state.rounds_spent) == (50, 100)
    assert epoch_count >= 100


def test_small_budget_does_not_end_below_the_default_job_with_all_of_its_rounds(store):
    x, y = load_digits(return_X_y=True)
    np.savez("blobs.npz", x=x, y=y)
    state = run_small_study(store, budget_rounds=16)
    default_job = mecfl.simulate(data="blobs.npz", devices=5, rounds=16)
    assert len(state.trials) > 2
    assert state.get_trial(state.default_trial).job.epochs == 2
    assert state.test_metrics["accuracy"] > default_job.metrics["accuracy"] - 0.01


def test_clearly_better_trial_replaces_the_default_job(dataset, store):
    """The label alternates along one feature, which a forest learns faster than an MLP does."""
    x = np.random.default_rng(0).normal(size=(2000, 2))
    np.savez("blobs.npz", x=x, y=np.sin(5 * x[:, 0]) > 0)
    state = run_small_study(store, rounds=1, budget_rounds=20)
    default_accuracy = state.get_trial(state.default_trial).values["accuracy"]
    assert state.get_trial(state.chosen_trial).values["accuracy"] > default_accuracy + 0.1
    assert "clearly beat the default job" in build_study_status(state)["choice_reason"]


def test_crash_in_the_default_trial_restarts_it_within_the_budget(store):
    def crash_in_round_9(name, request, reply):
        if isinstance(request, TrainRequest) and request.round_number == 9:
            raise SimulatedCrash
        return reply

    with pytest.raises(SimulatedCrash):
        run_small_study(store, crash_in_round_9)
    state = run_small_study(store)
    assert (state.status, state.get_trial(state.default_trial).rounds) == ("done", 6)
    assert state.rounds_spent <= 24


def test_failed_trial_does_not_end_the_study(store):
    state = run_small_study(store, space={"family": ["plugin:absent", "logistic"]})
    assert (state.trials[0].status, state.status) == ("failed", "done")
    assert "not installed" in state.trials[0].reason
    assert state.get_trial(state.chosen_trial).family == "logistic"


def test_study_fails_early_if_the_fleet_refuses_every_trial(store):
    def refuse_training(name, request, reply):
        return REFUSAL if isinstance(request, TrainRequest) else reply

    with pytest.raises(MecflError, match=r"no trial produced a model .*too hot"):
        run_small_study(store, refuse_training, budget_rounds=500)
    assert len(store.load_state().trials) == MAX_INITIAL_FAILURES


def test_failed_segment_keeps_the_trials_earlier_checkpoint(store):
    def refuse_after_round_4(name, request, reply):
        return REFUSAL if isinstance(request, TrainRequest) and request.round_number > 4 else reply

    state = run_small_study(store, refuse_after_round_4, model="logistic")
    assert any("too hot" in trial.reason for trial in state.trials)
    assert store.find_model_path().exists()
    assert state.rounds_spent <= 24


def test_device_with_false_scores_cannot_choose_the_winner(store):
    """It claims a million examples, all correct for a poor model and all wrong for the others."""
    favoured_plan_ids = set()

    def falsify_scores(name, request, reply):
        plan = request.model.plan if isinstance(request, TrainRequest) else None
        if plan and plan.job.model == "mlp:2":
            favoured_plan_ids.add(plan.id)
        if name != "device-1" or not isinstance(reply, EvaluationReply):
            return reply
        correct = 10**6 * (request.model.plan_id in favoured_plan_ids)
        classes = ((10**6, correct, correct), (0, 10**6 - correct, 0), (0, 0, 0))
        counts = MetricCounts(examples=10**6, correct=correct, loss=0, classes=classes)
        return replace(reply, meta=counts)

    space = {"family": ["mlp:2", "logistic"], "learning_rate": [0.02], "optimiser": "sgd"}
    state = run_small_study(store, falsify_scores, space=space)
    assert favoured_plan_ids
    assert state.metric == "accuracy"
    assert state.get_trial(state.chosen_trial).family == "logistic"


def test_rare_class_selects_balanced_accuracy(dataset, store):
    imbalanced = dataset[np.flatnonzero((dataset.y > 0) | (np.arange(len(dataset)) % 10 == 0))]
    np.savez("blobs.npz", x=imbalanced.x, y=imbalanced.y)
    assert run_small_study(store, budget_rounds=6).metric == "balanced_accuracy"


def test_study_on_random_labels_says_that_its_model_is_useless(store):
    rng = np.random.default_rng(0)
    np.savez("blobs.npz", x=rng.normal(size=(1000, 4)), y=rng.random(1000) < 0.1)
    study = build_study_status(run_small_study(store, budget_rounds=12))
    assert study["warning"].endswith("better than the baseline")
    assert study["quality"]["examples"] == 200
    assert study["quality"]["baseline"]["balanced_accuracy"] == 0.5


def test_costs_are_measured_and_size_limit_excludes_before_training(store):
    limits = dict.fromkeys(set(COSTS) - {"memory_mib"}, 1e6) | {"model_kib": 1}
    state = run_small_study(store, limits=limits, budget_rounds=12)
    assert (state.trials[0].status, state.trials[0].rounds) == ("excluded", 0)
    assert "model_kib" in state.trials[0].reason
    costs = state.get_trial(state.chosen_trial).costs
    assert all(0 < costs[name] <= limit for name, limit in limits.items())


def test_cumulative_limit_stops_training_before_it_is_exceeded(store):
    keys = {"model": "logistic", "participation": 1, "compression": "float32"}
    state = run_small_study(store, limits={"traffic_mib": 0.01}, budget_rounds=40, **keys)
    assert 1 < max(trial.rounds for trial in state.trials) < 8
    assert all(trial.costs["traffic_mib"] <= 0.01 for trial in state.trials if trial.has_model)


def test_unsatisfiable_limit_is_reported_with_cost_and_device(store):
    expected_message = r"no trial produced a model .*latency_ms is .* on device-\d"
    with pytest.raises(MecflError, match=expected_message):
        run_small_study(store, limits={"latency_ms": 1e-6}, model="logistic", budget_trials=2)


def test_every_trial_has_the_studys_protection(store):
    protections = set()

    def record_protection(name, request, reply):
        if isinstance(request, TrainRequest) and request.model.plan:
            protections.add(request.model.plan.job.protection)
        return reply

    keys = {"protection": "sealed", "budget_rounds": 10, "objectives": ["f1"]}
    state = run_small_study(store, record_protection, **keys)
    assert protections == {"sealed"}
    assert "sealed" in state.excluded_families["forest"]
    assert state.get_trial(state.chosen_trial).values["f1"] > 0.8
    assert {baseline.local_score for baseline in state.baselines} == {None}


def test_private_study_stays_within_epsilon(store):
    state = run_small_study(store, epsilon=8, model="logistic", budget_rounds=10)
    assert 4 < state.epsilon <= 8
    metrics = state.get_trial(state.chosen_trial).scores[-1].metrics
    assert metrics.keys() == {"accuracy", "accuracy_low", "accuracy_high"}
    assert metrics["accuracy_low"] <= metrics["accuracy"] <= metrics["accuracy_high"]
    assert metrics["accuracy_high"] - metrics["accuracy_low"] > 0.02
