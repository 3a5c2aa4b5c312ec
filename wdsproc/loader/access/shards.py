"""One shard as the loader knows it, and the same shard opened for reading at any sample."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from wdsproc.errors import ShardError, UsageError
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.shard import error_context, source_of
from wdsproc.format.storage import filesystem
from wdsproc.format.storage.addresses import CACHED
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.tar.index import ShardIndex
from wdsproc.loader.access.cache import CHANGED, CachedShard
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
        with error_context(location):
            self._check_stamp()
            index = OutputFolder(location.folder).read_index(location.stem, self.digest) if self.is_listed else None
            if index is None:
                source, index, digest = CachedShard(location).open()
                is_right = digest == self.digest
            else:
                source = source_of(location)
                is_right = index.describes(source)
            self._check_stamp()
            if not is_right or len(index) != self.n_samples:
                raise ShardError(_NOT_AS_LISTED)
        return source, index

    def check_unchanged(self) -> None:
        with error_context(self.location):
            self._check_stamp()

    def _check_stamp(self) -> None:
        """A local copy of a remote shard is of the version that was listed, and stays so."""
        address = self.location.address
        if not address.startswith(CACHED) and not filesystem.has_stamp(address, self.location.stamp):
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
        shard.location.require_version("reading it out of order")
        if not shard.is_listed:
            if summary := CachedShard(shard.location).summary():
                shard.n_samples, shard.digest = summary
            else:
                new.append(shard)
    if new:
        with Progress("indexing", "shard", is_long=True) as progress, ThreadPoolExecutor(_INDEXING_THREADS) as pool:
            for done, _ in enumerate(pool.map(_index, new), 1):
                progress.update(done / len(new), done)


def _index(shard: Shard) -> None:
    with error_context(shard.location):
        shard.n_samples, shard.digest = CachedShard(shard.location).ensure()
