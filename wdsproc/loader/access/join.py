"""Pair a dataset's shards with add-on shards by stem, and their samples by key."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from wdsproc.errors import UsageError
from wdsproc.format.dataset.add_ons import check_add_ons, compared_by_dedup, other_origin
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import Source, WatchedFile
from wdsproc.format.storage.disk_cache import DiskCache
from wdsproc.format.storage.remote_sources import RemoteSource
from wdsproc.format.tar.index import ShardIndex
from wdsproc.loader.access.cache import CachedSource
from wdsproc.loader.access.shards import Shard, shards_of


@dataclass(slots=True)
class JoinedShard:
    """One of the dataset's shards, with the shard of the same stem from each add-on."""

    base: Shard
    add_ons: list[Shard]
    lacks_add_on: bool = False  # Some add-on has no such shard, so all of this one's samples are left out.
    may_lack_samples: bool = False  # Some add-on dropped samples, so this shard may lose some.
    # Where `dedup` removed all the samples, it wrote no shard. These are the digests of the shards that it had read.
    emptied: tuple[str, ...] = ()

    @property
    def parts(self) -> list[Shard]:
        return [self.base, *self.add_ons]

    def check_origin(self, base_digest: str) -> None:
        """Refuse an add-on that was not made from this shard, from its source, or from another of its add-ons."""
        made_from = {add_on.digest: add_on.source_digest for add_on in self.add_ons}
        origins = {base_digest, self.base.source_digest} - {None}
        sources = [(str(add_on.location), add_on.source_digest or "") for add_on in self.add_ons]
        for name, source in [*sources, *(("in `join`", digest) for digest in self.emptied)]:
            if origins.isdisjoint([source, made_from.get(source)]):
                raise UsageError(other_origin(name, self.base.location))

    def count(self) -> int:
        """Count the samples that the join leaves. Indexes are read only if the listed counts cannot tell."""
        if self.add_ons or self.emptied:
            self.check_origin(self.base.digest)
        if self.lacks_add_on:
            return 0
        if len(self.add_ons) == 1 and self.add_ons[0].source_digest == self.base.digest:
            return self.add_ons[0].n_samples
        return len(self.open()) if self.may_lack_samples else self.base.n_samples

    def open(self) -> "ShardReader":
        return ShardReader(self.parts, [part.open() for part in self.parts])


class ShardReader:
    """The samples that the shard and all its add-ons have, in the shard's order."""

    def __init__(self, parts: Sequence[Shard], opened: Sequence[tuple[Source, ShardIndex]]) -> None:
        self._parts = parts
        self._index, *self._add_on_indexes = (index for _, index in opened)
        self._use([source for source, _ in opened])
        self._rows: Sequence[int] = range(len(self._index))
        self.keys = self._index.keys
        if add_ons := self._add_on_indexes:
            self._rows = [row for row, key in enumerate(self.keys) if all(key in it.position_of for it in add_ons)]
            self.keys = [self.keys[row] for row in self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def layouts(self) -> list[tuple[str, ...]]:
        """The distinct lists of fields in the shard and in each add-on."""
        return [layout for index in (self._index, *self._add_on_indexes) for layout in index.layouts]

    def sample(self, position: int) -> Sample:
        sample = self._index.sample(self._rows[position], self._sources[0])
        for number, index in enumerate(self._add_on_indexes, 1):
            sample = sample.overlaid(index.sample(index.position_of[sample.key], self._sources[number]))
        return sample

    def by_range_where_not_cached(self) -> "ShardReader":
        """Return a copy for one batch that reads uncached parts by range, so that members can be fetched together."""
        reader = copy.copy(self)
        reader._use([it.current() if isinstance(it, CachedSource) else it for it in self._sources])
        return reader

    def _use(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.reads_by_range = any(isinstance(source, RemoteSource) for source in sources)
        # The parts that may change, each with a quick check if it is an open file. A cached copy cannot change.
        self.to_check = [
            (part, source.is_untouched if isinstance(source, WatchedFile) else None)
            for part, source in zip(self._parts, sources, strict=True)
            if isinstance(source, RemoteSource) or not part.is_copied
        ]


def join_shards(base: Dataset, add_ons: Sequence[Dataset], cache: DiskCache | None = None) -> list[JoinedShard]:
    joined = [JoinedShard(shard, []) for shard in shards_of(base, cache)]
    check_add_ons(base, add_ons)
    for dataset in add_ons:
        by_stem = {shard.location.stem: shard for shard in shards_of(dataset, cache)}
        dropped_some = any(info["n_filtered"] or info["n_rejected"] for info in dataset.infos.values())
        compared = compared_by_dedup(dataset)
        for shard in joined:
            if add_on := by_stem.get(shard.base.location.stem):
                shard.add_ons.append(add_on)
                shard.may_lack_samples |= dropped_some
            else:
                shard.lacks_add_on = True
                if digest := compared.get(shard.base.location.stem):
                    shard.emptied += (digest,)
    return joined
