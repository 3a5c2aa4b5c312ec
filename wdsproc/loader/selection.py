"""`where` and `split`: a part of a dataset, chosen from its columns before any order is drawn."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from wdsproc.errors import UsageError, check_at_least
from wdsproc.format.dataset.info import Info
from wdsproc.format.samples.selectors import KEY
from wdsproc.loader.access.catalog import Catalog
from wdsproc.loader.loadable import BatchRequest, Loadable
from wdsproc.terminal import count, warn

if TYPE_CHECKING:
    import pyarrow as pa

    from wdsproc.loader.access.table import SampleTable


class Selectable(Loadable):
    """A dataset whose items each come from one sample of one catalog."""

    info: Info
    # The number of splits that led to this dataset. It salts the next hash, so a part can be split with the same seed.
    n_splits = 0

    @property
    @abstractmethod
    def catalog(self) -> Catalog: ...

    @abstractmethod
    def sample_positions(self, shard: int) -> np.ndarray:
        """For each item of the shard, the position of its sample."""

    @property
    def known_names(self) -> frozenset[str] | None:
        """The names that every item has, or None if only reading an item can tell."""
        return None

    def where(self, condition: str) -> "Subset":
        """The samples that meet a condition in DuckDB's SQL, such as "json.aesthetic > 5"."""
        by_shard = self._for_items(self.table().matches(condition))
        chosen = Subset(self, {shard: _compact(np.flatnonzero(matches)) for shard, matches in by_shard}, self.n_splits)
        if not len(chosen):
            raise UsageError(
                f"`{condition}` selects none of the {count(len(self), 'sample')}. "
                "`wdsproc query` shows the values that they have"
            )
        return chosen

    def split(self, *fractions: float, seed: int = 0) -> tuple["Subset", ...]:
        """A part for each fraction. A hash of its key decides a sample's part, so adding shards moves none."""
        from wdsproc.format.columns.column import NamedColumn

        check_fractions(fractions)
        check_at_least(0, seed=seed)
        salt = xxhash.xxh3_64_intdigest(f"{int(seed)} {self.n_splits}".encode())
        bounds = np.cumsum(fractions[:-1]) * 2.0**64
        keys_by_shard = (keys.cast("binary").to_pylist() for keys in self.table().read(NamedColumn((KEY,))))
        hashes = (np.array([xxhash.xxh3_64_intdigest(key, salt) for key in keys], np.uint64) for keys in keys_by_shard)
        kept: list[dict[int, np.ndarray]] = [{} for _ in fractions]
        for shard, own_hashes in self._for_items(hashes):
            part_of = np.searchsorted(bounds, own_hashes, side="right")
            for number, positions in enumerate(kept):
                positions[shard] = _compact(np.flatnonzero(part_of == number))
        parts = tuple(Subset(self, positions, self.n_splits + 1) for positions in kept)
        for fraction, part in zip(fractions, parts, strict=True):
            if fraction and not len(part):
                warn(
                    f"warning: split gives none of the {count(len(self), 'sample')} to the part of {fraction:g}. "
                    "Raise that fraction"
                )
        return parts

    def table(self) -> "SampleTable":
        from wdsproc.loader.access.table import SampleTable  # DuckDB and Arrow take a while to import.

        return SampleTable(self.catalog)

    def describe(self, shard: int, position: int) -> str:
        key = self.catalog.reader(shard).keys[self.sample_positions(shard)[position]]
        return f"the sample {key} of {self.catalog.shards[shard].base.location}"

    def _for_items(self, by_shard: Iterator[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
        """Convert the table's values, one for each sample, to one for each item. Yield them with their shard."""
        for shard, values in zip(np.flatnonzero(self.catalog.counts).tolist(), by_shard, strict=True):
            yield shard, values[self.sample_positions(shard)]


class Subset(Selectable):
    """Some items of a dataset, in its order."""

    def __init__(self, parent: Selectable, kept: dict[int, np.ndarray], n_splits: int) -> None:
        """`kept` has the positions in the parent, by ascending shard."""
        self.whole: Selectable = parent
        if isinstance(parent, Subset):
            self.whole, kept = parent.whole, {shard: parent._kept_in(shard)[own] for shard, own in kept.items()}
        self.info, self.n_splits = parent.info, n_splits
        self._counts = np.zeros_like(parent.counts)
        self._counts[list(kept)] = list(map(len, kept.values()))
        self._starts = np.concatenate([[0], self._counts.cumsum()])
        # It is one array, so that forked workers share its memory.
        self._positions = np.concatenate([np.empty(0, np.uint8), *kept.values()])

    @property
    def catalog(self) -> Catalog:
        return self.whole.catalog

    @property
    def known_names(self) -> frozenset[str] | None:
        return self.whole.known_names

    @property
    def counts(self) -> np.ndarray:
        return self._counts

    @cached_property
    def fingerprint(self) -> str:
        """A hash of which samples are chosen, however the condition was written."""
        digest = xxhash.xxh3_64(self.whole.fingerprint.encode() + self._counts.astype("<i8").tobytes())
        for shard in range(len(self._counts)):
            digest.update(self._kept_in(shard).astype("<u4").tobytes())
        return digest.hexdigest()

    def varying_fields(self) -> set[str]:
        return self.whole.varying_fields()

    def time_last_fields(self) -> set[str]:
        return self.whole.time_last_fields()

    def sample_positions(self, shard: int) -> np.ndarray:
        positions: np.ndarray = self.whole.sample_positions(shard)[self._kept_in(shard)]
        return positions

    def measure(self, name: str, is_length: bool) -> Iterator["pa.Array"]:
        return take_by_shard(self.whole.measure(name, is_length), self.whole.counts, self._kept_in)

    def fetch(self, request: BatchRequest) -> list[Any]:
        shards, positions = request.addresses.T
        addresses = np.stack([shards, self._positions[self._starts[shards] + positions]], axis=1)
        return self.whole.fetch(replace(request, addresses=addresses))

    def __getitem__(self, wanted: int | str | tuple[str, str]) -> Any:
        """Return a sample by number. A part of a `ShardDataset` also takes a key, or a shard's stem and a key."""
        if isinstance(wanted, str | tuple):
            shard, position = self.catalog.locate(wanted)
            if position not in self.sample_positions(shard):
                raise KeyError(wanted)
            return self.whole[wanted]
        number = checked_number(wanted, len(self))
        shard = int(np.searchsorted(self._starts, number, side="right")) - 1
        (number,) = self.whole.numbers(np.array([[shard, self._positions[number]]]))
        return self.whole[number]

    def _kept_in(self, shard: int) -> np.ndarray:
        return self._positions[self._starts[shard] : self._starts[shard + 1]]


def take_by_shard(
    arrays: Iterator["pa.Array"], counts: np.ndarray, positions: Callable[[int], np.ndarray]
) -> Iterator["pa.Array"]:
    """Take each shard's `positions` from its array. Shards without items have no array, before or after."""
    for shard, values in zip(np.flatnonzero(counts).tolist(), arrays, strict=True):
        if len(kept := positions(shard)):
            yield values.take(kept)


def check_fractions(fractions: tuple[float, ...]) -> None:
    are_numbers = all(isinstance(fraction, Real) and fraction >= 0 for fraction in fractions)
    if len(fractions) < 2 or not are_numbers or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise UsageError(f"split takes fractions that add up to 1, as in split(0.99, 0.01), not {fractions}")


def checked_number(wanted: object, size: int) -> int:
    if not isinstance(wanted, int | np.integer):
        raise TypeError(f"ask for a sample by number, not by {wanted!r}")
    if not -size <= wanted < size:
        raise IndexError(f"there is no sample {wanted} among {size:,}")
    return int(wanted) % size


def _compact(positions: np.ndarray) -> np.ndarray:
    """Convert positions to the smallest type that holds them, which is 2 bytes for shards of up to 65,536 samples."""
    return positions.astype(np.min_scalar_type(positions.max(initial=0)))
