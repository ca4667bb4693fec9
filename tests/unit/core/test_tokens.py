import pytest
from hypothesis import given
from hypothesis import strategies as st

from mec_core.errors import MecflError
from mec_core.pki.identity import Endpoint
from mec_core.wire.tokens import EnrolmentToken
from mec_server.federation.certificate_authority import create_root_identity

TOKEN = EnrolmentToken(
    create_root_identity().root, b"s" * 16, "device", "mec-1", (Endpoint("mec-1", "::1", 7470),)
)
TEXT = TOKEN.encode()


def test_line_wrapped_token_decodes():
    assert EnrolmentToken.decode(f"  {TEXT[:80]}\r\n{TEXT[80:]}\n", "device") == TOKEN


@given(st.integers(0, len(TEXT) - 2), st.booleans())
def test_truncated_or_mistyped_token_is_rejected(index, is_truncated):
    wrong_character = "B" if TEXT[index] == "A" else "A"
    suffix = "" if is_truncated else wrong_character + TEXT[index + 1 :]
    with pytest.raises(MecflError, match="truncated or mistyped"):
        EnrolmentToken.decode(TEXT[:index] + suffix, "device")


def test_token_for_another_role_names_its_command():
    with pytest.raises(MecflError, match="edge-agent join"):
        EnrolmentToken.decode(TEXT, "operator")
