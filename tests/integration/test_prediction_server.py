"""The HTTP behaviour of `edge-agent serve`: many clients, large bodies, host names and shutdown."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from support.factories import make_fleet, make_job, make_table_dataset, train_job

from edge_agent.inference.app import MAX_BODY_BYTES
from edge_agent.inference.predictor import Predictor
from edge_agent.inference.server import PredictionServer
from mec_core.errors import ConfigError
from mec_core.export.serialisation import save_model


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    fleet = make_fleet(make_table_dataset(directory, "heat,y\n" + "10,cold\n30,hot\n" * 40).train)
    checkpoint = train_job(make_job(model="logistic", epochs=5), fleet)
    save_model(directory / "model", checkpoint.plan, checkpoint.weights)
    return Predictor(directory / "model")


@pytest.fixture(scope="module")
def server(predictor):
    with PredictionServer(lambda: predictor, "127.0.0.1:0") as server:
        yield server


def open_connection(server):
    return closing(HTTPConnection(urlsplit(server.url).netloc, timeout=30))


def send_body(connection, body, **headers):
    connection.request("POST", "/predict", body, {"Content-Type": "application/json", **headers})
    response = connection.getresponse()
    return response.status, json.load(response)


def test_100_keep_alive_clients_are_served_and_do_not_block_shutdown(predictor):
    def predict_label(index):
        _, response = send_body(connections[index], json.dumps({"heat": 10 + index % 2 * 20}))
        return response["predictions"][0]

    with ExitStack() as stack, PredictionServer(lambda: predictor, "127.0.0.1:0") as server:
        connections = [stack.enter_context(open_connection(server)) for _ in range(100)]
        with ThreadPoolExecutor(100) as pool:
            assert list(pool.map(predict_label, range(100))) == ["cold", "hot"] * 50
            sockets = [connection.sock for connection in connections]
            assert list(pool.map(predict_label, range(100))) == ["cold", "hot"] * 50
        assert sockets == [connection.sock for connection in connections] and all(sockets)


@pytest.mark.parametrize("connection_header", ["keep-alive", "close"])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_client_that_sends_an_oversized_body_reads_status_413(
    server, connection_header, is_chunked
):
    body = b" " * (2 * MAX_BODY_BYTES)
    with open_connection(server) as connection:
        status, response = send_body(
            connection, iter([body]) if is_chunked else body, Connection=connection_header
        )
    assert status == 413 and "16 MiB" in response["error"]


def test_stalled_upload_does_not_delay_other_clients(server):
    with open_connection(server) as stalled, open_connection(server) as connection:
        stalled.request("POST", "/predict", b"[", {"Content-Length": "100"})
        assert send_body(connection, iter([b'{"heat":', b" 30}"]))[1]["predictions"] == ["hot"]


def test_mdns_name_is_an_allowed_host(server):
    name = socket.gethostname().partition(".")[0]
    with open_connection(server) as connection:
        assert send_body(connection, '{"heat": 1}', Host=f"{name.upper()}.local:7490")[0] == 200
        assert send_body(connection, '{"heat": 1}', Host=f"{name}.local.evil.test")[0] == 403
        assert send_body(connection, '{"heat": 1}', Host=f"not-{name}.local")[0] == 403


def test_unusable_listen_address_names_the_option(server, predictor):
    for listen in urlsplit(server.url).netloc, "127.0.0.1:port":
        with pytest.raises(ConfigError, match="--listen"):
            PredictionServer(lambda: predictor, listen)
