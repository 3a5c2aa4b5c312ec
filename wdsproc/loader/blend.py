"""`Blend`: several datasets as one, each with a set share of every epoch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import chain, pairwise
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.info import rival_fields
from wdsproc.loader.epochs.blending import BlendOrder
from wdsproc.loader.epochs.upcoming import Upcoming
from wdsproc.loader.loadable import BatchRequest, Loadable
from wdsproc.loader.selection import Selectable, check_fractions, checked_number
from wdsproc.terminal import warn

if TYPE_CHECKING:
    import pyarrow as pa


class Blend(Loadable):
    """Several datasets as one. Each has its weight's share of an epoch of `epoch_size` samples.

    By default the weights are the datasets' sizes, and an epoch is as long as all of them together. A dataset that is
    too small for its share is repeated. One that is too large goes on in the next epoch where it left off.
    """

    def __init__(
        self,
        datasets: Sequence["Selectable | Blend"],
        weights: Sequence[float] | None = None,
        epoch_size: int | None = None,
    ) -> None:
        if not isinstance(datasets, Sequence) or not all(isinstance(it, Selectable | Blend) for it in datasets):
            raise UsageError("Blend takes a list of ShardDatasets, MotionDatasets, parts of them, or other Blends")
        if epoch_size is not None and not (isinstance(epoch_size, Integral) and epoch_size >= 1):
            raise UsageError(f"epoch_size must be a whole number of at least 1, not {epoch_size!r}")
        self.datasets, self.weights, self._epoch_size = list(datasets), weights, epoch_size
        shares = _shares(list(map(len, datasets)) if weights is None else list(weights), self.datasets)
        # A blend within a blend hands its share on to its own datasets.
        self._shares: list[tuple[Selectable, Fraction]] = []
        for dataset, share in zip(self.datasets, shares, strict=True):
            inner = dataset._shares if isinstance(dataset, Blend) else [(dataset, Fraction(1))]
            self._shares += [(source, share * part) for source, part in inner if share]
        size = epoch_size or sum(len(dataset) for dataset, share in zip(self.datasets, shares, strict=True) if share)
        quotas = _apportion(int(size), [share for _, share in self._shares])
        if 0 in quotas:
            warn(
                f"warning: a dataset of this blend never comes, since its share of {size:,} samples is less than one. "
                "Raise its weight or epoch_size"
            )
        self._sources = [source for (source, _), quota in zip(self._shares, quotas, strict=True) if quota]
        _warn_of_unlike_sources(self._sources)
        self._quotas = [quota for quota in quotas if quota]
        self._counts = np.concatenate([source.counts for source in self._sources])
        self._first_shards = np.cumsum([0, *(len(source.counts) for source in self._sources)])
        self._followed: tuple[Upcoming, list[Upcoming]] | None = None

    def where(self, condition: str) -> "Blend":
        """The blend of each dataset's samples that meet the condition, with the same weights."""
        chosen = []
        for number, dataset in enumerate(self.datasets):
            try:
                chosen.append(dataset.where(condition))
            except UsageError as error:
                raise UsageError(f"the blend's datasets[{number}]: {error}") from None
        return Blend(chosen, self.weights, self._epoch_size)

    def split(self, *fractions: float, seed: int = 0) -> tuple["Blend", ...]:
        """For each fraction, the blend of that part of each dataset, with the same weights."""
        check_fractions(fractions)
        by_part = zip(*(dataset.split(*fractions, seed=seed) for dataset in self.datasets), strict=True)
        blends = []
        for fraction, parts in zip(fractions, by_part, strict=True):
            weights = list(map(len, parts)) if self.weights is None else self.weights
            weights = [weight if len(part) else 0 for weight, part in zip(weights, parts, strict=True)]
            if not any(weights):
                raise UsageError(f"this blend has too few samples for a part of {fraction:g}. Raise that fraction")
            epoch_size = None if self._epoch_size is None else max(1, round(self._epoch_size * fraction))
            blends.append(Blend(parts, weights, epoch_size))
        return tuple(blends)

    @property
    def counts(self) -> np.ndarray:
        return self._counts

    @cached_property
    def fingerprint(self) -> str:
        shares = [f"{source.fingerprint} {float(share):.9g}" for source, share in self._shares]
        return xxhash.xxh3_64_hexdigest(repr((shares, self._quotas)).encode())

    def __len__(self) -> int:
        return sum(self._quotas)

    def __getitem__(self, number: int) -> Any:
        """Return a sample by its number in the first, unshuffled epoch."""
        draw = self._numbered[checked_number(number, len(self))]
        ((shard, position),) = self._unshuffled.rows_of(np.array([draw]))
        source, own_shard = self._locate(shard)
        return source[source.numbers(np.array([[own_shard, position % self._counts[shard]]]))[0]]

    def numbers(self, addresses: np.ndarray) -> list[int]:
        shards, positions = addresses.T
        draws = (self._counts.cumsum() - self._counts)[shards] + positions % self._counts[shards]
        numbers: list[int] = self._number_of_sample[draws].tolist()
        if -1 in numbers:
            raise UsageError("only the samples of a blend's first, unshuffled epoch have numbers. Use its datasets")
        return numbers

    def order(self, seed: int, shuffle: bool, mix: int) -> BlendOrder:
        shards = [range(*ends) for ends in pairwise(self._first_shards.tolist())]
        return BlendOrder(self._counts, seed, 0, shuffle, mix, shards, self._quotas)

    def varying_fields(self) -> set[str]:
        return {name for source in self._sources for name in source.varying_fields()}

    def time_last_fields(self) -> set[str]:
        return {name for source in self._sources for name in source.time_last_fields()}

    def measure(self, name: str, is_length: bool) -> Iterator["pa.Array"]:
        return chain.from_iterable(source.measure(name, is_length) for source in self._sources)

    def describe(self, shard: int, position: int) -> str:
        source, own_shard = self._locate(shard)
        return source.describe(own_shard, position)

    def fetch(self, request: BatchRequest) -> list[Any]:
        """Fetch each source's part of the batch. A position past a shard's count is a repeat: see `Order.rows_of`."""
        shards = request.addresses[:, 0]
        repeats, positions = np.divmod(request.addresses[:, 1], self._counts[shards])
        sources = np.searchsorted(self._first_shards, shards, side="right") - 1
        addresses = np.stack([shards - self._first_shards[sources], positions], axis=1)
        rows_of: dict[tuple[int, int], list[int]] = {}
        for row, source_and_repeat in enumerate(zip(sources.tolist(), repeats.tolist(), strict=True)):
            rows_of.setdefault(source_and_repeat, []).append(row)
        upcoming = self._upcoming_by_source(request.upcoming)
        samples: dict[int, Any] = {}
        for (source, repeat), rows in rows_of.items():
            # With a seed of its own, each repeat of a sample is transformed in another way.
            seed = xxhash.xxh3_64_intdigest(f"{request.seed} {source} {repeat}".encode())
            own = replace(request, addresses=addresses[rows], seed=seed, upcoming=upcoming[source])
            samples |= dict(zip(rows, self._sources[source].fetch(own), strict=True))
        return [samples[row] for row in range(len(shards))]

    def _upcoming_by_source(self, upcoming: Upcoming) -> list[Upcoming]:
        """Translate the upcoming shards into each source's own shard numbers.

        Sources that are parts of one dataset share its open shards and its downloads, so they all get the same list.
        """
        if self._followed is None or self._followed[0] != upcoming:
            by_source = []
            for source in self._sources:
                pairs = zip(self._sources, self._first_shards.tolist(), strict=False)
                first_shards = [first for other, first in pairs if other.catalog is source.catalog]
                by_source.append(upcoming.within(first_shards, len(source.counts)))
            self._followed = upcoming, by_source
        return self._followed[1]

    def _locate(self, shard: int) -> tuple[Selectable, int]:
        """Return the source of one of the blend's shards, and the shard's number in that source."""
        source = int(np.searchsorted(self._first_shards, shard, side="right")) - 1
        return self._sources[source], int(shard - self._first_shards[source])

    @cached_property
    def _unshuffled(self) -> BlendOrder:
        return self.order(seed=0, shuffle=False, mix=1)

    @cached_property
    def _numbered(self) -> np.ndarray:
        return self._unshuffled.draws(world_size=1)

    @cached_property
    def _number_of_sample(self) -> np.ndarray:
        """For each sample of the sources, its first number in the unshuffled epoch, or -1 if it is not in it."""
        numbers = np.full(self._counts.sum(), -1)
        is_first = self._numbered < len(numbers)
        numbers[self._numbered[is_first]] = np.flatnonzero(is_first)
        return numbers


def _warn_of_unlike_sources(sources: Sequence[Selectable]) -> None:
    known = {source.known_names for source in sources if source.known_names}
    if len(known) > 1:
        unshared = sorted(frozenset.union(*known) - frozenset.intersection(*known))
        warn(f"warning: only some datasets of this blend give {name_some(unshared)}. The others' samples get None")
    if fields := rival_fields(source.info["steps"] for source in sources):
        warn(
            f"warning: the datasets of this blend made {name_some(fields, 20)} with different models or options. "
            "Their values may not be comparable, so run one recipe on all of them"
        )


def _shares(weights: list[float], datasets: Sequence[Loadable]) -> list[Fraction]:
    """Check the weights, and scale them to exact fractions that add up to 1."""
    if len(weights) != len(datasets):
        raise UsageError(f"Blend has {len(datasets)} datasets and {len(weights)} weights. Give one for each")
    if not all(isinstance(weight, Real) and 0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UsageError(f"Blend's weights must be numbers of at least 0, and one must be above 0: {weights}")
    for number, (weight, dataset) in enumerate(zip(weights, datasets, strict=True)):
        if weight and not len(dataset):
            raise UsageError(f"the blend's datasets[{number}] has no samples. Leave it out, or give it a weight of 0")
    exact = [Fraction(str(weight)) for weight in weights]  # As they were written, so 0.7 and 0.3 are 7 and 3.
    return [weight / sum(exact) for weight in exact]


def _apportion(size: int, shares: Sequence[Fraction]) -> list[int]:
    """Whole numbers that add up to `size`, by the method of largest remainders."""
    quotas = [math.floor(size * share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda source: -(size * shares[source] % 1))
    for source in by_remainder[: size - sum(quotas)]:
        quotas[source] += 1
    return quotas
