"""The dashboard's TLS login and port selection."""

import base64
import ssl
from contextlib import closing
from http.client import HTTPSConnection
from urllib.parse import urlsplit

from support.dashboard import (
    fetch_page,
)
from support.testbed import get_error_line, run_command

import mecfl
from mec_server.dashboard.tls import DashboardTls


def test_operator_can_log_in_over_tls_until_revoked(testbed, tmp_path):
    pem = DashboardTls.ensure_self_signed(tmp_path / "own.pem", "board.test").chain_path
    server = testbed.start_server("server", "--dashboard-certificate", pem)
    laptop = tmp_path / "laptop"
    run_command("mecfl", "login", server.client.token("operator"), "--state", laptop)
    access = mecfl.Client(laptop).dashboard()

    def fetch_status(path, user=None, password="", host="board.test"):
        login = base64.b64encode(f"{user}:{password}".encode()).decode()
        headers = {"Host": host} | ({"Authorization": f"Basic {login}"} if user else {})
        context = ssl.create_default_context(cafile=pem)
        with closing(
            HTTPSConnection(urlsplit(access["url"]).netloc, context=context)
        ) as connection:
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status

    user, password = access["user"], access["password"]
    assert [fetch_status(path) for path in ("/metrics", "/api/overview")] == [401, 401]
    assert fetch_status("/healthz") == 200
    assert fetch_status("/api/overview", user, password) == 200
    assert fetch_status("/api/overview", user, password, host="evil.test") == 400
    assert (
        fetch_status("/api/overview", user, "é")
        == fetch_status("/api/overview", f"operator@{server.name}", password)
        == 401
    )
    server.client.steer_device(user, "revoke")
    assert fetch_status("/api/overview", user, password) == 401


def test_dashboard_port_persists_and_a_port_in_use_is_an_error(server, tmp_path):
    url = server.dashboard
    assert fetch_page(url, "/")[0] == 200
    server.process.terminate()
    assert server.process.wait() == 0 and server.start().dashboard == url
    second = ["mec-server", "run", "--state", tmp_path / "second", "--listen", "127.0.0.1:0"]
    result = run_command(*second, "--dashboard", urlsplit(url).port, check=False)
    assert "choose another with --dashboard" in get_error_line(result)
