"""Go through a whole dataset once."""

from collections.abc import Iterator
from pathlib import Path

from wdsproc.format.dataset import Dataset
from wdsproc.format.locations import ShardLocation
from wdsproc.format.sample import Sample
from wdsproc.format.shard import OpenShard, naming
from wdsproc.terminal import Progress


def read_samples(dataset: Dataset, title: str, scratch: Path | None = None) -> Iterator[tuple[Sample, ShardLocation]]:
    """In stored order, with progress. A sample can be read only until the next shard begins."""
    done = 0
    with Progress(title) as progress:
        for number, location in enumerate(dataset.shards):
            with naming(location), OpenShard(location, scratch) as shard:
                index = shard.scan()
                yield from ((sample, location) for sample in shard.samples(index))
                shard.check_unchanged()
            done += len(index)
            progress.update((number + 1) / len(dataset.shards), done)
