"""The simulator's data options, test splits and result keys."""

import gzip
import json

import numpy as np
import pytest

import mecfl
from mec_core.errors import ConfigError, DataError
from mec_core.export.serialisation import load_model
from mecfl.simulator.environment import build_environment
from mecfl.simulator.scenario import Scenario

START_TIME = np.datetime64("2026-01-01T00:00")


def format_rows(row_count, seed=0, is_inverted=False):
    """Return lines of `a,b,state`, in which the sign of `a` determines `state`."""
    values = np.random.default_rng(seed).normal(size=(row_count, 2))
    values[:, 0] += np.sign(values[:, 0])
    return "".join(
        f"{a:.3f},{b:.3f},{'on' if (a > 0) != is_inverted else 'off'}\n" for a, b in values
    )


def write_table(path, row_count=100, **options):
    path.parent.mkdir(exist_ok=True)
    path.write_text("a,b,state\n" + format_rows(row_count, **options))
    return path


def write_log(path, features, labels):
    """Write one row a minute."""
    header = ",".join(["time", *(f"f{index}" for index in range(features.shape[1])), "state"])
    rows = (
        ",".join(
            [
                str(START_TIME + np.timedelta64(minute, "m")),
                *(f"{value:.4f}" for value in row),
                str(label),
            ]
        )
        for minute, (row, label) in enumerate(zip(features, labels, strict=True))
    )
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


def run_simulation(**options):
    defaults = {"label": "state", "model": "logistic", "rounds": 3, "learning_rate": 0.5}
    return mecfl.simulate(**defaults | options)


def load_environment(**options):
    return build_environment(Scenario.from_options({"label": "state"} | options))


def test_files_partition_has_one_device_for_each_log_with_its_rotations(tmp_path):
    write_table(tmp_path / "hall.csv", 50)
    write_table(tmp_path / "hall.csv.1", 30, seed=1)
    (tmp_path / "lab.csv.gz").write_bytes(gzip.compress(f"a,b,state\n{format_rows(40)}".encode()))
    write_table(tmp_path / "roof" / "monday.csv", 20, seed=2)
    environment = load_environment(data=tmp_path, partition="files")
    sizes = {name: len(dataset) for name, dataset in environment.device_datasets.items()}
    assert sizes == {"hall": 64, "lab": 32, "roof": 16}
    assert environment.example_count == 140


def test_test_file_belongs_to_its_device_and_any_other_to_the_global_model(tmp_path):
    for seed, name in enumerate("abc"):
        write_table(tmp_path / "train" / f"{name}.csv", seed=seed)
    write_table(tmp_path / "test/a.csv", 30, seed=7)
    write_table(tmp_path / "test/unseen.csv", 10, seed=8, is_inverted=True)
    result = run_simulation(data=tmp_path / "train", test_data=tmp_path / "test", partition="files")
    assert result.history[-1].verdicts.keys() == set("abc")
    assert result.metrics["accuracy"] == result.accuracy == 30 / 40
    assert result.personal_metrics["accuracy"] == 1
    assert result.example_count == 340


def test_test_data_replaces_the_split_and_may_order_its_columns_differently(tmp_path):
    test_path = tmp_path / "test.csv"
    test_path.write_text("state,b,a\non,0.1,2.5\noff,0.2,-2.5\noff,-0.3,2.5\noff,0.4,-1.5\n")
    options = {"data": write_table(tmp_path / "train.csv"), "test_data": test_path, "devices": 2}
    assert sum(map(len, load_environment(**options).device_datasets.values())) == 100
    assert run_simulation(**options).accuracy == 0.75


def test_time_ordered_data_is_tested_on_its_last_fifth(tmp_path):
    path = write_log(tmp_path / "log.csv", np.sin(np.arange(200))[:, None], np.arange(200) % 2)
    environment = load_environment(data=path, devices=4)
    ((test_set,),) = environment.test_datasets.values()
    assert len(test_set) == 40
    for dataset in environment.device_datasets.values():
        assert (np.diff(dataset.times) > 0).all()
        assert dataset.times.max() < test_set.times.min()


def test_log_with_nothing_to_learn_scores_at_chance_unless_split_at_random(tmp_path):
    rng, hour_count = np.random.default_rng(0), 200
    features = np.repeat(rng.normal(size=(hour_count, 8)), 15, axis=0)
    features += rng.normal(0, 0.01, features.shape)
    path = write_log(
        tmp_path / "log.csv", features, np.repeat(rng.integers(2, size=hour_count), 15)
    )
    options = {"data": path, "devices": 3, "model": "forest:9,256", "rounds": 1, "defence": "none"}
    sampling_error = 0.5 / np.sqrt(hour_count / 5)
    assert abs(mecfl.simulate(label="state", **options).accuracy - 0.5) < 2.5 * sampling_error
    assert mecfl.simulate(label="state", split="random", **options).accuracy > 0.9


def test_label_that_occurs_only_in_the_test_split_counts_as_an_error(tmp_path):
    test_path = tmp_path / "test.csv"
    test_path.write_text("a,b,state\n2.5,0.1,on\n-2.5,0.2,off\n2.5,0.3,on\n0.5,0.4,fault\n")
    result = run_simulation(
        data=write_table(tmp_path / "train.csv"), test_data=test_path, devices=2
    )
    assert result.accuracy == 0.75


def test_summary_has_all_metrics_and_the_record_counts(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(f"a,b,state\n{format_rows(100)}1.5,0.\n{format_rows(100, seed=1)}")
    summary = json.loads(json.dumps(run_simulation(data=path, devices=2).to_summary()))
    assert (summary["example_count"], summary["skipped_count"]) == (200, 1)
    assert summary["metrics"]["recall"] == summary["personal_metrics"]["recall"] == 1


def test_data_options_reach_the_reader(tmp_path):
    path = tmp_path / "log.csv"
    rows = (f"{-200 if n % 10 == 0 else n % 7 + 0.5},{n % 3},{n % 5},{n % 2}\n" for n in range(100))
    path.write_text("".join(rows))
    options = {"column_names": "level, mode, leak, state", "missing": -200}
    result = run_simulation(data=path, devices=2, drop="leak", categorical="mode", **options)
    schema = result.checkpoints[0].plan.data
    assert [(c.name, len(c.categories)) for c in schema.columns] == [("level", 0), ("mode", 3)]
    assert 2 < schema.mean[0] < 5
    assert result.example_count == 100


def test_windows_are_cut_from_whole_recordings_or_from_spans(tmp_path):
    path = tmp_path / "log.csv"
    rows = (f"r{n // 50},{np.sin(n):.4f},{n // 50 % 2}\n" for n in range(200))
    path.write_text("run,level,state\n" + "".join(rows))
    for device_count, expected_group_counts in ((2, [2, 2]), (8, [1] * 8)):
        environment = load_environment(data=path, window=4, group_by="run", devices=device_count)
        datasets = environment.device_datasets.values()
        assert [len(set(dataset.groups)) for dataset in datasets] == expected_group_counts
        assert [len(dataset) for dataset in datasets] == [160 // device_count] * device_count
    with pytest.raises(ConfigError, match="would cut windows apart"):
        load_environment(data=path, window=4, partition="shards:2")


def test_forecast_needs_no_label_and_is_scored_on_the_latest_rows(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("level\n" + "".join(f"{np.sin(n / 3):.4f}\n" for n in range(1000)))
    options = {"data": path, "devices": 3, "task": "forecast", "horizon": 4, "rounds": 5}
    metrics = mecfl.simulate(window=20, **options).metrics
    assert metrics["scaled_mse"] < metrics["baseline_scaled_mse"]
    with pytest.raises(DataError, match="no complete example"):
        mecfl.simulate(window=200, holdout=0, **options)


def test_export_writes_the_final_model(tmp_path):
    result = run_simulation(data=write_table(tmp_path / "log.csv"), devices=2)
    (path,) = result.export(tmp_path / "model.safetensors")
    assert load_model(path).weights.digest == result.model_digest


@pytest.mark.parametrize(
    "file_names, options, expected_message",
    [
        (["a.csv", "a.tsv"], {}, "both name the device 'a'"),
        ([], {}, "is empty"),
        (["a.csv"], {"data": None}, "requires --data to be a directory"),
        (["a.csv"], {"data": None, "partition": "iid", "test_data": "."}, "exactly one --data"),
    ],
)
def test_invalid_sources_raise_an_error_with_a_remedy(
    tmp_path, file_names, options, expected_message
):
    for name in file_names:
        write_table(tmp_path / name)
    with pytest.raises((ConfigError, DataError), match=expected_message):
        load_environment(**{"data": tmp_path, "partition": "files"} | options)


def test_new_options_stay_out_of_the_stored_fingerprint_at_their_defaults():
    assert repr(Scenario()) == (
        "Scenario(data=None, label=None, devices=10, partition='iid', attack=None, attackers=0.3, "
        "attack_start=1, attack_pause=0, attack_blend=0.0, model=None, task=None, rounds=None, "
        "epochs=None, batch_size=None, learning_rate=None, participation=None, seed=None, "
        "defence=None, protection=None, privacy=None, epsilon=None, delta=None, compression=None, "
        "auto_cluster=None, job_file=None, more_job_keys={})"
    )
    assert "missing=['-200']" in repr(Scenario(missing=-200))
