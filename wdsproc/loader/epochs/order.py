"""The one interface between a dataset and the samplers: which samples each rank gets, and in which batches.

An order holds no position. It works out what is left from the `RankShares` that it is given, so every rank, and a
resumed run, comes to the same result.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from wdsproc.loader.epochs.upcoming import Upcoming

Remainder = Literal["pad", "drop", "exact"]


class Batching(NamedTuple):
    """The settings that decide how a grouped order is cut into batches."""

    batch_size: int  # A batch counts as this many samples in `RankShares.taken`, whatever it holds.
    drop_last: bool
    most_samples: int | None
    most_rows: int | None  # This is `max_batch_length`, which counts padding too.


class RankShares(NamedTuple):
    """How the samples were divided, and how many each rank has taken of its share."""

    world_size: int
    remainder: Remainder
    taken: int
    batching: Batching | None = None  # It is set only where the division depends on it.


@dataclass(frozen=True)
class Order(ABC):
    """The order of one epoch.

    In its methods, `shares` is the present division of the samples between the ranks. `earlier` are the divisions of
    this same epoch that came before it, as when a job was resumed with another world size.
    """

    counts: np.ndarray  # The number of samples in each shard.
    seed: int
    epoch: int
    shuffle: bool
    mix: int  # Shards that a rank reads at a time.

    has_one_short_step: ClassVar[bool] = True  # Only an epoch's last batches can be short or padded.

    @abstractmethod
    def size_after(self, earlier: Sequence[RankShares]) -> int:
        """Count the samples that these divisions have left."""

    @abstractmethod
    def addresses(self, rank: int, shares: RankShares, earlier: Sequence[RankShares] = ()) -> Iterator[np.ndarray]:
        """Yield the samples that this rank has yet to take, in arrays whose rows are shard and position."""

    @abstractmethod
    def upcoming(
        self, rank: int, shares: RankShares, earlier: Sequence[RankShares], batch_size: int
    ) -> Iterator[Upcoming]:
        """For each batch, the shards that the rank needs from there on."""

    def fresh_shares(self, world_size: int, remainder: Remainder, batch_size: int, drop_last: bool) -> RankShares:
        return RankShares(world_size, remainder, 0)

    def n_samples(self, rank: int, shares: RankShares, earlier: Sequence[RankShares]) -> int:
        """The length of `addresses`."""
        return max(0, share_size(self.size_after(earlier), rank, shares.world_size, shares.remainder) - shares.taken)

    def n_batches(
        self, rank: int, shares: RankShares, earlier: Sequence[RankShares], batch_size: int, drop_last: bool
    ) -> int:
        n_samples = self.n_samples(rank, shares, earlier)
        return n_samples // batch_size if drop_last else -(-n_samples // batch_size)

    def batches(
        self, rank: int, shares: RankShares, earlier: Sequence[RankShares], batch_size: int, drop_last: bool
    ) -> Iterator[np.ndarray]:
        rest = np.empty((0, 2), np.int64)
        for block in self.addresses(rank, shares, earlier):
            rest = np.concatenate([rest, block])
            while len(rest) >= batch_size:
                yield rest[:batch_size]
                rest = rest[batch_size:]
        if len(rest) and not drop_last:
            yield rest

    # Some orders list a whole epoch. They do so in *draws*, which are half the size of rows. A draw is a sample's
    # number, plus the dataset's size for each time that a blend has gone through the sample's source before.

    @property
    def has_same_samples_each_epoch(self) -> bool:
        return True

    def unordered_draws(self) -> np.ndarray:
        return np.arange(self._starts[-1])

    def draws(self, world_size: int) -> np.ndarray:
        """Every rank's share of the epoch, one after the other, without padding."""
        shares = RankShares(world_size, "exact", 0)
        blocks = (block for rank in range(world_size) for block in self.addresses(rank, shares))
        return np.concatenate([np.empty(0, np.int64), *(self._starts[block[:, 0]] + block[:, 1] for block in blocks)])

    def rows_of(self, draws: np.ndarray) -> np.ndarray:
        """Convert draws to rows of shard and position. Each repeat adds the shard's count to a sample's position."""
        repeats, numbers = np.divmod(draws, self._starts[-1])
        shards = self.shards_of(numbers)
        return np.stack([shards, numbers - self._starts[shards] + repeats * self.counts[shards]], axis=1)

    def shards_of(self, draws: np.ndarray) -> np.ndarray:
        shards: np.ndarray = np.searchsorted(self._starts, draws % self._starts[-1], side="right") - 1
        return shards

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.concatenate([[0], self.counts.cumsum()])

    def _random(self, *purpose: int) -> np.random.RandomState:
        """Return a generator that depends only on the seed, the epoch and `purpose`."""
        # Unlike Generator, RandomState promises the same numbers in every NumPy, so old checkpoints resume.
        return np.random.RandomState(
            np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(self.epoch, *purpose)))
        )


def share_bounds(n_samples: int, rank: int, world_size: int, remainder: Remainder) -> tuple[int, int]:
    """Return the start and stop of a rank's samples, without padding. The first ranks get the spare ones."""
    each, spare = divmod(n_samples, world_size)
    if remainder == "drop":
        spare = 0
    return rank * each + min(rank, spare), (rank + 1) * each + min(rank + 1, spare)


def share_size(n_samples: int, rank: int, world_size: int, remainder: Remainder) -> int:
    """Count a rank's samples, including padding, which is one repeated sample on each rank whose share is short."""
    start, stop = share_bounds(n_samples, 0 if remainder == "pad" else rank, world_size, remainder)
    return stop - start
