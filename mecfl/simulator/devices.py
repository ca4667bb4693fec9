"""Simulated devices, with identities from a certificate authority in this process."""

from functools import cache, partial

from edge_agent.data.dataset import Dataset
from edge_agent.policy import OwnerPolicy
from edge_agent.privacy.enforcer import PrivacyEnforcer
from edge_agent.privacy.key_signer import IdentityKeySigner
from edge_agent.privacy.ledger import LedgerStore
from edge_agent.training.learner import InMemoryLearner
from edge_agent.worker.request_handler import RequestHandler
from mec_core.pki.certificates import CertificateSubject
from mec_core.pki.identity import Identity
from mec_server.federation.certificate_authority import (
    NEVER_EXPIRES,
    create_member_identity,
    create_root_identity,
    generate_server_name,
)


def create_simulated_device(
    name: str,
    dataset: Dataset,
    policy: OwnerPolicy | None = None,
    ledger_store: LedgerStore | None = None,
) -> RequestHandler:
    """Return an agent's request handler over `dataset`, without its subprocess and network."""
    enforcer = PrivacyEnforcer(
        name, partial(create_key_signer, name), lambda: policy or OwnerPolicy(), ledger_store
    )
    return RequestHandler(name, InMemoryLearner(name, dataset), enforcer)


def create_key_signer(name: str) -> IdentityKeySigner:
    return IdentityKeySigner(
        create_member_identity(
            _get_server_identity(), CertificateSubject(name, "device"), NEVER_EXPIRES
        )
    )


@cache
def _get_server_identity() -> Identity:
    return create_member_identity(
        create_root_identity(), CertificateSubject(generate_server_name(), "server"), NEVER_EXPIRES
    )
