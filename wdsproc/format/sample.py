"""A sample: a key, and for each field the place where its bytes lie."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from wdsproc.format import limits
from wdsproc.format.sources import MemorySource, Source, read_exactly

# Offset of the data, its size, and the bytes of tar header before it (0: none that can be copied).
Span = Sequence[int]

_DIGITS = re.compile(r"([0-9]+)")
_LARGEST_GAP = 4096  # Reading across a gap this small is cheaper than another system call.


@dataclass(slots=True)
class Sample:
    key: str
    fields: tuple[str, ...]
    sources: tuple[Source, ...]
    spans: list[Span]

    @classmethod
    def from_bytes(cls, key: str, members: Mapping[str, bytes]) -> "Sample":
        sources = tuple(MemorySource(data) for data in members.values())
        return cls(key, tuple(members), sources, [(0, len(data), 0) for data in members.values()])

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(self.key, self.fields + other.fields, self.sources + other.sources, self.spans + other.spans)

    def pick(self, positions: Sequence[int]) -> "Sample":
        if len(positions) == len(self.fields) and list(positions) == sorted(positions):
            return self
        return Sample(
            self.key,
            tuple(self.fields[position] for position in positions),
            tuple(self.sources[position] for position in positions),
            [self.spans[position] for position in positions],
        )

    def overlaid(self, other: "Sample") -> "Sample":
        """Both samples' fields. Where they share one, the other's is taken."""
        return self.pick(_not_hidden(self.fields, other.fields)) + other

    def in_memory(self) -> "Sample":
        """A copy that no longer needs its files to be open."""
        members = self.read(range(len(self.fields))) if self.fields else []
        return Sample(self.key, self.fields, tuple(map(MemorySource, members)), [(0, len(data), 0) for data in members])

    def renamed(self, fields: Iterable[str]) -> "Sample":
        """The same bytes under other field names, and so without their old headers."""
        return Sample(self.key, tuple(fields), self.sources, [(offset, size, 0) for offset, size, _ in self.spans])

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in self.spans)

    def read(self, positions: Sequence[int]) -> list[bytes]:
        """The bytes of these members. Members that lie together are fetched in one read."""
        spans = [self.spans[position] for position in positions]
        sizes = [size for _, size, _ in spans]
        limits.MEMBER_BYTES.check(max(sizes), self.fields[positions[sizes.index(max(sizes))]])
        limits.SEQUENCE_BYTES.check(sum(sizes), "the sequence")
        sources = [self.sources[position] for position in positions]
        start, end = min([span[0] for span in spans]), max([span[0] + span[1] for span in spans])
        if sources.count(sources[0]) == len(sources) and end - start <= sum(sizes) + _LARGEST_GAP * len(spans):
            data = read_exactly(sources[0], start, end - start)
            return [data[offset - start : offset - start + size] for offset, size, _ in spans]
        return [read_exactly(source, offset, size) for source, (offset, size, _) in zip(sources, spans, strict=True)]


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
