"""A sample: a key, and for each field the place where its bytes lie."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from operator import add
from typing import Any

from wdsproc.format.storage import limits
from wdsproc.format.storage.byte_sources import MemorySource, Source, read_exactly

_DIGITS = re.compile(r"([0-9]+)")
_LARGEST_GAP = 4096  # Reading across a gap this small is cheaper than another system call.


@dataclass(slots=True)
class Sample:
    """A key and its members. Each other attribute has an entry for each member.

    An object for each member would cost more than copying the member's bytes.
    """

    key: str
    fields: tuple[str, ...]
    sources: tuple[Source, ...]
    offsets: list[int]
    sizes: list[int]
    headers: list[int]  # Bytes of tar header before the data; 0 where there is none to copy.

    @classmethod
    def of_sources(cls, key: str, fields: Iterable[str], sources: Iterable[Source], sizes: list[int]) -> "Sample":
        """Make a sample in which each member is the whole of its source."""
        return cls(key, tuple(fields), tuple(sources), [0] * len(sizes), sizes, [0] * len(sizes))

    @classmethod
    def from_bytes(cls, key: str, members: Mapping[str, bytes]) -> "Sample":
        return cls.of_sources(key, members, map(MemorySource, members.values()), list(map(len, members.values())))

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(
            self.key,
            self.fields + other.fields,
            self.sources + other.sources,
            self.offsets + other.offsets,
            self.sizes + other.sizes,
            self.headers + other.headers,
        )

    def pick(self, positions: Sequence[int]) -> "Sample":
        """Return a sample of only the members at these positions, which must be in ascending order."""
        if len(positions) == len(self.fields):
            return self
        fields, sources, offsets, sizes, headers = (
            _take(column, positions) for column in (self.fields, self.sources, self.offsets, self.sizes, self.headers)
        )
        return Sample(self.key, tuple(fields), tuple(sources), offsets, sizes, headers)

    def overlaid(self, other: "Sample") -> "Sample":
        """Both samples' fields. Where they share one, the other's is taken."""
        return self.pick(_not_hidden(self.fields, other.fields)) + other

    def in_memory(self) -> "Sample":
        """A copy that no longer needs its files to be open."""
        members = self.read(range(len(self.fields))) if self.fields else []
        offsets = list(accumulate(self.sizes, initial=0))[:-1]
        sources = (MemorySource(b"".join(members)),) * len(members)
        return Sample(self.key, self.fields, sources, offsets, self.sizes, [0] * len(members))

    def renamed(self, fields: Iterable[str]) -> "Sample":
        """The same bytes under other field names, and so without their old headers."""
        return Sample(self.key, tuple(fields), self.sources, self.offsets, self.sizes, [0] * len(self.sizes))

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def read(self, positions: Sequence[int]) -> list[bytes]:
        """The bytes of these members. Members that lie together are fetched in one read."""
        if len(positions) == 1:
            (at,) = positions
            limits.MEMBER_BYTES.check(self.sizes[at], self.fields[at])
            return [read_exactly(self.sources[at], self.offsets[at], self.sizes[at])]
        sources, offsets, sizes = (_take(column, positions) for column in (self.sources, self.offsets, self.sizes))
        limits.MEMBER_BYTES.check(max(sizes), self.fields[positions[sizes.index(max(sizes))]])
        limits.SEQUENCE_BYTES.check(sum(sizes), "the sequence")
        start, end = min(offsets), max(map(add, offsets, sizes))
        if sources.count(sources[0]) == len(sources) and end - start <= sum(sizes) + _LARGEST_GAP * len(sizes):
            data = read_exactly(sources[0], start, end - start)
            return [data[offset - start : offset - start + size] for offset, size in zip(offsets, sizes, strict=True)]
        return list(map(read_exactly, sources, offsets, sizes))


def _take(column: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [column[position] for position in positions]


@lru_cache(maxsize=1024)
def repeated_field(fields: tuple[str, ...]) -> str | None:
    """A field that occurs twice. Case is ignored, as webdataset ignores it."""
    return next((field for field, count in Counter(map(str.lower, fields)).items() if count > 1), None)


@lru_cache(maxsize=1024)
def _not_hidden(fields: tuple[str, ...], by: tuple[str, ...]) -> list[int]:
    hidden = set(map(str.lower, by))
    return [position for position, field in enumerate(fields) if field.lower() not in hidden]


def numeric_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `frame_2` before `frame_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(name.lower()))], name
