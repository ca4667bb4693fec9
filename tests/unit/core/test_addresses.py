import pytest

from mec_core.errors import MecflError
from mec_core.network.addresses import format_address, parse_address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pi.lan", ("pi.lan", 7470)),
        ("127.0.0.1:9", ("127.0.0.1", 9)),
        (":80", ("", 80)),
        ("::1", ("::1", 7470)),
        ("[::1]:9", ("::1", 9)),
    ],
)
def test_address_parses_and_round_trips(text, expected):
    assert parse_address(text) == expected
    assert parse_address(format_address(*expected)) == expected


@pytest.mark.parametrize("text", ["pi.lan:", "pi.lan:http", "pi.lan:65535"])
def test_invalid_port_is_rejected(text):
    with pytest.raises(MecflError, match="HOST:PORT"):
        parse_address(text)
