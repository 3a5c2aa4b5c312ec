"""Learn what a dataset's fields are from its first samples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.info import FieldSpec, add_specs
from wdsproc.format.dataset.shard import OpenShard, error_context
from wdsproc.format.samples import codecs
from wdsproc.format.samples.images import PendingPixels
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector, group_fields
from wdsproc.viewer.recordings import Facts, facts_of, recordings_in

_BYTES_TO_LOOK, _BYTES_TO_COUNT = 4 << 20, 16 << 20
_MOST_SHARDS = 64
SAMPLES_DECODED = 32


@dataclass
class Peek:
    """What some samples say about their fields. Numbered frames count as one field, such as `frame_*.jpg`."""

    specs: dict[str, FieldSpec] = field(default_factory=dict)
    examples: dict[str, Any] = field(default_factory=dict)  # The first value of each field.
    sizes: Counter[str] = field(default_factory=Counter)  # The bytes of each field in these samples.
    n_decoded: int = 0
    counts: list[int] = field(default_factory=list)  # The samples in each shard that was read to its end.
    recordings: dict[str, list[Facts]] = field(default_factory=dict)  # For each readable audio or video file.

    def add(self, sample: Sample) -> None:
        """A member that cannot be decoded counts as bytes."""
        self.n_decoded += 1
        recordings = recordings_in(sample)
        for name, member in recordings.items():
            with suppress(SampleError, UsageError):  # A `UsageError` means that PyAV is not installed.
                facts = facts_of(name, member)
                self.recordings.setdefault(name, []).append(facts)
        for name in group_fields(sample.fields):
            selector = Selector.of_field(name)
            self.sizes[name] += sum(sample.sizes[position] for position in selector.positions(sample.fields))
            value: Any = b""
            if name not in recordings and not codecs.needs_torch(name):
                with suppress(SampleError):
                    value = selector.fetch(sample)
            add_specs(self.specs, {name: spec_of(name, value)})
            self.examples.setdefault(name, value)

    def declarations(self, declared: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Each field's dtype and shape. `declared` is from `dataset_info.json`, and wins, as it covers every sample.

        A file that a step wrote is declared only as "bytes", so these samples supply its dtype and shape.
        """
        found = {name: spec.declaration(self.n_decoded) for name, spec in self.specs.items()}
        for name, spec in declared.items():
            (group,) = group_fields([name])
            if spec["dtype"] != "bytes" or group not in found:
                found[group] = spec
            elif group == name:
                found[name] = spec | {key: found[name][key] for key in ("dtype", "shape")}
        for name, recordings in self.recordings.items():
            found[name] = found[name] | {"recording": _ranges(recordings)}
        return found


def peek(shards: Sequence[ShardLocation], count: bool = False) -> Peek:
    """Decode the first samples. With `count`, it reads on, so that a small dataset is counted to its end."""
    found, bytes_left = Peek(), _BYTES_TO_COUNT if count else _BYTES_TO_LOOK
    for location in shards[:_MOST_SHARDS]:
        with error_context(location), OpenShard(location) as shard:
            index = shard.scan(stop_after=bytes_left)
            for sample in islice(shard.samples(index), SAMPLES_DECODED - found.n_decoded):
                found.add(sample)
        if not index.whole:
            break
        found.counts.append(len(index))
        offsets, sizes, _ = index.spans.astype(np.int64).T
        bytes_left -= int((offsets + sizes).max(initial=0))
        has_enough = found.n_decoded == SAMPLES_DECODED and not count
        would_run_another_command = location.is_pipe and found.n_decoded > 0
        if bytes_left <= 0 or has_enough or would_run_another_command:
            break
    return found


def spec_of(field: str, value: Any) -> FieldSpec:
    if isinstance(value, PendingPixels):
        return FieldSpec("uint8", value.shape)
    if isinstance(value, np.ndarray):
        return FieldSpec(value.dtype.name, value.shape)
    if codecs.extension(field) in codecs.JSON_EXTENSIONS and not isinstance(value, bytes):
        return FieldSpec("json", None)
    return FieldSpec(type(value).__name__, None)


def _ranges(recordings: list[Facts]) -> dict[str, list[float]]:
    """The lowest and the highest value of each fact."""
    values: dict[str, list[float]] = {}
    for facts in recordings:
        for name, value in facts.items():
            values.setdefault(name, []).append(value)
    return {name: [min(found), max(found)] for name, found in values.items()}
