"""`mecfl evaluate` on an exported model."""

import json

import pytest
import typer
from support.factories import make_fleet, make_job, make_table_dataset, train_job
from typer.testing import CliRunner

from mec_core.errors import MecflError
from mec_core.export.serialisation import save_model
from mecfl.commands.models import evaluate


def format_rows(labels=("off", "on")):
    return "".join(f"{n % 2 * 10 + n % 7 / 7:.2f},{n % 5},{labels[n % 2]}\n" for n in range(200))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    dataset = make_table_dataset(directory, "a,b,y\n" + format_rows()).train
    checkpoint = train_job(make_job(model="logistic", epochs=5), make_fleet(dataset))
    save_model(directory / "model.safetensors", checkpoint.plan, checkpoint.weights)
    return directory / "model.safetensors"


def run_evaluate(model_path, data_path, text, *options):
    data_path.write_text(text)
    app = typer.Typer()
    app.command()(evaluate)
    arguments = [str(model_path), "--data", str(data_path), "--label", "y", "--json", *options]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def test_every_row_is_scored(model_path, tmp_path):
    result = run_evaluate(model_path, tmp_path / "test.csv", "a,b,y\n" + format_rows())
    assert (result["example_count"], result["skipped_count"]) == (200, 0)
    assert result["metrics"]["accuracy"] == 1 and result["quality"]["baseline"]["accuracy"] == 0.5


def test_unknown_label_counts_as_an_error(model_path, tmp_path):
    text = "a,b,y\n" + format_rows(labels=("off", "fault"))
    result = run_evaluate(model_path, tmp_path / "test.csv", text)
    assert result["metrics"]["accuracy"] == 0.5 and result["quality"] == {}
    assert result["unknown_label_count"] == result["example_count"] / 2


def test_data_options_apply_and_damaged_records_are_counted(model_path, tmp_path):
    text = format_rows() + "0.5\n" + format_rows()
    result = run_evaluate(model_path, tmp_path / "test.csv", text, "--column-names", "a,b,y")
    assert (result["example_count"], result["skipped_count"]) == (400, 1)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("a,b,y\n" + format_rows(("x", "z")), "--label"), ("a,c,y\n" + format_rows(), "'b'")],
    ids=["other labels", "missing column"],
)
def test_incompatible_data_is_rejected_with_its_cause(model_path, tmp_path, text, expected_message):
    with pytest.raises(MecflError, match=expected_message):
        run_evaluate(model_path, tmp_path / "test.csv", text)
