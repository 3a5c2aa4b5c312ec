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
from wdsproc.format.samples.selectors import Selector, group_fields
from wdsproc.viewer.recordings import Facts, facts_of, recordings_in

_MOST_BYTES, _FIRST_BYTES = 16 << 20, 4 << 20
_MOST_SHARDS = 64
_SAMPLES_DECODED = 32


@dataclass
class Peek:
    """Fields are by selector, so numbered frames are one entry."""

    specs: dict[str, FieldSpec] = field(default_factory=dict)
    examples: dict[str, Any] = field(default_factory=dict)
    sizes: Counter[str] = field(default_factory=Counter)  # Bytes in the decoded samples.
    n_decoded: int = 0
    counts: list[int] = field(default_factory=list)  # Of the shards that were read to their end.
    recordings: dict[str, list[Facts]] = field(default_factory=dict)  # Of each audio or video file that can be read.

    def declarations(self, declared: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """What `dataset_info.json` declares counts for more than these few samples, unless it says only "bytes"."""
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
    """With `count`, a small dataset is read to its end."""
    found, budget = Peek(), _MOST_BYTES if count else _FIRST_BYTES
    for location in shards[:_MOST_SHARDS]:
        with error_context(location), OpenShard(location) as shard:
            index = shard.scan(stop_after=budget)
            selectors = {text: Selector.of_field(text) for text in group_fields(index.fields)}
            for sample in islice(shard.samples(index), _SAMPLES_DECODED - found.n_decoded):
                found.n_decoded += 1
                recordings = recordings_in(sample)
                for name, member in recordings.items():
                    with suppress(SampleError, UsageError):  # The second is a missing extra.
                        facts = facts_of(name, member)
                        found.recordings.setdefault(name, []).append(facts)
                for text, selector in selectors.items():
                    if not (positions := selector.positions(sample.fields)):
                        continue
                    found.sizes[text] += sum(sample.sizes[position] for position in positions)
                    try:
                        value = b"" if text in recordings or codecs.needs_torch(text) else selector.fetch(sample)
                    except SampleError:
                        value = b""
                    add_specs(found.specs, {text: spec_of(text, value)})
                    found.examples.setdefault(text, value)
        if not index.whole:
            break
        found.counts.append(len(index))
        budget -= int(index.spans[:, :2].sum(axis=1).max(initial=0))
        if budget <= 0 or (location.is_pipe and found.n_decoded) or (found.n_decoded == _SAMPLES_DECODED and not count):
            break
    return found


def spec_of(field: str, value: Any) -> FieldSpec:
    if isinstance(value, PendingPixels):
        return FieldSpec("uint8", value.shape)
    if isinstance(value, np.ndarray):
        return FieldSpec(value.dtype.name, value.shape)
    if codecs.extension(field) in ("json", "jsn") and not isinstance(value, bytes):
        return FieldSpec("json", None)
    return FieldSpec(type(value).__name__, None)


def _ranges(recordings: list[Facts]) -> dict[str, list[float]]:
    """The lowest and the highest value of each fact."""
    values: dict[str, list[float]] = {}
    for facts in recordings:
        for name, value in facts.items():
            values.setdefault(name, []).append(value)
    return {name: [min(found), max(found)] for name, found in values.items()}
