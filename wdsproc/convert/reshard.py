"""`wdsproc reshard`: the same samples, in shards of another size."""

from collections.abc import Iterable
from pathlib import Path

from wdsproc.convert.shuffle import shuffled
from wdsproc.convert.writer import DatasetWriter, ShardLimits, new_dataset
from wdsproc.format.dataset.constant_files import keep_constant_files
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.info import Info, declared
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.reading import read_samples
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.addresses import Addresses

_MOST_WAITING = 2000


def reshard(
    shards: Addresses, output: Path, limits: ShardLimits, seed: int | None = None, scratch: Path | None = None
) -> Info:
    """Copy every sample into new shards. With a seed they are shuffled, and every order is equally likely."""
    dataset = open_dataset(shards)
    steps = declared(dataset.info, "steps")
    with new_dataset(output, limits) as writer:
        scratch = scratch or writer.temporary_folder
        scratch.mkdir(parents=True, exist_ok=True)
        samples = (sample for sample, _ in read_samples(dataset, "reshard", scratch))
        if seed is None:
            for sample in samples:
                writer.add(sample)
        else:
            _write_keeping_keys_apart(shuffled(samples, seed, scratch), writer)
        keep_constant_files(OutputFolder(output).folder, steps, dataset.infos)
        return writer.finish(dataset.info, declared(dataset.info, "fields"), steps)


def _write_keeping_keys_apart(samples: Iterable[Sample], writer: DatasetWriter) -> None:
    """Write the samples, but defer one whose key is already in the open shard to the next shard.

    The writer itself would end the shard at each repeat, which after a shuffle would leave many tiny shards.
    """
    waiting: list[Sample] = []

    def start_next_shard() -> None:
        writer.end_shard()
        still_waiting = []
        for sample in waiting:
            if writer.has_key(sample.key):
                still_waiting.append(sample)
            else:
                writer.add(sample)
        waiting[:] = still_waiting

    for sample in samples:
        while not writer.has_room(sample) or len(waiting) == _MOST_WAITING:
            start_next_shard()
        if writer.has_key(sample.key):
            waiting.append(sample)
        else:
            writer.add(sample)
    while waiting:
        start_next_shard()
