"""The traffic budget and the backoff after worker failures."""

from types import SimpleNamespace

import pytest

from edge_agent.rpc import failure_backoff, traffic_meter
from edge_agent.rpc.call_router import CallRouter
from edge_agent.rpc.worker_launcher import is_out_of_memory
from edge_agent.state_directory import AgentStateDirectory
from mec_core.reasons import ReasonCode
from mec_core.wire.v1 import agent_pb2 as pb


def create_router(state_path, reply):
    """Return a router whose worker answers every request with `reply`, and its outgoing frames."""

    def create_worker_proxy(send_frame):
        def submit_frame(call_id, _):
            send_frame(pb.AgentFrame(call=call_id, **reply).SerializeToString())

        return SimpleNamespace(pid=None, submit_frame=submit_frame, stop_worker=lambda **_: None)

    router = CallRouter(AgentStateDirectory(state_path), create_worker_proxy)
    frames = map(pb.AgentFrame.FromString, router.open_stream())
    assert [next(frames).WhichOneof("body") for _ in range(2)] == ["hello", "heartbeat"]
    return router, frames


def send_frame(router, **fields):
    frame = pb.ServerFrame(**fields)
    router.handle_server_frame(frame, frame.SerializeToString())


def test_second_failure_pauses_the_device_until_the_job_ends(tmp_path):
    refusal = pb.Refusal(code=ReasonCode.WORKER_FAILED.value, detail="it ran out of memory")
    router, frames = create_router(tmp_path, {"refusal": refusal})
    pause_reasons = []
    for call_id in (1, 2):
        send_frame(router, call=call_id, train=pb.Train())
        pause_reasons.append(next(frames).heartbeat.resting)
        assert next(frames).refusal == refusal
    assert pause_reasons[0] == ""
    assert "out of memory" in pause_reasons[1]
    send_frame(router, rest=pb.Rest())
    assert next(frames).heartbeat.resting == ""


def test_pause_doubles_up_to_an_hour(monkeypatch):
    monkeypatch.setattr(failure_backoff, "time", SimpleNamespace(monotonic=lambda: 0))
    backoff = failure_backoff.FailureBackoff()
    backoff.record_failure("crashed", attempt_seconds=25)
    for expected_seconds in (500, 1000, 2000, 3600, 3600):
        backoff.record_failure("crashed", attempt_seconds=25)
        assert f"retries in {expected_seconds} s" in backoff.get_pause_reason()


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (MemoryError(), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8"), True),
        (ImportError("libtorch_cpu.so: failed to map segment from shared object"), True),
        (ZeroDivisionError("division by zero"), False),
    ],
)
def test_failed_allocations_are_recognised(cause, expected):
    error = RuntimeError("wrapped")
    error.__cause__ = cause
    assert is_out_of_memory(error) is expected


def test_used_traffic_budget_survives_a_restart_and_resets_at_midnight(tmp_path, monkeypatch):
    (tmp_path / "policy.toml").write_text("max_daily_traffic_mib = 1")
    monkeypatch.setattr(traffic_meter, "_get_utc_day", lambda: 1)
    router, frames = create_router(tmp_path, {"update": pb.Update()})
    send_frame(router, call=1, train=pb.Train(), chunk=bytes(1 << 20))
    assert next(frames).HasField("update")
    heartbeat = pb.AgentFrame.FromString(router.heartbeat.build_frame(None)).heartbeat
    assert "max_daily_traffic_mib is 1" in heartbeat.resting
    assert 0 < heartbeat.received_bytes - (1 << 20) < 100

    router, frames = create_router(tmp_path, {"update": pb.Update()})
    send_frame(router, call=2, train=pb.Train())
    assert next(frames).refusal.code == ReasonCode.OWNER_POLICY.value
    monkeypatch.setattr(traffic_meter, "_get_utc_day", lambda: 2)
    assert pb.AgentFrame.FromString(router.heartbeat.build_frame(None)).heartbeat.resting == ""
