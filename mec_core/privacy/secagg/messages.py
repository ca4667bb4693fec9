"""The SecAgg+ messages for key exchange and unmasking. `agent.proto` specifies their order.

Each list has one item for each of `NeighbourGraph.get_neighbours(device)`, in that order. A
missing item is an empty byte string.
"""

from typing import Annotated, TypeAlias

from pydantic import ConfigDict, Field

from mec_core.base_model import FrozenModel
from mec_core.job.privacy_rules import MIN_MEMBER_COUNT
from mec_core.privacy.secagg.neighbour_graph import MAX_MEMBER_COUNT

KeyBytes: TypeAlias = Annotated[bytes, Field(min_length=32, max_length=32)]
ShortBytes: TypeAlias = Annotated[bytes, Field(max_length=128)]
BytesByNeighbour: TypeAlias = Annotated[tuple[ShortBytes, ...], Field(max_length=128)]
MemberNames: TypeAlias = Annotated[
    tuple[str, ...], Field(min_length=MIN_MEMBER_COUNT, max_length=MAX_MEMBER_COUNT)
]


class SecAggMessage(FrozenModel):
    """A message whose byte strings are base64 in JSON."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class AdvertiseKeysRequest(SecAggMessage):
    """Requests new `PublicKeys`, which replace any that the device has not used yet."""


class SignedKey(SecAggMessage):
    """The public key for a device's `EncryptedShares`. It lasts as long as the worker process."""

    key: KeyBytes
    signature: ShortBytes  # of `key`, by the device's identity
    chain: str = Field(max_length=8192)  # the device's certificate chain


class PublicKeys(SecAggMessage):
    """A device's public keys for one sum. Its `EncryptedShares` authenticate `mask_key`."""

    mask_key: KeyBytes  # for pairwise masks
    commitment: KeyBytes  # to the seed of the self mask
    encryption_key: SignedKey


class ShareKeysRequest(SecAggMessage):
    """Requests `EncryptedShares` of the device's secrets for its neighbours among `members`.

    `encryption_keys` is empty if the neighbours' keys are those of the device's previous sum.
    """

    members: MemberNames
    mask_keys: tuple[KeyBytes, ...]
    encryption_keys: tuple[SignedKey, ...] = ()


class EncryptedShares(SecAggMessage):
    """The Shamir shares that a device sends or receives, each encrypted for one neighbour."""

    ciphertexts: BytesByNeighbour


class MaskingParameters(EncryptedShares):
    """The shares with which a device masks an update, and its `UpdateEncoding.ranges`."""

    ranges: tuple[Annotated[float, Field(ge=1e-12, le=1e12)], ...] = ()


class UnmaskRequest(SecAggMessage):
    """Requests `RevealedShares`. `survivors` are the members whose masked vectors arrived.

    `next_share_request` starts the key exchange of the next sum, which saves a round trip.
    """

    survivors: MemberNames
    next_share_request: ShareKeysRequest | None = None


class RevealedShares(SecAggMessage):
    """A share of each survivor's self-mask seed, and of each dropout's private mask key.

    `next_encrypted_shares` answers `next_share_request`, unless the device refused it.
    `next_public_keys` are for the `ShareKeysRequest` after that.
    """

    shares: BytesByNeighbour
    next_encrypted_shares: EncryptedShares | None = None
    next_public_keys: PublicKeys
