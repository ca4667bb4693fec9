"""A job with a backbone, from the operator's file to predictions on raw photos."""

import json
import re
import shutil
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import onnxruntime
import pytest
from support.backbones import COLOURS, write_backbone, write_colour_images
from support.testbed import DaemonProcess, run_command
from support.wait import wait_until

import mecfl

pytestmark = pytest.mark.system


@pytest.fixture
def job_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_backbone(tmp_path / "tiny.onnx")
    (path := tmp_path / "job.toml").write_text('name = "job"\nbackbone = "tiny.onnx"\nrounds = 8\n')
    return path


def run_job(server, job_file, name, **keys):
    server.client.submit(job_file, name=name, **keys)
    wait_until(lambda: server.get_job(name)["state"] in ("done", "failed"), 120)
    assert server.get_job(name)["state"] == "done", server.get_job(name)
    return list(server.client.history(name))


def read_file_versions(agent):
    paths = (agent.state / "backbones").iterdir()
    return {path.name: (path.stat().st_ino, path.stat().st_size) for path in paths}


def test_real_agents_train_serve_and_export_with_a_backbone(
    testbed, server, job_file, tmp_path, monkeypatch
):
    peer = testbed.start_peer(server)  # it has a device, and must fetch the backbone for it
    agents = [
        testbed.start_agent(host, f"d{seed}", write_colour_images(tmp_path / f"images{seed}", seed))
        for seed, host in enumerate([server, peer])
    ]
    assert run_job(server, job_file, "first")[-1]["meta"]["accuracy"] == 1
    wait_until(lambda: all((agent.state / "backbones").exists() for agent in agents), 60)
    photos = write_colour_images(tmp_path / "photos", seed=9, count_per_class=2)

    def predict_colour():
        arguments = photos / "green", "--json", "--state", agents[0].state
        return run_command("edge-agent", "predict", *arguments, check=False).stdout

    assert json.loads(wait_until(predict_colour, 60))["predictions"] == ["green"] * 2

    serve = DaemonProcess(agents[0].state, ["edge-agent", "serve", "--listen", "127.0.0.1:0"])
    serve.log_path = tmp_path / "serve.log"
    testbed.start_daemon(serve)
    url = wait_until(lambda: re.search(r"http\S+", serve.log_path.read_text()))[0]
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("POST", "/predict", (photos / "blue/0.png").read_bytes())
        assert json.load(connection.getresponse())["predictions"] == ["blue"]

    file_versions = read_file_versions(agents[0])
    agents[0].kill()
    agents[0].start()
    wait_until(lambda: "d0" in server.get_online_devices())
    with monkeypatch.context() as patch:
        patch.setattr(server.client, "upload_file", lambda path: pytest.fail("uploaded again"))
        run_job(server, job_file, "second", seed=1)
    assert read_file_versions(agents[0]) == file_versions

    server.run_mecfl("backup", backup_path := tmp_path / "backup.tar")
    for host in (peer, server):
        host.kill()
    shutil.rmtree(server.state)  # so the exports below have only the backup's backbone
    server.run_mecfl("restore", backup_path)
    server.start()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other-operator"))
    server.client.export("first", tmp_path / "model.onnx")
    server.client.export("first", tmp_path / "model.safetensors")
    pixels = np.broadcast_to(np.array([*COLOURS.values()], "f4")[..., None, None], (3, 3, 16, 16))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(["prediction"], {"x": pixels.copy()})[0].tolist() == list(COLOURS)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "no-server"))
    result = run_command(
        "mecfl", "evaluate", tmp_path / "model.safetensors", "--data", photos, "--json"
    )
    assert json.loads(result.stdout)["metrics"]["accuracy"] == 1


def test_the_demo_gives_its_agents_the_images(job_file, tmp_path):
    images = write_colour_images(tmp_path / "images", seed=0)
    options = "--devices", "2", "--attack", "none", "--partition", "iid", "--json"
    result = run_command("mecfl", "demo", job_file, "--data", images, *options)
    assert json.loads(result.stdout)["metrics"]["accuracy"] == 1


@pytest.mark.parametrize(
    "keys",
    [
        {"protection": "sealed"},
        {"epsilon": 200, "epochs": 10},
        {"epsilon": 900, "privacy": "central"},
    ],
)
def test_protected_simulation_trains_a_head(job_file, tmp_path, keys):
    images = write_colour_images(tmp_path / "images", seed=0, count_per_class=100)
    assert mecfl.simulate(job_file=job_file, data=images, devices=3, **keys).accuracy > 0.9
