"""Bytes that can be read at any offset: a file, a value in memory, or a stream copied to disk."""

import io
import os
import resource
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import xxhash

from wdsproc.errors import ShardError
from wdsproc.format.storage import limits
from wdsproc.format.storage.atomic import Stamp

CHUNK = 1 << 20
CHANGED_WHILE_READ = "the file changed while it was being read. Try again once nothing is writing to it"


class Source(Protocol):
    def read(self, offset: int, size: int) -> bytes:
        """Return the bytes in this range, or fewer if the source ends before that."""


class MemorySource:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


class FileSource:
    """An open file. Reads carry their own offset, so threads and forked processes can share it."""

    def __init__(self, path: str | Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        return _read_range(self._descriptor, offset, size)

    def stamp(self) -> Stamp:
        """The size and modification time that the open file has now."""
        return Stamp.of(os.fstat(self._descriptor))


class WatchedFile(FileSource):
    """An open file that can check itself for changes, which is faster than a `stat` of its path."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        status = os.fstat(self._descriptor)
        self._as_opened = status.st_ctime_ns, status.st_size, status.st_nlink

    def is_untouched(self) -> bool:
        """Whether it has been neither written to, renamed, replaced nor removed."""
        try:
            status = os.fstat(self._descriptor)
        except OSError:  # On NFS, another machine has removed it.
            return False
        return (status.st_ctime_ns, status.st_size, status.st_nlink) == self._as_opened


class PathSource:
    """A file that is open only while it is read, for when there are too many to hold."""

    def __init__(self, path: str) -> None:
        self._path = path

    def read(self, offset: int, size: int) -> bytes:
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            return _read_range(descriptor, offset, size)
        finally:
            os.close(descriptor)


class SpooledSource:
    """A stream, copied into a nameless temporary file as far as it has been read. `cancel` ends a read early."""

    def __init__(self, chunks: Generator[bytes], scratch: Path | None, cancel: threading.Event | None = None) -> None:
        self._chunks, self._cancel = chunks, cancel
        self._folder = str(scratch or tempfile.gettempdir())
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._size = 0
        self.close = weakref.finalize(self, _close_spool, chunks, self._file)

    def read(self, offset: int, size: int) -> bytes:
        while self._size < offset + size and (chunk := next(self._chunks, b"")):
            if self._cancel and self._cancel.is_set():
                self.close()
                raise ShardError("reading it was cancelled")
            limits.SPOOLED_BYTES.check(self._size + len(chunk), "the unpacked shard", ShardError)
            try:
                self._file.write(chunk)
                self._file.flush()
            except OSError as error:
                error.filename = f"scratch folder {self._folder}"
                raise
            self._size += len(chunk)
        return _read_range(self._file.fileno(), offset, size)


class Spool:
    """An anonymous temporary file to which threads append bytes and read them back. The first append creates it."""

    def __init__(self, scratch: Path | None) -> None:
        self._folder = str(scratch or tempfile.gettempdir())
        self._descriptor, self._size = -1, 0
        self._lock = threading.Lock()
        self._close: Callable[[], object] = lambda: None

    def append(self, data: bytes) -> int:
        """Store the bytes, and return the offset at which they can be read."""
        with self._lock:
            if self._descriptor < 0:
                file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
                self._descriptor, self._close = file.fileno(), weakref.finalize(self, file.close)
            start, self._size = self._size, self._size + len(data)
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(self._descriptor, memoryview(data)[written:], start + written)
        except OSError as error:
            error.filename = f"scratch folder {self._folder}"
            raise
        return start

    def read(self, offset: int, size: int) -> bytes:
        return _read_range(self._descriptor, offset, size)

    def close(self) -> None:
        self._close()


class HashingSource:
    """Hashes a source as a scan moves through it, which saves reading it again."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._digest = xxhash.xxh3_128()
        self._hashed = 0

    def read(self, offset: int, size: int) -> bytes:
        self._hash_up_to(offset)
        data = self._source.read(offset, size)
        if offset <= self._hashed < offset + len(data):
            self._digest.update(memoryview(data)[self._hashed - offset :])
            self._hashed = offset + len(data)
        return data

    def digest(self) -> str:
        """The XXH3-128 of the whole source, as hex."""
        self._hash_up_to(sys.maxsize)
        return self._digest.hexdigest()

    def _hash_up_to(self, end: int) -> None:
        while self._hashed < end and (chunk := self._source.read(self._hashed, min(CHUNK, end - self._hashed))):
            self._digest.update(chunk)
            self._hashed += len(chunk)


class ChunkStream(io.RawIOBase):
    """Chunks of bytes as a file object that is read from front to back."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def open_one_of_many(path: str) -> Source:
    """Open a file and keep it open.

    If half of the process's descriptors are in use, reopen it for each read instead.
    """
    source = WatchedFile(path)
    most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The system hands out the lowest free descriptor, so its number tells how many are taken.
    return source if most == resource.RLIM_INFINITY or source._descriptor < most // 2 else PathSource(path)


def read_chunks(source: Source) -> Generator[bytes]:
    offset = 0
    while chunk := source.read(offset, CHUNK):
        yield chunk
        offset += len(chunk)


def read_exactly(source: Source, offset: int, size: int) -> bytes:
    data = source.read(offset, size)
    if len(data) < size:
        raise ShardError(f"the file is cut: it ends before byte {offset + size:,}. Copy or download it again")
    return data


def digest_of(source: Source) -> str:
    return HashingSource(source).digest()


def digest_of_file(path: str | Path) -> str:
    return digest_of(FileSource(path))


def _read_range(descriptor: int, offset: int, size: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def _close_spool(chunks: Generator[bytes], file: Any) -> None:
    with suppress(ValueError):  # At exit, a thread that reads ahead may still be inside the generator.
        chunks.close()
    file.raw.close()  # Closing the buffer would try to flush it again, on a disk that may be full.
