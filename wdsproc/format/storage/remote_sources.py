"""A remote file's bytes: as a download, by range, or from a local copy."""

import os
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import xxhash

from wdsproc.errors import ShardError
from wdsproc.format.storage import addresses, remote
from wdsproc.format.storage.atomic import Stamp, cache_folder
from wdsproc.format.storage.byte_sources import CHANGED_WHILE_READ
from wdsproc.format.storage.disk_cache import CachedFile, DiskCache

_FIRST_BYTES = 2 << 20  # Enough for a look at the first samples.
PIECE_BYTES, _PIECES_AT_ONCE = 16 << 20, 4


class NoRanges(ShardError):
    """The server answered a request for a byte range with the whole file."""


def download(address: str, size: int) -> Generator[bytes]:
    """Yield a file's bytes in pieces, several of which are requested at once. A retry repeats only one piece."""
    first = remote.read_range(address, 0, min(size, _FIRST_BYTES), size) if size else b""
    yield first
    pool = ThreadPoolExecutor(_PIECES_AT_ONCE)
    source = RemoteSource(address, size)
    pieces = (pool.submit(source.read, start, PIECE_BYTES) for start in range(len(first), size, PIECE_BYTES))
    try:
        under_way = deque(islice(pieces, _PIECES_AT_ONCE))
        while under_way:
            yield under_way.popleft().result()
            under_way += islice(pieces, 1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class RemoteSource:
    address: str
    size: int

    def read(self, offset: int, size: int) -> bytes:
        if (end := min(offset + size, self.size)) <= offset:
            return b""
        if len(data := remote.read_range(self.address, offset, end, self.size)) != end - offset:
            raise NoRanges(f"its server does not serve byte ranges. Put {addresses.CACHED} before the address")
        return data


def checked_download(address: str, stamp: Stamp) -> Generator[bytes]:
    """Download a file, and raise at the end if it no longer has this stamp."""
    try:
        yield from download(address, stamp.size)
    except OSError:
        if remote.has_stamp(address, stamp):
            raise
    else:
        if remote.has_stamp(address, stamp):
            return
    raise ShardError(CHANGED_WHILE_READ)


def cached_copy(address: str, stamp: Stamp, cache: DiskCache | None = None) -> CachedFile:
    """Return the cache's entry for a remote file. The default cache is the unlimited one for `simplecache::`.

    fsspec's own cache would serve a half-written copy to a second worker, and an outdated one for ever.
    """
    cache = cache or DiskCache(simplecache_folder() or cache_folder() / "simplecache")
    place, version = (xxhash.xxh3_128_hexdigest(os.fsencode(text)) for text in (addresses.public(address), str(stamp)))

    def content() -> Generator[bytes]:
        if cache.size_limit is None:  # Nothing else would remove the older versions.
            for path in cache.folder.glob(f"{place}.*.*"):
                if not path.name.startswith(f"{place}.{version}."):
                    path.unlink(missing_ok=True)
        yield from checked_download(address, stamp)

    return CachedFile(cache, f"{place}.{version}.copy", stamp.size, content)


def simplecache_folder() -> Path | None:
    """The folder that fsspec is set to use for `simplecache::`, if there is one."""
    from fsspec.config import conf

    storage = conf.get("simplecache", {}).get("cache_storage", "TMP")
    storage = storage[-1] if isinstance(storage, list) else storage
    return None if storage == "TMP" else Path(storage).expanduser()
