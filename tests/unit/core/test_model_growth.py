import numpy as np
import pytest
from support.factories import make_fleet, make_job, make_table_dataset, train_job

from edge_agent.training.evaluation import evaluate_model
from mec_core.data.schema import Column
from mec_core.models.growth import get_input_indices, grow_schema
from mec_server.initialisation.model_growth import grow_model

NEW_COLUMNS = [
    Column(name="Door", categories=("ajar", "open")),
    Column(name="x", categories=("1",)),
]


@pytest.fixture
def dataset(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        f"{rng.normal(label, 0.5)},{rng.choice(['open', 'shut'])},{'abc'[label]}room,{'abc'[label]}"
        for label in rng.integers(3, size=300)
    ]
    return make_table_dataset(tmp_path, "\n".join(["x,door,room,y", *rows])).train


@pytest.mark.parametrize("model", ["logistic", "mlp:6", "batch-norm dense:7 relu", "forest:8,16"])
def test_a_grown_model_makes_the_same_predictions(dataset, model):
    fleet = make_fleet(dataset)
    checkpoint = train_job(make_job(model=model, rounds=20), fleet)
    plan = checkpoint.plan
    schema = grow_schema(plan.data, ["b", "0"], NEW_COLUMNS)
    assert schema.classes == ("a", "b", "c", "0")
    assert get_input_indices(plan.data, schema).tolist() == [0, 1, 2, 4, 5, 6]

    grown_plan, weights = grow_model(plan, checkpoint.weights, schema, fleet, ["d0"])
    before = evaluate_model(plan, checkpoint.weights, dataset)
    after = evaluate_model(grown_plan, weights, dataset)
    assert after.classes == (*before.classes, (0, 0, 0))
    assert before.correct > 0.8 * before.examples
