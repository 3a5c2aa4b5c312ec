"""One shard as the loader knows it, and the same shard opened for reading at any sample."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from wdsproc.errors import ShardError, UsageError
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.storage import filesystem
from wdsproc.format.storage.byte_sources import Source, open_one_of_many
from wdsproc.format.storage.disk_cache import CachedFile, DiskCache, stem_of
from wdsproc.format.storage.remote_sources import RemoteSource
from wdsproc.format.tar.index import ShardIndex
from wdsproc.loader.access.cache import CHANGED, CachedSource, is_copied, stored_copy, unpacked_tar
from wdsproc.loader.access.indexing import IndexedShard
from wdsproc.terminal import Progress

_INDEXING_THREADS = 8
NOT_AS_LISTED = "it is not the file that dataset_info.json lists. `wdsproc verify` says more"


@dataclass(slots=True)
class Shard:
    location: ShardLocation
    cache: DiskCache | None  # The dataset's, if it has a `cache_size`.
    is_listed: bool  # By a dataset_info.json of ours, which gives the count and digests without any reading.
    n_samples: int = -1
    digest: str = ""
    source_digest: str | None = None
    unpacked_size: int | None = None  # It is None unless the shard is compressed.

    @property
    def is_copied(self) -> bool:
        """A local copy of a remote shard is of the version that was listed, and stays so."""
        return is_copied(self.location, self.cache)

    @property
    def can_be_read_by_range(self) -> bool:
        return self.location.is_read_remotely and self.unpacked_size is None

    def cached_tar(self) -> CachedFile | None:
        """The file in a cache that the samples are read from, unless they are read from the shard itself."""
        if self.unpacked_size is None:
            return stored_copy(self.location, self.cache)
        return unpacked_tar(self.location, self.unpacked_size, self.cache)

    def cached_index(self) -> CachedFile | None:
        """A copy of the index that lies beside a remote shard of ours, which every worker needs."""
        copy = stored_copy(self.location, self.cache) if self.is_listed else None
        return copy and CachedFile(copy.cache, f"{stem_of(copy.name)}.index", None, lambda: [self._index_bytes()])

    def open(self) -> tuple[Source, ShardIndex]:
        self.check_unchanged()
        with error_context(self.location):
            source, index = self._source(), self._stored_index()
            if index is None:
                indexed = IndexedShard(self.location, self.cache)
                index, digest = indexed.read()
                is_right = digest == self.digest
                if not is_right:
                    indexed.forget()  # The right file may be restored with the same size and time.
            else:
                is_right = index.describes(source)
        self.check_unchanged()
        if not is_right or len(index) != self.n_samples:
            raise ShardError(f"{self.location}: {NOT_AS_LISTED}")
        return source, index

    def check_unchanged(self) -> None:
        if not self.is_copied:
            self.check_stamp()

    def check_stamp(self) -> None:
        if not filesystem.has_stamp(self.location.address, self.location.stamp):
            raise ShardError(f"{self.location}: {CHANGED}")

    def _source(self) -> Source:
        location = self.location
        if tar := self.cached_tar():
            return CachedSource(tar, location, self.can_be_read_by_range)
        if location.is_read_remotely:
            return RemoteSource(location.address, location.size)
        return open_one_of_many(location.address)

    def _stored_index(self) -> ShardIndex | None:
        if not self.is_listed:
            return None
        index = None
        with suppress(OSError):  # The cache may be read-only.
            if (copy := self.cached_index()) and (source := copy.open()):
                index = ShardIndex.parse(source.read(0, source.stamp().size), self.digest)
        return index or ShardIndex.parse(self._index_bytes(), self.digest)

    def _index_bytes(self) -> bytes:
        return OutputFolder(self.location.folder).read_index_bytes(self.location.stem)


def shards_of(dataset: Dataset, cache: DiskCache | None = None) -> list[Shard]:
    shards = []
    for location in dataset.shards:
        listing = dataset.listing(location)
        if listing is None:
            shards.append(Shard(location, cache, is_listed=False))
        elif listing["filesize"] != location.size:
            raise ShardError(f"{location}: {NOT_AS_LISTED}")
        else:
            digests = listing["xxh3_128"], listing["source_xxh3_128"]
            shards.append(Shard(location, cache, True, listing["nsamples"], *digests))
    return shards


def count_samples(shards: Sequence[Shard]) -> None:
    """Fill in the count and digest of other people's shards, indexing those that are new to this machine."""
    new = []
    for shard in shards:
        if shard.location.is_pipe:
            raise UsageError("a pipe can be read only from front to back, so use this dataset's stream()")
        shard.location.require_version("reading it out of order")
        if not shard.is_listed:
            if summary := IndexedShard(shard.location, shard.cache).summary():
                shard.n_samples, shard.digest, shard.unpacked_size = summary
            else:
                new.append(shard)
    if new:
        with Progress("indexing", "shard", is_long=True) as progress, ThreadPoolExecutor(_INDEXING_THREADS) as pool:
            for done, _ in enumerate(pool.map(_index, new), 1):
                progress.update(done / len(new), done)


def _index(shard: Shard) -> None:
    with error_context(shard.location):
        shard.n_samples, shard.digest, shard.unpacked_size = IndexedShard(shard.location, shard.cache).ensure()
