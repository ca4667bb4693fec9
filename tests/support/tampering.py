"""Simulated devices whose replies a test can alter.

A *tamper function* takes a request and the honest reply, and returns the reply to send.
"""

from functools import partial

from edge_agent.policy import OwnerPolicy
from edge_agent.privacy.enforcer import PrivacyEnforcer
from edge_agent.training.learner import InMemoryLearner
from edge_agent.worker.request_handler import RequestHandler
from mec_core.messages import Refusal, Update
from mec_core.reasons import Reason, ReasonCode
from mecfl.simulator.devices import create_key_signer
from mecfl.simulator.fleet import SimulatedFleet
from support.datasets import make_blobs


class TamperedRequestHandler(RequestHandler):
    def __init__(self, name, dataset, tamper):
        enforcer = PrivacyEnforcer(name, partial(create_key_signer, name), OwnerPolicy, None)
        super().__init__(name, InMemoryLearner(name, dataset), enforcer)
        self._tamper = tamper

    def compute_unmasked_reply(self, request):
        return self._tamper(request, super().compute_unmasked_reply(request))


def forward_reply(request, reply):
    return reply


def transform_updates(transform):
    """Return a tamper function that applies `transform` to updates, and to no other reply."""
    return lambda request, reply: transform(reply) if isinstance(reply, Update) else reply


def replace_updates_with_refusal(detail, code=ReasonCode.OWNER_POLICY):
    return transform_updates(lambda update: Refusal(Reason(code, detail)))


def make_tampered_fleet(tampers):
    """Return a fleet of devices d0, d1, ..., with one tamper function each."""
    return SimulatedFleet(
        {
            f"d{index}": TamperedRequestHandler(f"d{index}", make_blobs(index), tamper)
            for index, tamper in enumerate(tampers)
        }
    )
