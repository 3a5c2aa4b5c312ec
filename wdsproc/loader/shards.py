"""One shard as the loader knows it, and the same shard opened for reading at any sample."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from wdsproc.errors import ShardError, UsageError
from wdsproc.format.dataset import Dataset
from wdsproc.format.index import ShardIndex
from wdsproc.format.locations import ShardLocation
from wdsproc.format.shard import naming
from wdsproc.format.sources import FileSource, Source
from wdsproc.format.store import Store
from wdsproc.format.tar_header import read_entry
from wdsproc.loader.cache import CHANGED, CachedShard
from wdsproc.terminal import Progress

_INDEXING_THREADS = 8
_NOT_AS_LISTED = "it is not the file that dataset_info.json lists. `wdsproc verify` says more"


@dataclass(slots=True)
class Shard:
    location: ShardLocation
    is_listed: bool  # By a dataset_info.json of ours, which gives the count and digests without any reading.
    n_samples: int = -1
    digest: str = ""
    source_digest: str | None = None

    def open(self) -> tuple[Source, ShardIndex]:
        location = self.location
        with naming(location):
            self._check_stamp()
            stored = Store(Path(location.folder)).index_path(location.stem)
            index = ShardIndex.load(stored, self.digest) if self.is_listed else None
            if index is None:
                source, index, digest = CachedShard(location).open()
                is_right = digest == self.digest
            else:
                source = FileSource(location.address)
                is_right = _describes(index, source)
            self._check_stamp()
            if not is_right or len(index) != self.n_samples:
                raise ShardError(_NOT_AS_LISTED)
        return source, index

    def check_unchanged(self) -> None:
        with naming(self.location):
            self._check_stamp()

    def _check_stamp(self) -> None:
        try:
            status = os.stat(self.location.address)
        except FileNotFoundError:
            raise ShardError(CHANGED) from None
        if (status.st_size, status.st_mtime_ns) != (self.location.size, self.location.mtime_ns):
            raise ShardError(CHANGED)


def shards_of(dataset: Dataset) -> list[Shard]:
    shards = []
    for location in dataset.shards:
        listing = dataset.listing(location)
        if listing is None:
            shards.append(Shard(location, is_listed=False))
        elif listing["filesize"] != location.size:
            raise ShardError(f"{location}: {_NOT_AS_LISTED}")
        else:
            shards.append(Shard(location, True, listing["nsamples"], listing["xxh3_128"], listing["source_xxh3_128"]))
    return shards


def count_samples(shards: Sequence[Shard]) -> None:
    """Fill in the count and digest of other people's shards, indexing those that are new to this machine."""
    new = []
    for shard in shards:
        if shard.location.is_pipe:
            raise UsageError("a pipe can be read only from front to back, so use this dataset's stream()")
        if not shard.is_listed:
            if summary := CachedShard(shard.location).summary():
                shard.n_samples, shard.digest = summary
            else:
                new.append(shard)
    if new:
        with Progress("indexing", "shard") as progress, ThreadPoolExecutor(_INDEXING_THREADS) as pool:
            for done, _ in enumerate(pool.map(_index, new), 1):
                progress.update(done / len(new), done)


def _index(shard: Shard) -> None:
    with naming(shard.location):
        shard.n_samples, shard.digest = CachedShard(shard.location).ensure()


def _describes(index: ShardIndex, source: Source) -> bool:
    """Shards often have equal sizes, so one that was copied over another would pass for it by size alone."""
    for position in (0, len(index) - 1):
        sample = index.sample(position, source)
        entry = read_entry(source, sample.offsets[-1] - sample.headers[-1])
        name = f"{sample.key}.{sample.fields[-1]}".encode(errors="surrogateescape")
        if entry is None or (entry.name, entry.size) != (name, sample.sizes[-1]):
            return False
    return True
