"""A study's configuration and its search space."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mec_core.errors import ConfigError
from mec_core.job.config import Job
from mec_server.tuning import presets
from mec_server.tuning.config import StudyConfig
from mec_server.tuning.parameter_domain import ParameterRange
from mec_server.tuning.sampler import propose_trial
from mec_server.tuning.search_space import SearchSpace
from mec_server.tuning.state import StudyState, Trial

KEYS_AND_TRAITS = [
    ({}, []),
    ({}, [presets.IID_IMAGES, presets.IMBALANCED_CLASSES]),
    ({"epsilon": 8, "model": "cnn"}, [presets.OTHER_IMAGES]),
    ({"window": 50}, []),
    ({"task": "forecast"}, []),
    ({"task": "anomaly"}, []),
    ({"backbone": "backbone.onnx"}, []),
]


def test_study_narrows_and_extends_the_default_space():
    space_config = {
        "family": ["mlp", "cnn:64"],
        "epochs": [3],
        "momentum": {"low": 0.5, "high": 0.7},
        "mlp": {"width": [7], "epochs": 5},
    }
    space = SearchSpace(space_config, {"batch_size": 9})
    assert space.families == ("mlp", "cnn:64")
    expected = {"model": "mlp:7", "epochs": 5, "batch_size": 9, "momentum": 0.6}
    assert space.get_initial_point("mlp").job_keys.items() >= expected.items()
    expected = {"model": "cnn:64", "epochs": 3}
    assert space.get_initial_point("cnn:64").job_keys.items() >= expected.items()


def test_keys_that_a_family_ignores_are_not_searched():
    space = SearchSpace({"feature_share": [0.5]}, {})
    forest_keys = {"model", "participation", "weighting", "leaf_size", "feature_share"}
    assert space.get_initial_point("forest").job_keys.keys() == forest_keys
    assert "feature_share" not in space.get_initial_point("mlp").job_keys


def test_initial_point_of_the_default_model_has_the_tasks_default_keys():
    keys = {"task": "forecast", "window": 336}
    default_job = Job.parse({"name": "any", **keys}, "the job")
    point = SearchSpace({}, keys).get_initial_point(default_job.model)
    assert Job.parse({"name": "any", **point.job_keys}, "the trial") == default_job
    assert default_job.optimiser != "sgd"


def test_priors_follow_the_datas_traits_within_the_studys_space():
    def get_first_keys(traits, space_config):
        space = SearchSpace(space_config, {}, traits)
        return next(space.iter_priors(space.families))[1].job_keys

    assert "batch-norm" in get_first_keys([presets.IID_IMAGES], {})["model"]
    assert "batch-norm" not in get_first_keys([presets.OTHER_IMAGES], {})["model"]
    assert get_first_keys([presets.IID_IMAGES], {"participation": [1]})["participation"] == 1
    assert get_first_keys([presets.IMBALANCED_CLASSES], {})["class_weight"] == "balanced"


def test_sampler_ignores_a_stored_trial_outside_the_space():
    config = StudyConfig.from_keys({"model": "forest", "sampler": "random"}, "the study")
    space = SearchSpace(config.space, config.fixed)
    params = space.get_initial_point("forest").params | {"forest.leaf_size": 1}
    trial = Trial(1, "forest", params, first_rung_values={"accuracy": 0.9})
    _, point = propose_trial(StudyState(config, metric="accuracy", trials=[trial]), space)
    assert point.job_keys["leaf_size"] >= 5


@given(st.data(), st.sampled_from(KEYS_AND_TRAITS))
def test_every_default_point_is_a_valid_job(data, keys_and_traits):
    def draw_value(name, domain):
        values = (domain.low, domain.high) if isinstance(domain, ParameterRange) else domain
        return data.draw(st.sampled_from(values))

    space = SearchSpace({}, *keys_and_traits)
    point = space.sample_point(draw_value("family", space.families), draw_value)
    assert StudyConfig().build_trial_job(point.job_keys, 1).defence == "rafl"


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"budget_round": 5}, "did you mean 'budget_rounds'"),
        ({"space": {"protection": ["tls", "sealed"]}}, "cannot be searched"),
        ({"space": {"epochs": [0]}}, "space.epochs"),
        ({"space": {"mlp": {"widht": [3]}}}, "did you mean 'width'"),
        ({"space": {"mlp": {"width": ["wide"]}}}, "a value such as 128"),
        ({"space": {"cnn": {"pooling": ["mean"]}}}, "use flatten or global"),
        ({"space": {"beta": {"low": 2, "high": 1}}}, "low ≤ start ≤ high"),
        ({"space": {"family": ["svm"]}}, "logistic"),
        ({"space": {"epochs": [1]}, "epochs": 2}, "both fixed and searched"),
        ({"objectives": ["seconds"]}, "first objective"),
        ({"objectives": ["f1"], "epsilon": 8}, "balanced_accuracy"),
        ({"limits": {"memory": 3}}, "did you mean 'memory_mib'"),
        ({"privacy": "local", "epsilon": 8}, "no score"),
        ({"schedule": "async"}, "not supported in a study"),
        ({"retrain_every": "6h"}, "not supported in a study"),
        ({"holdout": 0}, "held-out"),
    ],
)
def test_invalid_study_is_rejected_with_its_cause(keys, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        StudyConfig.from_keys(keys, "study.toml")
