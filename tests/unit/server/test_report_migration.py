"""Version 1 round reports gain reason codes, and keep everything else."""

import json

import pytest

from mec_core.reasons import ReasonCode
from mec_server.monitoring.verdicts import explain_reason
from mec_server.rounds.report import REPORT_ADAPTER
from mec_server.storage.report_migration import add_reason_codes


def make_version_1_report(reason, accepted=False):
    outcome = {"accepted": accepted, "reason": reason, "share": 0.1, "signals": {"size": "NaN"}}
    return {"round": 3, "digest": "ab", "verdicts": {"pi": outcome}, "absent": {"é": reason}}


def migrate_report(report):
    return REPORT_ADAPTER.validate_json(add_reason_codes(json.dumps(report)))


@pytest.mark.parametrize(
    ("reason", "code"),
    [
        ("pulls harder the more it gets its way", ReasonCode.GRADIENT_ASCENT),
        ("changes nothing; claims 900 examples, counted as 30", ReasonCode.ZERO_UPDATE),
        ("wrong shape: 3 values for a model of 4", ReasonCode.WRONG_SHAPE),
        ("a tree's branches do not form a tree", ReasonCode.INVALID_TREE),
        ("went offline or missed the deadline", ReasonCode.NO_REPLY),
        ("its privacy budget is spent", ReasonCode.PRIVACY_BUDGET_EXHAUSTED),
        ("any text from a device", ReasonCode.OTHER),
    ],
)
def test_stored_message_gets_its_code(reason, code):
    report = migrate_report(make_version_1_report(reason))
    outcome = report.verdicts["pi"]
    assert (outcome.reason, outcome.code, outcome.in_group) == (reason, code, False)
    assert (report.absent, report.absent_codes) == ({"é": reason}, {"é": code})


def test_group_verdict_is_explained_as_one():
    report = migrate_report(make_version_1_report("its group: far larger than the other updates"))
    outcome = report.verdicts["pi"]
    explanation = explain_reason(outcome.code, outcome.in_group)
    assert explanation.startswith(ReasonCode.NORM_OUTLIER.explanation)
    assert "any member" in explanation


def test_migration_only_adds_keys_and_is_idempotent():
    original = make_version_1_report("claims 900 examples, counted as 30", accepted=True)
    migrated_json = add_reason_codes(json.dumps(original))
    assert add_reason_codes(migrated_json) == migrated_json
    assert json.loads(migrated_json) == original | {
        "verdicts": {"pi": original["verdicts"]["pi"] | {"code": None, "in_group": False}},
        "absent_codes": {"é": "other"},
    }


@pytest.mark.parametrize("text", ["", "[]", "3", '{"verdicts": {"pi": {}}}', '{"absent": 1}'])
def test_corrupt_report_raises_value_error(text):
    with pytest.raises(ValueError):
        add_reason_codes(text)
