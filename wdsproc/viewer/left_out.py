"""The samples that a dataset does not have: those that a run filtered or rejected, and those that `dedup` removed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.duplicates import Duplicate, read_duplicates
from wdsproc.format.dataset.info import DEDUP_KEY, Info, is_ours, is_unfinished
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.reading import open_indexed
from wdsproc.format.dataset.records import Record


@dataclass
class NamedShards:
    """The shards that the user named in one folder which wdsproc wrote."""

    store: OutputFolder
    info: Info
    stems: set[str] | None  # None stands for the whole folder.

    @property
    def is_from_dedup(self) -> bool:
        return DEDUP_KEY in self.info and not is_unfinished(self.info)

    @cached_property
    def records(self) -> dict[str, Record]:
        by_stem = self.store.ledger.read().by_stem
        return {stem: record for stem, record in sorted(by_stem.items()) if record and self._has(stem)}

    def counts(self) -> dict[str, int]:
        """`n_filtered` and `n_rejected`, and also `n_cut` and `n_clips` if a step cut clips."""
        if self.stems is None or self.has_only_folder_counts():
            counts = {name: self.info.get(name, 0) for name in ("n_filtered", "n_rejected")}
            return counts | {name: self.info[name] for name in ("n_cut", "n_clips") if name in self.info}
        if self.is_from_dedup:
            return {"n_filtered": sum(1 for _ in self.removed()), "n_rejected": 0}
        records = self.records.values()
        counts = {
            "n_filtered": sum(record.n_filtered for record in records),
            "n_rejected": sum(record.n_rejected for record in records),
        }
        if clips := [record.clips for record in records if record.clips]:
            counts |= {"n_cut": sum(it.n_cut for it in clips), "n_clips": sum(it.n_clips for it in clips)}
        return counts

    def has_only_folder_counts(self) -> bool:
        """Whether some shards were named whose own counts are lost, as in a copy without the hidden records."""
        if self.stems is None or self.is_from_dedup:
            return False
        has_counts = any(self.info.get(name) for name in ("n_filtered", "n_rejected", "n_clips"))
        return has_counts and self.stems != self.records.keys()

    def rejected(self) -> Iterator[dict[str, Any]]:
        if self.info.get("n_rejected") == 0:  # An unfinished folder has no such count, so its records are read.
            return
        for stem, record in self.records.items():
            notes = self.store.read_notes(record) if record.n_rejected else None
            for note in notes or ():
                if note.outcome == "rejected":
                    details = {"reason": note.reason, "traceback": note.traceback}
                    yield {"shard": stem, "key": note.key, "step": note.step, **details}

    def removed(self) -> Iterator[Duplicate]:
        return (duplicate for duplicate in read_duplicates(self.store, self.info) if self._has(duplicate["shard"]))

    def _has(self, stem: str) -> bool:
        return self.stems is None or stem in self.stems


def named_shards(dataset: Dataset) -> list[NamedShards]:
    """Other people's folders are not among them, since those record nothing about samples that were left out."""
    found = []
    for folder, info in dataset.infos.items():
        if is_ours(info):
            stems = {shard.stem for shard in dataset.shards if shard.folder == folder and dataset.listing(shard)}
            # Shards count as missing only where a whole folder was named.
            is_whole = len(stems) == len(info.get("shardlist", ())) or bool(dataset.missing)
            found.append(NamedShards(OutputFolder(folder), info, None if is_whole else stems))
    return found


def removed_samples(dataset: Dataset) -> Iterator[Duplicate]:
    """Nothing, unless the dataset is an output of `dedup`."""
    for folder in named_shards(dataset):
        yield from folder.removed()


def removals_of(dataset: Dataset, key: str) -> list[Duplicate]:
    """Why an output of `dedup` has no sample with this key. It is empty if a sample with the key is left."""
    removals = [duplicate for duplicate in removed_samples(dataset) if duplicate["key"] == key]
    if removals and any(key in open_indexed(dataset, shard)[1].position_of for shard in dataset.shards):
        return []
    return removals


def how_it_matched(duplicate: Duplicate) -> str:
    return "same bytes" if duplicate["cosine"] is None else f"cosine {duplicate['cosine']:.4f}"
