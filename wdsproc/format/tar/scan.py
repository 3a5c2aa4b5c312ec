"""List a tar's entries quickly.

Nearly every entry is plain: a file with a short name, perhaps after a PAX header that holds only
its time. A window's plain entries are parsed together with NumPy; `read_entry` takes the others.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.tar.header import BLOCK, FILE, PAX, Entry, damaged_header, has_right_checksum, padded, read_entry

_WINDOW = 1 << 20
_OCTAL_PLACES = 8 ** np.arange(10, -1, -1)


class Files(NamedTuple):
    """Consecutive regular files."""

    names: list[bytes]
    spans: np.ndarray  # A row each: offset of the data, size, bytes of header before the data.


def scan_entries(source: Source) -> Iterator[Files | Entry]:
    """Yield every entry in order: consecutive regular files as one `Files`, and anything else as an `Entry`."""
    position = 0
    while True:
        window = _Window(source, position)
        unusual: list[Entry] = []
        while True:
            starts, position = window.walk(position)
            if starts:
                yield from _grouped(unusual)
                unusual = []
                yield window.files(starts)
                if position >= window.end:
                    break
            entry = read_entry(source, position)
            if entry is None:
                yield from _grouped(unusual)
                return
            unusual.append(entry)
            position = entry.offset + padded(entry.size)
            if position >= window.end:
                yield from _grouped(unusual)
                break


class _Window:
    """A megabyte of the tar, in which every block is parsed at once as if it were a header.

    Most blocks are data, and their results mean nothing. `walk` starts from a true header and jumps from entry to
    entry, so it visits only the true ones. In a header, bytes 0 to 100 are the name, 124 to 136 the size, 148 to 156
    the checksum, 156 is the kind, and a ustar name prefix begins at 345.
    """

    def __init__(self, source: Source, start: int) -> None:
        data = source.read(start, _WINDOW)
        count = len(data) // BLOCK
        self._source, self._start, self.end = source, start, start + count * BLOCK
        self._blocks = blocks = np.frombuffer(data, np.uint8, count * BLOCK).reshape(count, BLOCK)
        self._sizes = np.zeros(count, np.int64)
        self._header_blocks = np.ones(count, np.int64)
        steps = np.zeros(count, np.int64)  # Blocks from a plain entry to the next entry; 0 if it is not plain.

        # Keep the blocks that have the kind of a file or a PAX header, and a size of 11 octal digits.
        kinds = blocks[:, 156].copy()
        rows = np.flatnonzero((kinds == ord(FILE)) | (kinds == ord(PAX)))
        size_fields = blocks[rows, 124:136]
        digits = size_fields[:, :11] - ord("0")
        self._sizes[rows] = digits @ _OCTAL_PLACES
        rows = rows[(digits < 8).all(axis=1) & (size_fields[:, 11] <= ord(" "))]

        # A file is plain if its name has no prefix.
        files = rows[(kinds[rows] == ord(FILE)) & (blocks[rows, 345] == 0)]
        steps[files] = 1 + (self._sizes[files] + BLOCK - 1) // BLOCK

        # A PAX header is plain if its only record is `NN mtime=...` and a plain file follows it.
        pax = rows[(kinds[rows] == ord(PAX)) & (rows < count - 2)]
        record = blocks[pax + 1, :8]
        record_length = (record[:, :2] - ord("0")) @ np.array([10, 1])
        only_time = (record[:, 2:].copy().view("S6")[:, 0] == b" mtime") & (record_length == self._sizes[pax])
        pax = pax[only_time & (record_length > 0) & (record_length < 100) & (steps[pax + 2] > 0)]
        steps[pax] = steps[pax + 2] + 2
        self._header_blocks[pax] = 3
        self._steps = steps.data  # Single items come faster from a memoryview.

    def walk(self, position: int) -> tuple[list[int], int]:
        """Follow plain entries from `position`. Return their first blocks, and the position after the last of them."""
        steps, starts = self._steps, []
        block, count = (position - self._start) // BLOCK, len(steps)
        while block < count and (step := steps[block]):
            starts.append(block)
            block += step
        return starts, self._start + block * BLOCK

    def files(self, starts: list[int]) -> Files:
        """Return the names and spans of the plain entries that begin at these blocks."""
        first = np.array(starts)
        header_blocks = self._header_blocks[first]
        rows = first + header_blocks - 1
        headers = self._checked_headers(np.concatenate([rows, first[header_blocks > 1]]))
        names = headers[: len(rows), :100].copy().view("S100")[:, 0].tolist()
        if b"\0" in b"".join(names):
            names = [name.partition(b"\0")[0] for name in names]
        return Files(names, np.stack([self._start + (rows + 1) * BLOCK, self._sizes[rows], header_blocks * BLOCK], 1))

    def _checked_headers(self, rows: np.ndarray) -> np.ndarray:
        """Return these header blocks, or raise if one has a wrong checksum."""
        headers: np.ndarray = self._blocks[rows]
        stated = (headers[:, 148:154] - ord("0")) @ _OCTAL_PLACES[-6:]
        headers[:, 148:156] = ord(" ")
        # A half block's sum fits 16 bits, which NumPy adds much faster than 32.
        sums = headers.reshape(-1, 2, BLOCK // 2).sum(axis=2, dtype=np.uint16).sum(axis=1)
        for row in sorted(rows[sums != stated].tolist()):
            if not has_right_checksum(self._blocks[row].tobytes()):
                raise damaged_header(self._source, self._start + row * BLOCK)
        return headers


def _grouped(entries: list[Entry]) -> Iterator[Files | Entry]:
    for is_file, group in groupby(entries, lambda entry: entry.kind == FILE):
        if is_file:
            files = list(group)
            yield Files(
                [file.name for file in files], np.array([(file.offset, file.size, file.header) for file in files])
            )
        else:
            yield from group
