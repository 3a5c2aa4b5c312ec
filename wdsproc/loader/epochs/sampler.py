"""The samplers, in the shape that frameworks expect: one that knows the epoch, inside one that cuts batches.

Both run in the trainer's process, which is why persistent workers see each new order.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from wdsproc.errors import UsageError
from wdsproc.loader.epochs.order import EpochOrder, RankShares, Remainder, share_size
from wdsproc.loader.epochs.position import Position
from wdsproc.loader.epochs.ranks import rank_and_world_size
from wdsproc.loader.frameworks import lightning
from wdsproc.loader.frameworks.callers import refuse_accelerate_wrapper
from wdsproc.loader.loadable import BatchRequest, Loadable


class EpochSampler(DistributedSampler[int]):
    """Holds a loader's position. It is a `DistributedSampler` so that Lightning does not divide the samples again."""

    dataset: Loadable

    def __init__(
        self,
        dataset: Loadable,
        order: EpochOrder,
        remainder: Remainder = "pad",
        given_place: tuple[int | None, int | None] = (None, None),
    ) -> None:
        rank, world_size = rank_and_world_size(*given_place)
        super().__init__(dataset, world_size, rank, order.shuffle, order.seed)
        self.remainder, self.given_place = remainder, given_place
        self.position = Position(order, RankShares(world_size, remainder, 0))
        self.current_pass: object | None = None  # The pass that began at this position, if one has.
        self.chosen: Position | None = None  # Where the last `set_epoch` or `load_state_dict` led.
        self.first_epoch = 0  # The epoch that Lightning's epoch 0 stands for.

    def settle_rank(self) -> None:
        """Find this process's rank. A launcher may have started the others since the loader was made."""
        if self.current_pass is None:
            self.rank, self.num_replicas = rank_and_world_size(*self.given_place)
            self.position = self.position.divided(self.num_replicas, self.remainder)

    def move_to(self, position: Position) -> None:
        self.position, self.current_pass = position, None

    def move_to_next_epoch(self) -> None:
        self.move_to(self.position.at_start_of(self.position.order.epoch + 1))

    def choose_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise UsageError(f"there is no epoch {epoch}")
        if self.current_pass is not None or epoch != self.position.order.epoch:
            self.move_to(self.position.at_start_of(int(epoch)))
        self.chosen = self.position

    def set_epoch(self, epoch: int) -> None:
        if not lightning.handle_set_epoch(self):
            self.choose_epoch(epoch)

    def variant(
        self, remainder: Remainder, given_place: tuple[int | None, int | None], **changes: Any
    ) -> "EpochSampler":
        """An independent sampler at the start of this epoch. `changes` are those of its `EpochOrder`."""
        return EpochSampler(self.dataset, replace(self.position.order, **changes), remainder, given_place)

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        rank, world_size = rank_and_world_size(*self.given_place)
        return share_size(len(self.dataset), rank, world_size, self.remainder)

    def __iter__(self) -> Iterator[int]:
        self.settle_rank()
        return (number for block in self.position.addresses(self.rank) for number in self.dataset.numbers(block))


class Batches:
    """The batch sampler. Lightning makes a new one from these three arguments, to predict or to overfit."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        if not isinstance(sampler, EpochSampler):  # To overfit, Lightning passes a SequentialSampler.
            dataset = sampler.data_source
            sampler = EpochSampler(dataset, EpochOrder(dataset.counts, seed=0, epoch=0, shuffle=False, mix=1))
        self.sampler: EpochSampler = sampler
        self.batch_size, self.drop_last = batch_size, drop_last

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return self._count(len(self.sampler))

    def n_left(self) -> int:
        """The batches between the position and the end of the epoch."""
        self.sampler.settle_rank()
        position = self.sampler.position
        world_size, remainder, taken = position.shares
        return self._count(max(0, share_size(position.n_divided, self.sampler.rank, world_size, remainder) - taken))

    def __iter__(self) -> Iterator[BatchRequest]:
        refuse_accelerate_wrapper()
        self.sampler.settle_rank()
        position = self.sampler.position
        order, rank = position.order, self.sampler.rank
        upcoming = order.upcoming(rank, position.shares, position.earlier, self.batch_size)
        return (BatchRequest(rows, order.seed, order.epoch, next(upcoming)) for rows in self._rows(position, rank))

    def _count(self, n_samples: int) -> int:
        return n_samples // self.batch_size if self.drop_last else -(-n_samples // self.batch_size)

    def _rows(self, position: Position, rank: int) -> Iterator[np.ndarray]:
        rest = np.empty((0, 2), np.int64)
        for block in position.addresses(rank):
            rest = np.concatenate([rest, block])
            while len(rest) >= self.batch_size:
                yield rest[: self.batch_size]
                rest = rest[self.batch_size :]
        if len(rest) and not self.drop_last:
            yield rest
