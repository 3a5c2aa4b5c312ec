"""Read shards front to back as a webdataset pipeline, with no stored index."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import torch
import webdataset
from torch.utils.data import get_worker_info

from wdsproc.errors import UsageError, check_at_least
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.samples.sample import Sample
from wdsproc.loader.access.join import JoinedShard
from wdsproc.loader.access.whole_shards import open_in_turn
from wdsproc.loader.batches.fields import Stored
from wdsproc.loader.epochs.ranks import rank_and_world_size
from wdsproc.loader.frameworks.callers import check_stream_under_accelerate
from wdsproc.terminal import count, warn

_MOST_WORKERS = 1024


class Pipeline(webdataset.DataPipeline, webdataset.FluidInterface):  # type: ignore[misc]
    """A pipeline with the methods of `webdataset.WebDataset`, for shards that wdsproc opens itself."""

    def set_epoch(self, epoch: int) -> None:
        """The next pass has this epoch's order. Without a seed, every pass is random anyway."""
        self.stage(0).set_epoch(epoch)


class _Work(NamedTuple):
    """Every `step`th sample of a shard, beginning with `first`."""

    shard: JoinedShard
    first: int
    step: int


@dataclass
class StoredSamples:
    """The first stage: this rank's and worker's samples, read but not decoded, so a shuffle buffer stays small."""

    shards: Sequence[JoinedShard]
    narrow: Callable[[Sample], Sample]  # It leaves out the members that are not needed.
    shuffle_shards: bool
    rank: int | None = None
    world_size: int | None = None
    buffer_size: int = 0
    seed: int | None = None

    def __post_init__(self) -> None:
        # The rank is found now if possible, because a spawned worker knows nothing of torch.distributed.
        rank, world_size = rank_and_world_size(self.rank, self.world_size)
        if world_size > 1:
            self.rank, self.world_size = rank, world_size
        self.epoch = 0  # The epoch of this process's current pass.
        self._next_epochs = None
        if self.seed is not None:
            check_at_least(0, seed=self.seed)
            # Each worker's next epoch is in shared memory, since a DataLoader copies the pipeline anew for each pass.
            self._next_epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64, device="cpu").share_memory_()

    def set_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise UsageError(f"there is no epoch {epoch}. Epochs count from 0")
        _, world_size = rank_and_world_size(self.rank, self.world_size)
        check_stream_under_accelerate(world_size, is_repeatable=self.seed is not None or not self.shuffle_shards)
        if self._next_epochs is not None:
            self._next_epochs.fill_(epoch)

    def __call__(self) -> Iterator[Stored]:
        rank, world_size = rank_and_world_size(self.rank, self.world_size)
        work = _divide([_Work(shard, 0, 1) for shard in self.shards if not shard.lacks_add_on], rank, world_size)
        if worker := get_worker_info():
            work = _divide(work, worker.id, worker.num_workers)
        generator = self._begin_pass(rank, worker.id if worker else 0)
        if self.shuffle_shards:
            generator.shuffle(work)
        samples = self._read(work)
        yield from webdataset.shuffle(self.buffer_size, rng=generator)(samples) if self.buffer_size > 0 else samples

    def _begin_pass(self, rank: int, worker: int) -> random.Random:
        if self._next_epochs is None:
            return random.Random()
        self.epoch = int(self._next_epochs[worker])
        self._next_epochs[worker] = self.epoch + 1
        return random.Random(f"{self.seed} {self.epoch} {rank} {worker}")

    def _read(self, work: list[_Work]) -> Iterator[Stored]:
        with closing(open_in_turn([shard for shard, _, _ in work])) as opened:
            for (shard, first, step), whole in zip(work, opened, strict=True):
                location, reader = shard.base.location, whole.reader
                if len(reader) < whole.n_samples_before_join and first == 0:
                    warn(f"join leaves out {count(whole.n_samples_before_join - len(reader), 'sample')} of {location}")
                with error_context(location):
                    for position in range(first, len(reader), step):
                        yield self.narrow(reader.sample(position)).in_memory(), location
                    whole.check_unchanged()


def _divide(work: list[_Work], number: int, among: int) -> list[_Work]:
    """Return the work of reader `number` of `among`. If there are too few shards, readers share one by sample."""
    if not work or len(work) >= among:
        return work[number::among]
    turn, place = divmod(number, len(work))
    shard, first, step = work[place]
    n_sharing = len(range(place, among, len(work)))
    return [_Work(shard, first + turn * step, step * n_sharing)]
