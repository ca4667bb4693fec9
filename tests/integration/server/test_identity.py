"""Enrolment, authorisation, revocation and certificate renewal, against a real server."""

import os
import queue
import time
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest
from support.datasets import make_blobs
from support.testbed import get_error_line, run_command
from support.wait import wait_until

from edge_agent.rpc.session import ATTACH_METHOD_PATH
from mec_core.errors import MecflError
from mec_core.messages import Update
from mec_core.pki.certificates import (
    CertificateSubject,
    get_certificate_subject,
    load_certificate,
    load_private_key,
)
from mec_core.pki.identity import Identity
from mec_core.wire import PROTOCOL_VERSION
from mec_core.wire.enrolment import enrol_with_token, request_certificate
from mec_core.wire.tokens import EnrolmentToken
from mec_core.wire.transport import open_channel
from mec_core.wire.v1 import agent_pb2, operator_pb2, peer_pb2, study_pb2
from mec_core.wire.v1.operator_pb2_grpc import OperatorStub
from mec_server.federation.certificate_authority import (
    NEVER_EXPIRES,
    create_member_identity,
    create_root_identity,
    sign_certificate,
)
from mec_server.rpc.server import GrpcServers

PERMISSION_DENIED, UNAVAILABLE = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE


def attach_device(endpoint, identity, protocol_version=PROTOCOL_VERSION):
    """Open an `Attach` stream, and return it after its `Welcome` frame."""
    send_queue, hello = queue.SimpleQueue(), agent_pb2.Hello(protocol=protocol_version)
    send_queue.put(agent_pb2.AgentFrame(hello=hello).SerializeToString())
    channel = open_channel(endpoint, identity)
    stream = channel.stream_stream(ATTACH_METHOD_PATH)(iter(send_queue.get, None), timeout=30)
    stream.add_done_callback(lambda _: send_queue.put(None))
    stream.channel = channel  # keeps the channel from being garbage-collected
    assert agent_pb2.ServerFrame.FromString(next(stream)).HasField("welcome")
    return stream


def make_expiring_identity(server, identity):
    """Return `identity` with a certificate that expires in an hour."""
    issuer, subject = Identity.load(server.state / "server.json"), get_subject(identity)
    public_key = load_private_key(identity.key).public_key()
    return replace(
        identity, chain=sign_certificate(issuer, subject, public_key, time.time() + 3600)
    )


def receive_renewed_chain(stream):
    frames = map(agent_pb2.ServerFrame.FromString, stream)
    chain = next(frame.renewal.chain_pem for frame in frames if frame.HasField("renewal"))
    stream.cancel()
    return chain


def get_subject(identity):
    return get_certificate_subject(identity.chain)


def get_expiry_time(chain):
    return load_certificate(chain).not_valid_after_utc.timestamp()


def get_rpc_error(function, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments)
    return caught.value


def test_device_cannot_call_any_method_of_another_role(testbed, server):
    with open_channel(server.endpoint, testbed.enrol(server, "pi")) as channel:
        for module in (operator_pb2, peer_pb2, study_pb2):
            (service,) = module.DESCRIPTOR.services_by_name.values()
            for method in service.methods:
                call = channel.stream_stream(f"/{service.full_name}/{method.name}")
                responses = call(iter([b""]), timeout=30)  # b"" is any message with default fields
                assert get_rpc_error(list, responses).code() == PERMISSION_DENIED, method.full_name


def test_operator_cannot_attach_as_a_device(server):
    operator = Identity.load(server.state / "operator.json")
    assert get_rpc_error(attach_device, server.endpoint, operator).code() == PERMISSION_DENIED


def test_device_cannot_impersonate_another(testbed, server):
    def replace_contributor(request, reply):
        if isinstance(reply, Update):
            return replace(reply, contributors=frozenset({"alice"}), example_count=7)
        return reply

    # By naming the other device in an update.
    testbed.start_device(server, "alice", make_blobs(0))
    testbed.start_device(server, "mallory", make_blobs(1), tamper=replace_contributor)
    verdicts = server.run_job("job", defence="none")[0]["verdicts"]
    assert verdicts["mallory"]["examples"] == 7 != verdicts["alice"]["examples"]

    # By requesting its name at enrolment.
    token = EnrolmentToken.decode(server.client.token(), "device")
    second = enrol_with_token(token, testbed.directory / "second.json", "alice")
    assert get_subject(second).name == "alice-2"

    # By signing a certificate for it.
    subject = CertificateSubject("alice", "device", "default")
    forged = create_member_identity(second, subject, NEVER_EXPIRES)
    assert get_rpc_error(attach_device, server.endpoint, forged).code() == UNAVAILABLE


def test_revocation_closes_the_stream_and_persists_across_a_restart(testbed, server):
    identity = testbed.enrol(server, "pi")
    stream = attach_device(server.endpoint, identity)
    server.run_mecfl("revoke", "pi")
    assert get_rpc_error(list, stream).code() == PERMISSION_DENIED
    server.kill()
    server.start()
    assert "revoked" in get_rpc_error(attach_device, server.endpoint, identity).details()
    with pytest.raises(MecflError, match="revoked"):
        request_certificate(server.endpoint, identity)

    new_identity = testbed.enrol(server, "pi")  # a new token gives a new key, and so a new name
    assert new_identity.key != identity.key
    assert get_subject(new_identity).name == "pi-2"


def test_certificate_of_another_federation_is_rejected(testbed, server):
    trusted_root = testbed.enrol(server, "pi").root
    server_subject = CertificateSubject(server.name, "server")
    foreign_server = create_member_identity(create_root_identity(), server_subject, NEVER_EXPIRES)
    device_subject = CertificateSubject("pi", "device", "default")
    foreign_device = create_member_identity(foreign_server, device_subject, NEVER_EXPIRES)
    foreign_device = replace(foreign_device, root=trusted_root)
    assert get_rpc_error(attach_device, server.endpoint, foreign_device).code() == UNAVAILABLE
    assert not server.get_online_devices()


@pytest.mark.parametrize("forgery", ["foreign root", "device certificate", "signed by a server"])
def test_forged_server_certificate_is_rejected(testbed, server, forgery):
    device, subject = testbed.enrol(server, "pi"), CertificateSubject(server.name, "server")
    genuine = Identity.load(server.state / "server.json")
    if forgery == "foreign root":
        forged = create_member_identity(create_root_identity(), subject, NEVER_EXPIRES)
    elif forgery == "device certificate":
        forged = testbed.enrol(server, f"{server.name}.mecfl")
    else:
        forged = create_member_identity(genuine, subject, NEVER_EXPIRES)
        forged = replace(forged, chain=forged.chain + genuine.chain)
    for identity, is_trusted in [(genuine, True), (replace(forged, root=genuine.root), False)]:
        # These servers have no services, so a client that trusts them gets UNIMPLEMENTED.
        servers = GrpcServers(SimpleNamespace(identity=identity), "127.0.0.1", 0)
        servers.start()
        endpoint = replace(server.endpoint, port=servers.port)
        code = get_rpc_error(attach_device, endpoint, device).code()
        assert code == (grpc.StatusCode.UNIMPLEMENTED if is_trusted else UNAVAILABLE)
        if not is_trusted:  # so a token's secret is never sent there
            assert request_certificate(endpoint, device) is None
        servers.stop()


def test_plaintext_connection_is_rejected(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.endpoint.port}") as channel:
        error = get_rpc_error(OperatorStub(channel).View, operator_pb2.ViewRequest())
    assert error.code() == UNAVAILABLE


def test_protocol_mismatch_names_the_side_to_upgrade(testbed, server):
    identity = testbed.enrol(server, "pi")
    for version, side in [(PROTOCOL_VERSION + 1, "server"), (PROTOCOL_VERSION - 1, "agent")]:
        error = get_rpc_error(attach_device, server.endpoint, identity, version)
        assert f"upgrade mecfl on the {side}" in error.details()


def test_used_or_expired_token_gives_a_one_line_error(testbed, server):
    data_path = testbed.write_dataset("data", make_blobs(0))

    def run_join(token, state_name):
        options = ["--data", data_path, "--state", testbed.directory / state_name, "--name", "pi"]
        return run_command("edge-agent", "join", token, *options, check=False)

    token = server.run_mecfl("token").stdout.strip()
    assert run_join(token, "first").stdout == run_join(token, "first").stdout != ""  # idempotent
    assert "the token has no uses left" in get_error_line(run_join(token, "second"))
    assert "has expired" in get_error_line(run_join(server.client.token(hours=1e-9), "second"))
    assert (testbed.directory / "first/identity.json").stat().st_mode & 0o077 == 0


def test_token_binds_its_devices_to_a_cluster(testbed, server):
    token = EnrolmentToken.decode(server.client.token(cluster="cameras"), "device")
    identity_path = testbed.directory / "pi.json"
    with pytest.raises(MecflError, match="bound to cluster 'cameras'"):
        enrol_with_token(token, identity_path, "pi", cluster="other")
    assert get_subject(enrol_with_token(token, identity_path, "pi")).cluster == "cameras"


def test_remote_operator_can_log_in_and_be_revoked(testbed, server):
    environment = os.environ | {"MECFL_STATE": str(testbed.directory / "laptop")}
    output = run_command("mecfl", "login", server.client.token("operator"), env=environment).stdout
    assert "No jobs yet" in run_command("mecfl", "status", env=environment).stdout
    server.run_mecfl("revoke", output.removeprefix("Logged in as ").removesuffix(".\n"))
    assert "revoked" in get_error_line(run_command("mecfl", "status", check=False, env=environment))


def test_online_certificate_renews_and_expired_one_requires_readmission(testbed):
    server = testbed.start_server("server", "--certificate-days", 6 / 86_400)
    offline_identity = testbed.enrol(server, "offline")
    testbed.start_device(server, "online", make_blobs(0))
    identity_path = testbed.directory / "online/identity.json"

    first_expiry_time = get_expiry_time(Identity.load(identity_path).chain)
    wait_until(lambda: time.time() > first_expiry_time + 1)
    assert get_expiry_time(Identity.load(identity_path).chain) > first_expiry_time
    assert "online" in wait_until(server.get_online_devices)
    assert not server.read_log_events("device detached")

    assert get_rpc_error(attach_device, server.endpoint, offline_identity).code() == UNAVAILABLE
    with pytest.raises(MecflError, match="mecfl readmit"):
        request_certificate(server.endpoint, offline_identity)
    wait_until(lambda: server.client.steer_device("offline", "readmit"))
    attach_device(server.endpoint, request_certificate(server.endpoint, offline_identity)).cancel()


def test_missed_renewal_is_repeated_without_another_event(testbed, server):
    expiring_identity = make_expiring_identity(server, testbed.enrol(server, "pi"))
    for _ in range(2):
        chain = receive_renewed_chain(attach_device(server.endpoint, expiring_identity))
        recorded_expiry_time = server.get_device("pi")["certificate_expires"]
        assert get_expiry_time(chain) == recorded_expiry_time > time.time() + 86_400
    actions = [entry["action"] for entry in server.client.audit() if entry["subject"] == "pi"]
    assert actions == ["enrolled"]


def test_deleted_operator_file_is_replaced_and_a_restored_one_works(testbed, server):
    peer, operator_path = testbed.start_peer(server), server.state / "operator.json"
    old_identity, backup_path = Identity.load(operator_path), testbed.directory / "backup.tar"
    server.run_mecfl("backup", backup_path)
    operator_path.unlink()
    wait_until(operator_path.exists)
    assert server.client.status()
    wait_until(lambda: peer.client.audit() == server.client.audit())
    for endpoint in (server.endpoint, peer.endpoint):
        with open_channel(endpoint, old_identity) as channel:
            error = get_rpc_error(OperatorStub(channel).View, operator_pb2.ViewRequest())
        assert error.code() == PERMISSION_DENIED

    server.run_mecfl("restore", backup_path)
    wait_until(lambda: len(server.read_log_events("serving")) == 2)
    wait_until(lambda: server.run_mecfl("status", check=False).returncode == 0, 20)


@pytest.mark.parametrize("damaged_text", ["{", '{"version": 1}'])
def test_damaged_operator_file_does_not_block_renewals(testbed, server, damaged_text):
    identity, endpoint = testbed.enrol(server, "pi"), server.endpoint
    (server.state / "operator.json").write_text(damaged_text)
    wait_until(lambda: "operator.json is damaged" in server.log_path.read_text(), 20)
    assert receive_renewed_chain(attach_device(endpoint, make_expiring_identity(server, identity)))
