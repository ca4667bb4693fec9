"""The advice of `mecfl explain` for each state of a device."""

import pytest

from mec_server.monitoring.explanation import explain_device

OFFLINE_DEVICE = {
    "name": "pi",
    "cluster": "default",
    "state": "offline",
    "readmitted": False,
    "job": None,
    "left_at": None,
    "reason": "",
    "exclusion": "",
    "skipped_count": 0,
}


def get_advice(**fields):
    device = OFFLINE_DEVICE | fields
    findings = explain_device(device | {"condition": device["state"]}, None, None, None, None)
    return " ".join(f"{finding['text']} {finding['detail']}" for finding in findings)


@pytest.mark.parametrize(
    ("fields", "expected", "unexpected"),
    [
        ({}, "never been started", "revoked"),
        ({"left_at": 1.0}, "power and network", "never been started"),
        ({"state": "revoked"}, "new token", "mecfl submit"),
        ({"state": "expired"}, "`mecfl readmit pi`", "is readmitted"),
        ({"state": "expired", "readmitted": True}, "is readmitted", "mecfl readmit"),
        ({"state": "resting", "resting": "invalid policy"}, "`mecfl doctor pi`", "limit"),
        ({"state": "idle", "skipped_count": 1200}, "skipped by the device: 1,200", "offline"),
    ],
)
def test_advice_fits_the_state(fields, expected, unexpected):
    advice = get_advice(**fields)
    assert expected in advice and unexpected not in advice
