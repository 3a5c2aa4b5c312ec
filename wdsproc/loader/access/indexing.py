"""Indexes of shards that come without one, kept in the user's cache folder so that the data may be read-only."""

import json
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from wdsproc.errors import ShardError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.storage.atomic import PendingFile, write_whole
from wdsproc.format.storage.byte_sources import read_chunks
from wdsproc.format.storage.disk_cache import DiskCache
from wdsproc.format.tar.index import ShardIndex
from wdsproc.loader.access.cache import CHANGED, index_cache, open_copy, stem_in_cache, unpacked_tar


class Summary(NamedTuple):
    n_samples: int
    digest: str
    unpacked_size: int | None  # It is None unless the shard is compressed.


class CachedScan:
    """The result of scanning one shard: its index and a `Summary`, as files in the cache folder.

    These files are never evicted, because opening a dataset needs those of every shard. `cache` receives only the
    shard's own bytes, if they have to be downloaded or unpacked.
    """

    def __init__(self, location: ShardLocation, cache: DiskCache | None) -> None:
        self._location, self._cache, self._indexes = location, cache, index_cache()
        stem = stem_in_cache(location)
        self._summary = self._indexes.folder / f"{stem}.json"
        self._index = self._indexes.folder / f"{stem}.index"
        self._tar = self._indexes.folder / f"{stem}.unpacked"

    def summary(self) -> Summary | None:
        """Return the summary, or None if the shard has not been scanned yet."""
        with suppress(FileNotFoundError, ValueError):
            n_samples, digest, unpacked_size = json.loads(self._summary.read_bytes())
            if unpacked_size is True:  # An older summary says only whether the shard is compressed.
                unpacked_size = self._tar.stat().st_size
            if self._index.exists():
                return Summary(n_samples, digest, unpacked_size or None)
        return None

    def ensure(self) -> Summary:
        """Index the shard, unless that is done. Of several ranks, one does it and the others wait."""
        if found := self.summary():
            return found
        with self._indexes.lock(self._index.name):
            return self.summary() or self._build()

    def read(self) -> tuple[ShardIndex, str]:
        """Return the index, and the digest of the shard that it was made from. A damaged index is made again."""
        digest = self.ensure().digest
        if (index := ShardIndex.parse(self._index.read_bytes(), digest)) is None:
            self.forget()
            return self.read()
        return index, digest

    def forget(self) -> None:
        self._summary.unlink(missing_ok=True)

    def _build(self) -> Summary:
        location, folder, unpacked_size = self._location, self._indexes.folder, None
        with OpenShard(location, folder, open_copy(location, self._cache)) as shard:
            index, digest = shard.scan(), shard.digest()
            if shard.stamp != location.stamp:
                raise ShardError(CHANGED)
            if shard.is_compressed:
                unpacked_size = sum(map(len, read_chunks(shard.source)))
            shard.check_unchanged()
            if unpacked_size:
                unpacked_tar(location, unpacked_size, self._cache, partial(read_chunks, shard.source)).fetch()
        with PendingFile(folder) as file:
            index.write(file, digest)
            file.publish(self._index)
        summary = Summary(len(index), digest, unpacked_size)
        write_whole(self._summary, json.dumps(summary).encode(), folder)
        return summary
