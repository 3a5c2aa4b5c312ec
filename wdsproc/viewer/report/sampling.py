"""Choose the samples that the report shows: a bounded number, at random, from a seed."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsproc.errors import UsageError
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.reading import open_indexed
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import group_fields
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.tar.index import ShardIndex

_INDEXED_SHARDS, _SCANNED_SHARDS = 64, 8  # A shard without an index must be read whole.


class Located(NamedTuple):
    sample: Sample
    shard: ShardLocation


@dataclass
class Draw:
    samples: list[Located]  # In stored order, except that a sample which was asked for comes first.
    n_shards: int  # How many shards they were drawn from.
    n_candidates: int  # How many samples of those shards could have been drawn.
    n_in_shards: int  # How many samples those shards have, whether or not they meet a condition.
    shard_bytes: int
    fields: list[str]  # Every field that the index of an opened shard lists.


class OpenedShards:
    """It opens each shard once for a whole report, because opening one without an index reads all of it."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.most_shards = _INDEXED_SHARDS if all(map(dataset.listing, dataset.shards)) else _SCANNED_SHARDS
        self._opened: dict[ShardLocation, tuple[Source, ShardIndex]] = {}

    def open(self, shard: ShardLocation) -> tuple[Source, ShardIndex]:
        if shard not in self._opened:
            self._opened[shard] = open_indexed(self.dataset, shard)
        return self._opened[shard]

    def find(self, shard: ShardLocation, key: str) -> Sample | None:
        source, index = self.open(shard)
        return index.sample(index.position_of[key], source) if key in index.position_of else None


def draw_samples(opener: OpenedShards, most: int, seed: int, first: Located | None = None) -> Draw:
    """From a few of the shards, chosen at random. `first` counts towards `most`."""
    all_shards = opener.dataset.shards
    numbers = random.Random(seed).sample(range(len(all_shards)), min(opener.most_shards, len(all_shards)))
    shards = [all_shards[number] for number in sorted(numbers)]
    indexes = [opener.open(shard)[1] for shard in shards]
    samples = []
    for number, position in _lottery([len(index) for index in indexes], most, seed):
        source, index = opener.open(shards[number])
        samples.append(Located(index.sample(position, source), shards[number]))
    n_samples = sum(map(len, indexes))
    return Draw(
        samples=_put_first(first, samples, most, seed),
        n_shards=len(shards),
        n_candidates=n_samples,
        n_in_shards=n_samples,
        shard_bytes=sum(shard.size for shard in shards),
        fields=_fields_in(layout for index in indexes for layout in index.layouts),
    )


def draw_matching(dataset: Dataset, condition: str, most: int, seed: int, first: Located | None = None) -> Draw:
    """From all the samples that meet an SQL condition. It reads the condition's columns in every shard."""
    # DuckDB and Arrow take a while to import.
    from wdsproc.loader.access.catalog import Catalog
    from wdsproc.loader.access.join import join_shards
    from wdsproc.loader.access.table import SampleTable

    if any(shard.is_pipe for shard in dataset.shards):
        raise UsageError("--where cannot read a pipe. Save the shards as files, or name them by their URLs")
    catalog = Catalog(join_shards(dataset, []))
    table = SampleTable(catalog)
    matches = dict(zip(table.shards, table.matches(condition), strict=True))
    if first:
        number = dataset.shards.index(first.shard)
        if not matches[number][catalog.reader(number).keys.index(first.sample.key)]:
            raise UsageError(f"the sample {first.sample.key} does not meet `{condition}`. Leave out --key or --where")
    counts = [int(matches[number].sum()) for number in table.shards]
    samples = []
    for at, nth_match in _lottery(counts, most, seed):
        number = table.shards[at]
        position = int(np.flatnonzero(matches[number])[nth_match])
        samples.append(Located(catalog.reader(number).sample(position), dataset.shards[number]))
    return Draw(
        samples=_put_first(first, samples, most, seed),
        n_shards=len(dataset.shards),
        n_candidates=sum(counts),
        n_in_shards=len(catalog),
        shard_bytes=sum(shard.size for shard in dataset.shards),
        fields=[],
    )


def _lottery(counts: Sequence[int], most: int, seed: int) -> list[tuple[int, int]]:
    """Pairs of a group and a position in it, in order. Every item of every group is equally likely."""
    starts = np.cumsum([0, *counts]).tolist()
    total = starts[-1]
    winners = sorted(random.Random(seed).sample(range(total), min(most, total)))
    groups = (np.searchsorted(starts, winners, side="right") - 1).tolist()
    return [(group, winner - starts[group]) for group, winner in zip(groups, winners, strict=True)]


def _put_first(first: Located | None, samples: list[Located], most: int, seed: int) -> list[Located]:
    if first is None:
        return samples
    others = [it for it in samples if (it.sample.key, it.shard) != (first.sample.key, first.shard)]
    if len(others) == most:
        del others[random.Random(seed).randrange(most)]
    return [first, *others]


def _fields_in(layouts: Iterable[tuple[str, ...]]) -> list[str]:
    return group_fields(dict.fromkeys(field for layout in layouts for field in layout))
