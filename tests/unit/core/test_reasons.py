"""Reason codes: formatting, parsing and coverage by explanations."""

import pickle
import re
from importlib.resources import files
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from mec_core.errors import MecflError
from mec_core.messages import Refusal
from mec_core.reasons import Reason, ReasonCode, ReasonError


def test_every_code_has_a_distinct_value_and_message():
    codes = ReasonCode.__members__
    assert all(code.value == name.lower() for name, code in codes.items())
    assert len({code.message for code in codes.values()}) == len(codes)
    assert [code for code in ReasonCode if not code.message] == [ReasonCode.OTHER]


def test_every_code_that_a_defence_uses_has_an_explanation():
    sources = [path.read_text() for path in Path(files("mec_server.defence")).rglob("*.py")]
    names = set(re.findall(r"ReasonCode\.([A-Z_]+)", "".join(sources)))
    names.discard("OTHER")  # a user's own defence gives its reason as text
    assert {"NORM_OUTLIER", "VAE_OUTLIER", "BACKDOOR_TRIGGER"} <= names
    assert [name for name in names if not ReasonCode[name].explanation] == []


def test_text_is_the_message_followed_by_the_detail():
    assert str(Reason(ReasonCode.WRONG_SHAPE)) == "wrong shape"
    assert str(Reason(ReasonCode.WRONG_SHAPE, "3 values")) == "wrong shape: 3 values"
    assert str(Reason(ReasonCode.OTHER, "disk full")) == "disk full"


@given(st.sampled_from(ReasonCode), st.text())
def test_reason_survives_the_wire(code, detail):
    assert Reason.from_wire(code.value, detail) == Reason(code, detail)


def test_unknown_code_is_kept_in_the_detail():
    assert Reason.from_wire("later_code", "x") == Reason(ReasonCode.OTHER, "later_code: x")
    assert Reason.from_wire("", "x") == Reason(ReasonCode.OTHER, "x")


def test_error_carries_its_reason_across_processes():
    error = pickle.loads(pickle.dumps(ReasonError(ReasonCode.OWNER_POLICY, "x")))
    assert Reason.from_error(error) == Reason(ReasonCode.OWNER_POLICY, "x")
    assert str(error) == str(error.reason)
    default = ReasonCode.MALFORMED_REPLY
    assert Reason.from_error(MecflError("x"), default) == Reason(default, "x")


def test_retry_depends_on_the_code_and_not_on_the_text():
    assert Refusal(Reason(ReasonCode.MODEL_MISSING, "any detail")).is_retryable
    assert not Refusal(Reason(ReasonCode.OTHER, ReasonCode.MODEL_MISSING.message)).is_retryable
