"""Write samples as a tar whose bytes depend on nothing but the samples."""

from collections.abc import Callable

import numpy as np
import xxhash

from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import CHUNK, Source, read_exactly
from wdsproc.format.tar.header import BLOCK, FILE, LONG_NAME, padded
from wdsproc.format.tar.index import IndexBuilder, ShardIndex

END_MARKER = bytes(2 * BLOCK)
_MEMBERS_INDEXED_TOGETHER = 4096
_NAME_BYTES = 100
_MODE_AND_OWNER = b"0000644\x000000000\x000000000\0"
_MTIME = b"00000000000\0"
_AFTER_KIND = (bytes(100) + b"ustar\x0000").ljust(BLOCK - 157, b"\0")
_CONSTANT_SUM = sum(_MODE_AND_OWNER + _MTIME + b" " * 8 + _AFTER_KIND)


class TarWriter:
    """Writes a tar, and builds its digest and index on the way.

    A member that comes from a tar is copied together with its header, and adjacent members are copied in one read.
    """

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self.size = 0
        self._write = write
        self._digest = xxhash.xxh3_128()
        self._index = IndexBuilder()
        # The data sizes and header sizes of the members that are not in the index yet.
        self._sizes: list[int] = []
        self._headers: list[int] = []
        self._indexed_size = 0

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: str) -> bool:
        return key in self._index

    def add(self, sample: Sample) -> list[int]:
        """Write a sample. Return the offset at which it begins, followed by the end offset of each member."""
        headers, ends = sample.headers.copy(), [self.size]
        # A run is a range of one source that has yet to be copied. It grows as long as the members are adjacent.
        run_source, run_start, run_end = sample.sources[0], 0, 0
        members = zip(sample.sources, sample.offsets, sample.sizes, sample.headers, strict=True)
        for position, (source, offset, size, header) in enumerate(members):
            if offset - header != run_end or source is not run_source or not header:
                self._copy(run_source, run_start, run_end)
                run_source, run_start = source, offset - header
            if header:
                run_end = offset + ((size + BLOCK - 1) & -BLOCK)  # This is `padded`, inlined for speed.
            else:
                new_header = member_header(f"{sample.key}.{sample.fields[position]}", size)
                headers[position] = len(new_header)
                self._append(new_header)
                self._copy(source, offset, offset + size)
                self._append(bytes(-size % BLOCK))
                run_start = run_end = 0
            ends.append(self.size + run_end - run_start)
        self._copy(run_source, run_start, run_end)
        self._index.add_run(sample.key, sample.fields)
        self._sizes += sample.sizes
        self._headers += headers
        if len(self._sizes) >= _MEMBERS_INDEXED_TOGETHER:
            self._update_index()
        return ends

    def finish(self) -> tuple[str, ShardIndex]:
        """End the tar, and give its digest and index."""
        self._update_index()
        self._append(END_MARKER)
        return self._digest.hexdigest(), self._index.build()

    def _copy(self, source: Source, start: int, end: int) -> None:
        for offset in range(start, end, CHUNK):
            self._append(read_exactly(source, offset, min(CHUNK, end - offset)))

    def _append(self, data: bytes) -> None:
        self._digest.update(data)
        self._write(data)
        self.size += len(data)

    def _update_index(self) -> None:
        sizes, headers = np.array(self._sizes, np.int64), np.array(self._headers, np.int64)
        padded_sizes = (sizes + BLOCK - 1) & -BLOCK
        offsets = self._indexed_size + np.cumsum(headers + padded_sizes) - padded_sizes
        self._index.add_spans(np.stack([offsets, sizes, headers], axis=1))
        self._sizes, self._headers, self._indexed_size = [], [], self.size


def stored_size(sample: Sample) -> int:
    """Return the number of bytes that a sample takes in a tar."""
    return sum(
        (header or len(member_header(f"{sample.key}.{field}", size))) + padded(size)
        for field, size, header in zip(sample.fields, sample.sizes, sample.headers, strict=True)
    )


def member_header(name: str, size: int) -> bytes:
    """Build a member's header: one ustar block, preceded by a GNU long name only if the name does not fit."""
    encoded = name.encode(errors="surrogateescape")
    header = _header_block(encoded[:_NAME_BYTES], size, FILE)
    if len(encoded) <= _NAME_BYTES:
        return header
    long_name = encoded.ljust(padded(len(encoded) + 1), b"\0")
    return _header_block(b"././@LongLink", len(encoded) + 1, LONG_NAME) + long_name + header


def _header_block(name: bytes, size: int, kind: bytes) -> bytes:
    size_field = b"%011o\0" % size if size < 8**11 else b"\x80" + size.to_bytes(11)
    checksum = b"%06o\0 " % (_CONSTANT_SUM + sum(name) + sum(size_field) + kind[0])
    return b"".join((name.ljust(_NAME_BYTES, b"\0"), _MODE_AND_OWNER, size_field, _MTIME, checksum, kind, _AFTER_KIND))
