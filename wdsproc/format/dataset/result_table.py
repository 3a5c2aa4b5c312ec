"""A shard's table of results: for each sample and step, a digest of what the step read, and what came of it.

The file is a line of JSON, then each step's entries, then the details that the entries point to.
Its name ends with its checksum, so a table is never overwritten, and stays true after its shard is gone.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import xxhash

from wdsproc.format.dataset.checked_json import json_line, validated
from wdsproc.format.dataset.records import Counts, FileIdentity, Note
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.storage.filesystem import Folder
from wdsproc.format.tar.header import BLOCK

DIGEST_BYTES, CHECKSUM_BYTES = 12, 8
# The digest, the result's checksum, its first tar block, its number of blocks, and the offset of its details.
ENTRY = struct.Struct(f"<{DIGEST_BYTES}s{CHECKSUM_BYTES}sIII")
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True, slots=True)
class Details:
    """What an entry has no room for. Most entries of a step share theirs."""

    suffixes: tuple[str, ...] = ()  # Of the result's members, as in a `StepRecord`.
    counts: Counts = field(default_factory=dict)
    n_clips: int = 0  # The sample was cut into so many clips, each of which has an entry of its own.
    # A sample that a step dropped is not stored. What is kept of its earlier results shows whether it stays out.
    is_stored: bool = True
    checksums: tuple[str, ...] = ()  # Of each member. A lone member's is the result's, and is left out here.
    values: dict[str, Any] = field(default_factory=dict)  # What a filter read of the result.
    # This step dropped the sample.
    verdict: Literal["filtered", "rejected"] | None = None
    reason: str = ""
    traceback: str = ""

    @property
    def is_result(self) -> bool:
        return self.is_stored and self.verdict is None

    @classmethod
    def of_verdict(cls, note: Note) -> "Details":
        assert note.outcome != "counted"
        return cls(counts=note.counts, verdict=note.outcome, reason=note.reason, traceback=note.traceback)

    @classmethod
    def of_unstored(cls, suffixes: tuple[str, ...], checksums: Sequence[bytes], values: dict[str, Any]) -> "Details":
        listed = tuple(checksum.hex() for checksum in checksums) if len(checksums) > 1 else ()
        return cls(suffixes, is_stored=False, checksums=listed, values=values)


@dataclass(frozen=True)
class TableStep:
    name: str
    key: str  # The step's fingerprint.
    own_key: str  # The same without the steps that it reads.
    n_entries: int = 0
    n_stored: int = 0  # The entries that have bytes in the shard.


@dataclass(frozen=True)
class TableHeader:
    stem: str
    source_digest: str
    output_digest: str  # Empty if no sample was left to write.
    limits: list[int]
    steps: list[TableStep]
    has_dropped_samples: bool


class TableBuilder:
    """`steps` go by their names."""

    def __init__(self, steps: Sequence[TableStep]) -> None:
        self._steps = steps
        self._entries = {step.name: bytearray() for step in steps}
        self._n_stored = dict.fromkeys(self._entries, 0)
        self._details = bytearray()
        self._offsets: dict[object, int] = {}
        self._has_dropped_samples = False

    def add_stored(
        self, step: str, digest: bytes, checksum: bytes, start: int, end: int, suffixes: tuple[str, ...], counts: Counts
    ) -> None:
        """For a result whose members, with their headers, lie from `start` to `end` in the shard."""
        content = (suffixes, *counts.items()) if counts else suffixes
        if (offset := self._offsets.get(content)) is None:
            offset = self._offsets[content] = self._offset_of(Details(suffixes, counts))
        self._entries[step] += ENTRY.pack(digest, checksum, start // BLOCK, (end - start) // BLOCK, offset)
        self._n_stored[step] += end > start

    def add(self, step: str, digest: bytes, details: Details, checksum: bytes = b"") -> None:
        """For an outcome that has no bytes in the shard."""
        self._entries[step] += ENTRY.pack(digest, checksum, 0, 0, self._offset_of(details))
        self._has_dropped_samples |= details.verdict is not None

    def build(self, stem: str, source_digest: str, output_digest: str, limits: list[int]) -> bytes:
        steps = [
            TableStep(it.name, it.key, it.own_key, len(self._entries[it.name]) // ENTRY.size, self._n_stored[it.name])
            for it in self._steps
        ]
        header = TableHeader(stem, source_digest, output_digest, limits, steps, self._has_dropped_samples)
        return b"".join([json_line(header), *self._entries.values(), self._details])

    def _offset_of(self, details: Details) -> int:
        given = {name: value for name in Details.__slots__ if (value := getattr(details, name)) != getattr(_NONE, name)}
        text = json_line(given)
        if text not in self._offsets:
            self._offsets[text] = len(self._details)
            self._details += _LENGTH.pack(len(text)) + text
        return self._offsets[text]


_NONE = Details()


@dataclass(frozen=True)
class Table:
    data: bytes
    header: TableHeader
    entries_start: int

    @classmethod
    def parse(cls, data: bytes) -> "Table":
        start = data.index(b"\n") + 1
        return cls(data, validated(TableHeader, json.loads(data[:start])), start)

    @property
    def details_start(self) -> int:
        return self.entries_start + ENTRY.size * sum(step.n_entries for step in self.header.steps)

    def steps(self) -> Iterator[tuple[TableStep, int]]:
        """Each step, with the offset of its first entry."""
        offset = self.entries_start
        for step in self.header.steps:
            yield step, offset
            offset += ENTRY.size * step.n_entries


def read_details(source: Source, offset: int) -> Details:
    (length,) = _LENGTH.unpack(source.read(offset, _LENGTH.size))
    return validated(Details, json.loads(source.read(offset + _LENGTH.size, length)))


def combined_checksum(checksums: Sequence[bytes]) -> bytes:
    """A result's checksum, from those of its members."""
    return checksums[0] if len(checksums) == 1 else xxhash.xxh3_64_digest(b"".join(checksums))


def table_name(place: str, label: str, digest: str) -> str:
    return f"{place}/{label}.{digest}"


def label_of(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def write_table(folder: Folder, place: str, label: str, data: bytes) -> FileIdentity:
    digest = xxhash.xxh3_128_hexdigest(data)
    return FileIdentity(*folder.write(table_name(place, label, digest), data), digest)


def read_table(folder: Folder, name: str) -> Table | None:
    """None if it is lost or damaged."""
    data = folder.read(name)
    return Table.parse(data) if data and xxhash.xxh3_128_hexdigest(data) == name.rpartition(".")[2] else None


def list_tables(folder: Folder, place: str) -> list[str]:
    return [f"{place}/{name}" for name in sorted(folder.entries(place))]
