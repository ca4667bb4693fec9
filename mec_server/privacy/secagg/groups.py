"""Assigns devices to the groups that are summed under `protection = "grouped"`.

Groups persist across rounds for two reasons: sums over changing groups could be solved for single
updates, and the defence scores a group by its history. The assignment depends on the server's
secret seed, so attackers cannot arrange to be in different groups.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
import xxhash

from mec_core.job.privacy_rules import MIN_MEMBER_COUNT
from mec_core.tensors.state import ComponentState, StatefulComponent, export_state, restore_state

NO_GROUP = -1


class GroupMembership(StatefulComponent):
    """The group ID of each device that has ever been assigned one."""

    state_prefix: ClassVar[str] = "privacy.v1"

    def __init__(self) -> None:
        self._group_id_by_name_hash: dict[int, int] = {}

    def state_dict(self) -> ComponentState:
        rows = list(self._group_id_by_name_hash.items())
        return {"groups": np.array(rows, np.uint64).reshape(-1, 2)}

    def load_state_dict(self, state: ComponentState) -> None:
        # The dataset statistics have the same prefix, so `state` may have only their key.
        self._group_id_by_name_hash = dict(state["groups"].tolist()) if "groups" in state else {}

    def assign_devices(self, devices: Sequence[str], group_size: int) -> list[list[str]]:
        """Return the groups of `devices` that are large enough to mask, and record them.

        New devices, and devices with too few of their group online, form new groups once there are
        `group_size` of them. Until then, new devices join the smallest groups and the others wait.
        """
        full_sizes = Counter(self._group_id_by_name_hash.values())
        online_members = defaultdict(list)
        for name in devices:
            online_members[self._get_group_id(name)].append(name)
        groups = {
            group_id: members
            for group_id, members in online_members.items()
            if group_id != NO_GROUP and len(members) >= MIN_MEMBER_COUNT
        }
        unassigned = [name for name in devices if self._get_group_id(name) not in groups]
        if new_group_count := len(unassigned) // group_size:
            first_id = max(full_sizes, default=NO_GROUP) + 1
            for index in range(new_group_count):
                groups[first_id + index] = unassigned[index::new_group_count]
        elif groups:
            for name in unassigned:
                if full_sizes[self._get_group_id(name)] < MIN_MEMBER_COUNT:
                    min(groups.values(), key=len).append(name)
        for group_id, members in groups.items():
            self._group_id_by_name_hash |= dict.fromkeys(map(_hash_name, members), group_id)
        return sorted(groups.values(), key=min)

    def _get_group_id(self, name: str) -> int:
        return self._group_id_by_name_hash.get(_hash_name(name), NO_GROUP)


def assign_groups(
    devices: Sequence[str], group_size: int, secret_seed: int, state: ComponentState
) -> tuple[list[list[str]], ComponentState]:
    """Group `devices`, starting from a checkpoint's `state`. Also return the state to store."""
    membership = GroupMembership()
    restore_state(membership, state)
    groups = membership.assign_devices(shuffle_names(devices, secret_seed), group_size)
    return groups, export_state(membership)


def shuffle_names(names: Iterable[str], secret_seed: int) -> list[str]:
    """Sort `names` by a keyed hash, so the relative order of two names never changes."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{secret_seed} {name}".encode()).digest())


def _hash_name(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode())
