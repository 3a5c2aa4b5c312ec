"""A remote file's bytes: as a download, by range, or from a local copy."""

import fcntl
import os
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import xxhash

from wdsproc.errors import ShardError
from wdsproc.format.storage import addresses, remote
from wdsproc.format.storage.atomic import PendingFile, Stamp, cache_folder

_FIRST_BYTES = 2 << 20  # Enough for a look at the first samples.
PIECE_BYTES, _PIECES_AT_ONCE = 16 << 20, 4


def download(address: str, size: int) -> Generator[bytes]:
    """In pieces, so that a fault costs only one of them."""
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
            raise ShardError(f"its server does not serve byte ranges. Put {addresses.CACHED} before the address")
        return data


def cached_copy(address: str, stamp: Stamp) -> Path:
    """The local copy that `simplecache::` asks for, in the folder that fsspec is set to use for it.

    fsspec's own cache would serve a half-written copy to a second worker, and an old one for ever.
    """
    from fsspec.config import conf

    storage = conf.get("simplecache", {}).get("cache_storage", "TMP")
    storage = storage[-1] if isinstance(storage, list) else storage
    folder = cache_folder() / "simplecache" if storage == "TMP" else Path(storage).expanduser()
    name, version = (xxhash.xxh3_128_hexdigest(os.fsencode(text)) for text in (addresses.public(address), str(stamp)))
    if (path := folder / f"{name}.{version}.copy").exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.lock").open("ab") as lock:
        with suppress(OSError):  # Without locks, the download is merely repeated.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            for outdated in folder.glob(f"{name}.*.copy"):
                outdated.unlink(missing_ok=True)
            with PendingFile(folder) as file:
                for piece in download(address, stamp.size):
                    file.write(piece)
                if not remote.has_stamp(address, stamp):
                    raise ShardError("the file changed while it was being read")
                file.publish(path)
    return path
