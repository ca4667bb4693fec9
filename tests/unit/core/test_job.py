import json

import pytest
import xxhash
from hypothesis import assume, given
from hypothesis import strategies as st
from support.factories import make_job

from mec_core.data.schema import Schema
from mec_core.errors import ConfigError
from mec_core.job.config import Job
from mec_core.job.plan import Plan

# Keys whose defaults depend on each other, with both their static and their derived defaults.
INTERDEPENDENT_KEYS = {
    "model": ["mlp:100", "forest"],
    "task": ["classification", "forecast"],
    "window": [8],
    "backbone": ["a.onnx"],
    "server_momentum": [0, 0.7, 0.8],
    "epochs": [1, 2],
    "holdout": [0.1, 0.25],
    "rounds": [1, 50],
    "compression": ["int4", "int8", "float32"],
    "optimiser": ["sgd", "adam"],
    "learning_rate": [0.05, 0.01, 0.001, 0.5],
    "batch_size": [32, 256],
    "protection": ["tls", "grouped", "sealed"],
    "defence": ["rafl", "none"],
    "privacy": ["none", "record"],
    "epsilon": [None, 8],
}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": ["conv:8,4"]}, "'conv:8,4' is not a layer"),
        ({"model": ["relu", {"dense": 4}]}, "is not a layer"),
        ({"model": "resnet"}, "use .*logistic"),
        ({"model": "plugin:os:system"}, "use .*plugin:NAME"),
        ({"model": ["relu"] * 201}, "at most 200 layers"),
        ({"model": "batch-norm", "batch_size": 1}, "raise batch_size"),
        ({"model": "batch-norm", "epsilon": 8}, "voids DP-SGD"),
        ({"model": "perceptron", "task": "regression"}, "requires class labels"),
        ({"model": "forest", "protection": "sealed"}, "cannot be masked or noised"),
        ({"model": "forest", "epsilon": 8}, "cannot be masked or noised"),
        ({"model": "forest", "defence": "krum"}, "remove `defence`"),
        ({"model": "forest", "compression": "int8"}, "remove `compression`"),
        ({"model": "forest", "start_from": "other"}, "does not support `start_from`"),
        ({"retrain_every": "6 hours"}, "write a duration"),
        ({"retrain_every": "6h", "epsilon": 8}, "use a new job with start_from"),
        ({"split": "time", "epsilon": 8}, "remove `split`"),
        ({"class_weight": "balanced", "epsilon": 8}, "remove `class_weight`"),
        ({"class_weight": "balanced", "task": "regression"}, "requires class labels"),
        ({"optimizer": "adam"}, "did you mean 'optimiser'"),
        ({"columns": ["A"], "drop": ["a "]}, "both used and dropped"),
        ({"task": "ranking"}, "should be 'classification' or 'regression'"),
        ({"declared": {"classes": ["a", "b"]}, "epsilon": 8}, "must be a whole schema"),
        ({"stride": 5}, "requires `window`"),
        ({"window": 8, "horizon": 2}, "`horizon` does not apply"),
        ({"window": 8, "split": "random"}, "remove `split`"),
        ({"window": 8, "stride": 4, "epsilon": 8}, "must not overlap"),
        ({"task": "anomaly", "model": "forest"}, "remove `model`"),
        ({"task": "forecast", "auto_cluster": True}, "by hand"),
        ({"task": "regression", "auto_cluster": True}, "by hand"),
    ],
)
def test_an_invalid_job_is_refused_when_it_loads(keys, message):
    with pytest.raises(ConfigError, match=message):
        make_job(**keys)


def test_keys_at_their_default_are_stored_but_not_sent():
    job = Job(name="job", rounds=50, epochs=2)
    plan = Plan(job=job, data=Schema(shape=(1,), classes=("a", "b"), mean=(0,), scale=(1,)))
    assert json.loads(job.to_wire_json()) == {"name": "job", "epochs": 2}
    assert json.loads(plan.to_wire_json())["job"] == {"name": "job", "epochs": 2}
    assert json.loads(job.to_json())["rounds"] == 50
    assert Plan.parse(plan.to_wire_json(), "the plan").id == plan.id


@given(
    st.fixed_dictionaries(
        {"name": st.just("job")},
        optional={key: st.sampled_from(values) for key, values in INTERDEPENDENT_KEYS.items()},
    )
)
def test_the_receiver_restores_the_omitted_keys(keys):
    try:
        job = Job.parse(keys, "the job")
    except ConfigError:
        assume(False)
    assert Job.parse(job.to_wire_json(), "the job").to_json() == job.to_json()


def test_a_jobs_json_has_the_hash_that_released_privacy_ledgers_store():
    job = Job.parse({"name": "job", "epsilon": 8, "compression": "int8"}, "the job")
    job = Job.parse(job.to_wire_json(), "the received job")
    assert xxhash.xxh3_64_hexdigest(job.to_json()) == "db671ef41947850e"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (0.01, 0.8)),
        ({"optimiser": "adam"}, (0.001, 0)),
        ({"privacy": "central", "epsilon": 8, "start_from": "a"}, (0.05, 0)),
    ],
)
def test_a_head_on_a_backbone_has_its_own_defaults_for_sgd_without_noise(keys, expected):
    job = Job(name="a", backbone="a.onnx", **keys)
    assert (job.learning_rate, job.server_momentum) == expected
