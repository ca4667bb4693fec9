"""The `Enrolment` service, which requires no client certificate."""

import time
from contextlib import suppress
from dataclasses import dataclass

import grpc
import structlog
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from mec_core.errors import MecflError
from mec_core.pki.certificates import get_certificate_subject
from mec_core.wire import PROTOCOL_VERSION
from mec_core.wire.revocations import encode_revocations
from mec_core.wire.v1 import enrolment_pb2 as pb
from mec_core.wire.v1.enrolment_pb2_grpc import EnrolmentServicer, add_EnrolmentServicer_to_server
from mec_server.federation.membership import Membership

log = structlog.get_logger()


@dataclass(frozen=True)
class EnrolmentService(EnrolmentServicer):
    membership: Membership

    def add_to_server(self, server: grpc.Server) -> None:
        add_EnrolmentServicer_to_server(self, server)

    def Greet(self, request: pb.GreetRequest, context: grpc.ServicerContext) -> pb.Greeting:
        revocations = encode_revocations(self.membership.registry.server_revocations)
        return pb.Greeting(protocol=PROTOCOL_VERSION, time=time.time(), dismissals=revocations)

    def Enrol(self, request: pb.EnrolRequest, context: grpc.ServicerContext) -> pb.EnrolReply:
        key = _verify_signing_request(request.request_der)
        chain = self.membership.enrol_key(request.secret, key, request.name, request.cluster)
        if request.secret:
            subject = get_certificate_subject(chain)
            log.info("enrolled", name=subject.name, role=subject.role, cluster=subject.cluster)
        return pb.EnrolReply(chain_pem=chain)


def _verify_signing_request(request_der: bytes) -> EllipticCurvePublicKey:
    """Return the request's public key. Its signature proves possession of the private key."""
    with suppress(ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        request = x509.load_der_x509_csr(request_der)
        key = request.public_key()
        if (
            isinstance(key, EllipticCurvePublicKey)
            and key.curve.name == "secp256r1"
            and request.is_signature_valid
        ):
            return key
    raise MecflError("request_der is not a valid signing request for a P-256 key")
