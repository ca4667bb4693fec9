"""Privacy budgets: each release is charged to the ledger, and no server can exceed a limit."""

import subprocess
import sys
from functools import partial

import dp_accounting
import numpy as np
import pytest
from support.datasets import make_blobs
from support.recording_fleet import (
    LOCAL_DP_KEYS,
    RecordingFleet,
    make_job,
    make_outer_loop,
    make_plan_and_weights,
    make_train_request,
    run_to_completion,
)
from support.testbed import run_command
from support.wait import wait_until

from edge_agent.policy import OwnerPolicy
from edge_agent.privacy.ledger import (
    EMPTY_SLOT,
    UNMASKED_HISTORY_LENGTH,
    charge_release,
    compute_total_epsilon,
    create_memory_ledger_store,
    require_not_unmasked,
)
from edge_agent.privacy.ledger_file import open_ledger
from mec_core.errors import MecflError
from mec_core.messages import (
    EvaluationReply,
    QueryResponse,
    Refusal,
    Update,
)
from mec_core.privacy.accounting import Charge, compute_epsilon
from mec_core.privacy.queries import ExampleCountQuery, MetricsQuery, SumQuery
from mec_core.reasons import Reason, ReasonCode
from mec_server.jobs.loop_factory import create_outer_loop
from mecfl.simulator.devices import create_simulated_device

BUDGET_REFUSAL = Refusal(Reason(ReasonCode.PRIVACY_BUDGET_EXHAUSTED))


def test_reported_epsilon_matches_dp_accounting_for_all_releases():
    fleet = RecordingFleet([make_blobs(n, row_count=2000) for n in range(3)])
    loop = make_outer_loop(fleet, epsilon=8, protection="sealed")
    final_report, plan = run_to_completion(loop)[-1], loop.checkpoint.plan
    noise_by_query = {r.question: r.noise for _, r, _ in fleet.exchanges if isinstance(r, SumQuery)}
    step = dp_accounting.PoissonSampledDpEvent(
        plan.sample_rate, dp_accounting.GaussianDpEvent(plan.noise_multiplier)
    )
    rdp_accountant, pld_accountant = (
        dp_accounting.rdp.RdpAccountant(),
        dp_accounting.pld.PLDAccountant(value_discretization_interval=0.01),
    )
    for accountant in (rdp_accountant, pld_accountant):
        accountant.compose(step, 3 * plan.step_count)
        for noise in noise_by_query.values():
            accountant.compose(dp_accounting.GaussianDpEvent(noise))
    assert final_report.epsilon == pytest.approx(rdp_accountant.get_epsilon(1e-5))
    assert pld_accountant.get_epsilon(1e-5) < final_report.epsilon
    assert 7.9 < final_report.epsilon <= 8
    assert final_report.meta["accuracy"] > 0.7
    assert not final_report.personal
    assert {update.example_count for update in fleet.get_replies(Update)} == {1}
    assert {scores.meta.examples for scores in fleet.get_replies(EvaluationReply)} == {0}


def test_exhausted_budget_ends_the_job_and_keeps_its_model():
    loop = make_outer_loop(
        fleet := RecordingFleet(3, OwnerPolicy(epsilon=4, unit="device")),
        **LOCAL_DP_KEYS,
        rounds=20,
    )
    *_, last_trained_report, final_report = run_to_completion(loop)
    assert final_report.final and final_report.round < 20
    assert "budget" in final_report.note
    assert final_report.digest == last_trained_report.digest
    assert 3.5 < final_report.epsilon <= 4
    assert all(device.personal_weights is not None for device in fleet.participants.values())


def test_job_continues_without_an_exhausted_device():
    fleet = RecordingFleet(4)
    fleet.participants["d3"] = create_simulated_device("d3", make_blobs(3), OwnerPolicy(epsilon=5))
    reports = run_to_completion(
        make_outer_loop(fleet, **LOCAL_DP_KEYS, protection="sealed", rounds=6)
    )
    assert [len(report.verdicts) for report in reports] == [4, 4, 3, 3, 3, 3]


def test_repeated_rounds_are_charged_again():
    loop = make_outer_loop(fleet := RecordingFleet(2), **LOCAL_DP_KEYS, rounds=4)
    first = loop.checkpoint
    loop.run_round(), loop.run_round()
    repeated = run_to_completion(create_outer_loop(first, fleet, secret_seed=2))
    assert [bool(report.verdicts) for report in repeated] == [True, True, False]
    assert 7.9 < repeated[-1].epsilon <= 8


def test_only_an_identical_release_is_not_charged():
    store = create_memory_ledger_store()
    device = create_simulated_device("d", make_blobs(0), ledger_store=store)
    request = make_train_request(*make_plan_and_weights(5.0, **LOCAL_DP_KEYS))
    original, repeated = device.handle_request(request), device.handle_request(request)
    assert np.array_equal(original.delta.data, repeated.delta.data)
    assert repeated.epsilon == original.epsilon == compute_epsilon([Charge(5)], 1e-5)
    restarted = create_simulated_device("d", make_blobs(0), ledger_store=store).handle_request(
        request
    )
    assert not np.array_equal(original.delta.data, restarted.delta.data)
    assert restarted.epsilon == compute_epsilon([Charge(5, count=2)], 1e-5)


def test_repeated_update_is_charged_under_central_dp():
    device = create_simulated_device("d", make_blobs(0))
    request = make_train_request(
        *make_plan_and_weights(5.0, **LOCAL_DP_KEYS | {"privacy": "central"})
    )
    assert device.handle_request(request).epsilon < device.handle_request(request).epsilon


def test_owner_budget_covers_all_jobs():
    device = create_simulated_device("d", make_blobs(0), OwnerPolicy(epsilon=8))
    replies = [
        device.handle_request(
            make_train_request(*make_plan_and_weights(**LOCAL_DP_KEYS, name=name))
        )
        for name in "abc"
    ]
    assert [reply == BUDGET_REFUSAL for reply in replies] == [False, False, True]


def test_jobs_of_a_study_share_one_budget():
    device = create_simulated_device("d", make_blobs(0))
    plans = (make_plan_and_weights(**LOCAL_DP_KEYS, name=name, study="search") for name in "abc")
    replies = [device.handle_request(make_train_request(*plan)) for plan in plans]
    assert [reply == BUDGET_REFUSAL for reply in replies] == [False, False, True]


def test_owner_budget_counts_only_local_noise():
    with create_memory_ledger_store()() as state:
        charge_release(state, make_job(**LOCAL_DP_KEYS), Charge(4), 0.5, OwnerPolicy())
        assert compute_total_epsilon(state.entries, OwnerPolicy()) == compute_epsilon(
            [Charge(2)], 1e-5
        )


def test_private_job_releases_nothing_without_noise():
    device, (plan, weights) = (
        create_simulated_device("d", make_blobs(0)),
        make_plan_and_weights(0, epsilon=8),
    )
    make_query = partial(SumQuery, job=plan.job, data=plan.data)
    assert (
        "too little noise" in device.handle_request(make_train_request(plan, weights)).reason.detail
    )
    assert (
        "too little noise"
        in device.handle_request(make_query(question=ExampleCountQuery())).reason.detail
    )
    assert (
        "unbounded sensitivity"
        in device.handle_request(make_query(question=MetricsQuery(), noise=9)).reason.detail
    )
    assert (
        device.handle_request(make_query(question=ExampleCountQuery(), noise=0.1)) == BUDGET_REFUSAL
    )
    assert isinstance(
        device.handle_request(make_query(question=ExampleCountQuery(), noise=9)), QueryResponse
    )
    assert isinstance(
        device.handle_request(make_train_request(plan, weights, round_number=0)), Refusal
    )


@pytest.mark.parametrize("text", ["{", '{"version": 99}', '{"version": 1, "entries": [{}]}'])
def test_device_with_unreadable_ledger_releases_nothing(tmp_path, text):
    (path := tmp_path / "ledger.json").write_text(text)
    device = create_simulated_device("d", make_blobs(0), ledger_store=partial(open_ledger, path))
    assert (
        "ledger cannot be read"
        in device.handle_request(
            make_train_request(*make_plan_and_weights(**LOCAL_DP_KEYS))
        ).reason.detail
    )


def test_ledger_of_version_1_keeps_its_most_recent_unmasked_updates(tmp_path):
    update_ids = [f"{index:016x}" for index in range(UNMASKED_HISTORY_LENGTH + 9)]
    (path := tmp_path / "ledger.json").write_text('{"version": 1, "entries": []}')
    slots = [f"{update_id}\n".encode() for update_id in update_ids[:1024]]
    wrapped_buffer = b"".join([*slots[1000:], EMPTY_SLOT, *slots[:1000]])
    path.with_suffix(".unmasked").write_bytes(wrapped_buffer)
    for batch in update_ids[1024:-1], update_ids[-1:]:
        with open_ledger(path) as state:
            for update_id in batch:
                state.append_slot(update_id)
    with open_ledger(path) as state:
        for update_id in update_ids[9::13]:
            with pytest.raises(MecflError, match="already unmasked"):
                require_not_unmasked(state, update_id)
        require_not_unmasked(state, update_ids[8])
    path.with_suffix(".unmasked").write_bytes(b"")
    with pytest.raises(MecflError, match="releases nothing"), open_ledger(path):
        pass


CHARGE_AND_KILL_SCRIPT = """
import itertools, os, sys
from functools import partial
from pathlib import Path
import dp_accounting, numpy
from edge_agent.privacy.enforcer import PrivacyEnforcer
from edge_agent.privacy.ledger_file import open_ledger
from mec_core.messages import TrainRequest
from mec_core.job.plan import Plan
from mec_core.tensors.weights import create_random_weights

plan = Plan.parse(sys.argv[2], "")
weights = create_random_weights(plan.layout, 0)
for attempt in range(25):
    read_fd, write_fd = os.pipe()
    if not (child_pid := os.fork()):
        enforcer = PrivacyEnforcer("d", ledger_store=partial(open_ledger, Path(sys.argv[1])))
        for round_number in itertools.count(1):
            request = TrainRequest(round_number, None)
            enforcer.release_update(request, plan, weights, lambda: (weights, 1))
            os.write(write_fd, b"!")
    os.close(write_fd)
    sent_count = len(os.read(read_fd, 1))
    # A different delay each time, so that the signal arrives at different points.
    numpy.sort(numpy.random.default_rng(attempt).random(20_000 * attempt))
    os.kill(child_pid, 9)
    os.waitpid(child_pid, 0)
    with open_ledger(Path(sys.argv[1])) as state:
        print(sent_count + len(os.read(read_fd, 10**6)), state.entries[0].count)
"""


def test_sigkill_never_makes_the_ledger_undercount(tmp_path):
    plan, _ = make_plan_and_weights(1e4, **LOCAL_DP_KEYS)
    command = [
        sys.executable,
        "-c",
        CHARGE_AND_KILL_SCRIPT,
        tmp_path / "ledger.json",
        plan.to_json(),
    ]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.split()
    sent_count, charged_count = np.array(lines, int).reshape(25, 2).T
    assert set(np.diff(charged_count, prepend=0) - sent_count) <= {0, 1}


@pytest.mark.system
def test_real_agents_stay_within_their_budgets_across_restarts(testbed, server):
    agents = [
        testbed.start_agent(server, f"d{n}", testbed.write_dataset(f"d{n}", make_blobs(n)))
        for n in range(3)
    ]
    for agent in agents:
        (agent.state / "policy.toml").write_text('epsilon = 4\nmin_protection = "sealed"')
    keys = {"name": "job", "model": "logistic", "rounds": 600, "protection": "sealed"}
    server.client.submit(keys | LOCAL_DP_KEYS)
    for index, process in enumerate([agents[0], server], 1):
        wait_until(lambda index=index: server.get_job("job")["round"] > 20 * index, 120)
        process.kill()
        process.start()
    wait_until(lambda: server.get_job("job")["state"] == "done", 120)
    reports = list(server.client.history("job"))
    assert reports[-1]["round"] < 600
    for agent in agents:
        with open_ledger(agent.state / "ledger.json") as state:
            assert state.entries[0].count >= sum(bool(report["verdicts"]) for report in reports)
            assert (
                compute_total_epsilon(state.entries, OwnerPolicy()) <= reports[-1]["epsilon"] <= 4
            )
    assert (
        "It has a budget of 4" in run_command("edge-agent", "ledger", "--state", agent.state).stdout
    )
