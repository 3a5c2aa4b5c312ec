"""Go through a whole dataset once."""

from collections.abc import Iterator
from pathlib import Path

from wdsproc.format.dataset import Dataset
from wdsproc.format.index import ShardIndex
from wdsproc.format.locations import ShardLocation
from wdsproc.format.sample import Sample
from wdsproc.format.shard import OpenShard, naming
from wdsproc.format.store import Store
from wdsproc.terminal import Progress


def read_samples(dataset: Dataset, title: str, scratch: Path | None = None) -> Iterator[tuple[Sample, ShardLocation]]:
    """In stored order, with progress. A sample can be read only until the next shard begins."""
    done = 0
    with Progress(title) as progress:
        for number, location in enumerate(dataset.shards):
            with naming(location), OpenShard(location, scratch) as shard:
                index = _stored_index(dataset, shard) or shard.scan()
                yield from ((sample, location) for sample in shard.samples(index))
                shard.check_unchanged()
            done += len(index)
            progress.update((number + 1) / len(dataset.shards), done)


def _stored_index(dataset: Dataset, shard: OpenShard) -> ShardIndex | None:
    """With it, the fields that nobody asks for are not read from a local disk at all."""
    listing = dataset.listing(shard.location)
    if listing is None or listing["filesize"] != shard.stamp.size:
        return None
    index = Store(shard.location.folder).read_index(shard.location.stem, listing["xxh3_128"])
    return index if index and index.describes(shard.source) else None
