"""What the loader keeps of a shard in a disk cache, and how it reads from there.

A `cache` argument is the dataset's cache with a size limit. If it is None, `simplecache::` copies and unpacked shards
go to caches without a limit, and other remote shards are not copied.
"""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial

import xxhash

from wdsproc.errors import ShardError, UsageError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.shard import decompressed, open_local
from wdsproc.format.storage import filesystem
from wdsproc.format.storage.addresses import CACHED, is_remote, public
from wdsproc.format.storage.atomic import cache_folder
from wdsproc.format.storage.byte_sources import FileSource, PathSource, Source, read_chunks
from wdsproc.format.storage.disk_cache import CachedFile, DiskCache
from wdsproc.format.storage.remote_sources import (
    NoRanges,
    RemoteSource,
    cached_copy,
    checked_download,
    simplecache_folder,
)
from wdsproc.terminal import parse_size

CHANGED = "the shard has changed since the dataset was opened. Open it again once nothing is writing to it"


def limited_cache(size: int | float | str, locations: Iterable[ShardLocation]) -> DiskCache:
    """Make the cache for `cache_size`. It has a folder of its own, so it evicts nothing from the unlimited caches."""
    if not (size_limit := parse_size(size)):
        raise UsageError(f"cache_size must be a size such as '200GB', or a number of bytes above 0, not {size!r}")
    follows_fsspec = any(location.address.startswith(CACHED) for location in locations)
    root = simplecache_folder() if follows_fsspec else None
    return DiskCache((root or cache_folder()) / "limited", size_limit)


def index_cache() -> DiskCache:
    return DiskCache(cache_folder() / "shards")


def stem_in_cache(location: ShardLocation) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(f"{public(location.address)} {location.stamp}"))


def is_copied(location: ShardLocation, cache: DiskCache | None) -> bool:
    return location.address.startswith(CACHED) or (cache is not None and is_remote(location.address))


def stored_copy(location: ShardLocation, cache: DiskCache | None) -> CachedFile | None:
    """Return the cache's entry for a remote shard's stored bytes, or None if the shard is not to be cached."""
    if not is_copied(location, cache):
        return None
    location.require_version("a cache")
    return cached_copy(location.address, location.stamp, cache)


def open_copy(location: ShardLocation, cache: DiskCache | None) -> FileSource | None:
    """Fetch and open a remote shard's cached copy.

    Return None if the shard is not to be cached, or if there is no room and its address does not insist on a copy.
    """
    copy = stored_copy(location, cache)
    return copy.open(is_required=not location.is_read_remotely) if copy else None


def unpacked_tar(
    location: ShardLocation, size: int, cache: DiskCache | None, content: Callable[[], Iterable[bytes]] | None = None
) -> CachedFile:
    """Return the cache's entry for the tar inside a compressed shard, which cannot itself be read at an offset."""
    name = f"{stem_in_cache(location)}.unpacked"
    return CachedFile(cache or index_cache(), name, size, content or partial(_unpack, location, cache))


def _unpack(location: ShardLocation, cache: DiskCache | None) -> Generator[bytes]:
    if is_remote(location.address) and (cache or location.is_read_remotely):
        yield from decompressed(checked_download(location.address, location.stamp))
        return
    yield from decompressed(read_chunks(open_local(location)))
    if not is_remote(location.address) and not filesystem.has_stamp(location.address, location.stamp):
        raise ShardError(CHANGED)


class CachedSource:
    """Reads a tar from the cache, from which it may be evicted at any time.

    While the tar is not cached, it is read by range. If that is impossible, it is fetched even if there is no room.
    """

    def __init__(self, file: CachedFile, location: ShardLocation, can_be_read_by_range: bool) -> None:
        self._file, self._location = file, location
        self._by_range = RemoteSource(location.address, location.size) if can_be_read_by_range else None
        self._on_disk = PathSource(file.path)

    def current(self) -> Source:
        """Return the remote source while the tar is not cached, so that a batch's reads can be fetched together."""
        return self._by_range if self._by_range and not self._file.exists() else self

    def read(self, offset: int, size: int) -> bytes:
        with suppress(FileNotFoundError):
            data = self._on_disk.read(offset, size)
            if len(data) == size or self._file.exists():
                return data
        if self._by_range:
            try:
                data = self._by_range.read(offset, size)
            except NoRanges:
                self._by_range = None
            else:
                if not filesystem.has_stamp(self._location.address, self._location.stamp):
                    raise ShardError(CHANGED)
                return data
        return self._file.require().read(offset, size)
