"""What `join` and `configure` store, and what a board then lets a job see."""

from pathlib import Path

import pytest
from support.factories import make_job, train_job
from typer.testing import CliRunner

from edge_agent.cli import app
from edge_agent.data.selection import ColumnSelection
from edge_agent.state_directory import AgentSettings, AgentStateDirectory
from edge_agent.training.file_backed_learner import FileBackedLearner
from edge_agent.worker.request_handler import RequestHandler
from mec_core.data.schema import Column, Schema
from mec_core.errors import ConfigError, DataError
from mecfl.simulator.fleet import SimulatedFleet

ROWS = [f"{i * 7 % 31},{['hall', 'lab'][i % 2]},{i} Main Street,{'ab'[i % 2]}" for i in range(60)]
LOG_TEXT = "\n".join(["heat,room,address,y", *ROWS, *["3,SECRET,x,a", "4,lab,y,RARE"] * 4, ""])


@pytest.fixture
def board(tmp_path):
    (path := tmp_path / "log.csv").write_text(LOG_TEXT)
    (state_directory := AgentStateDirectory(tmp_path / "state")).path.mkdir()
    state_directory.save_settings(AgentSettings("d", str(path), "y"))
    return state_directory


def run_agent_command(board, *arguments):
    command = [*map(str, arguments), "--state", str(board.path)]
    return CliRunner().invoke(app, command, catch_exceptions=False).output


def create_learner(board):
    settings = board.load_settings()
    return FileBackedLearner(
        "d", Path(settings.data), ColumnSelection.from_settings(settings), 0, board
    )


def test_text_is_used_only_with_consent_and_rare_values_stay(board):
    learner = create_learner(board)
    fleet = SimulatedFleet({"d": RequestHandler("d", learner)})
    assert "stay on the board: 'address', 'room'" in run_agent_command(board, "configure")
    assert [column.name for column in train_job(make_job(), fleet).plan.data.columns] == ["heat"]

    output = run_agent_command(board, "configure", "--categorical", "Room")
    assert "the values of 'room': 'hall', 'lab'\n" in output and "labels: 'a', 'b'\n" in output
    schema = train_job(make_job(), fleet).plan.data
    assert (schema.columns[1].categories, schema.classes) == (("hall", "lab"), ("a", "b"))
    summary = learner.describe_data(make_job()).to_json()
    assert not any(text in summary for text in (b"SECRET", b"RARE", b"Street"))
    dataset = learner.load_dataset(make_job(), schema)
    assert dataset.count_shareable_values(None) == {"a": 34, "b": 30}
    assert dataset.count_shareable_values("room", is_noisy=True) == {"hall": 26, "lab": 30}


def test_neither_a_job_nor_a_schema_widens_the_consent(board):
    learner = create_learner(board)
    for column in ("address", "heat"):
        with pytest.raises(DataError, match="has not allowed"):
            learner.describe_data(make_job(categorical=[column]))
    header = learner.describe_data(make_job(columns=["heat", "room"])).header
    assert [column.name for column in header.columns] == ["heat"]
    columns = [Column(name="address", categories=("x",))]
    schema = Schema(shape=(1,), classes=("a", "b"), mean=(), scale=(), columns=columns)
    with pytest.raises(DataError, match="has not allowed"):
        learner.load_dataset(make_job(), schema)


def test_a_job_fails_if_no_device_has_a_selected_column(board):
    fleet = SimulatedFleet({"d": RequestHandler("d", create_learner(board))})
    with pytest.raises(ConfigError, match="no device has a column 'Nope'"):
        train_job(make_job(columns=["Nope"]), fleet)


def test_configure_changes_only_what_is_given(board):
    run_agent_command(board, "configure", "--drop", "address", "--missing=-200")
    run_agent_command(board, "configure", "--drop", "room")
    expected = board.load_settings()
    assert (expected.label, expected.drop, expected.missing) == ("y", ["address", "room"], ["-200"])
    for options in (["--drop", "nope"], ["--label", "nope"], ["--data", "a", "--data", "b"]):
        with pytest.raises((ConfigError, DataError)):
            run_agent_command(board, "configure", *options)
        assert board.load_settings() == expected
    run_agent_command(board, "configure", "--restore", "room", "--missing=")
    assert (board.load_settings().drop, board.load_settings().missing) == (["address"], [])


def test_a_second_join_keeps_dropped_columns_and_not_consent_for_other_data(board, server):
    (other_path := board.path.parent / "other.csv").write_text(LOG_TEXT)
    run_agent_command(board, "configure", "--drop", "address", "--categorical", "room")
    options = ["--data", other_path, "--label", "y", "--name", "d", "--server", server.address]
    output = run_agent_command(board, "join", server.client.token(), *options)
    assert "Dropped from every job: 'address'" in output
    assert (board.load_settings().drop, board.load_settings().categorical) == (["address"], [])
