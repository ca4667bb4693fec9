"""An asynchronous job on real agents that are never online together."""

import pytest
from support.datasets import make_blobs
from support.wait import wait_until

pytestmark = pytest.mark.system


def test_job_completes_across_a_server_restart(testbed, server):
    agents = {}
    for index, name in enumerate("abc"):
        dataset = make_blobs(index)
        if name == "c":  # the device that is online at initialisation lacks a class
            dataset = dataset[(dataset.y != 0).nonzero()[0]]
        agents[name] = testbed.start_agent(server, name, testbed.write_dataset(name, dataset))
        agents[name].kill()
    server.client.submit({"name": "job", "model": "logistic", "rounds": 2, "schedule": "async"})

    def run_agent_until(name, expected_round, expected_status):
        def has_progressed():
            job = server.get_job("job")
            status = f"{job['state']} {job['detail']}"
            return job["round"] == expected_round and expected_status in status

        wait_until(lambda: not server.get_online_devices())
        agents[name].start()
        wait_until(has_progressed)
        agents[name].kill()

    run_agent_until("a", 0, "1 of 3 devices")
    run_agent_until("b", 0, "2 of 3 devices")
    run_agent_until("c", 0, "1 of 3 updates")
    server.kill()
    server.start()
    run_agent_until("a", 0, "2 of 3 updates")
    run_agent_until("b", 1, "1 of 3 updates")
    run_agent_until("c", 1, "2 of 3 updates")
    run_agent_until("a", 2, "done")
    reports = list(server.client.history("job"))
    assert [sorted(report["verdicts"]) for report in reports[-2:]] == [list("abc")] * 2
    assert reports[-1]["meta"]["accuracy"] > 0.8
