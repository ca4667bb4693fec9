import numpy as np
import pytest
from support.factories import make_fleet, make_job, make_table_dataset, train_job

from mec_core.data.schema import Column, TableHeader
from mec_core.errors import MecflError
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.initialisation.schema_merge import merge_summaries

CSV_TEXTS = [
    "heat,door,y\n1,open,a\n3,open,a\n",
    "Y, Door ,HEAT,extra\nb,shut,5,1\nb,,,2\n",
    "door,heat,y\najar,7,c\nshut,9,a\n",
]


def make_datasets(directory, *texts, **selection):
    return [make_table_dataset(directory, text, **selection).train for text in texts]


def test_the_schema_merges_columns_classes_and_scaling(tmp_path):
    datasets = make_datasets(tmp_path, *CSV_TEXTS)
    checkpoint = create_initial_checkpoint(make_job(), make_fleet(*datasets))
    schema = checkpoint.plan.data
    assert schema.classes == ("a", "b", "c")
    assert [column.categories for column in schema.columns] == [(), ("ajar", "open", "shut")]
    assert (*schema.mean, *schema.scale) == pytest.approx((5, np.std([1, 3, 5, 7, 9])))
    assert "'extra' (most devices lack it)" in checkpoint.report.note
    inputs = datasets[1].preprocess_inputs(np.arange(2), schema)
    assert inputs.tolist() == [[0, 0, 0, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("text", "reason"),
    [("door,y\nopen,a\n", "no column 'heat'"), ("heat,door,y\nhot,open,a\n", "'heat' holds text")],
)
def test_an_incompatible_device_is_absent_with_a_reason_in_every_round(tmp_path, text, reason):
    fleet = make_fleet(*make_datasets(tmp_path, *CSV_TEXTS, text))
    initial = create_initial_checkpoint(make_job(), fleet)
    for report in (initial.report, train_job(make_job(), fleet, initial).report):
        assert list(report.absent) == ["d3"] and reason in report.absent["d3"]


def test_one_forged_summary_cannot_corrupt_the_schema_or_the_scaling(tmp_path):
    datasets = make_datasets(tmp_path, *CSV_TEXTS)
    honest = {f"d{index}": data.summarise("classification") for index, data in enumerate(datasets)}
    expected, forged_values = merge_summaries(honest)[0], tuple(map(str, range(150)))

    def merge_with_forgery(**fields):
        return merge_summaries({"attacker": honest["d0"].model_copy(update=fields)} | honest)

    inflated = (Column(name="door", categories=forged_values), Column(name="heat"))
    for fields in (
        {"labels": forged_values},
        {"header": TableHeader(columns=inflated)},
        {"header": TableHeader(columns=(Column(name="p"), Column(name="q")))},
        {"header": None},
    ):
        schema, excluded = merge_with_forgery(**fields)
        assert schema.to_json() == expected.to_json() and list(excluded) == ["attacker"]
    schema, _ = merge_with_forgery(
        examples=10**15, filled=(10**15,) * 2, mean=(0, 1e30), deviation=(0, 1e30)
    )
    assert abs(schema.mean[0] - expected.mean[0]) < 4 * expected.scale[0] > schema.scale[0]


def test_a_misspelt_drop_fails_the_job(tmp_path):
    fleet = make_fleet(*make_datasets(tmp_path, *CSV_TEXTS, drop=("dor",)))
    with pytest.raises(MecflError, match="no device has a column 'dor'"):
        create_initial_checkpoint(make_job(drop=["dor"]), fleet)
