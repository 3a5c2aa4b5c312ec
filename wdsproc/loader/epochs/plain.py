"""Which samples each rank gets, and in which order, from the shards' sample counts alone.

An epoch puts the shards in a random order, and each shard's samples in a random order. A rank takes
one stretch of that sequence, so it touches few shards, and interleaves its shards a few at a time.
Interleaving keeps each shard's own order. So whatever is left at any moment is again a list of
stretches of shards, which can be given to another number of ranks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wdsproc.loader.epochs.order import Order, RankShares, share_bounds, share_size
from wdsproc.loader.epochs.upcoming import Upcoming, upcoming_by_batch

Pieces = np.ndarray  # A row each: shard, start and stop in that shard's order for the epoch.

_SHARD_ORDER, _SAMPLE_ORDER, _INTERLEAVING = range(3)  # These name random streams for `Order._random`.


@dataclass(frozen=True)
class EpochOrder(Order):
    def size_after(self, earlier: Sequence[RankShares]) -> int:
        return self._pool_after(earlier).size

    def addresses(self, rank: int, shares: RankShares, earlier: Sequence[RankShares] = ()) -> Iterator[np.ndarray]:
        pool = self._pool_after(earlier)
        start, stop = share_bounds(pool.size, rank, shares.world_size, shares.remainder)
        skip = shares.taken
        for group in self._groups(pool.cut(start, stop)):
            if skip < (size := _size(group)):
                yield self._interleaved(group)[skip:]
            skip = max(0, skip - size)
        # A short rank ends with one repeated sample as padding, unless it has taken that already.
        if shares.taken <= stop - start < share_size(pool.size, rank, shares.world_size, shares.remainder):
            repeated = start % pool.size
            yield self._interleaved(pool.cut(repeated, repeated + 1))

    def _pool_after(self, earlier: Sequence[RankShares]) -> "_Pool":
        pool = _Pool(self._whole_epoch())
        for past in earlier:
            pool = _Pool(self._left_after(pool, past))
        return pool

    def _whole_epoch(self) -> Pieces:
        shards = np.flatnonzero(self.counts)
        if self.shuffle:
            self._random(_SHARD_ORDER).shuffle(shards)
        return np.stack([shards, np.zeros_like(shards), self.counts[shards]], axis=1)

    def _left_after(self, pool: "_Pool", shares: RankShares) -> Pieces:
        """Return the pieces of the pool that no rank has taken under this division."""
        left = []
        for rank in range(shares.world_size):
            start, stop = share_bounds(pool.size, rank, shares.world_size, shares.remainder)
            taken = shares.taken
            for group in self._groups(pool.cut(start, stop)):
                size = _size(group)
                if taken < size:
                    if taken:
                        group[:, 1] += np.bincount(self._turns(group)[:taken], minlength=len(group))
                    left.append(group[group[:, 1] < group[:, 2]])
                taken = max(0, taken - size)
        return np.concatenate([*left, pool.cut(stop, pool.size)])  # With those that `drop` gave to nobody.

    def upcoming(
        self, rank: int, shares: RankShares, earlier: Sequence[RankShares], batch_size: int
    ) -> Iterator[Upcoming]:
        pool = self._pool_after(earlier)
        start, stop = share_bounds(pool.size, rank, shares.world_size, shares.remainder)
        pieces = pool.cut(start, stop)
        groups = self._groups(pieces) if self.shuffle else list(pieces[:, None])  # In order, one is read at a time.
        return upcoming_by_batch(groups, shares.taken, batch_size)

    def _groups(self, pieces: Pieces) -> list[Pieces]:
        """Divide the pieces evenly into groups of at most `mix`. The pieces of one group are read together."""
        return np.array_split(pieces, -(-len(pieces) // self.mix)) if len(pieces) else []

    def _turns(self, group: Pieces) -> np.ndarray:
        """For each sample of the group, the piece that it comes from."""
        turns = np.repeat(np.arange(len(group)), group[:, 2] - group[:, 1])
        if self.shuffle:
            self._random(_INTERLEAVING, *group[0].tolist()).shuffle(turns)
        return turns

    def _interleaved(self, group: Pieces) -> np.ndarray:
        """Return the group's samples in the order in which they are read, as rows of shard and position."""
        turns = self._turns(group)
        positions = np.empty_like(turns)
        positions[turns.argsort(kind="stable")] = np.concatenate(
            [self._sample_order(shard)[start:stop] for shard, start, stop in group.tolist()]
        )
        return np.stack([group[turns, 0], positions], axis=1)

    def _sample_order(self, shard: int) -> np.ndarray:
        count = int(self.counts[shard])
        return self._random(_SAMPLE_ORDER, shard).permutation(count) if self.shuffle else np.arange(count)


def _size(pieces: Pieces) -> int:
    return int((pieces[:, 2] - pieces[:, 1]).sum())


class _Pool:
    """Pieces laid end to end."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._ends = np.cumsum(pieces[:, 2] - pieces[:, 1])
        self.size = _size(pieces)

    def cut(self, start: int, stop: int) -> Pieces:
        """Return the pieces that hold the samples from `start` to `stop`, with the first and the last trimmed."""
        if start >= stop:
            return self._pieces[:0]
        first, last = np.searchsorted(self._ends, [start, stop - 1], side="right")
        pieces = self._pieces[first : last + 1].copy()
        pieces[0, 1] = pieces[0, 2] - (self._ends[first] - start)
        pieces[-1, 2] -= self._ends[last] - stop
        return pieces
