import socket
from dataclasses import replace

import pytest

from mec_core.pki.identity import Identity
from mec_core.wire.transport import is_reachable


@pytest.mark.parametrize("addresses", [["127.0.0.1"], ["::1", "127.0.0.1"]])
def test_host_name_is_resolved_by_the_c_library(server, monkeypatch, addresses):
    """libnss-mdns answers `.local` names there, and gRPC's own resolver does not consult it."""

    def resolve_name(host, port, **_):
        assert host == "gateway.local"
        return [(0, 0, 0, "", (address, port)) for address in addresses]

    identity = Identity.load(server.state / "operator.json")
    monkeypatch.setattr(socket, "getaddrinfo", resolve_name)
    assert is_reachable(replace(server.endpoint, host="gateway.local"), identity)
