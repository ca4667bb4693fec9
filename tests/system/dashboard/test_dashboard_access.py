"""Logging in to the dashboard: on the server, from another host, and in the demo."""

import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from support.browser import get_login_url
from support.namespaces import run_process
from support.testbed import BIN_DIRECTORY

pytestmark = pytest.mark.system


def test_link_logs_in_and_the_login_persists_without_a_cookie(server, page):
    page.goto(server.dashboard)
    expect(page.locator("main")).to_contain_text("Not logged in")
    page.goto(get_login_url(server))
    expect(page).to_have_url(server.dashboard)
    page.reload()
    expect(page.locator("main")).to_contain_text("No devices yet")
    assert page.context.cookies() == []


REMOTE_CLIENT_SCRIPT = """
import base64, http.client, json, ssl, sys
host, access, pem = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]

def fetch_status(tls, **headers):
    connection = http.client.HTTPConnection(host, 7480)
    if tls:
        context = ssl.create_default_context(cafile=pem)
        connection = http.client.HTTPSConnection(host, 7480, context=context)
    try:
        connection.request("GET", "/metrics", headers=headers)
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None

credentials = base64.b64encode(f"{access.get('user')}:{access.get('password')}".encode()).decode()
login = {"Authorization": f"Basic {credentials}"}
print(json.dumps([fetch_status(False, **login), fetch_status(True), fetch_status(True, **login)]))
"""


def test_remote_access_requires_the_option_tls_and_a_login(network):
    private, public, laptop = map(network.add_host, ("private", "public", "laptop"))
    public_server, private_server = (
        network.start_server(public, "--dashboard", "0.0.0.0"),
        network.start_server(private),
    )
    assert (private_server.dashboard, public_server.dashboard) == (
        "http://127.0.0.1:7480/",
        "https://10.77.0.2:7480/",
    )

    def fetch_statuses(host, server):
        access, pem = json.dumps(server.client.dashboard()), public_server.state / "dashboard.pem"
        address = f"10.77.0.{host.number}"
        return json.loads(
            run_process(
                *laptop.prefix, sys.executable, "-c", REMOTE_CLIENT_SCRIPT, address, access, pem
            )
        )

    assert fetch_statuses(private, private_server) == [None, None, None]
    assert fetch_statuses(public, public_server) == [None, 401, 200]


def test_demo_keeps_running_with_stay(page):
    command = [
        BIN_DIRECTORY / "mecfl",
        "demo",
        "--stay",
        "--devices",
        "2",
        "--attackers",
        "0",
        "--rounds",
        "2",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as demo:
        try:
            url = next(line for line in demo.stderr if "http://" in line).split()[-1]
            assert any("Ctrl-C" in line for line in demo.stderr)
            page.goto(url)
            expect(page.locator(".metrics")).to_contain_text("round 2 of 2")
        finally:
            demo.terminate()
        assert demo.wait() == 0
