"""Sort an epoch's samples into buckets. Every step takes all the ranks' batches from one bucket."""

from dataclasses import dataclass

import numpy as np

from wdsproc.loader.epochs.order import Batching, RankShares

_LENGTH_RATIO = 1.1  # The longest sample of a bucket over its shortest, where there are enough samples.


@dataclass(frozen=True)
class Kinds:
    """A kind is a shape and a length. Kinds are numbered by shape, and then from the longest to the shortest."""

    of_sample: np.ndarray
    shapes: np.ndarray  # For each kind, the number of its shape.
    lengths: np.ndarray  # For each kind. They are all 1 if length does not matter.


@dataclass(frozen=True)
class Buckets:
    """The buckets, as consecutive runs of the samples once those are sorted by kind. Only the kinds' counts matter."""

    sizes: np.ndarray
    batch_sizes: np.ndarray
    n_dropped: np.ndarray  # For each shape, the samples that are in no bucket.

    @classmethod
    def of(cls, kinds: Kinds, counts: np.ndarray, shares: RankShares) -> "Buckets":
        assert shares.batching
        buckets: list[tuple[int, int]] = []
        n_dropped = []
        bounds = np.flatnonzero(np.diff(kinds.shapes)) + 1
        for lengths, own_counts in zip(np.split(kinds.lengths, bounds), np.split(counts, bounds), strict=True):
            own = _by_length(lengths, own_counts, shares.world_size, shares.batching)
            n_spare = 0
            if own and (shares.batching.drop_last or shares.remainder == "drop"):
                size, batch_size = own.pop()
                n_spare = size % (shares.world_size * (batch_size if shares.batching.drop_last else 1))
                own.append((size - n_spare, batch_size))
            buckets += own
            n_dropped.append(n_spare)
        sizes, batch_sizes = np.array(buckets, np.int64).reshape(-1, 2).T
        return cls(sizes, batch_sizes, np.array(n_dropped))

    def n_steps(self, world_size: int) -> np.ndarray:
        n_steps: np.ndarray = -(-self.sizes // (world_size * self.batch_sizes))
        return n_steps

    def members(self, kinds: Kinds, kind_of_draw: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
        """Return the places of the draws, bucket by bucket, and within a bucket in their own order.

        `shuffled` is a random order of them. It breaks ties and picks the dropped ones, which would otherwise be the
        shortest in every epoch. Dropping others only moves shorter samples up, so no batch outgrows its limit.
        """
        if self.n_dropped.any():
            shapes = kinds.shapes[kind_of_draw[shuffled]]
            counts = np.bincount(shapes, minlength=len(self.n_dropped))
            first_kept = np.repeat(counts.cumsum() - counts + self.n_dropped, counts)
            shuffled = shuffled[shapes.argsort(kind="stable")][np.arange(len(shuffled)) >= first_kept]
        n_buckets = len(self.sizes)
        bucket_of = np.full(len(kind_of_draw), n_buckets, np.min_scalar_type(n_buckets))
        by_kind = shuffled[kind_of_draw[shuffled].argsort(kind="stable")]
        bucket_of[by_kind] = np.repeat(np.arange(n_buckets, dtype=bucket_of.dtype), self.sizes)
        return bucket_of.argsort(kind="stable")[: len(by_kind)]


def _by_length(lengths: np.ndarray, counts: np.ndarray, world_size: int, batching: Batching) -> list[tuple[int, int]]:
    """The size and batch size of each bucket of one shape. Only the last ends in a step that is not full."""
    ends, negated = counts.cumsum(), -lengths  # The lengths fall, and `searchsorted` needs them to rise.
    buckets, start, total = [], 0, int(ends[-1])
    while start < total:
        longest = int(lengths[np.searchsorted(ends, start, "right")])
        limits = [batching.most_samples] if batching.most_samples else []
        if batching.most_rows:
            limits.append(batching.most_rows // max(longest, 1))
        batch_size = min(limits)
        step = world_size * batch_size
        # A bucket takes the samples that are nearly as long as its first, rounded down to at least one whole step.
        n_alike = int(ends[np.searchsorted(negated, -longest / _LENGTH_RATIO, "right") - 1]) - start
        size = n_alike if start + n_alike == total else min(max(step, n_alike // step * step), total - start)
        buckets.append((size, batch_size))
        start += size
    return buckets
