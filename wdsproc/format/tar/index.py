"""A shard's index: its samples' keys, and where each of their members lies in the tar."""

import io
import json
from array import array
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
import xxhash

from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.atomic import PendingFile
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.tar.header import read_entry


@dataclass
class ShardIndex:
    """The index of one shard.

    Its members are rows of one array, since an object for each would take too much memory.
    """

    keys: list[str]
    layouts: list[tuple[str, ...]]  # The distinct lists of fields; most shards have one.
    layout_of: list[int]  # For each sample, the number of its layout.
    spans: np.ndarray  # A row for each member, sample after sample: offset, size, bytes of header.
    skipped: dict[str, int] = field(default_factory=dict)  # Entries that are no part of a sample, by kind.
    whole: bool = True  # It is False if the scan stopped before the end of the tar.

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def _bounds(self) -> np.ndarray:
        """The row of `spans` at which each sample begins."""
        widths = np.array([len(layout) for layout in self.layouts], np.int64)
        return np.concatenate([[0], widths[self.layout_of].cumsum()])

    @cached_property
    def position_of(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self.keys)}

    @property
    def fields(self) -> tuple[str, ...]:
        """Every field that some sample has."""
        return tuple(dict.fromkeys(chain.from_iterable(self.layouts)))

    def sample(self, position: int, source: Source) -> Sample:
        fields = self.layouts[self.layout_of[position]]
        first = self._bounds.item(position)
        columns = self.spans[first : first + len(fields)].T.tolist()
        return Sample(self.keys[position], fields, (source,) * len(fields), *columns)

    def write(self, file: PendingFile, digest: str) -> None:
        """Write two lines of JSON, and then the spans. The first line has the shard's digest and a checksum."""
        text = json.dumps([self.keys, self.layouts, self.layout_of, self.skipped, self.spans.dtype.str]).encode()
        spans = self.spans.reshape(-1).view(np.uint8).data
        file.write(_checksum_line(digest, text, spans) + text + b"\n")
        file.write(spans)

    @classmethod
    def parse(cls, data: bytes, digest: str) -> "ShardIndex | None":
        """Parse a stored index. Return None if it is damaged, or if its shard had another digest."""
        stream = io.BytesIO(data)
        first_line, text, spans = stream.readline(), stream.readline().rstrip(b"\n"), memoryview(data)[stream.tell() :]
        if first_line != _checksum_line(digest, text, spans):
            return None
        keys, layouts, layout_of, skipped, dtype = json.loads(text)
        return cls(keys, list(map(tuple, layouts)), layout_of, np.frombuffer(spans, dtype).reshape(-1, 3), skipped)

    def describes(self, source: Source) -> bool:
        """Check the first and the last sample against the tar's own headers.

        Shards often have equal sizes, so the size alone would not show that one was copied over another.
        """
        for position in (0, len(self) - 1):
            sample = self.sample(position, source)
            entry = read_entry(source, sample.offsets[-1] - sample.headers[-1])
            name = f"{sample.key}.{sample.fields[-1]}".encode(errors="surrogateescape")
            if entry is None or (entry.name, entry.size) != (name, sample.sizes[-1]):
                return False
        return True


def _checksum_line(digest: str, text: bytes, spans: memoryview) -> bytes:
    return json.dumps([digest, xxhash.xxh3_64_hexdigest(text) + xxhash.xxh3_64_hexdigest(spans)]).encode() + b"\n"


class IndexBuilder:
    """Builds an index from runs of adjacent members that have one key. Runs that share a key become one sample."""

    def __init__(self) -> None:
        self._sample_of_key: dict[str, int] = {}
        self._layout_numbers: dict[tuple[str, ...], int] = {}
        self._run_samples: list[int] = []
        self._run_layouts: list[int] = []
        self._spans = array("I")

    def __len__(self) -> int:
        return len(self._sample_of_key)

    def __contains__(self, key: str) -> bool:
        return key in self._sample_of_key

    def add_run(self, key: str, fields: tuple[str, ...]) -> None:
        self._run_samples.append(self._sample_of_key.setdefault(key, len(self._sample_of_key)))
        self._run_layouts.append(self._layout_numbers.setdefault(fields, len(self._layout_numbers)))

    def add_spans(self, spans: np.ndarray) -> None:
        """Append rows of `ShardIndex.spans`. They take 32 bits a number until the tar passes 4 GiB."""
        if self._spans.typecode == "I" and spans.max(initial=0) >= 1 << 32:
            self._spans = array("Q", self._spans)
        self._spans.frombytes(spans.astype(self._spans.typecode).tobytes())

    def build(self) -> ShardIndex:
        keys, layouts = list(self._sample_of_key), list(self._layout_numbers)
        spans = np.frombuffer(self._spans, self._spans.typecode).reshape(-1, 3)
        if len(self._run_samples) == len(keys):
            return ShardIndex(keys, layouts, self._run_layouts, spans)
        # Some sample's members lie apart in the tar, so its runs are merged and its rows are brought together.
        fields: list[list[str]] = [[] for _ in keys]
        for sample, layout in zip(self._run_samples, self._run_layouts, strict=True):
            fields[sample] += layouts[layout]
        numbers: dict[tuple[str, ...], int] = {}
        layout_of = [numbers.setdefault(tuple(names), len(numbers)) for names in fields]
        owners = np.repeat(self._run_samples, [len(layouts[layout]) for layout in self._run_layouts])
        return ShardIndex(keys, list(numbers), layout_of, spans[owners.argsort(kind="stable")])
