"""Open any shard as a seekable, uncompressed tar."""

import bz2
import gzip
import io
import lzma
import re
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import xxhash

from wdsproc.errors import SampleError, ShardError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage import remote
from wdsproc.format.storage.addresses import PIPE, is_remote
from wdsproc.format.storage.atomic import Stamp
from wdsproc.format.storage.byte_sources import (
    CHANGED_WHILE_READ,
    CHUNK,
    ChunkStream,
    FileSource,
    HashingSource,
    Source,
    SpooledSource,
    digest_of_file,
    read_chunks,
)
from wdsproc.format.storage.remote_sources import RemoteSource, cached_copy, download
from wdsproc.format.tar.grouping import scan_index
from wdsproc.format.tar.index import ShardIndex

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Without this, a file that was made with `zstd --long=31` is refused.
_ANY_WINDOW: dict[int, int] = {
    zstd.DecompressionParameter.window_log_max: zstd.DecompressionParameter.window_log_max.bounds()[1]
}
_MAGIC_BYTES = 10
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    # A zstd file begins with a frame of data or, if pzstd wrote it, with a skippable frame.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(zstd.open, options=_ANY_WINDOW),
}


class OpenShard:
    """One open shard, whose `source` reads the uncompressed tar.

    A compressed, piped or remote shard is copied to `scratch` as it is read, and another thread may set `cancel` to end
    that. `copy` is a remote shard's file in a cache, which is then read instead.
    """

    def __init__(
        self,
        location: ShardLocation,
        scratch: Path | None = None,
        copy: FileSource | None = None,
        cancel: threading.Event | None = None,
    ) -> None:
        self.location = location
        self._stored: FileSource | SpooledSource
        self._is_download = location.is_read_remotely and copy is None
        if location.is_pipe or self._is_download:
            chunks = download(location.address, location.size) if self._is_download else _command_output(location)
            self._stored = SpooledSource(chunks, scratch, cancel)
        else:
            self._stored = copy or open_local(location)
        self.stamp = self._local_stamp()
        self._hashing = HashingSource(self._stored)
        self.source = self._stored
        if _decompressor(self._stored.read(0, _MAGIC_BYTES)):
            self.source = SpooledSource(decompressed(read_chunks(self._hashing)), scratch, cancel)

    @property
    def is_compressed(self) -> bool:
        return self.source is not self._stored

    def scan(self, stop_after: int | None = None) -> ShardIndex:
        """Index the shard by reading its headers. `indexes.index_of` avoids that where an index is stored."""
        return scan_index(self.source if self.is_compressed else self._hashing, stop_after)

    def samples(self, index: ShardIndex) -> Iterator[Sample]:
        return (index.sample(position, self.source) for position in range(len(index)))

    def digest(self) -> str:
        """The hash of the shard as it is stored, compressed or not."""
        return self._hashing.digest()

    def check_unchanged(self) -> None:
        if self._is_download:
            is_unchanged = remote.has_stamp(self.location.address, self.stamp)
        else:
            is_unchanged = self._local_stamp() == self.stamp
        if not is_unchanged:
            raise ShardError(CHANGED_WHILE_READ)

    def _local_stamp(self) -> Stamp:
        """Return a local file's stamp as it is now. For any other shard, return the stamp that was listed."""
        if isinstance(self._stored, FileSource) and not is_remote(self.location.address):
            return self._stored.stamp()
        return self.location.stamp

    def close(self) -> None:
        self.source.close()
        self._stored.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def source_of(location: ShardLocation) -> Source:
    """Return a source that reads the stored bytes at any offset, without downloading the whole shard."""
    if location.is_read_remotely:
        return RemoteSource(location.address, location.size)
    return open_local(location)


def open_local(location: ShardLocation) -> FileSource:
    """Open a shard that is local, or whose address asks for a local copy."""
    if not is_remote(location.address):
        return FileSource(location.address)
    location.require_version("a cache")
    return cached_copy(location.address, location.stamp).require()


def digest_of_shard(location: ShardLocation) -> str:
    if not is_remote(location.address):
        return digest_of_file(location.address)
    digest = xxhash.xxh3_128()
    for piece in download(location.address, location.size):
        digest.update(piece)
    return digest.hexdigest()


@contextmanager
def error_context(place: object) -> Iterator[None]:
    """Put `place` before the message of any `ShardError` or `SampleError` that the block raises."""
    try:
        yield
    except (ShardError, SampleError) as error:
        raise type(error)(f"{place}: {error}") from None


def _command_output(location: ShardLocation) -> Generator[bytes]:
    command = location.address.removeprefix(PIPE)
    process = subprocess.Popen(
        command, shell=True, cwd=location.folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )
    assert isinstance(process.stdout, io.BufferedReader)
    try:
        while chunk := process.stdout.read1(CHUNK):
            yield chunk
        if status := process.wait():
            raise ShardError(f"its command exited with status {status}")
    finally:
        process.kill()
        process.stdout.close()
        process.wait()


def _decompressor(beginning: bytes) -> Callable[..., Any] | None:
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, beginning)), None)


def decompressed(stored: Iterator[bytes]) -> Generator[bytes]:
    """Yield the bytes of the tar inside a compressed shard."""
    first = next(stored, b"")
    if (decompressor := _decompressor(first)) is None:
        raise ShardError(CHANGED_WHILE_READ)
    try:
        with decompressor(io.BufferedReader(ChunkStream(chain([first], stored)), CHUNK)) as stream:
            while chunk := stream.read(CHUNK):
                yield chunk
        for _ in stored:  # A download is checked at its end, which lies beyond any trailing bytes.
            pass
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise ShardError(f"the compressed file is cut or damaged ({error}). Copy or download it again") from None
