"""Read shards front to back as a webdataset pipeline, with no stored index."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info
from webdataset import DataPipeline, FluidInterface

from wdsproc.format.dataset.shard import OpenShard, error_context
from wdsproc.format.samples.sample import Sample
from wdsproc.loader.access.join import JoinedShard
from wdsproc.loader.batches.fields import Stored
from wdsproc.loader.epochs.ranks import rank_and_world_size
from wdsproc.terminal import count, warn


class Pipeline(DataPipeline, FluidInterface):  # type: ignore[misc]
    """What `webdataset.WebDataset` is, without its way of opening shards."""


@dataclass
class StoredSamples:
    """The first stage: this rank's and worker's samples, read but not decoded, so a shuffle buffer stays small."""

    shards: Sequence[JoinedShard]
    narrow: Callable[[Sample], Sample]
    shuffle_shards: bool
    rank: int | None = None
    world_size: int | None = None

    def __post_init__(self) -> None:
        # Asked now if possible, because a spawned worker knows nothing of torch.distributed.
        if (found := rank_and_world_size(self.rank, self.world_size))[1] > 1:
            self.rank, self.world_size = found

    def __call__(self) -> Iterator[Stored]:
        rank, world_size = rank_and_world_size(self.rank, self.world_size)
        work = _divide([(shard, 0, 1) for shard in self.shards if not shard.lacks_add_on], rank, world_size)
        if worker := get_worker_info():
            work = _divide(work, worker.id, worker.num_workers)
        if self.shuffle_shards:
            random.Random().shuffle(work)
        for shard, first, step in work:
            yield from self._read(shard, first, step)

    def _read(self, shard: JoinedShard, first: int, step: int) -> Iterator[Stored]:
        location = shard.base.location
        if not location.is_pipe:
            shard.check_unchanged()
        with error_context(location), OpenShard(location) as opened:
            index = opened.scan()
            opened.check_unchanged()  # A download must be of one version, also for a reader who stops early.
            if shard.add_ons:
                shard.check_origin(shard.base.digest or opened.digest())
            reader = shard.open((opened.source, index))
            if len(reader) < len(index) and first == 0:
                warn(f"join leaves out {count(len(index) - len(reader), 'sample')} of {location}")
            for position in range(first, len(reader), step):
                yield self.narrow(reader.sample(position)).in_memory(), location
            opened.check_unchanged()


def _divide(work: list[tuple[Any, int, int]], number: int, among: int) -> list[tuple[Any, int, int]]:
    """One reader's part. Work is a shard, its first sample and a step; too few shards are shared by sample."""
    if not work or len(work) >= among:
        return work[number::among]
    turn, place = divmod(number, len(work))
    shard, first, step = work[place]
    return [(shard, first + turn * step, step * len(range(place, among, len(work))))]
