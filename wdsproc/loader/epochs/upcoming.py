"""Which shards a rank reads now, and which come later. A batch's request carries this to the worker."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, pairwise
from typing import NamedTuple

import numpy as np

HORIZON = 1024  # A request names at most this many later shards.
_FEWEST_NEXT = 8  # Shards that are fetched ahead even when `mix` is smaller.
_SMALLEST_WINDOW = 64
# A shard is worth downloading for a window that reads either this share of it or this many of its samples.
_SHARE_WORTH_FETCHING, _SAMPLES_WORTH_FETCHING = 0.02, 8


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

    def within(self, first_shards: Sequence[int], n_shards: int) -> "Upcoming":
        """The part that concerns one dataset, in its own numbers. In a blend, it begins at each of `first_shards`."""
        own_shards = [range(first, first + n_shards) for first in first_shards]
        in_use = array("i", (shard - own.start for shard in self.in_use for own in own_shards if shard in own))
        later, later_groups = array("i"), array("i")
        for shard, group in zip(self.later, self.later_groups, strict=True):
            for own in own_shards:
                if shard in own:
                    later.append(shard - own.start)
                    later_groups.append(group)
        return Upcoming(in_use, later, later_groups)

    def distances(self) -> dict[int, int]:
        """For each shard, how many groups away it is. Those in use have 0."""
        distances = dict.fromkeys(self.in_use, 0)
        for shard, group in zip(self.later, self.later_groups, strict=True):
            distances.setdefault(shard, 1 + group - self.later_groups[0])
        return distances


def upcoming_by_batch(groups: Sequence[np.ndarray], taken: int, batch_size: int) -> Iterator[Upcoming]:
    """Yield an `Upcoming` for each batch after `taken` samples, without end. A group's rows are shard, start, stop."""
    # The last group has no end, so that it stays in use for a batch that holds only padding.
    ends = np.cumsum([(group[:, 2] - group[:, 1]).sum() for group in groups[:-1]]).tolist()
    spans = ((bisect_right(ends, at), bisect_right(ends, at + batch_size - 1)) for at in count(taken, batch_size))
    return _upcoming([group[:, 0] for group in groups], spans)


def upcoming_by_window(
    shards: np.ndarray, batch_starts: Iterable[int], counts: np.ndarray, mix: int
) -> Iterator[Upcoming]:
    """Yield an `Upcoming` for each batch of an order that has no groups of shards.

    `shards` has the shard of each sample that the rank will read. The samples are cut into windows of half a group's
    size. A shard that gives a window only a few is not named, so it is read by range instead of being downloaded.
    """
    n_shards = max(1, int(np.count_nonzero(counts)))
    size = max(_SMALLEST_WINDOW, mix * int(counts.sum()) // (2 * n_shards))
    windows = []
    for start in range(0, len(shards), size):
        used, n_samples = np.unique(shards[start : start + size], return_counts=True)
        windows.append(used[n_samples >= np.minimum(counts[used] * _SHARE_WORTH_FETCHING, _SAMPLES_WORTH_FETCHING)])
    ends = pairwise(chain(batch_starts, [len(shards)]))
    return _upcoming(windows, ((start // size, (stop - 1) // size) for start, stop in ends))


def _upcoming(groups: Sequence[np.ndarray], spans: Iterable[tuple[int, int]]) -> Iterator[Upcoming]:
    """Yield an `Upcoming` for each span, which is the first and the last of the `groups` that a batch reads from."""
    shards = array("i", (shard for group in groups for shard in group.tolist()))
    group_of = array("i", (number for number, group in enumerate(groups) for _ in range(len(group))))
    known = None
    for first, last in spans:
        if (first, last) != known:
            known = first, last
            start, stop = bisect_right(group_of, first - 1), bisect_right(group_of, last)
            in_use = array("i", dict.fromkeys(shards[start:stop]))
            upcoming = Upcoming(in_use, shards[stop : stop + HORIZON], group_of[stop : stop + HORIZON])
        yield upcoming
