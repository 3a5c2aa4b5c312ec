"""The samplers, in the shape that frameworks expect: one that knows the epoch, inside one that cuts batches.

Both run in the trainer's process, which is why persistent workers see each new order.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from wdsproc.errors import UsageError
from wdsproc.loader.epochs.order import Order, RankShares, Remainder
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
        order: Order,
        remainder: Remainder = "pad",
        given_place: tuple[int | None, int | None] = (None, None),
    ) -> None:
        rank, world_size = rank_and_world_size(*given_place)
        super().__init__(dataset, world_size, rank, order.shuffle, order.seed)
        self.remainder, self.given_place = remainder, given_place
        self.batch_size, self.drop_last = 1, False  # The batch sampler sets these.
        self.position = Position(order, RankShares(world_size, remainder, 0))
        self.current_pass: object | None = None  # The pass that began at this position, if one has.
        self.chosen: Position | None = None  # Where the last `set_epoch` or `load_state_dict` led.
        self.first_epoch = 0  # The epoch that Lightning's epoch 0 stands for.

    def settle_rank(self) -> None:
        """Find this process's rank. A launcher may have started the others since the loader was made."""
        if self.current_pass is None:
            self.rank, self.num_replicas = rank_and_world_size(*self.given_place)
            self.position = self.position.divided(self._fresh_shares(self.num_replicas))

    def whole_epoch(self) -> tuple[Position, int]:
        """Return the start of the first epoch, which is as long as every other, and this process's rank."""
        rank, world_size = rank_and_world_size(*self.given_place)
        return Position(replace(self.position.order, epoch=0), self._fresh_shares(world_size)), rank

    def _fresh_shares(self, world_size: int) -> RankShares:
        return self.position.order.fresh_shares(world_size, self.remainder, self.batch_size, self.drop_last)

    def move_to(self, position: Position) -> None:
        self.position, self.current_pass = position, None

    def move_to_next_epoch(self) -> None:
        self.move_to(self.position.at_start_of(self.position.order.epoch + 1))

    def choose_epoch(self, epoch: int) -> None:
        if epoch < 0:
            raise UsageError(f"there is no epoch {epoch}. Epochs count from 0")
        if self.current_pass is not None or epoch != self.position.order.epoch:
            self.move_to(self.position.at_start_of(int(epoch)))
        self.chosen = self.position

    def set_epoch(self, epoch: int) -> None:
        if not lightning.handle_set_epoch(self):
            self.choose_epoch(epoch)

    def variant(
        self, remainder: Remainder, given_place: tuple[int | None, int | None], **changes: Any
    ) -> "EpochSampler":
        """Return an independent sampler at the start of this epoch. `changes` replace attributes of its `Order`."""
        sampler = EpochSampler(self.dataset, replace(self.position.order, **changes), remainder, given_place)
        sampler.batch_size, sampler.drop_last = self.batch_size, self.drop_last
        return sampler

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        position, rank = self.whole_epoch()
        return position.order.n_samples(rank, position.shares, ())

    def __iter__(self) -> Iterator[int]:
        self.settle_rank()
        return (number for block in self.position.addresses(self.rank) for number in self.dataset.numbers(block))


class Batches:
    """The batch sampler. Lightning makes a new one from these three arguments, to predict or to overfit."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        if not isinstance(sampler, EpochSampler):  # To overfit, Lightning passes a SequentialSampler.
            sampler = EpochSampler(sampler.data_source, sampler.data_source.order(seed=0, shuffle=False, mix=1))
        self.sampler: EpochSampler = sampler
        self.batch_size = sampler.batch_size = batch_size
        self.drop_last = sampler.drop_last = drop_last

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return self._count(*self.sampler.whole_epoch())

    def n_left(self) -> int:
        """The batches between the position and the end of the epoch."""
        self.sampler.settle_rank()
        return self._count(self.sampler.position, self.sampler.rank)

    def __iter__(self) -> Iterator[BatchRequest]:
        refuse_accelerate_wrapper()
        self.sampler.settle_rank()
        position = self.sampler.position
        order, rank = position.order, self.sampler.rank
        upcoming = order.upcoming(rank, position.shares, position.earlier, self.batch_size)
        return (BatchRequest(rows, order.seed, order.epoch, next(upcoming)) for rows in self._rows(position, rank))

    def _count(self, position: Position, rank: int) -> int:
        return position.order.n_batches(rank, position.shares, position.earlier, self.batch_size, self.drop_last)

    def _rows(self, position: Position, rank: int) -> Iterator[np.ndarray]:
        return position.order.batches(rank, position.shares, position.earlier, self.batch_size, self.drop_last)
