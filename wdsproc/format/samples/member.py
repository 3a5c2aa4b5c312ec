"""One member of a sample, for a decoder that may need only a part of it."""

import io
from typing import IO, Any, NamedTuple

from wdsproc.errors import ShardError, explain
from wdsproc.format.storage import limits
from wdsproc.format.storage.byte_sources import MemorySource, Source, read_exactly

WHOLE_UP_TO = 8 << 20  # A smaller member is read at once.
_BUFFER_BYTES, _HEAD_BYTES = 1 << 20, 64


class StoredMember(NamedTuple):
    source: Source
    offset: int
    size: int

    @classmethod
    def of(cls, data: bytes) -> "StoredMember":
        return cls(MemorySource(data), 0, len(data))

    def head(self) -> bytes:
        """Return the first bytes, which are enough to recognise a format."""
        return self.read_part(0, _HEAD_BYTES)

    def read(self) -> bytes:
        limits.MEMBER_BYTES.check(self.size, "the member")
        return self.read_part(0, self.size)

    def read_part(self, start: int, size: int) -> bytes:
        try:
            return read_exactly(self.source, self.offset + start, max(0, min(size, self.size - start)))
        except OSError as error:  # Inside a decoder, this must not pass for damage to the member.
            raise ShardError(explain(error)) from None

    def open(self) -> IO[bytes]:
        if self.size <= WHOLE_UP_TO:
            return io.BytesIO(self.read_part(0, self.size))
        return io.BufferedReader(_MemberFile(self), _BUFFER_BYTES)


class _MemberFile(io.RawIOBase):
    def __init__(self, member: StoredMember) -> None:
        self._member, self._position = member, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._member.size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._member.read_part(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
