"""Where every sample of one shard lies."""

import io
import json
import zipfile
from array import array
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from wdsproc.format.sample import Sample
from wdsproc.format.sources import Source


@dataclass
class ShardIndex:
    """Members sit in one array, because a Python object for each would grow with the shard."""

    keys: list[str]
    layouts: list[tuple[str, ...]]  # The distinct lists of fields; most shards have one.
    layout_of: list[int]
    spans: np.ndarray  # A row for each member, sample after sample.
    skipped: dict[str, int] = field(default_factory=dict)  # Entries that are no part of a sample, by kind.
    whole: bool = True

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def _bounds(self) -> np.ndarray:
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
        spans = self.spans[first : first + len(fields)].tolist()
        return Sample(self.keys[position], fields, (source,) * len(fields), spans)

    def to_bytes(self, digest: str) -> bytes:
        """The stored form, tied to the shard that has this digest."""
        text = json.dumps([digest, self.keys, self.layouts, self.layout_of, self.skipped])
        buffer = io.BytesIO()
        np.savez(buffer, spans=self.spans, text=np.frombuffer(text.encode(), np.uint8))
        return buffer.getvalue()

    @classmethod
    def load(cls, path: Path, digest: str) -> "ShardIndex | None":
        """The stored index, unless it is missing, damaged or another shard's."""
        try:
            with path.open("rb") as file, np.load(file) as stored:
                stored_digest, keys, layouts, layout_of, skipped = json.loads(stored["text"].tobytes())
                index = cls(keys, [tuple(layout) for layout in layouts], layout_of, stored["spans"], skipped)
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            return None
        return index if stored_digest == digest else None


class IndexBuilder:
    """Collects runs of adjacent members, and their spans. Runs that share a key become one sample."""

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
        if self._spans.typecode == "I" and spans.max(initial=0) >= 1 << 32:
            self._spans = array("Q", self._spans)
        self._spans.frombytes(spans.astype(self._spans.typecode).tobytes())

    def build(self) -> ShardIndex:
        keys, layouts = list(self._sample_of_key), list(self._layout_numbers)
        spans = np.frombuffer(self._spans, self._spans.typecode).reshape(-1, 3)
        if len(self._run_samples) == len(keys):
            return ShardIndex(keys, layouts, self._run_layouts, spans)
        fields: list[list[str]] = [[] for _ in keys]
        for sample, layout in zip(self._run_samples, self._run_layouts, strict=True):
            fields[sample] += layouts[layout]
        numbers: dict[tuple[str, ...], int] = {}
        layout_of = [numbers.setdefault(tuple(names), len(numbers)) for names in fields]
        owners = np.repeat(self._run_samples, [len(layouts[layout]) for layout in self._run_layouts])
        return ShardIndex(keys, list(numbers), layout_of, spans[owners.argsort(kind="stable")])
