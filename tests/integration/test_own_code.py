"""A user's own defence or model: from a file, as a Python object, and as a server's plug-in."""

import runpy
import sys

import numpy as np
import pytest
import torch
from support.factories import EXAMPLES_DIRECTORY, make_job
from support.round_updates import make_round_updates, run_defence

import mecfl
from mec_core.errors import ConfigError, MissingDependencyError
from mec_server.aggregation.base import AggregationResult, Defence, ScreeningResult, Verdict
from mec_server.aggregation.mean import aggregate_fedavg
from mec_server.defence.plugins import register_defence
from mec_server.defence.rafl.screening import screen_updates
from mec_server.defence.rafl.weighting import aggregate_by_similarity
from mec_server.defence.registry import create_defence

EXAMPLE_FILE = EXAMPLES_DIRECTORY / "custom-defence/example_defences.py"


def run_simulation(**options):
    return mecfl.simulate(**{"model": "logistic", "rounds": 3, "evaluate_every": 0} | options)


def load_defence(definition):
    register_defence("test", definition)
    return create_defence(make_job(defence="plugin:test"))


def make_detector(verdict=Verdict(True), state=None):  # noqa: B008
    def screen(round_updates):
        return ScreeningResult([verdict] * len(round_updates.updates), state or {})

    return Defence(screen, aggregate_fedavg)


def test_function_receives_updates_and_example_counts():
    def average(updates, example_counts):
        return np.average(updates, axis=0, weights=example_counts)

    own, built_in = (run_simulation(defence=d, compression="float32") for d in (average, "none"))
    expected = built_in.checkpoints[0].weights.vector
    np.testing.assert_allclose(own.checkpoints[0].weights.vector, expected, atol=1e-5)


def test_built_in_defence_gives_the_same_model_as_a_plug_in():
    own = run_simulation(defence=Defence(screen_updates, aggregate_by_similarity))
    assert own.model_digest == run_simulation(defence="rafl").model_digest


@pytest.mark.parametrize("name", ["aggregate_clipped_median", "cosine_filter"])
def test_example_gives_the_same_model_from_its_file_and_as_an_object(name):
    from_file = run_simulation(defence=f"{EXAMPLE_FILE}:{name}")
    as_object = run_simulation(defence=runpy.run_path(str(EXAMPLE_FILE))[name])
    assert from_file.model_digest == as_object.model_digest
    assert from_file.accuracy > run_simulation(defence="none").accuracy


def test_text_reason_and_signals_reach_the_report():
    result = run_simulation(defence=f"{EXAMPLE_FILE}:cosine_filter", rounds=1)
    verdict = result.history[0].verdicts[result.attackers[0]]
    assert (verdict.accepted, verdict.reason) == (False, "opposes the moving median")
    assert verdict.signals["cosine"] < 0


def test_defence_sees_and_changes_only_its_own_state():
    class RoundCounter:
        aggregate = staticmethod(aggregate_fedavg)

        def screen(self, round_updates):
            assert round_updates.state.keys() <= {"count"}
            count = round_updates.state.get("count", np.zeros(1))
            count += 1
            return ScreeningResult([Verdict(True)], {"count": count})

    defence, states = load_defence(RoundCounter), [{"privacy.v1.groups": np.ones(1)}]
    for _ in range(2):
        states.append(run_defence(make_round_updates([[1]], state=states[-1]), defence)[1].state)
    assert [state["plugin-defence.v1.count"][0] for state in states[1:]] == [1, 2]
    assert "privacy.v1.groups" in states[-1]


@pytest.mark.parametrize(
    "definition, expected_message",
    [
        (lambda updates, counts: 1 / 0, "aggregate round 1: ZeroDivisionError"),
        (lambda updates, counts: open("/no/such/file"), "FileNotFoundError"),  # noqa: PTH123, SIM115
        (lambda updates, counts: sys.exit(1), "SystemExit"),
        (lambda updates, counts: updates, r"shape \(2, 3\); return shape \(3,\)"),
        (lambda updates, counts: None, "shape"),
        (lambda updates, counts: np.full(3, 1e300), "not finite"),
        (lambda updates: updates, "TypeError"),
        (42, "neither a function"),
        (Defence(lambda _: [True, True], aggregate_fedavg), "return ScreeningResult"),
        (Defence(lambda _: ScreeningResult([], {}), aggregate_fedavg), "0 verdicts for 2"),
        (make_detector(state={"names": ["a"]}), "arrays of numbers"),
        (make_detector(Verdict(True, signals={"score": np.nan})), "finite numbers"),
        (Defence(make_detector().screen, lambda *_: AggregationResult([0] * 3, [], {})), "shares"),
    ],
)
def test_faulty_defence_raises_an_error_with_its_cause(definition, expected_message):
    with pytest.raises(ConfigError, match=f"plugin:test.*{expected_message}"):
        run_defence(make_round_updates(np.ones((2, 3))), load_defence(definition))


def test_server_runs_only_installed_defences():
    with pytest.raises(ConfigError, match="only in a simulation"):
        make_job(defence=f"{EXAMPLE_FILE}:cosine_filter")
    with pytest.raises(MissingDependencyError, match="not installed on the server"):
        create_defence(make_job(defence="plugin:absent"))


def test_own_defence_is_refused_where_it_would_void_a_guarantee():
    with pytest.raises(ConfigError, match="sensitivity bound"):
        run_simulation(defence=f"{EXAMPLE_FILE}:cosine_filter", privacy="central", epsilon=8)


def test_model_runs_from_a_file_beside_the_job_file_and_as_a_function(tmp_path):
    def build_model(shape, output_count):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, output_count))

    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build(shape, outputs): return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))\n"
    )
    (tmp_path / "job.toml").write_text('model = "net.py:build"')
    from_file = run_simulation(job_file=tmp_path / "job.toml", model=None)
    assert from_file.model_digest == run_simulation(model=build_model).model_digest
    assert from_file.accuracy > 0.3


def test_attack_may_be_a_function():
    own = run_simulation(attack=lambda own, honest, round_number, rng: -own)
    assert own.model_digest == run_simulation(attack="sign-flip").model_digest
