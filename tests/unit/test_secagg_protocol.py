"""The SecAgg+ protocol: masks cancel exactly, and clients enforce the thresholds."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_agent.errors import PolicyRefusalError
from edge_agent.privacy.key_signer import IdentityKeySigner
from edge_agent.privacy.secagg_client import SecAggClient
from mec_core.messages import (
    Refusal,
)
from mec_core.pki.certificates import CertificateSubject
from mec_core.privacy.secagg.messages import (
    AdvertiseKeysRequest,
    EncryptedShares,
    ShareKeysRequest,
    UnmaskRequest,
)
from mec_core.privacy.secagg.neighbour_graph import NeighbourGraph
from mec_core.privacy.secagg.shamir import generate_secret, reconstruct_secret, split_secret
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.compression import encode_words
from mec_server.federation.certificate_authority import (
    NEVER_EXPIRES,
    create_member_identity,
    create_root_identity,
)
from mec_server.privacy.secagg.groups import assign_groups
from mec_server.privacy.secagg.server import SecAggServer
from mecfl.simulator.devices import create_key_signer

ADVERTISE_KEYS, SHARE_KEYS, MASK_INPUT, UNMASK, NO_DROPOUT = range(5)
STEP_BY_REQUEST_TYPE = {
    AdvertiseKeysRequest: ADVERTISE_KEYS,
    ShareKeysRequest: SHARE_KEYS,
    UnmaskRequest: UNMASK,
}
NAMES = [f"d{n}" for n in range(40)]
SIGNERS = {name: create_key_signer(name) for name in NAMES}


class SecAggClientFleet:
    """Protocol clients with random inputs. Each stops responding at its dropout step."""

    def __init__(self, dropout_steps):
        self.dropout_steps = dict(zip(NAMES, dropout_steps, strict=False))
        self.clients = {name: SecAggClient(name, SIGNERS[name]) for name in self.dropout_steps}
        rng = np.random.default_rng(len(dropout_steps))
        self.inputs = {name: rng.integers(2**32, size=9, dtype="u4") for name in self.clients}
        self.revealed_shares = []
        self._requests = {}

    def send_requests(self, requests):
        self._requests = dict(requests)

    def iter_replies(self, timeout):
        for name, request in self._requests.items():
            if STEP_BY_REQUEST_TYPE[type(request)] < self.dropout_steps[name]:
                yield name, self._handle_request(self.clients[name], request)

    def cancel_requests(self):
        self._requests = {}

    def collect_inputs(self, shares_by_device):
        return {name: self._mask_input(name, shares) for name, shares in shares_by_device.items()}

    def compute_sums(self):
        return SecAggServer(self).compute_sums([list(self.clients)], self.collect_inputs, "<u4", 1)

    def get_devices_completing(self, step):
        return {name for name, dropout_step in self.dropout_steps.items() if dropout_step > step}

    def is_sum_of_survivors(self, total):
        survivors = self.get_devices_completing(MASK_INPUT)
        expected = np.sum([self.inputs[name] for name in survivors], axis=0, dtype="u4")
        return total.contributors == survivors and np.array_equal(total.words, expected)

    def _handle_request(self, client, request):
        if isinstance(request, AdvertiseKeysRequest):
            return client.generate_keys()
        if isinstance(request, ShareKeysRequest):
            return client.split_secrets(request)
        try:
            self.revealed_shares.append(client.release_shares(request, 3))
        except PolicyRefusalError as error:
            return Refusal(error.reason)
        return self.revealed_shares[-1]

    def _mask_input(self, name, encrypted_shares):
        if self.dropout_steps[name] <= MASK_INPUT:
            return Reason(ReasonCode.NO_REPLY)
        try:
            self.clients[name].receive_shares(encrypted_shares)
        except PolicyRefusalError as error:
            return error.reason
        self.clients[name].mask_words(words := self.inputs[name].copy())
        return encode_words(words)


def check_dropout_pattern(dropout_steps):
    fleet = SecAggClientFleet(dropout_steps)
    sums, threshold = (
        fleet.compute_sums(),
        max(3, len(fleet.get_devices_completing(ADVERTISE_KEYS)) // 2 + 1),
    )
    if len(fleet.get_devices_completing(UNMASK)) >= threshold:
        (total,) = sums
        assert fleet.is_sum_of_survivors(total)
    else:
        assert sums == []
        assert len(fleet.revealed_shares) < threshold
        assert (
            not fleet.revealed_shares or len(fleet.get_devices_completing(MASK_INPUT)) >= threshold
        )


def test_every_dropout_pattern_of_four_devices_gives_the_exact_sum_or_none():
    for dropout_steps in itertools.product(range(5), repeat=4):
        check_dropout_pattern(dropout_steps)


@given(st.lists(st.sampled_from([*range(4), *[NO_DROPOUT] * 6]), min_size=3, max_size=12))
def test_larger_cohorts_give_the_exact_sum_or_none(dropout_steps):
    check_dropout_pattern(dropout_steps)


@settings(max_examples=6)
@given(st.dictionaries(st.integers(0, 39), st.integers(0, 3), max_size=12))
def test_sparse_graph_tolerates_dropouts_at_every_step(step_by_index):
    fleet = SecAggClientFleet([step_by_index.get(n, NO_DROPOUT) for n in range(40)])
    assert len(NeighbourGraph(tuple(NAMES)).get_neighbours("d0")) == 25
    (total,) = fleet.compute_sums()
    assert fleet.is_sum_of_survivors(total)


@given(
    st.lists(
        st.lists(st.sampled_from([*range(4), *[NO_DROPOUT] * 20]), min_size=5, max_size=5),
        max_size=5,
    )
)
@settings(max_examples=25)
def test_consecutive_sums_are_exact_with_changing_dropouts(patterns):
    server = SecAggServer(fleet := SecAggClientFleet([NO_DROPOUT] * 5))
    for dropout_steps in [[NO_DROPOUT] * 5] * 2 + patterns + [[NO_DROPOUT] * 5]:
        fleet.dropout_steps = dict(zip(NAMES, dropout_steps, strict=False))
        sums = server.compute_sums([NAMES[:5]], fleet.collect_inputs, "<u4", 1)
        if dropout_steps.count(NO_DROPOUT) >= 3:
            assert fleet.is_sum_of_survivors(*sums)


def test_disconnected_survivors_are_not_unmasked():
    graph = NeighbourGraph(tuple(map(str, range(200))))
    assert graph.can_unmask([str(n) for n in range(120)])
    assert not graph.can_unmask([str(n) for n in range(200) if n % 100 < 80])


@given(st.integers(3, 9), st.randoms())
def test_reconstruction_requires_the_threshold_of_shares(threshold, random):
    secret = generate_secret()
    shares = list(enumerate(split_secret(secret, 10, threshold)))
    assert reconstruct_secret(dict(random.sample(shares, threshold))) == secret
    assert reconstruct_secret(dict(random.sample(shares, threshold - 1))) != secret


def make_clients_awaiting_unmask(count):
    """Return clients that have sent their masked inputs and await the unmask request."""
    fleet = SecAggClientFleet([UNMASK] * count)
    assert fleet.compute_sums() == []
    return fleet.clients


@pytest.mark.parametrize(
    "survivors", [["d0", "d1", "d2"], ["d0"] * 5, ["d0", "d1", "x", "y", "z"], NAMES[1:7]]
)
def test_client_refuses_an_invalid_survivor_list(survivors):
    with pytest.raises(PolicyRefusalError, match="survivors"):
        make_clients_awaiting_unmask(7)["d0"].release_shares(UnmaskRequest(survivors=survivors), 3)


def test_client_never_reveals_both_kinds_of_share():
    client = make_clients_awaiting_unmask(5)["d0"]
    client.release_shares(UnmaskRequest(survivors=NAMES[:5]), 3)
    with pytest.raises(PolicyRefusalError, match="no longer has the keys"):
        client.release_shares(UnmaskRequest(survivors=NAMES[:4]), 3)


def test_client_masks_one_input_per_set_of_keys():
    with pytest.raises(PolicyRefusalError, match="out of order or repeated"):
        make_clients_awaiting_unmask(3)["d0"].mask_words(np.zeros(4, "u4"))


def make_share_request(public_keys):
    return ShareKeysRequest(
        members=NAMES[:3],
        mask_keys=[keys.mask_key for keys in public_keys],
        encryption_keys=[keys.encryption_key for keys in public_keys],
    )


def test_client_requires_shares_from_enough_neighbours():
    clients = SecAggClientFleet([NO_DROPOUT] * 3).clients
    clients["d0"].split_secrets(make_share_request([c.generate_keys() for c in clients.values()]))
    with pytest.raises(PolicyRefusalError, match="too few"):
        clients["d0"].receive_shares(EncryptedShares(ciphertexts=[b""] * 3))


def test_encryption_keys_must_be_signed_by_their_device():
    client = SecAggClient("d0", SIGNERS["d0"])
    foreign_server = create_member_identity(
        create_root_identity(), CertificateSubject("mec-1", "server"), NEVER_EXPIRES
    )
    foreign_signer = IdentityKeySigner(
        create_member_identity(foreign_server, CertificateSubject("d2", "device"), NEVER_EXPIRES)
    )
    second = SecAggClient("d1", SIGNERS["d1"]).generate_keys()
    valid = SecAggClient("d2", SIGNERS["d2"]).generate_keys()
    client.split_secrets(make_share_request([client.generate_keys(), second, valid]))
    replaced_key = valid.encryption_key.model_copy(update={"key": second.encryption_key.key})
    for third in (
        SecAggClient("d2", foreign_signer).generate_keys(),
        SecAggClient("d3", SIGNERS["d3"]).generate_keys(),
        valid.model_copy(update={"encryption_key": replaced_key}),
    ):
        with pytest.raises(PolicyRefusalError, match="not signed by that device"):
            client.split_secrets(make_share_request([client.generate_keys(), second, third]))


def test_omitted_encryption_keys_must_be_known():
    clients = SecAggClientFleet([NO_DROPOUT] * 3).clients
    request = make_share_request([client.generate_keys() for client in clients.values()])
    with pytest.raises(PolicyRefusalError, match="no longer has the keys"):
        clients["d0"].split_secrets(request.model_copy(update={"encryption_keys": ()}))


@pytest.mark.parametrize("fault", ["replaced mask key", "replayed", "reflected", "truncated"])
def test_client_masks_only_with_authentic_and_new_mask_keys(fault):
    clients = list(SecAggClientFleet([NO_DROPOUT] * 3).clients.values())
    earlier_request = make_share_request([client.generate_keys() for client in clients])
    earlier_shares = clients[2].split_secrets(earlier_request)
    keys = [client.generate_keys() for client in clients]
    forged_key = {
        "replaced mask key": generate_secret(),
        "replayed": earlier_request.mask_keys[2],
        "reflected": keys[0].mask_key,
        "truncated": keys[2].mask_key,
    }[fault]
    own_request = make_share_request(
        [*keys[:2], keys[2].model_copy(update={"mask_key": forged_key})]
    )
    own, second, third = (
        client.split_secrets(own_request if client is clients[0] else make_share_request(keys))
        for client in clients
    )
    ciphertext = {
        "replaced mask key": third.ciphertexts[0],
        "replayed": earlier_shares.ciphertexts[0],
        "reflected": own.ciphertexts[2],
        "truncated": third.ciphertexts[0][:3],
    }[fault]
    shares = EncryptedShares(ciphertexts=[b"", second.ciphertexts[0], ciphertext])
    with pytest.raises(PolicyRefusalError, match="d2: the encrypted shares are corrupt"):
        clients[0].receive_shares(shares)


def test_groups_are_stable_when_devices_join_and_leave():
    groups, state = assign_groups(NAMES[:12], 3, 1, {})
    assert sorted(name for group in groups for name in group) == sorted(NAMES[:12])
    offline_device = groups[0][0]
    assert (
        assign_groups([n for n in NAMES[:12] if n != offline_device], 3, 1, state)[0] == groups[1:]
    )
    assert all(group in assign_groups(NAMES[:15], 3, 1, state)[0] for group in groups)
    assert sorted(map(len, assign_groups(NAMES[:13], 3, 1, state)[0])) == [3, 3, 3, 4]
    assert assign_groups(NAMES[:12], 3, 2, {})[0] != groups
