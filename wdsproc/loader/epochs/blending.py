"""The order of a blend's epoch.

A *lap* is one pass through all the samples of one source. Each source is an endless series of laps, and an epoch takes
the next stretch of that series. The sources alternate in an even pattern, whose slots are called *turns*, and the
pattern is cut into the ranks' shares. A source's turns are then filled lap by lap, in the order in which the ranks
reach them, so no sample comes again before the others have come. `order.py` explains *draws*.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import xxhash

from wdsproc.loader.epochs.order import Order, RankShares, share_bounds, share_size
from wdsproc.loader.epochs.upcoming import Upcoming, upcoming_by_window

_ROWS_IN_A_BLOCK = 1 << 16


@dataclass(frozen=True)
class BlendOrder(Order):
    """The order of a blend. Its `counts` are those of all the sources' shards, one source after the other."""

    shards: Sequence[range]  # For each source, the numbers of its shards.
    quotas: Sequence[int]  # Each source's samples in an epoch.
    _last_division: dict[object, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def has_same_samples_each_epoch(self) -> bool:
        return not any(quota % self._size_of(source) for source, quota in enumerate(self.quotas))

    def size_after(self, earlier: Sequence[RankShares]) -> int:
        size = sum(self.quotas)
        for past in earlier:
            size -= sum(stop - start for start, stop in _taken_bounds(size, past))
        return size

    def addresses(self, rank: int, shares: RankShares, earlier: Sequence[RankShares] = ()) -> Iterator[np.ndarray]:
        share = self._share(rank, shares, earlier)
        for start in range(0, len(share), _ROWS_IN_A_BLOCK):
            yield self.rows_of(share[start : start + _ROWS_IN_A_BLOCK])

    def upcoming(
        self, rank: int, shares: RankShares, earlier: Sequence[RankShares], batch_size: int
    ) -> Iterator[Upcoming]:
        shards = self.shards_of(self._share(rank, shares, earlier))
        return upcoming_by_window(shards, count(0, batch_size), self.counts, self.mix)

    def unordered_draws(self) -> np.ndarray:
        """Return the epoch's draws by source, and within a source by lap."""
        return np.concatenate([self._draws_of(source) for source in range(len(self.quotas))])

    def draws(self, world_size: int) -> np.ndarray:
        return self._divided(RankShares(world_size, "exact", 0), ())

    def _share(self, rank: int, shares: RankShares, earlier: Sequence[RankShares]) -> np.ndarray:
        """The draws that this rank has yet to take. A short rank's padding is the draw after its share."""
        key = self.seed, self.epoch, self.shuffle, self.mix, shares._replace(taken=0), tuple(earlier)
        if key not in self._last_division:
            self._last_division.clear()
            self._last_division[key] = self._divided(shares, earlier)
        draws = self._last_division[key]
        start, _ = share_bounds(len(draws), rank, shares.world_size, shares.remainder)
        size = share_size(len(draws), rank, shares.world_size, shares.remainder)
        return draws.take(np.arange(start + shares.taken, start + size), mode="wrap")

    def _divided(self, shares: RankShares, earlier: Sequence[RankShares]) -> np.ndarray:
        """The draws that are left, in the order of the ranks' shares."""
        pool = self.unordered_draws()
        for division, past in enumerate(earlier):
            places = self._places(pool, past, division)
            pool = np.delete(
                pool, np.concatenate([places[start:stop] for start, stop in _taken_bounds(len(pool), past)])
            )
        divided: np.ndarray = pool[self._places(pool, shares, len(earlier))]
        return divided

    def _draws_of(self, source: int) -> np.ndarray:
        """Return this epoch's stretch of the source's laps. Only the shards that it touches are expanded to samples."""
        size, quota, shards = self._size_of(source), self.quotas[source], self.shards[source]
        first_lap, start = divmod(self.epoch * quota, size)
        laps = np.arange(-(-(start + quota) // size))[:, None]
        # A source that is read all at once is shuffled as a whole.
        counts = self.counts[shards.start : shards.stop] if self._is_read_in_groups(source) else np.array([size])
        # Put the shards of each lap in order. In the endless series of laps, `firsts` is where each shard's samples
        # would begin without shuffling, and `begins` is where they do begin.
        order = np.tile(np.arange(len(counts)), (len(laps), 1))
        if self.shuffle:
            order = self._noise((first_lap + laps) * len(counts) + order, "shards", source).argsort(axis=1)
        sizes, firsts = counts[order].ravel(), (laps * size + (counts.cumsum() - counts)[order]).ravel()
        begins = sizes.cumsum() - sizes
        is_touched = (begins + sizes > start) & (begins < start + quota)
        sizes, firsts, begins = sizes[is_touched], firsts[is_touched], begins[is_touched]
        # Expand the shards to their samples, shuffle those within each shard, and cut the stretch out.
        steps = np.repeat(firsts - begins, sizes) + np.arange(begins[0], begins[-1] + sizes[-1])
        if self.shuffle:
            steps = steps[_shuffled_within(sizes, self._noise(first_lap * size + steps, "samples", source))]
        repeats, numbers = np.divmod(steps[start - begins[0] :][:quota], size)
        draws: np.ndarray = repeats * self._starts[-1] + self._starts[shards.start] + numbers
        return draws

    def _places(self, pool: np.ndarray, shares: RankShares, division: int) -> np.ndarray:
        """For each turn of the pattern, the place in the pool of the draw that fills it."""
        world_size = shares.world_size
        source_ends = self._starts[[shards.stop for shards in self.shards]]
        sizes = np.bincount(np.searchsorted(source_ends, pool % self._starts[-1], "right"), minlength=len(self.shards))
        # Spread each source's turns evenly between 0 and 1, and sort them all together.
        pattern = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes]).argsort(kind="stable")
        turns = np.empty_like(pattern)  # For each source in turn, where it comes in the pattern.
        turns[pattern] = np.arange(len(pool))
        bounds = [share_bounds(len(pool), rank, world_size, shares.remainder) for rank in range(world_size)]
        rank_starts = np.array([start for start, _ in bounds])
        places = pattern  # Its memory is used again.
        for source, (start, stop) in enumerate(zip(sizes.cumsum() - sizes, sizes.cumsum(), strict=True)):
            draws, own_turns = pool[start:stop], turns[start:stop]
            ranks = np.searchsorted(rank_starts, own_turns, "right") - 1
            # The turns that come soonest in their rank's share get the earliest laps.
            laps = draws // self._starts[-1]
            lap_of_turn = np.empty_like(laps)
            lap_of_turn[(own_turns - rank_starts[ranks]).argsort(kind="stable")] = laps
            # Within a lap, each rank has one stretch, so that it touches few shards.
            by_lap = lap_of_turn.argsort(kind="stable")
            own_places = np.arange(start, stop)
            if self._is_read_in_groups(source) and len(draws):
                group_sizes = self._group_sizes(draws, stretches=laps * world_size + ranks[by_lap])
                own_places = start + _shuffled_within(group_sizes, self._noise(draws, "turns", self.epoch, division))
            places[own_turns[by_lap]] = own_places
        return places

    def _group_sizes(self, draws: np.ndarray, stretches: np.ndarray) -> np.ndarray:
        """Cut each stretch of the draws evenly into groups of at most `mix` shards, and return their sizes in draws."""
        begins_stretch = np.diff(stretches, prepend=-1) != 0
        shard_starts = np.flatnonzero(begins_stretch | (np.diff(self.shards_of(draws), prepend=-1) != 0))
        stretch = begins_stretch[shard_starts].cumsum() - 1
        n_shards = np.bincount(stretch)[stretch]
        place_in_stretch = np.arange(len(stretch)) - np.searchsorted(stretch, stretch)
        group = place_in_stretch * -(-n_shards // self.mix) // n_shards
        begins_group = (place_in_stretch == 0) | (np.diff(group, prepend=-1) != 0)
        sizes: np.ndarray = np.diff(shard_starts[begins_group], append=len(draws))
        return sizes

    def _size_of(self, source: int) -> int:
        return int(self._starts[self.shards[source].stop] - self._starts[self.shards[source].start])

    def _is_read_in_groups(self, source: int) -> bool:
        """Whether the source is shuffled and has more than `mix` shards, so that it is read a few shards at a time."""
        shards = self.shards[source]
        return self.shuffle and int(np.count_nonzero(self.counts[shards.start : shards.stop])) > self.mix

    def _noise(self, numbers: np.ndarray, *purpose: object) -> np.ndarray:
        """Hash each number with SplitMix64, to get random sort keys.

        A random generator would have to be seeded for each lap, and a tiny source may have a million laps.
        """
        salt = xxhash.xxh3_64_intdigest(repr((int(self.seed), *purpose)).encode())
        noise = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            noise ^= noise >> np.uint64(shift)
            noise *= np.uint64(factor)
        return noise


def _shuffled_within(sizes: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return a permutation that shuffles within consecutive runs of these sizes, but not between them.

    It sorts by the run's number and then by the noise. Only a stable sort breaks ties alike on every CPU.
    """
    runs = np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes)
    keys: np.ndarray = runs << np.uint64(32) | noise >> np.uint64(32)
    return keys.argsort(kind="stable")


def _taken_bounds(size: int, shares: RankShares) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of the part of each rank's share that it has taken."""
    for rank in range(shares.world_size):
        start, stop = share_bounds(size, rank, shares.world_size, shares.remainder)
        yield start, min(stop, start + shares.taken)
