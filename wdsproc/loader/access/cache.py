"""Indexes of shards that come without one, kept in the user's cache folder so that the data may be read-only."""

import fcntl
import json
import os
from contextlib import suppress

import xxhash

from wdsproc.errors import ShardError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.shard import OpenShard, source_of
from wdsproc.format.storage.addresses import public
from wdsproc.format.storage.atomic import PendingFile, cache_folder, write_whole
from wdsproc.format.storage.byte_sources import CHUNK, FileSource, Source
from wdsproc.format.tar.index import ShardIndex

CHANGED = "the shard has changed since the dataset was opened. Open it again once nothing is writing to it"


class CachedShard:
    """A compressed shard cannot be read at an offset, so its entry also holds the unpacked tar."""

    def __init__(self, location: ShardLocation) -> None:
        self._location = location
        name = xxhash.xxh3_128_hexdigest(os.fsencode(f"{public(location.address)} {location.stamp}"))
        self._folder = cache_folder() / "shards"
        self._summary, self._index, self._tar, self._lock = (
            self._folder / f"{name}.{part}" for part in ("json", "index", "unpacked", "lock")
        )

    def summary(self) -> tuple[int, str] | None:
        """The number of samples and the digest, if the shard has been indexed."""
        try:
            n_samples, digest, is_compressed = json.loads(self._summary.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return (n_samples, digest) if self._index.exists() and self._tar.exists() == is_compressed else None

    def ensure(self) -> tuple[int, str]:
        """Index the shard, unless that is done. Of several ranks, one does it and the others wait."""
        if found := self.summary():
            return found
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock.open("ab") as lock:
            with suppress(OSError):  # Without locks, the work is merely repeated.
                fcntl.flock(lock, fcntl.LOCK_EX)
            return self.summary() or self._build()

    def open(self) -> tuple[Source, ShardIndex, str]:
        _, digest = self.ensure()
        if (index := ShardIndex.parse(self._index.read_bytes(), digest)) is None:
            self._summary.unlink(missing_ok=True)
            return self.open()
        return FileSource(self._tar) if self._tar.exists() else source_of(self._location), index, digest

    def _build(self) -> tuple[int, str]:
        with OpenShard(self._location, self._folder) as shard:
            index, digest = shard.scan(), shard.digest()
            if shard.stamp != self._location.stamp:
                raise ShardError(CHANGED)
            if shard.is_compressed:
                with PendingFile(self._folder) as file:
                    offset = 0
                    while chunk := shard.source.read(offset, CHUNK):
                        file.write(chunk)
                        offset += len(chunk)
                    file.publish(self._tar)
            shard.check_unchanged()
        with PendingFile(self._folder) as file:
            index.write(file, digest)
            file.publish(self._index)
        write_whole(self._summary, json.dumps([len(index), digest, shard.is_compressed]).encode(), self._folder)
        return len(index), digest
