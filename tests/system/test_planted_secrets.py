"""Values that are unique to one board's data appear nowhere else, whatever job runs."""

import json
import struct

import numpy as np
import pytest
from support.testbed import run_command
from support.threaded_agent import start_threaded_agent
from support.wait import wait_until

from edge_agent.state_directory import AgentStateDirectory
from edge_agent.worker.device import Device
from mec_core.wire.codec import encode_reply

pytestmark = pytest.mark.system

SECRET_NUMBERS = {"outlier": 98765.4375, "inlier": 0.4140625, "dropped": 31415.9375}
SECRET_TEXTS = [
    "SecretOccupant",  # frequent, in a text column without consent
    "SecretNote",  # free text
    "SecretRoom",  # in four rows of a column with consent
    "777777",  # a label in four rows
    "SecretCell",  # a damaged cell of a numeric column
]
DECLARED_SCHEMA = {
    "shape": [1],
    "classes": ["0", "1"],
    "mean": [0],
    "scale": [1],
    "columns": [{"name": "light"}],
}
JOBS = {
    "plain": {},
    "forest": {"model": "forest", "rounds": 1},
    "clusters": {"auto_cluster": True},
    "regression": {"task": "regression", "model": "linear"},
    "forecast": {"task": "forecast", "model": "linear", "window": 8},
    "anomaly": {"task": "anomaly", "model": "mlp:4"},
    "async": {"schedule": "async"},
    "sealed": {"protection": "sealed"},
    "grouped": {"protection": "grouped", "defence": "none"},
    "record": {"epsilon": 50},
    "local": {"epsilon": 8, "privacy": "local", "declared": DECLARED_SCHEMA},
}


def write_log(path, seed, has_secrets):
    rng = np.random.default_rng(seed)
    rows = [
        [
            f"{light:.4f}",
            f"{rng.normal():.4f}",
            5,
            rng.choice(["hall", "lab"]),
            "x",
            index,
            int(light > 0),
        ]
        for index, light in enumerate(rng.normal(size=600))
    ]
    for index, row in enumerate(rows):
        row[4] = SECRET_TEXTS[0] if has_secrets and index % 2 else "nobody"
        row[5] = f"{SECRET_TEXTS[1] if has_secrets else 'note'} {rng.integers(10**9):x}z"
    if has_secrets:
        rows[7][1], rows[8][1], rows[9][2] = SECRET_NUMBERS.values()
        for row in rows[20:24]:
            row[3] = SECRET_TEXTS[2]
        for row in rows[30:34]:
            row[6] = SECRET_TEXTS[3]
        rows[40][0] = SECRET_TEXTS[4]
    lines = ["light,sound,badge,room,occupant,note,y", *(",".join(map(str, row)) for row in rows)]
    path.write_text("\n".join(lines) + "\n")


def start_board(testbed, server, name, data_path, sent_frames):
    """Run a board's real settings, readers and worker code in a thread, and record its replies."""
    state = testbed.directory / name
    options = "--label", "y", "--categorical", "room", "--drop", "badge", "--state", state
    run_command(
        "edge-agent", "join", server.client.token(), "--data", data_path, "--name", name, *options
    )
    device = Device(AgentStateDirectory(state))

    def handle_request(request):
        reply = device.handle_request(request)
        sent_frames.extend(encode_reply(1, reply))
        return reply

    session = start_threaded_agent(AgentStateDirectory(state), handle_request, [server.address])
    testbed.on_exit(session.stop)
    wait_until(lambda: name in server.get_online_devices())


def list_secret_encodings():
    encodings = [text.encode() for text in (*SECRET_TEXTS[:3], SECRET_TEXTS[4])]
    encodings += [text.lower() for text in encodings]
    encodings.append(json.dumps(SECRET_TEXTS[3]).encode())  # unquoted, it could occur in a float
    for number in SECRET_NUMBERS.values():
        # Four bytes would occur by chance in one of a thousand runs, eight never.
        encodings += [str(number).encode(), struct.pack("<d", number)]
    return [*encodings, struct.pack("<f", SECRET_NUMBERS["outlier"])]


def test_no_job_moves_a_planted_value_off_its_board(testbed, server, tmp_path_factory):
    data_directory, output_directory = tmp_path_factory.mktemp("data"), testbed.directory / "output"
    output_directory.mkdir()
    sent_frames = []
    for index in range(3):
        write_log(path := data_directory / f"{index}.csv", index, has_secrets=index == 0)
        start_board(testbed, server, f"d{index}", path, sent_frames)

    server.client.submit({"name": "widened", "categorical": ["occupant", "note"]})
    wait_until(lambda: "has not allowed" in server.get_job("widened")["detail"], 60)
    server.client.steer_job("widened", "stop")
    for name, keys in JOBS.items():
        server.client.submit({"name": name, "model": "logistic", "rounds": 2} | keys)
        wait_until(lambda name=name: server.get_job(name)["state"] in ("done", "failed"), 90)
        assert server.get_job(name)["state"] == "done", server.get_job(name)
        server.client.report(name, output_directory / f"{name}.html")
        if name != "clusters":
            assert "d0" in list(server.client.history(name))[-1]["verdicts"]
            for suffix in ("onnx", "safetensors"):
                server.client.export(name, output_directory / f"{name}.{suffix}")

    contents = {
        "replies": b"".join(sent_frames),
        "status": json.dumps(server.client.status()).encode(),
    }
    for path in testbed.directory.rglob("*"):
        if path.is_file() and not path.is_relative_to(testbed.directory / "d0"):
            contents[str(path)] = path.read_bytes()
    assert b"hall" in contents["replies"]  # a value with consent does leave, and is found
    assert b"hall" in contents[str(output_directory / "sealed.onnx")]
    leaks = [
        (origin, encoding)
        for origin, content in contents.items()
        for encoding in list_secret_encodings()
        if encoding in content
    ]
    assert leaks == []
