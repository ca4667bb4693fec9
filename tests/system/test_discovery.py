import pytest
from support.datasets import make_blobs
from support.namespaces import run_process
from support.wait import wait_until

pytestmark = pytest.mark.system


def test_agents_in_their_own_namespaces_find_the_server_by_mdns_alone(network):
    host = network.add_host("server")
    server = network.start_server(host)
    token = server.client.token(uses=3)
    host.set_address(200)  # so the token's only address leads nowhere
    wait_until(lambda: "10.77.0.200" in run_process(*host.prefix, "ss", "-uan"))
    for n in range(3):
        network.start_agent(network.add_host(f"pi{n}"), token, make_blobs(n))
    wait_until(lambda: len(server.get_online_devices()) == 3)
    last = server.run_job("job", rounds=5)[-1]
    assert list(last["verdicts"]) == ["pi0", "pi1", "pi2"]
    assert last["meta"]["accuracy"] > 0.9


def test_the_tokens_address_serves_where_multicast_is_blocked(network):
    server, host = network.start_server(network.add_host("server")), network.add_host("pi")
    network.run_ip(
        "link", "set", f"port{host.number}", "type", "bridge_slave", "mcast_flood", "off"
    )
    host.run_ip("route", "add", "blackhole", "224.0.0.0/4")
    network.start_agent(host, server.client.token(), make_blobs(0))
    wait_until(lambda: server.get_online_devices() == {"pi"})
