"""Read a dataset's samples outside a run: all of them, or one by its key."""

from collections.abc import Iterator
from pathlib import Path

from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.duplicates import read_duplicates
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.shard import OpenShard, error_context, source_of
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.tar.index import ShardIndex
from wdsproc.terminal import Progress, warn


def open_shards(dataset: Dataset, title: str, scratch: Path | None = None) -> Iterator[tuple[OpenShard, ShardIndex]]:
    """In stored order, with progress. A shard stays open only until the next one begins."""
    done = 0
    with Progress(title) as progress:
        for number, location in enumerate(dataset.shards):
            with error_context(location), OpenShard(location, scratch) as shard:
                index = _stored_index(dataset, location, shard.source) or shard.scan()
                yield shard, index
                shard.check_unchanged()
            done += len(index)
            progress.update((number + 1) / len(dataset.shards), done)


def read_shards(
    dataset: Dataset, title: str, scratch: Path | None = None
) -> Iterator[tuple[Iterator[Sample], ShardLocation]]:
    """A sample can be read only until the next shard begins."""
    for shard, index in open_shards(dataset, title, scratch):
        yield shard.samples(index), shard.location


def read_samples(dataset: Dataset, title: str, scratch: Path | None = None) -> Iterator[tuple[Sample, ShardLocation]]:
    for samples, location in read_shards(dataset, title, scratch):
        yield from ((sample, location) for sample in samples)


def open_indexed(dataset: Dataset, location: ShardLocation) -> tuple[Source, ShardIndex]:
    """For a few samples from anywhere in a shard. It stays open as long as they are held."""
    with error_context(location):
        if dataset.listing(location) and (index := _stored_index(dataset, location, source := source_of(location))):
            return source, index
        shard = OpenShard(location)
        return shard.source, shard.scan()


def first_sample(dataset: Dataset) -> Sample:
    for location in dataset.shards:
        with error_context(location):
            shard = OpenShard(location)
            if index := shard.scan(stop_after=1 << 20):
                return index.sample(0, shard.source)
    raise UsageError("the dataset has no samples")


def find_sample(dataset: Dataset, key: str) -> tuple[Sample, ShardLocation]:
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
        records = store.ledger.read().by_stem.values()
        noted = (record for record in records if record and (record.n_rejected or record.n_filtered))
        for note in (note for record in noted for note in store.read_notes(record) or () if note.key == key):
            return f" It was {note.outcome}: {note}".removesuffix(": ")
    return ""


def _stored_index(dataset: Dataset, location: ShardLocation, source: Source) -> ShardIndex | None:
    """With it, the fields that nobody asks for are not read from a local disk at all."""
    listing = dataset.listing(location)
    if listing is None or listing["filesize"] != location.size:
        return None
    index = OutputFolder(location.folder).read_index(location.stem, listing["xxh3_128"])
    return index if index and index.describes(source) else None
