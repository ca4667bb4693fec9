"""Retention and listing of jobs that have ended."""

from support.wait import wait_until

from mec_server.storage.checkpoint_store import CheckpointStore


def list_stored_rounds(server, job):
    return CheckpointStore(server.state / "checkpoints", None).list_rounds(job)


def test_the_ten_jobs_that_finished_last_keep_their_checkpoints_and_rows(testbed, server):
    testbed.start_devices(server, 3)
    server.client.submit({"name": "late", "model": "logistic", "rounds": 1, "cluster": "other"})
    server.run_job("live", rounds=1, retrain_every="6h")
    for index in range(10):
        server.run_job(f"j{index}", rounds=1)
    server.run_job("no-rounds", rounds=0)
    testbed.start_devices(server, 1, "other", prefix="o")
    server.client.wait("late")
    wait_until(lambda: list_stored_rounds(server, "j0") == [1], 20)
    server.client.steer_job("no-rounds", "stop")  # returns after pruning has finished
    assert list_stored_rounds(server, "late") == list_stored_rounds(server, "j1") == [0, 1]

    output = server.run_mecfl("status").stdout
    assert "(2 earlier)" in output and "retrains every 6h" in output
    server.client.steer_job("live", "stop")
    output = server.run_mecfl("status").stdout
    assert "(3 earlier)" in output and "\nlive " not in output


def test_a_statistics_job_is_listed_only_while_it_occupies_its_cluster(testbed, server):
    def list_job_names():
        return [job["name"] for job in server.client.status()["jobs"]]

    server.client.submit({"name": "census-0", "rounds": 0})
    assert list_job_names() == ["census-0"]
    server.client.steer_job("census-0", "stop")
    testbed.start_devices(server, 3)
    server.run_mecfl("stats")
    assert list_job_names() == []
