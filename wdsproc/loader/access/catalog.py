"""Find a sample by its number or its key. Shards are opened on demand, and only a few stay open."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import xxhash
from cachetools import LRUCache

from wdsproc.errors import UsageError, name_some
from wdsproc.format.storage.addresses import is_remote
from wdsproc.format.storage.remote import together
from wdsproc.loader.access.join import JoinedShard, ShardReader
from wdsproc.loader.access.shards import count_samples
from wdsproc.terminal import count, warn

OPEN_SHARDS = 64
_Result = TypeVar("_Result")


class Catalog:
    def __init__(self, shards: Sequence[JoinedShard]) -> None:
        self.shards = shards
        self.is_remote = any(is_remote(it.location.address) for shard in shards for it in (shard.base, *shard.add_ons))
        count_samples([shard.base for shard in shards])
        self.counts = np.array([shard.count() for shard in shards], np.int64)
        self.starts = np.concatenate([[0], self.counts.cumsum()])
        self.n_left_out = sum(shard.base.n_samples for shard in shards) - len(self)
        if self.n_left_out:
            warn(f"join leaves out {count(self.n_left_out, 'sample')} that an add-on lacks")
        self._readers: LRUCache[int, ShardReader] = LRUCache(OPEN_SHARDS)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_readers": LRUCache(OPEN_SHARDS)}

    @cached_property
    def fingerprint(self) -> str:
        """Of the content, so a dataset that was moved or copied keeps it."""
        digest = xxhash.xxh3_64(self.counts.astype("<i8").tobytes())
        for shard in self.shards:
            digest.update("".join(part.digest for part in (shard.base, *shard.add_ons)).encode())
        return digest.hexdigest()

    def reader(self, shard: int) -> ShardReader:
        return self._readers.get(shard) or self.readers([shard])[shard]

    def readers(self, shards: Collection[int]) -> dict[int, ShardReader]:
        """Remote shards are opened at the same time, since each takes a few requests."""
        found = {shard: self._readers[shard] for shard in shards if shard in self._readers}
        new = [shard for shard in shards if shard not in found]
        found.update(zip(new, self.for_each(JoinedShard.open, new), strict=True))
        self._readers.update(found)
        return found

    def for_each(self, function: Callable[[JoinedShard], _Result], shards: Iterable[int]) -> list[_Result]:
        chosen = [self.shards[shard] for shard in shards]
        return together(function, chosen) if self.is_remote else list(map(function, chosen))

    def locate(self, wanted: int | str | tuple[str, str]) -> tuple[int, int]:
        """The shard and position of a sample's number, its key, or its shard's stem and its key."""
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
        first, last = (np.searchsorted(hashes, np.uint64(_hash(key)), side) for side in ("left", "right"))
        candidates = map(self.locate, numbers[first:last].tolist())
        return [(shard, position) for shard, position in candidates if self.reader(shard).keys[position] == key]

    @cached_property
    def _key_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted, with each one's sample number: far smaller than the keys themselves."""
        keys = (key for shard in np.flatnonzero(self.counts).tolist() for key in self.reader(shard).keys)
        hashes = np.fromiter(map(_hash, keys), np.uint64, len(self))
        numbers = hashes.argsort(kind="stable")
        return hashes[numbers], numbers


def _hash(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode(errors="surrogatepass"))
