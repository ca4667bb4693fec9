"""The device's side of SecAgg+ (Bell et al., 2020).

The client checks every threshold itself. Each step runs once per set of keys, and revealing shares
deletes the keys, so no server obtains both kinds of share for one neighbour.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from edge_agent.errors import PolicyRefusalError
from mec_core.errors import MecflError
from mec_core.privacy.secagg import masks
from mec_core.privacy.secagg.messages import (
    EncryptedShares,
    PublicKeys,
    RevealedShares,
    ShareKeysRequest,
    SignedKey,
    UnmaskRequest,
)
from mec_core.privacy.secagg.neighbour_graph import NeighbourGraph
from mec_core.privacy.secagg.shamir import SHARE_BYTES, generate_secret, split_secret
from mec_core.reasons import ReasonCode
from mec_core.tensors.weights import Array


class KeySigner(Protocol):
    """Signs this device's public keys, and verifies those of other devices."""

    chain: str  # this device's certificate chain

    def sign(self, message: bytes) -> bytes:
        """Return this device's signature of `message`."""

    def verify_signature(self, name: str, chain: str, message: bytes, signature: bytes) -> bool:
        """Return whether `chain` certifies the device `name`, and that device signed `message`."""


class _Secrets:
    """The secrets for one sum."""

    def __init__(self) -> None:
        self.seed = generate_secret()  # of the self mask
        self.private_mask_key = generate_secret()
        self.mask_key_pair = masks.KeyPair(self.private_mask_key)


class _Neighbour(NamedTuple):
    mask_key: bytes  # authentic only once the neighbour's shares have been decrypted
    cipher: masks.ShareCipher


@dataclass
class _Session:
    """The state of one sum, from the exchange of shares until unmasking."""

    secrets: _Secrets
    graph: NeighbourGraph
    neighbours: dict[str, _Neighbour]  # without this device
    members_hash: bytes
    # By owner: a share of its seed, followed by a share of its private mask key.
    shares: dict[str, bytes] = field(default_factory=dict)
    received: EncryptedShares | None = None  # the message from which `shares` were decrypted
    has_masked: bool = False

    def encrypt_shares(self, sender: str, recipient: str, shares: bytes) -> bytes:
        mask_key, cipher = self.neighbours[recipient]
        mask_keys = self.secrets.mask_key_pair.public_key + mask_key
        return cipher.encrypt_shares(shares, self._get_associated_data(sender, mask_keys))

    def decrypt_shares(self, sender: str, ciphertext: bytes) -> bytes:
        mask_key, cipher = self.neighbours[sender]
        mask_keys = mask_key + self.secrets.mask_key_pair.public_key
        return cipher.decrypt_shares(ciphertext, self._get_associated_data(sender, mask_keys))

    def _get_associated_data(self, sender: str, mask_keys: bytes) -> bytes:
        """Two devices that share a mask thereby agree on the members and on both mask keys.

        The recipient's mask key is new for each sum, so a ciphertext cannot be replayed.
        """
        return self.members_hash + mask_keys + sender.encode()


class SecAggClient:
    """Runs the protocol's steps for the device `name`, in the order of these methods."""

    def __init__(self, name: str, signer: KeySigner) -> None:
        self._name, self._signer = name, signer
        self._encryption_key_pair = masks.KeyPair(generate_secret())
        self._verified_keys: dict[str, tuple[SignedKey, masks.ShareCipher]] = {}
        self._unused_secrets: _Secrets | None = None
        self._session: _Session | None = None

    def generate_keys(self) -> PublicKeys:
        """Create the secrets for a new sum, replacing any unused ones."""
        self._unused_secrets = secrets = _Secrets()
        return PublicKeys(
            mask_key=secrets.mask_key_pair.public_key,
            commitment=masks.compute_commitment(secrets.seed),
            encryption_key=self._signed_key,
        )

    def split_secrets(self, request: ShareKeysRequest) -> EncryptedShares:
        """Start a session, and return a share of its secrets for each neighbour."""
        secrets = self._unused_secrets
        if secrets is None or secrets.mask_key_pair.public_key not in request.mask_keys:
            raise PolicyRefusalError(ReasonCode.SECAGG_KEYS_STALE)
        session = self._create_session(request, secrets)
        holders = session.graph.get_neighbours(self._name)
        seed_shares = split_secret(secrets.seed, len(holders), session.graph.threshold)
        key_shares = split_secret(secrets.private_mask_key, len(holders), session.graph.threshold)
        shares = {name: seed_shares[i] + key_shares[i] for i, name in enumerate(holders)}
        session.shares[self._name] = shares[self._name]
        self._session, self._unused_secrets = session, None
        ciphertexts = {
            name: session.encrypt_shares(self._name, name, shares[name])
            for name in session.neighbours
        }
        return EncryptedShares(ciphertexts=tuple(ciphertexts.get(name, b"") for name in holders))

    def receive_shares(self, encrypted_shares: EncryptedShares) -> NeighbourGraph:
        """Decrypt the neighbours' shares. The device masks with exactly those that sent some."""
        session = self._get_session(has_masked=False)
        if encrypted_shares is session.received:
            return session.graph
        shares, last_error = {self._name: session.shares[self._name]}, ""
        senders = session.graph.get_neighbours(self._name)
        for name, ciphertext in zip(senders, encrypted_shares.ciphertexts, strict=False):
            if ciphertext and name != self._name:
                try:
                    shares[name] = session.decrypt_shares(name, ciphertext)
                except MecflError as error:
                    last_error = f"{name}: {error}"
        if last_error and len(shares) == 1:  # none decrypts, so they are for replaced keys
            raise PolicyRefusalError(ReasonCode.SECAGG_KEYS_STALE)
        if last_error:
            raise _make_request_error(last_error)
        if len(shares) < session.graph.threshold:
            raise _make_request_error(
                f"too few neighbours sent shares: {len(shares)} of {session.graph.threshold}"
            )
        session.shares, session.received = shares, encrypted_shares
        return session.graph

    def mask_words(self, words: Array) -> None:
        """Add the self mask and the pairwise masks to `words`, in place."""
        session = self._get_session(has_masked=False)
        assert len(session.shares) >= session.graph.threshold
        session.has_masked = True
        masks.add_self_mask(words, session.secrets.seed)
        for name in session.shares.keys() - {self._name}:
            remote_key = session.neighbours[name].mask_key
            masks.add_pairwise_mask(words, session.secrets.mask_key_pair, remote_key)

    def get_survivors(self, request: UnmaskRequest) -> set[str]:
        """Return the members of the session that `request` lists as survivors."""
        return set(request.survivors).intersection(self._get_session(has_masked=True).graph.members)

    def release_shares(self, request: UnmaskRequest, min_survivor_count: int) -> RevealedShares:
        """End the session, and return the shares with which the server unmasks the sum."""
        survivors = self.get_survivors(request)
        session, self._session = self._get_session(has_masked=True), None
        graph, owners = session.graph, session.graph.get_neighbours(self._name)
        surviving_owners = survivors.intersection(owners)
        if self._name not in survivors or not surviving_owners <= session.shares.keys():
            raise _make_request_error("the survivors are not those that this device masked with")
        if (
            len(surviving_owners) < graph.threshold
            or len(survivors) < min_survivor_count
            or not graph.can_unmask(survivors)
        ):
            raise _make_request_error(f"{len(survivors)} survivors are too few to unmask the sum")
        shares = []
        for name in owners:
            pair = session.shares.get(name, b"")
            shares.append(pair[:SHARE_BYTES] if name in survivors else pair[SHARE_BYTES:])

        next_encrypted_shares = None
        if request.next_share_request:
            with suppress(MecflError):  # the server repeats the request, and then gets the error
                next_encrypted_shares = self.split_secrets(request.next_share_request)
        return RevealedShares(
            shares=tuple(shares),
            next_encrypted_shares=next_encrypted_shares,
            next_public_keys=self.generate_keys(),
        )

    def _create_session(self, request: ShareKeysRequest, secrets: _Secrets) -> _Session:
        members, graph = request.members, NeighbourGraph(request.members)
        if self._name not in members or len(set(members)) < len(members):
            raise _make_request_error("the member list omits this device, or has a duplicate")
        names = graph.get_neighbours(self._name)
        signed_keys = request.encryption_keys or (None,) * len(names)
        if not len(request.mask_keys) == len(signed_keys) == len(names):
            raise _make_request_error(
                f"expected public keys of {len(names)} devices, got {len(request.mask_keys)}"
            )
        neighbours = {
            name: _Neighbour(mask_key, self._get_cipher(name, signed_key))
            for name, mask_key, signed_key in zip(
                names, request.mask_keys, signed_keys, strict=True
            )
            if name != self._name
        }
        members_hash = hashlib.sha256(ascii(members).encode()).digest()
        return _Session(secrets, graph, neighbours, members_hash)

    def _get_cipher(self, name: str, signed_key: SignedKey | None) -> masks.ShareCipher:
        """Return the cipher for the device `name`. None selects the key that it used last."""
        verified_key, cipher = self._verified_keys.get(name, (None, None))
        if cipher and signed_key in (None, verified_key):
            return cipher
        if signed_key is None:
            raise PolicyRefusalError(ReasonCode.SECAGG_KEYS_STALE)
        key = signed_key.key
        if not self._signer.verify_signature(name, signed_key.chain, key, signed_key.signature):
            raise _make_request_error(f"the public key of {name} is not signed by that device")
        cipher = masks.ShareCipher(self._encryption_key_pair, key)
        self._verified_keys[name] = signed_key, cipher
        return cipher

    @cached_property
    def _signed_key(self) -> SignedKey:
        key = self._encryption_key_pair.public_key
        return SignedKey(key=key, signature=self._signer.sign(key), chain=self._signer.chain)

    def _get_session(self, *, has_masked: bool) -> _Session:
        if self._session is None:
            raise PolicyRefusalError(ReasonCode.SECAGG_KEYS_STALE)
        if self._session.has_masked != has_masked:
            raise _make_request_error("the protocol step is out of order or repeated")
        return self._session


def _make_request_error(detail: str) -> PolicyRefusalError:
    return PolicyRefusalError(ReasonCode.SECAGG_REQUEST_INVALID, detail)
