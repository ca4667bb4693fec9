import pytest

from mec_core.job.config import Job
from mec_server.rounds.straggler_policy import StragglerPolicy


def test_a_lagging_device_gets_fewer_steps_until_it_speeds_up():
    policy = StragglerPolicy(Job(name="j"))

    def run_rounds(slowdown, round_count):
        """Return the slow device's step fraction after each round."""
        step_fractions = []
        for _ in range(round_count):
            slow_duration = 10 * slowdown * policy.get_step_fraction("slow")
            policy.record_durations({"a": 10, "b": 11, "slow": slow_duration})
            step_fractions.append(policy.get_step_fraction("slow"))
        return step_fractions

    assert run_rounds(5, 2) + run_rounds(2, 9) == [1] * 11  # too brief, then too small a lag
    assert run_rounds(5, 6)[-1] == pytest.approx(0.2, rel=0.15)
    assert policy.get_step_fraction("a") == policy.get_step_fraction("b") == 1
    assert run_rounds(1, 6)[-1] == 1


def test_a_lagging_device_runs_all_steps_in_an_asynchronous_job():
    policy = StragglerPolicy(Job(name="j", schedule="async"))
    for _ in range(10):
        policy.record_durations({"a": 3, "b": 3, "slow": 300})
    assert policy.get_step_fraction("slow") == 1
    assert policy.compute_timeout(["a", "b", "slow"]) == 30  # for evaluations


def test_the_timeout_follows_the_median_duration_except_in_a_devices_first_round():
    policy = StragglerPolicy(Job(name="j"))
    policy.record_durations({"a": 3, "b": 3, "slow": 29})
    assert policy.compute_timeout(["a", "b", "slow"]) == 30
    assert policy.compute_timeout(["a", "b", "new"]) == 600
    policy.record_durations({"a": 3, "b": 3})  # "new" refused, and must not extend later rounds
    assert policy.compute_timeout(["a", "b", "new"]) == 30


def test_the_timeout_grows_with_the_transfer_size_up_to_the_deadline():
    policy = StragglerPolicy(Job(name="j"))
    policy.record_durations({"a": 3})
    assert [policy.compute_timeout(["a"], ratio) for ratio in (1, 4, 100)] == [30, 120, 600]
