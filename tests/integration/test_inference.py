import csv
import http.client
import json
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
from support.factories import (
    EXAMPLES_DIRECTORY,
    install_example_plugins,
    make_fleet,
    make_job,
    make_table_dataset,
    train_job,
)
from support.testbed import get_error_line, run_command

from edge_agent.inference.predictor import Predictor, ReloadingPredictor
from edge_agent.inference.server import PredictionServer
from edge_agent.onnx_session import create_inference_session
from edge_agent.state_directory import AgentStateDirectory
from mec_core.export.serialisation import load_model, save_model
from mec_core.toml_file import read_toml
from mecfl.simulator.run import run_scenario
from mecfl.simulator.scenario import Scenario

LOG_TEXT = "heat,door,y\n" + "10,open,=cold()\n30,shut,007\n,shut,007\n" * 30


def make_example_data(example_name, path):
    script = EXAMPLES_DIRECTORY / example_name / "make_data.py"
    subprocess.run([sys.executable, script, path], check=True)
    return path


def train_personal_model(state_path, **job_keys):
    """Save a model where an agent would, and return its digest."""
    fleet = make_fleet(make_table_dataset(state_path, LOG_TEXT).train)
    checkpoint = train_job(make_job(model="logistic", epochs=5, **job_keys), fleet)
    model_path = AgentStateDirectory(state_path).personal_model_path
    save_model(model_path, checkpoint.plan, checkpoint.weights)
    return checkpoint.weights.digest


@pytest.fixture
def send_request(tmp_path):
    """POST a body to /predict, or GET /model. Returns the status and the parsed response."""

    def send_request(body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", urlsplit(server.url).port)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(*(("POST", "/predict") if body else ("GET", "/model")), body, headers)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    model_path = AgentStateDirectory(tmp_path).personal_model_path
    with PredictionServer(ReloadingPredictor(model_path).get_predictor, "127.0.0.1:0") as server:
        yield send_request


def test_predict_needs_no_torch_no_server_and_no_label(tmp_path, monkeypatch):
    (path := tmp_path / "new.csv").write_text("Export\nDOOR;Heat\nopen;9,5\najar;31\nshut;\n")
    command = ["edge-agent", "predict", path, "--state", tmp_path]
    assert "no model" in get_error_line(run_command(*command, check=False))
    train_personal_model(tmp_path)
    (tmp_path / "torch.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    result = run_command(*command)
    predictions = [row["prediction"] for row in csv.DictReader(result.stdout.splitlines())]
    assert predictions == ["'=cold()", "007", "007"]
    assert "no category 'ajar'" in result.stderr


def test_a_stale_or_truncated_graph_cache_is_rebuilt(tmp_path):
    state_directory = AgentStateDirectory(tmp_path)
    model_path, cache_path = state_directory.personal_model_path, state_directory.graph_cache_path
    dataset = make_table_dataset(tmp_path, LOG_TEXT).train
    for seed, truncated_length in [(1, None), (2, None), (2, 100), (2, None)]:
        train_personal_model(tmp_path, seed=seed)
        ((_, actual),) = Predictor(model_path, cache_path).predict_batches(dataset)
        ((_, expected),) = Predictor(model_path).predict_batches(dataset)
        assert (actual == expected).all()
        cache_path.write_bytes(cache_path.read_bytes()[:truncated_length])


def test_the_server_predicts_json_and_csv_with_the_newest_model(tmp_path, send_request):
    assert send_request()[0] == 503
    for seed in (1, 2):
        digest = train_personal_model(tmp_path, seed=seed)
        body = json.dumps([{"Heat": 9.125, "door": "open"}, {"heat": None, "door": "shut"}])
        _, response = send_request(body, Content_Type="application/json")
        assert (response["predictions"], response["model_digest"]) == (["=cold()", "007"], digest)
        assert send_request("door,heat\nopen,9.125\nshut,\n") == (200, response)


def test_the_server_refuses_web_pages_and_invalid_bodies(tmp_path, send_request):
    train_personal_model(tmp_path)
    assert send_request(Host="localhost:1")[0] == 200
    assert send_request(Host="rebound.example")[0] == 403
    assert send_request(Origin="http://page.example")[0] == 403
    assert send_request("x", Content_Length=str(1 << 30))[0] == 413
    assert "the body, line 3" in send_request("door,heat\nopen,1\nopen,hot\n")[1]["error"]
    for body in ("[" * 100_000, "[1]", '{"heat": 1}', '{"heat": [], "door": 1}', b"\xff"):
        assert send_request(body, Content_Type="application/json")[0] == 400


def test_the_sensor_example_trains_exports_and_predicts(testbed, server):
    log_path = make_example_data("sensor-table", testbed.directory / "pumps.csv")
    agent = testbed.start_agent(
        server, "pump", log_path, "--label", "State", "--categorical", "mode"
    )
    report = server.run_job(**read_toml(EXAMPLES_DIRECTORY / "sensor-table/job.toml"))[-1]
    assert report["meta"]["accuracy"] > 0.95 and report["meta"]["roc_auc"] > 0.98

    for name in ("model.onnx", "model.safetensors"):
        server.run_mecfl("export", "pumps", testbed.directory / name)
    assert load_model(testbed.directory / "model.safetensors").weights.digest == report["digest"]
    session = create_inference_session((testbed.directory / "model.onnx").read_bytes())
    columns = session.get_modelmeta().custom_metadata_map["numeric_columns"]
    assert json.loads(columns) == ["temperature", "vibration"]
    feed = {"x": np.float32([[np.nan, 2], [60, 2]]), "categories": [["normal"], ["idle"]]}
    assert session.run(["prediction"], feed)[0].tolist() == ["healthy", "worn"]

    server.kill()
    result = run_command("edge-agent", "predict", log_path, "--json", "--state", agent.state)
    labels = [row["state"] for row in csv.DictReader(log_path.read_text().splitlines())]
    assert np.mean(np.array(json.loads(result.stdout)["predictions"]) == labels) > 0.95


def test_the_image_example_learns(tmp_path):
    directory = make_example_data("image-folder", tmp_path / "shapes")
    job_file = EXAMPLES_DIRECTORY / "image-folder/job.toml"
    assert run_scenario(Scenario(data=directory, devices=3, job_file=job_file)).accuracy > 0.9


@pytest.mark.system
def test_the_custom_model_trains_over_grpc_and_predicts_once_uninstalled(testbed, monkeypatch):
    directory = make_example_data("image-folder", testbed.directory / "shapes")
    with monkeypatch.context() as plugin_context:
        server = testbed.start_server()
        install_example_plugins(plugin_context, testbed.directory)
        agent = testbed.start_agent(server, "camera", directory)
        server.run_job(**read_toml(EXAMPLES_DIRECTORY / "custom-model/job.toml") | {"rounds": 4})
    result = run_command(
        "edge-agent", "predict", directory / "disc", "--json", "--state", agent.state
    )
    assert json.loads(result.stdout)["predictions"].count("disc") > 180
