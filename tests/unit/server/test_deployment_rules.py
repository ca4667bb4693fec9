"""The quality check, and the state that the deployment events produce."""

import pytest

from mec_core.data.schema import Schema
from mec_core.deployment import ModelCheckReply, ModelVersion
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.tasks.metric_counts import MetricCounts
from mec_server.deployment.quality_check import evaluate_replies
from mec_server.deployment.versions import FinishedJob
from mec_server.federation.deployment_log import MAX_DEPLOYMENT_COUNT, DeploymentLog
from mec_server.storage.deployment_events import (
    Candidate,
    CandidateModel,
    DeploymentDecided,
    DeploymentReverted,
)

SCHEMA = Schema(shape=(1,), classes=("empty", "occupied"), mean=(0,), scale=(1,))
PLAN = Plan(job=Job(name="j", model="logistic"), data=SCHEMA)


def make_counts(correct_negatives, correct_positives):
    """Return the counts for 150 negative and 50 positive examples."""
    predicted_negatives = correct_negatives + 50 - correct_positives
    classes = [
        (150, predicted_negatives, correct_negatives),
        (50, 200 - predicted_negatives, correct_positives),
    ]
    correct = correct_negatives + correct_positives
    return MetricCounts(examples=200, correct=correct, loss=1, classes=classes)


GOOD, BETTER, CONSTANT = make_counts(140, 45), make_counts(145, 48), make_counts(150, 0)


@pytest.mark.parametrize(
    ("reply_fields", "expected_pass", "expected_detail"),
    [
        ({"candidate": GOOD}, True, "beats a constant"),
        ({"candidate": CONSTANT}, False, "does not beat a constant"),
        ({"candidate": make_counts(150, 1)}, False, "does not beat a constant"),
        ({"candidate": GOOD, "deployed": GOOD}, True, "no worse than"),
        ({"candidate": GOOD, "deployed": BETTER}, False, "is worse than"),
        ({"candidate": BETTER, "deployed": GOOD, "recent": CONSTANT}, False, "on the new data"),
        ({}, False, "cannot be checked"),
    ],
)
def test_a_candidate_must_beat_a_constant_and_match_the_deployed_model(
    reply_fields, expected_pass, expected_detail
):
    result = evaluate_replies(PLAN, [ModelCheckReply(**reply_fields)] * 2)
    assert result.passed == expected_pass
    assert expected_detail in result.detail


def test_the_models_are_compared_only_on_devices_that_scored_both():
    replies = [ModelCheckReply(candidate=BETTER), ModelCheckReply(candidate=GOOD, deployed=GOOD)]
    assert not evaluate_replies(PLAN, replies, must_improve=True).passed


def make_decision_event(number, is_deployed=True):
    version = ModelVersion(model_id="j", round=number, digest="")
    models = (CandidateModel(version=version, file=f"file{number}"),)
    return DeploymentDecided(
        id=str(number),
        candidate=Candidate(job="j", cluster="c", models=models),
        is_deployed=is_deployed,
        detail="",
        trigger="automatic",
    )


def test_the_log_keeps_a_bounded_history_and_ignores_repeated_events():
    log = DeploymentLog()
    for number in range(200):
        log = log.apply(make_decision_event(number, is_deployed=number < 199), time=0)
    assert log.apply(make_decision_event(199), time=0) is log
    assert len(log.list_files()) == MAX_DEPLOYMENT_COUNT

    for reversion_id in ("first", "concurrent"):
        log = log.apply(
            DeploymentReverted(id=reversion_id, cluster="c", withdrawn_id="198"), time=0
        )
    assert (log.get_current("c").id, str(log.get_current("c").candidate)) == (
        "first",
        "j round 197",
    )


def test_a_model_is_decided_on_once_more_after_another_server_decided_on_its_own():
    version = ModelVersion(model_id="j", round=1, digest="0" * 32)
    candidate = Candidate(job="j", cluster="default", models=(CandidateModel(version=version),))
    finished, log = FinishedJob("local", candidate, 1.0), DeploymentLog()

    def apply_decision(log, decision_id):
        fields = {"is_deployed": True, "detail": "", "trigger": "automatic"}
        return log.apply(DeploymentDecided(id=decision_id, candidate=candidate, **fields), 0)

    for remote_id in "first remote", "second remote":
        assert finished.find_decision(log) is None
        log = apply_decision(log, finished.create_decision_id(log))
        assert finished.find_decision(log) is log.get_current("default")
        log = apply_decision(log, remote_id)
