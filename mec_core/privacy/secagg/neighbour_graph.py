"""The communication graph and thresholds of SecAgg+ (Bell et al., 2020).

The members of a sum form a cycle, and each shares masks with its nearest members on both sides: a
Harary graph, which is complete for up to 21 members. Devices derive the graph and its thresholds
from the member list, so a server cannot lower them.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from mec_core.job.privacy_rules import MIN_MEMBER_COUNT

MAX_MEMBER_COUNT = 1 << 14


@dataclass(frozen=True)
class NeighbourGraph:
    """The graph over `members`, which are device names in cyclic order."""

    members: tuple[str, ...]

    @property
    def quorum(self) -> int:
        """The minimum number of inputs in an unmasked sum."""
        return _compute_majority(len(self.members))

    @property
    def threshold(self) -> int:
        """The number of shares that reconstruct a secret.

        It is a majority of the holders, and each reveals one of its two shares, so a server can
        never reconstruct both secrets of a member.
        """
        return _compute_majority(min(len(self.members), 2 * self._radius + 1))

    def get_neighbours(self, name: str) -> tuple[str, ...]:
        """Return the holders of the shares of `name`, including itself, in share order."""
        members, index = self.members, self._index_by_name[name]
        if len(members) <= 2 * self._radius + 1:
            return members
        start = (index - self._radius) % len(members)
        stop = (index + self._radius) % len(members) + 1
        return members[start:stop] if start < stop else members[start:] + members[:stop]

    def can_unmask(self, survivors: Collection[str]) -> bool:
        """Return whether `survivors` reach the quorum and form a connected subgraph.

        The sum of each component of a disconnected subgraph could be unmasked separately.
        """
        indices = sorted(self._index_by_name[n] for n in self._index_by_name.keys() & survivors)
        if len(indices) < self.quorum:
            return False
        cycle = [*indices, indices[0] + len(self.members)]
        gap_count = sum(second - first > self._radius for first, second in pairwise(cycle))
        return gap_count < 2

    @cached_property
    def _radius(self) -> int:
        """The number of neighbours on each side."""
        return 2 * max(1, len(self.members) - 1).bit_length()

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.members)}


def _compute_majority(count: int) -> int:
    return max(MIN_MEMBER_COUNT, count // 2 + 1)
