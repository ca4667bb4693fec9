"""The server's state for one SecAgg+ sum, and its unmasking. This module performs no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mec_core.errors import ProtocolError
from mec_core.messages import Reply
from mec_core.privacy.secagg import masks
from mec_core.privacy.secagg.messages import (
    EncryptedShares,
    PublicKeys,
    RevealedShares,
    ShareKeysRequest,
)
from mec_core.privacy.secagg.neighbour_graph import NeighbourGraph
from mec_core.privacy.secagg.shamir import reconstruct_secret
from mec_core.tensors.compression import EncodedVector
from mec_core.tensors.weights import Array


@dataclass(frozen=True)
class CohortSum:
    """The sum of the inputs of `contributors`, each encoded for a sum of `member_count` devices."""

    contributors: frozenset[str]
    words: Array
    member_count: int


class SecAggSession:
    """One run of the protocol, among the devices of `cohort` that have `public_keys`."""

    def __init__(self, cohort: Sequence[str], public_keys: Mapping[str, PublicKeys]) -> None:
        self.survivors = [name for name in cohort if name in public_keys]  # only ever shrinks
        self.graph = NeighbourGraph(tuple(self.survivors))
        self._public_keys = public_keys
        self._shares_by_sender: dict[str, dict[str, bytes]] = {}  # by recipient

    def create_share_requests(self, *, is_new_cohort: bool) -> dict[str, ShareKeysRequest]:
        """Return, for each member, the request that carries its neighbours' public keys."""
        requests = {}
        for name in self.graph.members:
            keys = [self._public_keys[neighbour] for neighbour in self.graph.get_neighbours(name)]
            requests[name] = ShareKeysRequest(
                members=self.graph.members,
                mask_keys=tuple(item.mask_key for item in keys),
                encryption_keys=tuple(item.encryption_key for item in keys if is_new_cohort),
            )
        return requests

    def accept_shares(self, sender: str, reply: Reply | None) -> bool:
        """Store `reply` if it has a ciphertext for each neighbour. Return whether one is stored."""
        recipients = self.graph.get_neighbours(sender)
        if isinstance(reply, EncryptedShares) and len(reply.ciphertexts) == len(recipients):
            self._shares_by_sender[sender] = dict(zip(recipients, reply.ciphertexts, strict=True))
        return sender in self._shares_by_sender

    def get_shares_for(self, recipient: str) -> EncryptedShares:
        """Return the ciphertexts that the neighbours of `recipient` addressed to it."""
        shares, senders = self._shares_by_sender, self.graph.get_neighbours(recipient)
        return EncryptedShares(
            ciphertexts=tuple(
                shares[name][recipient] if name in shares else b"" for name in senders
            )
        )

    def unmask_sum(
        self,
        masked_inputs: Mapping[str, EncodedVector],
        revealed_shares: Mapping[str, RevealedShares],
        word_dtype: str,
    ) -> CohortSum:
        """Sum the survivors' inputs, less their self masks and the masks shared with dropouts.

        Raises `ProtocolError` if a secret cannot be reconstructed.
        """
        survivors = frozenset(self.survivors)
        shares_by_holder = {
            holder: dict(zip(self.graph.get_neighbours(holder), reply.shares, strict=False))
            for holder, reply in revealed_shares.items()
            if holder in survivors
        }
        total = np.zeros_like(masked_inputs[self.survivors[0]].data.view(word_dtype))
        for name in self._shares_by_sender.keys() & self.graph.members:
            secret = self._reconstruct_secret(name, shares_by_holder)
            if name in survivors:
                is_valid = masks.compute_commitment(secret) == self._public_keys[name].commitment
                total += masked_inputs[name].data.view(word_dtype)
                masks.add_self_mask(total, secret, subtract=True)
            else:
                key_pair = masks.KeyPair(secret)
                is_valid = key_pair.public_key == self._public_keys[name].mask_key
                for neighbour in survivors.intersection(self.graph.get_neighbours(name)):
                    masks.add_pairwise_mask(total, key_pair, self._public_keys[neighbour].mask_key)
            if not is_valid:
                raise ProtocolError(f"the shares of {name}'s secret are inconsistent")
        return CohortSum(survivors, total, len(self.graph.members))

    def _reconstruct_secret(
        self, owner: str, shares_by_holder: Mapping[str, Mapping[str, bytes]]
    ) -> bytes:
        graph, share_by_index = self.graph, dict[int, bytes]()
        for index, holder in enumerate(graph.get_neighbours(owner)):
            if share := shares_by_holder.get(holder, {}).get(owner):
                share_by_index[index] = share
            if len(share_by_index) == graph.threshold:
                return reconstruct_secret(share_by_index)
        raise ProtocolError(
            f"received {len(share_by_index)} shares of {owner}'s secret, "
            f"and the threshold is {graph.threshold}"
        )
