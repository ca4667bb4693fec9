"""`mecfl models`, `deploy` and `evaluate`, with a real server and a real agent."""

import json

import pytest
from support.datasets import make_blobs
from support.testbed import get_error_line, run_command

pytestmark = pytest.mark.system


def test_operator_lists_scores_forces_and_reverts_a_deployment(testbed, server):
    data_path = testbed.write_dataset("pi", make_blobs(0, row_count=600))
    test_path = testbed.write_dataset("test", make_blobs(1))
    agent = testbed.start_agent(server, "pi", data_path)

    def predict(*options):
        command = "edge-agent", "predict", test_path, "--state", agent.state
        return run_command(*command, *options).stdout

    def evaluate(*arguments):
        output = server.run_mecfl("evaluate", *arguments, "--data", test_path, "--json").stdout
        return json.loads(output)["metrics"]["accuracy"]

    server.run_job("good", rounds=3)
    predictions = predict()
    assert predict("--model", "global") != predictions
    assert evaluate("good") > 0.95 > evaluate("good", "--round", 0)

    server.run_job("useless", rounds=1, learning_rate=1e-9)
    assert "not deployed" in get_error_line(server.run_mecfl("deploy", "useless", check=False))
    versions = json.loads(server.run_mecfl("models", "--json").stdout)["models"]
    assert {row["job"]: row["boards"] for row in versions} == {"useless": [], "good": ["pi"]}
    assert "rejected" in server.run_mecfl("models").stdout
    assert predict() == predictions

    server.run_mecfl("deploy", "useless", "--force")
    assert predict() != predictions
    server.run_mecfl("deploy", "--previous")
    assert predict() == predictions
