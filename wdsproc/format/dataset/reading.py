"""Read a dataset's samples outside a run: all of them, or one by its key."""

from collections.abc import Iterator
from pathlib import Path

from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.duplicates import read_duplicates
from wdsproc.format.dataset.indexes import ShardOpener, index_of
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.shard import OpenShard, error_context
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.tar.index import ShardIndex
from wdsproc.terminal import Progress, warn


def open_shards(dataset: Dataset, title: str, scratch: Path | None = None) -> Iterator[tuple[OpenShard, ShardIndex]]:
    """Yield each shard and its index in stored order, showing progress. Each is closed when the next begins."""
    done = 0
    with Progress(title) as progress:
        for number, location in enumerate(dataset.shards):
            with error_context(location), OpenShard(location, scratch) as shard:
                index = index_of(shard, _listed_digest(dataset, location))
                yield shard, index
                shard.check_unchanged()
            done += len(index)
            progress.update((number + 1) / len(dataset.shards), done)


def read_shards(
    dataset: Dataset, title: str, scratch: Path | None = None
) -> Iterator[tuple[Iterator[Sample], ShardLocation]]:
    """Yield each shard's samples and its location. A sample can be read only until the next shard begins."""
    for shard, index in open_shards(dataset, title, scratch):
        yield shard.samples(index), shard.location


def read_samples(dataset: Dataset, title: str, scratch: Path | None = None) -> Iterator[tuple[Sample, ShardLocation]]:
    for samples, location in read_shards(dataset, title, scratch):
        yield from ((sample, location) for sample in samples)


def open_indexed(dataset: Dataset, location: ShardLocation) -> tuple[Source, ShardIndex]:
    """Open a shard for reading a few samples from anywhere in it. It stays open while the source is referenced."""
    with error_context(location):
        return ShardOpener(location, _listed_digest(dataset, location)).open()


def first_sample(dataset: Dataset) -> Sample:
    for location in dataset.shards:
        with error_context(location):
            shard = OpenShard(location)
            if index := shard.scan(stop_after=1 << 20):
                return index.sample(0, shard.source)
    raise UsageError("the dataset has no samples")


def find_sample(dataset: Dataset, key: str) -> tuple[Sample, ShardLocation]:
    """Return the one sample that has this key. If there is none, the error says why it was left out."""
    found = []
    for location in dataset.shards:
        source, index = open_indexed(dataset, location)
        if key in index.position_of:
            found.append((index.sample(index.position_of[key], source), location))
        if len(found) > 1:
            stems = name_some(location.stem for _, location in found)
            raise UsageError(f"the key '{key}' is in several shards, such as {stems}. Name one of them as SHARDS")
    if not found:
        raise UsageError(f"no sample has the key '{key}'.{_why_left_out(dataset, key)}")
    if removals := _removals(dataset, key):
        warn(f"note: another sample has this key too.{removals}")
    return found[0]


def _removals(dataset: Dataset, key: str) -> str:
    """Return a sentence for each sample with this key that `dedup` removed."""
    duplicates = (it for folder, info in dataset.infos.items() for it in read_duplicates(OutputFolder(folder), info))
    return "".join(
        f" It was removed from {it['shard']}: it repeats '{it['repeats_key']}' in {it['repeats_shard']}."
        for it in duplicates
        if it["key"] == key
    )


def _why_left_out(dataset: Dataset, key: str) -> str:
    if removals := _removals(dataset, key):
        return removals
    for folder in dataset.infos:
        store = OutputFolder(folder)
        for record in store.ledger.read().by_stem.values():
            if record and (record.n_rejected or record.n_filtered or record.clips):
                for note in store.read_notes(record) or ():
                    if note.key == key and "clips" in note.counts:
                        return f" It was cut into clips, of which the first has the key '{key}-0000'"
                    if note.key == key and note.outcome != "counted":
                        return f" It was {note.outcome}: {note}".removesuffix(": ")
    return ""


def _listed_digest(dataset: Dataset, location: ShardLocation) -> str | None:
    """Return the shard's checksum from `dataset_info.json`, unless it is not listed there or its size has changed."""
    listing = dataset.listing(location)
    if listing is None or listing["filesize"] != location.size:
        return None
    return str(listing["xxh3_128"])
