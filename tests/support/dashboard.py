"""A fleet with an attacker and hostile text, and HTTP and browser clients for the dashboard."""

import json
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

from mec_core.messages import Refusal, Update
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.compression import encode_vector
from support.datasets import make_blobs

SCRIPT_NAME = "<script>window.hacked=1</script>"
FORMULA_NAME = "=cmd()"
HOSTILE_REFUSAL_TEXT = "</script><img src=x onerror='window.hacked=1'> [bold]@SUM(1);=2+2"


def flip_update_sign(request, reply):
    if isinstance(reply, Update):
        return replace(reply, delta=encode_vector(-reply.delta.decode(), reply.delta.encoding))
    return reply


def replace_update_with_refusal(request, reply):
    return (
        Refusal(Reason(ReasonCode.OTHER, HOSTILE_REFUSAL_TEXT))
        if isinstance(reply, Update)
        else reply
    )


def start_mixed_fleet(testbed, server):
    """Start five honest devices and two with hostile names: one attacks, and one refuses."""
    testbed.start_devices(server, 5)
    testbed.start_device(server, SCRIPT_NAME, make_blobs(5), tamper=flip_update_sign)
    testbed.start_device(server, FORMULA_NAME, make_blobs(6), tamper=replace_update_with_refusal)


def fetch_page(url, path, method="GET", **headers):
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def get_login_headers(server):
    return {"Authorization": f"Bearer {server.client.dashboard()['password']}"}


def fetch_view(server, path):
    status, body = fetch_page(server.dashboard, f"/api/{path}", **get_login_headers(server))
    assert status == 200, body
    return json.loads(body)


@contextmanager
def launch_chromium():
    """Launch the system's Chromium, with every host except 127.0.0.1 blocked."""
    from playwright.sync_api import sync_playwright

    flags = [
        "--disable-background-networking",
        "--disable-gpu",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    path = shutil.which("chromium")
    assert path, "install Debian's chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)
