"""One shard as the loader knows it, and the same shard opened for reading at any sample."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from wdsproc.errors import ShardError, UsageError
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.indexes import ShardOpener
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.storage import filesystem
from wdsproc.format.storage.byte_sources import Source, open_one_of_many
from wdsproc.format.storage.disk_cache import CachedFile, DiskCache, stem_of
from wdsproc.format.storage.remote_sources import RemoteSource
from wdsproc.format.tar.index import ShardIndex
from wdsproc.loader.access.cache import CHANGED, CachedSource, is_copied, stored_copy, unpacked_tar
from wdsproc.loader.access.indexing import CachedScan
from wdsproc.terminal import Progress

_INDEXING_THREADS = 8
NOT_AS_LISTED = "it is not the file that dataset_info.json lists. `wdsproc verify` says more"


@dataclass(slots=True)
class Shard:
    """A shard's location, sample count and checksums. `count_samples` fills them in for a shard that is not listed."""

    location: ShardLocation
    cache: DiskCache | None  # The dataset's, if it has a `cache_size`.
    is_listed: bool  # wdsproc wrote it, so dataset_info.json gives its count and digests.
    n_samples: int = -1
    digest: str = ""
    source_digest: str | None = None
    unpacked_size: int | None = None  # It is None unless the shard is compressed.

    @property
    def is_copied(self) -> bool:
        """Whether the shard is read from a local copy. A copy is of the version that was listed, and cannot change."""
        return is_copied(self.location, self.cache)

    @property
    def can_be_read_by_range(self) -> bool:
        return self.location.is_read_remotely and self.unpacked_size is None

    def cached_tar(self) -> CachedFile | None:
        """Return the cached file that the samples are read from, or None if they are read from the shard itself."""
        if self.unpacked_size is None:
            return stored_copy(self.location, self.cache)
        return unpacked_tar(self.location, self.unpacked_size, self.cache)

    def cached_index(self) -> CachedFile | None:
        """Return the cache's copy of a remote shard's stored index, which saves each worker from downloading it."""
        copy = stored_copy(self.location, self.cache) if self.is_listed else None
        if copy is None:
            return None
        folder, stem = OutputFolder(self.location.folder), self.location.stem
        return CachedFile(copy.cache, f"{stem_of(copy.name)}.index", None, lambda: [folder.read_index_bytes(stem)])

    def open(self) -> tuple[Source, ShardIndex]:
        """Return the tar's bytes and its index. Raise `ShardError` unless it is the shard that was counted."""
        self.check_unchanged()
        with error_context(self.location):
            source, index = _CachingOpener(self).open()
        self.check_unchanged()
        if len(index) != self.n_samples:
            raise ShardError(f"{self.location}: {NOT_AS_LISTED}")
        return source, index

    def check_unchanged(self) -> None:
        if not self.is_copied:
            self.check_stamp()

    def check_stamp(self) -> None:
        if not filesystem.has_stamp(self.location.address, self.location.stamp):
            raise ShardError(f"{self.location}: {CHANGED}")


class _CachingOpener(ShardOpener):
    """Takes the stored index, the tar's bytes and the result of a scan from the loader's caches where it can."""

    def __init__(self, shard: Shard) -> None:
        super().__init__(shard.location, shard.digest if shard.is_listed else None)
        self._shard = shard

    def _stored_index(self, digest: str) -> ShardIndex | None:
        index = None
        with suppress(OSError):  # The cache may be read-only.
            if (copy := self._shard.cached_index()) and (source := copy.open()):
                index = ShardIndex.parse(source.read(0, source.stamp().size), digest)
        return index or super()._stored_index(digest)

    def _source(self) -> Source:
        location = self._location
        if tar := self._shard.cached_tar():
            return CachedSource(tar, location, self._shard.can_be_read_by_range)
        if location.is_read_remotely:
            return RemoteSource(location.address, location.size)
        return open_one_of_many(location.address)

    def _scan(self) -> tuple[Source, ShardIndex]:
        source, scan = self._source(), CachedScan(self._location, self._shard.cache)
        index, digest = scan.read()
        is_right = digest == self._shard.digest
        if is_right and self._shard.is_listed and len(index):
            # The scan is cached by size and time, so it may be of a file that has since been overwritten.
            is_right = index.describes(source)
        if not is_right:
            scan.forget()  # The right file may be restored with the same size and time.
            raise ShardError(NOT_AS_LISTED)
        return source, index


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
            if summary := CachedScan(shard.location, shard.cache).summary():
                shard.n_samples, shard.digest, shard.unpacked_size = summary
            else:
                new.append(shard)
    if new:
        with Progress("indexing", "shard", is_long=True) as progress, ThreadPoolExecutor(_INDEXING_THREADS) as pool:
            for done, _ in enumerate(pool.map(_index, new), 1):
                progress.update(done / len(new), done)


def _index(shard: Shard) -> None:
    with error_context(shard.location):
        shard.n_samples, shard.digest, shard.unpacked_size = CachedScan(shard.location, shard.cache).ensure()
