"""Which shards a rank reads now, and which come later. A batch's request carries this to the worker."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

HORIZON = 1024  # The later shards that a request names at most.
_FEWEST_NEXT = 8  # Shards that are fetched ahead even when `mix` is smaller.


class Upcoming(NamedTuple):
    """Shard numbers in the order of need. They are arrays, which cost little to send and to compare."""

    in_use: Sequence[int]
    later: Sequence[int]
    later_groups: Sequence[int]  # For each later shard, the number of the group that it is interleaved with.

    @property
    def next(self) -> Sequence[int]:
        """The shards that are worth fetching now."""
        n_in_next_group = bisect_right(self.later_groups, self.later_groups[0]) if self.later else 0
        return self.later[: max(n_in_next_group, _FEWEST_NEXT)]

    def distances(self) -> dict[int, int]:
        """For each shard, how many groups away it is. Those in use have 0."""
        distances = dict.fromkeys(self.in_use, 0)
        for shard, group in zip(self.later, self.later_groups, strict=True):
            distances.setdefault(shard, 1 + group - self.later_groups[0])
        return distances


def upcoming_by_batch(groups: Sequence[np.ndarray], taken: int, batch_size: int) -> Iterator[Upcoming]:
    """For each batch after `taken` samples, without end. A group's rows are shard, start and stop."""
    shards = array("i", (shard for group in groups for shard in group[:, 0].tolist()))
    group_of = array("i", (number for number, group in enumerate(groups) for _ in range(len(group))))
    # The last group has no end, so that it stays in use for a batch that holds only padding.
    ends = np.cumsum([(group[:, 2] - group[:, 1]).sum() for group in groups[:-1]]).tolist()
    known = None
    for position in count(taken, batch_size):
        first, last = bisect_right(ends, position), bisect_right(ends, position + batch_size - 1)
        if (first, last) != known:
            known = first, last
            start, stop = bisect_right(group_of, first - 1), bisect_right(group_of, last)
            upcoming = Upcoming(shards[start:stop], shards[stop : stop + HORIZON], group_of[stop : stop + HORIZON])
        yield upcoming
