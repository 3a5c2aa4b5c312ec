"""Find a sample by its number or its key. Shards are opened on demand, and only a few stay open."""

import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import xxhash

from wdsproc.errors import UsageError, name_some
from wdsproc.format.samples.key_hashes import key_hash
from wdsproc.format.storage.addresses import is_remote
from wdsproc.format.storage.disk_cache import DiskCache
from wdsproc.format.storage.remote import together
from wdsproc.loader.access.join import JoinedShard, ShardReader
from wdsproc.loader.access.prefetch import Prefetcher
from wdsproc.loader.access.shards import Shard, count_samples
from wdsproc.loader.epochs.upcoming import Upcoming
from wdsproc.terminal import count, warn

OPEN_SHARDS = 64  # More stay open if a loader reads from more at a time.
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Catalog:
    """The shards of one dataset with their sample counts, and the readers of those that are open."""

    def __init__(self, shards: Sequence[JoinedShard], cache: DiskCache | None = None) -> None:
        self.shards, self._cache = shards, cache
        parts = [part for shard in shards for part in shard.parts]
        self._is_remote = any(is_remote(part.location.address) for part in parts)
        count_samples([shard.base for shard in shards])
        self._uses_cache = any(part.is_copied or part.unpacked_size for part in parts)
        self._last_prefetcher: Prefetcher | None = None
        if any(shard.may_lack_samples for shard in shards):  # Then counting may open them.
            self.counts = np.array(self._for_each(JoinedShard.count, list(shards)), np.int64)
        else:
            self.counts = np.array([shard.count() for shard in shards], np.int64)
        self.starts = np.concatenate([[0], self.counts.cumsum()])
        self.n_left_out = sum(shard.base.n_samples for shard in shards) - len(self)
        if self.n_left_out:
            warn(f"join leaves out {count(self.n_left_out, 'sample')} that an add-on lacks")
        self._readers: OrderedDict[int, ShardReader] = OrderedDict()  # The most recently used come last.
        self._most_open = OPEN_SHARDS

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_readers": OrderedDict(), "_last_prefetcher": None}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the shards' content, so a dataset that was moved or copied keeps it."""
        digest = xxhash.xxh3_64(self.counts.astype("<i8").tobytes())
        for shard in self.shards:
            digest.update("".join(part.digest for part in shard.parts).encode())
        return digest.hexdigest()

    def follow(self, upcoming: Upcoming) -> None:
        """Learn, before each batch, which shards to keep open and which to fetch ahead."""
        if (most_open := max(OPEN_SHARDS, len(upcoming.in_use))) != self._most_open:
            self._most_open = most_open
            self._readers = OrderedDict((it, self._readers[it]) for it in upcoming.in_use if it in self._readers)
        if self._uses_cache:
            self._prefetcher.follow(upcoming)

    def reader(self, shard: int) -> ShardReader:
        """Open a shard to look at its keys and sizes, without waiting for its download."""
        return self._open([shard])[shard]

    def readers(self, shards: Collection[int]) -> dict[int, ShardReader]:
        """Open the shards of one batch, waiting for their downloads. Call `check_unchanged` after reading."""
        not_cached = self._prefetcher.wait_for(shards) if self._uses_cache else ()
        found = self._open(shards)
        return found | {shard: found[shard].by_range_where_not_cached() for shard in not_cached}

    def check_unchanged(self, readers: Iterable[ShardReader]) -> None:
        """Raise if one of these shards has changed since the dataset was opened."""
        checks = (check for reader in readers for check in reader.to_check)
        doubtful = [part for part, is_untouched in checks if is_untouched is None or not is_untouched()]
        self._for_each(Shard.check_stamp, doubtful)

    @property
    def _prefetcher(self) -> Prefetcher:
        """This process's prefetcher.

        A forked worker makes its own, since it has neither its parent's threads nor plan.
        """
        if self._last_prefetcher is None or self._last_prefetcher.pid != os.getpid():
            self._last_prefetcher = Prefetcher(self.shards, self._cache)
        return self._last_prefetcher

    def _open(self, shards: Collection[int]) -> dict[int, ShardReader]:
        readers = self._readers
        if new := [shard for shard in shards if shard not in readers]:
            readers.update(zip(new, self._for_each(JoinedShard.open, [self.shards[it] for it in new]), strict=True))
        found = {shard: readers[shard] for shard in shards}
        for shard in shards:
            readers.move_to_end(shard)
        while len(readers) > self._most_open:
            readers.popitem(last=False)
        return found

    def _for_each(self, function: Callable[[_Item], _Result], items: list[_Item]) -> list[_Result]:
        """Map a function over shards. Remote ones are handled concurrently, since each takes a few requests."""
        return together(function, items) if self._is_remote else list(map(function, items))

    def locate(self, wanted: int | str | tuple[str, str]) -> tuple[int, int]:
        """Return the shard and position of a sample, given its number, its key, or its shard's stem and its key."""
        if isinstance(wanted, str | tuple):
            stem, key = wanted if isinstance(wanted, tuple) else (None, wanted)
            found = self._find(stem, key)
            if not found:
                raise KeyError(wanted)
            if len(found) > 1:
                stems = name_some(self.shards[shard].base.location.stem for shard, _ in found)
                raise UsageError(f"the key '{key}' is in several shards: {stems}. Ask for (stem, key), or by number")
            return found[0]
        if not isinstance(wanted, int | np.integer):
            raise TypeError(f"ask for a sample by number, by key or by (stem, key), not by {wanted!r}")
        if not -len(self) <= wanted < len(self):
            raise IndexError(f"there is no sample {wanted} among {len(self):,}")
        number = int(wanted) % len(self)
        shard = int(np.searchsorted(self.starts, number, side="right")) - 1
        return shard, number - int(self.starts[shard])

    def _find(self, stem: str | None, key: str) -> list[tuple[int, int]]:
        if stem is not None:
            shards = (n for n in np.flatnonzero(self.counts).tolist() if self.shards[n].base.location.stem == stem)
            return [(shard, self.reader(shard).keys.index(key)) for shard in shards if key in self.reader(shard).keys]
        hashes, numbers = self._key_hashes
        first, last = (np.searchsorted(hashes, np.uint64(key_hash(key)), side) for side in ("left", "right"))
        candidates = map(self.locate, numbers[first:last].tolist())
        return [(shard, position) for shard, position in candidates if self.reader(shard).keys[position] == key]

    @cached_property
    def _key_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted hashes of all keys, and each one's sample number. They take far less memory than the keys."""
        keys = (key for shard in np.flatnonzero(self.counts).tolist() for key in self.reader(shard).keys)
        hashes = np.fromiter(map(key_hash, keys), np.uint64, len(self))
        numbers = hashes.argsort(kind="stable")
        return hashes[numbers], numbers
