"""The order of an epoch whose batches each hold one shape, or similar lengths.

The samples come in the order that the dataset would give them, and keep it within their bucket. A rank takes one
stretch of each bucket, and the buckets' steps are spread evenly over the epoch. So a rank still moves through few
shards at a time, as long as the shards hold like mixtures.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from wdsproc.loader.epochs.buckets import Buckets, Kinds
from wdsproc.loader.epochs.order import Batching, Order, RankShares, Remainder
from wdsproc.loader.epochs.upcoming import Upcoming, upcoming_by_window
from wdsproc.terminal import count, warn

_TIES, _STEP_ORDER = 3, 4  # These name random streams for `Order._random`. `plain.py` uses 0 to 2.
_REMAINDER_WORTH_A_WARNING = 0.05
_FEWEST_TRIALS, _MOST_TRIALS, _DRAWS_IN_TRIALS = 2, 32, 1 << 20


class _Share(NamedTuple):
    """One rank's batches."""

    draws: np.ndarray
    starts: np.ndarray  # Where each batch begins among the draws, and then where the last one ends.


@dataclass(frozen=True)
class _Steps:
    """One division of the epoch between the ranks. A step is one batch on every rank, all from the same bucket."""

    buckets: Buckets
    members: np.ndarray  # Places among the draws, bucket by bucket.
    steps: np.ndarray  # A row each: the bucket, and the start and stop in each rank's stretch of it.
    shares: RankShares

    def places(self, rank: int, is_padded: bool) -> tuple[np.ndarray, np.ndarray]:
        """This rank's places among the draws, and the size of each of its batches."""
        world_size, sizes = self.shares.world_size, self.buckets.sizes
        # Of each bucket, every rank gets `each` samples, and `spare` ranks from `first_longer` on get one more.
        each, spare = np.divmod(sizes, world_size)
        # Where a last step is too small to reach every rank, the ranks take turns, so their counts differ by 1 at most.
        passed_on = np.where(each % self.buckets.batch_sizes == 0, spare, 0)
        first_longer = (passed_on.cumsum() - passed_on) % world_size
        n_longer_before = (rank - first_longer).clip(0, spare) + (first_longer + spare - world_size).clip(0, rank)
        own_sizes = each + ((rank - first_longer) % world_size < spare)
        bucket, start, stop = self.steps.T
        batch_sizes = ((stop if is_padded else np.minimum(stop, own_sizes[bucket])) - start).clip(0)
        # Each sample's offset is first within the rank's stretch, then within its bucket, and then within `members`.
        offsets = np.repeat(start + batch_sizes - batch_sizes.cumsum(), batch_sizes) + np.arange(batch_sizes.sum())
        # A short rank's padding is the sample after its stretch.
        offsets += np.repeat((rank * each + n_longer_before)[bucket], batch_sizes)
        offsets %= np.repeat(sizes[bucket], batch_sizes)
        offsets += np.repeat((sizes.cumsum() - sizes)[bucket], batch_sizes)
        return self.members[offsets], batch_sizes

    def warn_of_large_remainders(self) -> None:
        """Warn if an epoch drops or repeats many samples. Each shape has its own last step, so many shapes add up."""
        n_dropped, n_shapes = int(self.buckets.n_dropped.sum()), len(self.buckets.n_dropped)
        n_padded = int((-self.buckets.sizes % self.shares.world_size).sum()) if self.shares.remainder == "pad" else 0
        n_samples = len(self.members) + n_dropped
        cause = 'its last step is not full. Use smaller batches, or remainder="exact" without drop_last'
        if n_shapes > 1:
            cause = (
                f"each of their {n_shapes:,} shapes has its own last step. "
                "For shapes that differ in length, use similar_length"
            )
        for verb, number in (("leaves out", n_dropped), ("repeats", n_padded)):
            if number > _REMAINDER_WORTH_A_WARNING * n_samples:
                warn(f"warning: an epoch {verb} {number:,} of its {n_samples:,} samples, because {cause}")

    def taken(self) -> Iterator[np.ndarray]:
        """Yield, for each rank, the places of the draws that it has taken."""
        for rank in range(self.shares.world_size):
            places, batch_sizes = self.places(rank, is_padded=False)
            if self.shares.remainder == "exact":  # Then a rank has no batch in a step that does not reach it.
                batch_sizes = batch_sizes[batch_sizes > 0]
            yield places[: batch_sizes[: _n_batches_taken(self.shares)].sum()]


@dataclass(frozen=True)
class GroupedOrder(Order):
    ungrouped: Order  # Its own seed, epoch, shuffle and mix do not count.
    kinds: Kinds
    most_rows: int | None
    is_batch_size_a_limit: bool
    _last_shares: LRUCache[object, _Share] = field(default_factory=lambda: LRUCache(2), repr=False)
    _known_n_steps: dict[object, int] = field(default_factory=dict, repr=False)

    has_one_short_step = False

    def fresh_shares(self, world_size: int, remainder: Remainder, batch_size: int, drop_last: bool) -> RankShares:
        most_samples = batch_size if self.is_batch_size_a_limit else None
        return RankShares(world_size, remainder, 0, Batching(batch_size, bool(drop_last), most_samples, self.most_rows))

    def size_after(self, earlier: Sequence[RankShares]) -> int:
        return len(self._left_after(earlier)) if earlier else self.ungrouped.size_after(())

    def addresses(self, rank: int, shares: RankShares, earlier: Sequence[RankShares] = ()) -> Iterator[np.ndarray]:
        draws, starts = self._share(rank, shares, earlier)
        return (self.rows_of(draws[start:stop]) for start, stop in pairwise(starts))

    def batches(
        self, rank: int, shares: RankShares, earlier: Sequence[RankShares], batch_size: int, drop_last: bool
    ) -> Iterator[np.ndarray]:
        return self.addresses(rank, shares, earlier)

    def upcoming(
        self, rank: int, shares: RankShares, earlier: Sequence[RankShares], batch_size: int
    ) -> Iterator[Upcoming]:
        draws, starts = self._share(rank, shares, earlier)
        return upcoming_by_window(self.shards_of(draws), map(int, starts), self.counts, self.mix)

    def n_samples(self, rank: int, shares: RankShares, earlier: Sequence[RankShares]) -> int:
        return len(self._share(rank, shares, earlier).draws)

    def n_batches(
        self, rank: int, shares: RankShares, earlier: Sequence[RankShares], batch_size: int, drop_last: bool
    ) -> int:
        return len(self._share(rank, shares, earlier).starts) - 1

    def _share(self, rank: int, shares: RankShares, earlier: Sequence[RankShares]) -> _Share:
        """The batches that this rank has yet to take."""
        key = self.seed, self.epoch, self.shuffle, self.mix, rank, shares._replace(taken=0), tuple(earlier)
        if key not in self._last_shares:
            draws = self._left_after(earlier) if earlier else self._ungrouped_in(self.epoch).draws(shares.world_size)
            steps = self._divide(draws, shares, len(earlier))
            if not (earlier or self._last_shares):
                steps.warn_of_large_remainders()
            places, batch_sizes = steps.places(rank, shares.remainder == "pad")
            self._last_shares[key] = _Share(draws[places], np.concatenate([[0], batch_sizes[batch_sizes > 0].cumsum()]))
        draws, starts = self._last_shares[key]
        starts = starts[min(_n_batches_taken(shares), len(starts) - 1) :]
        return _Share(draws[starts[0] :], starts - starts[0])

    def _left_after(self, earlier: Sequence[RankShares]) -> np.ndarray:
        draws = self._ungrouped_in(self.epoch).draws(earlier[0].world_size)
        for division, past in enumerate(earlier):
            draws = np.delete(draws, np.concatenate(list(self._divide(draws, past, division).taken())))
        return draws

    def _ungrouped_in(self, epoch: int) -> Order:
        return replace(self.ungrouped, seed=self.seed, epoch=epoch, shuffle=self.shuffle, mix=self.mix)

    def _kinds_of(self, draws: np.ndarray) -> np.ndarray:
        kinds: np.ndarray = self.kinds.of_sample.take(draws % self._starts[-1])
        return kinds

    def _buckets(self, kind_of_draw: np.ndarray, shares: RankShares) -> Buckets:
        return Buckets.of(self.kinds, np.bincount(kind_of_draw, minlength=len(self.kinds.shapes)), shares)

    def _divide(self, draws: np.ndarray, shares: RankShares, division: int) -> _Steps:
        """Sort the draws into buckets, cut those into steps, and spread each bucket's steps evenly over the epoch."""
        seeded = self if self.shuffle else replace(self, seed=0, epoch=0)
        kind_of_draw = self._kinds_of(draws)
        buckets = self._buckets(kind_of_draw, shares)
        members = buckets.members(self.kinds, kind_of_draw, seeded._random(_TIES, division).permutation(len(draws)))
        n_steps = buckets.n_steps(shares.world_size)
        bucket = np.repeat(np.arange(len(n_steps)), n_steps)
        number = np.arange(len(bucket)) - (n_steps.cumsum() - n_steps)[bucket]
        start = number * buckets.batch_sizes[bucket]
        stop = np.minimum(start + buckets.batch_sizes[bucket], -(-buckets.sizes[bucket] // shares.world_size))
        jitter = seeded._random(_STEP_ORDER, division).random_sample(len(bucket)) if self.shuffle else 0.5
        steps = np.stack([bucket, start, stop], axis=1)[((number + jitter) / n_steps[bucket]).argsort(kind="stable")]
        if division == 0 and not self.ungrouped.has_same_samples_each_epoch:
            steps = self._of_usual_length(steps, shares)
        return _Steps(buckets, members, steps, shares)

    def _n_steps_in_every_epoch(self, shares: RankShares) -> int:
        """Choose one number of steps for all epochs of a blend, because frameworks need that.

        Each epoch has other samples, and so fills its buckets differently. A few trial epochs show the range, and the
        number lies a margin beyond it: below with `drop_last`, which drops steps, and otherwise above.
        """
        assert shares.batching
        key = self.seed, self.shuffle, self.mix, shares._replace(taken=0)
        if key not in self._known_n_steps:
            n_trials = np.clip(_DRAWS_IN_TRIALS // self.ungrouped.size_after(()), _FEWEST_TRIALS, _MOST_TRIALS)
            trials = (self._kinds_of(self._ungrouped_in(epoch).unordered_draws()) for epoch in range(n_trials))
            found = [int(self._buckets(trial, shares).n_steps(shares.world_size).sum()) for trial in trials]
            margin = (max(found) - min(found) + 1) // 2
            fewest = max(min(found) - margin, min(1, *found))
            self._known_n_steps[key] = fewest if shares.batching.drop_last else max(found) + margin
        return self._known_n_steps[key]

    def _of_usual_length(self, steps: np.ndarray, shares: RankShares) -> np.ndarray:
        """Drop or split steps, so that this epoch has as many as every other."""
        assert shares.batching
        wanted = self._n_steps_in_every_epoch(shares)
        if shares.batching.drop_last:
            steps = steps[:wanted]
        elif len(steps) < wanted:
            steps = _halve_some(steps, wanted - len(steps))
        if len(steps) != wanted:
            warn(
                f"warning: epoch {self.epoch} of this blend has {count(len(steps), 'step')} instead of the usual "
                f"{wanted:,}. A loop that counts on len(loader), as Lightning's does, goes wrong by the difference. "
                "With an epoch_size that takes each dataset a whole number of times, all epochs have one length"
            )
        return steps


def _halve_some(steps: np.ndarray, n_more: int) -> np.ndarray:
    """Cut steps in two, evenly along the epoch, as far as their batches have two samples."""
    large = np.flatnonzero(steps[:, 2] - steps[:, 1] > 1)
    n_more = min(n_more, len(large))
    chosen = large[np.arange(n_more) * len(large) // max(n_more, 1)]
    first_halves, steps = steps[chosen], steps.copy()
    first_halves[:, 2] = steps[chosen, 1] = (steps[chosen, 1] + steps[chosen, 2]) // 2
    return np.insert(steps, chosen, first_halves, axis=0)


def _n_batches_taken(shares: RankShares) -> int:
    return shares.taken // shares.batching.batch_size if shares.batching else 0
