"""The `RoundScheduler` contract, for every registered scheduler with every `UpdateCollector`."""

import numpy as np
import pytest
from support.factories import make_job
from support.tampering import forward_reply, make_tampered_fleet

from mec_core.messages import Refusal, TrainRequest
from mec_core.reasons import Reason, ReasonCode
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import ROUND_SCHEDULERS, create_update_collector
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.rounds.asynchronous import AsyncDependencies
from mec_server.rounds.fleet import TooFewDevicesError
from mec_server.rounds.model_distributor import ModelDistributor

DEVICE_COUNT = 12
DEVICE_NAMES = sorted(f"d{index}" for index in range(DEVICE_COUNT))

pytestmark = pytest.mark.parametrize(
    "schedule, protection",
    [(schedule, "tls") for schedule in ROUND_SCHEDULERS]
    + [("sync", "grouped"), ("sync", "sealed")],
)


def make_scheduler(schedule, protection, refusing_devices):
    """Return a scheduler and round 0. A device refuses to train while in `refusing_devices`."""

    def make_tamper(device):
        def reject_training(request, reply):
            if isinstance(request, TrainRequest) and device in refusing_devices:
                return Refusal(Reason(ReasonCode.OWNER_POLICY))
            return forward_reply(request, reply)

        return reject_training

    fleet = make_tampered_fleet([make_tamper(f"d{index}") for index in range(DEVICE_COUNT)])
    keys = {"buffer_size": DEVICE_COUNT} if schedule == "async" else {}
    job = make_job(model="logistic", protection=protection, schedule=schedule, **keys)
    checkpoint = create_initial_checkpoint(job, fleet)
    distributor = ModelDistributor(checkpoint.plan, fleet)
    collector = create_update_collector(distributor, SecAggServer(fleet), secret_seed=1)
    return ROUND_SCHEDULERS[schedule](
        distributor, collector, AsyncDependencies(DEVICE_NAMES.copy)
    ), checkpoint


def list_contributors(collected):
    return sorted(name for update in collected.validated.updates for name in update.contributors)


def test_updates_are_valid_ordered_and_reproducible(schedule, protection):
    def collect_updates():
        scheduler, checkpoint = make_scheduler(schedule, protection, refusing_devices=())
        collected = scheduler.collect_updates(checkpoint)
        assert list_contributors(collected) == DEVICE_NAMES
        updates = collected.validated.updates
        assert [update.sender for update in updates] == sorted(update.sender for update in updates)
        assert {update.delta.size for update in updates} == {checkpoint.plan.update_size}
        return [update.delta.decode() for update in updates]

    np.testing.assert_array_equal(collect_updates(), collect_updates())


def test_collection_fails_while_devices_refuse_and_succeeds_on_a_retry(schedule, protection):
    refusing_devices = set(DEVICE_NAMES)
    scheduler, checkpoint = make_scheduler(schedule, protection, refusing_devices)
    with pytest.raises(TooFewDevicesError):
        scheduler.collect_updates(checkpoint)
    refusing_devices.clear()
    assert list_contributors(scheduler.collect_updates(checkpoint)) == DEVICE_NAMES
