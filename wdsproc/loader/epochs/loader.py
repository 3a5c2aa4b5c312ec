"""`make_loader`: torch's DataLoader, with exact epochs, even ranks and a position that can be saved."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import torch
from torch.utils.data import DataLoader

from wdsproc.errors import UsageError
from wdsproc.loader.batches.collate import Collate, ForTransfer
from wdsproc.loader.epochs.order import EpochOrder, RankShares, Remainder, share_size
from wdsproc.loader.epochs.ranks import rank_and_world_size
from wdsproc.loader.loadable import BatchRequest, Loadable

_STATE_VERSION = 1


@dataclass
class _Position:
    order: EpochOrder
    shares: RankShares
    earlier: tuple[RankShares, ...] = ()  # Under other world sizes, in this same epoch.

    def at_start_of(self, epoch: int) -> "_Position":
        return _Position(replace(self.order, epoch=epoch), self.shares._replace(taken=0))


@dataclass
class _Batches:
    """The batch sampler. It runs in the trainer's process, which is why persistent workers see a new order."""

    position: _Position
    rank: int
    batch_size: int
    drop_last: bool

    def __len__(self) -> int:
        world_size, remainder, _ = self.position.shares
        n_samples = share_size(int(self.position.order.counts.sum()), self.rank, world_size, remainder)
        return n_samples // self.batch_size if self.drop_last else -(-n_samples // self.batch_size)

    def __iter__(self) -> Iterator[BatchRequest]:
        order, shares, earlier = self.position.order, self.position.shares, self.position.earlier
        upcoming = order.upcoming(self.rank, shares, earlier, self.batch_size)
        return (
            BatchRequest(rows, order.seed, order.epoch, next(upcoming))
            for rows in self._cut(order.addresses(self.rank, shares, earlier))
        )

    def _cut(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        rest = np.empty((0, 2), np.int64)
        for block in blocks:
            rest = np.concatenate([rest, block])
            while len(rest) >= self.batch_size:
                yield rest[: self.batch_size]
                rest = rest[self.batch_size :]
        if len(rest) and not self.drop_last:
            yield rest


class Loader(DataLoader[Any]):
    """Each pass is the next epoch, unless `set_epoch` or `load_state_dict` says otherwise."""

    def __init__(self, dataset: Loadable, batches: _Batches, **options: Any) -> None:
        # With a generator of its own, starting an epoch draws nothing from the trainer's.
        options.setdefault("generator", torch.Generator())
        super().__init__(dataset, batch_sampler=batches, **options)  # type: ignore[arg-type]
        self._batches = batches
        self._fingerprint = dataset.fingerprint
        self._has_begun = False

    @property
    def epoch(self) -> int:
        return self._batches.position.order.epoch

    def set_epoch(self, epoch: int) -> None:
        """The next pass is this epoch from its start, or, if a state from this epoch was just loaded, its rest."""
        if epoch < 0:
            raise UsageError(f"there is no epoch {epoch}")
        if self._has_begun or epoch != self.epoch:
            self._move_to(self._batches.position.at_start_of(int(epoch)))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._has_begun:
            self.set_epoch(self.epoch + 1)
        self._has_begun = True
        return _Pass(super().__iter__(), self._batches, lambda: self.set_epoch(self.epoch + 1))

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values. They count the batches that were received, and any rank's state serves for all."""
        position = self._batches.position
        order = position.order
        return {
            "version": _STATE_VERSION,
            "dataset": self._fingerprint,
            "seed": order.seed,
            "shuffle": order.shuffle,
            "mix": order.mix,
            "epoch": order.epoch,
            "deals": [shares._asdict() for shares in (*position.earlier, position.shares)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on where the state was taken, with the state's seed."""
        if state.get("version") != _STATE_VERSION:
            raise UsageError("this is not the state of a wdsproc loader, or it is from a newer wdsproc")
        if state["dataset"] != self._fingerprint:
            raise UsageError(
                f"this state is from another dataset: its fingerprint is {state['dataset']}, and this one's is "
                f"{self._fingerprint}. If the dataset was updated, use set_epoch({state['epoch']}) instead"
            )
        now = self._batches.position
        order = EpochOrder(now.order.counts, state["seed"], state["epoch"], state["shuffle"], state["mix"])
        divisions = [RankShares(**shares) for shares in state["deals"]]
        if divisions[-1]._replace(taken=0) != (fresh := now.shares._replace(taken=0)):
            divisions = [*(shares for shares in divisions if shares.taken), fresh]
        self._move_to(_Position(order, divisions[-1], tuple(divisions[:-1])))

    def _move_to(self, position: _Position) -> None:
        self._batches.position, self._has_begun = position, False


class _Pass(Iterator[Any]):
    """One pass over a loader, which counts what the trainer receives."""

    def __init__(self, batches: Iterator[Any], sampler: _Batches, at_end: Callable[[], None]) -> None:
        self._batches, self._sampler, self._at_end = batches, sampler, at_end
        self._position = sampler.position
        self._n_failed, self._has_ended = 0, False

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        if self._sampler.position is not self._position:  # Persistent workers are serving the new pass by now.
            raise UsageError(
                "this pass over the loader is over: iter(), set_epoch() or load_state_dict() was called during it. "
                "To look at a batch meanwhile, make a second loader"
            )
        try:
            batch = next(self._batches)
        except StopIteration:
            self._has_ended = True
            self._at_end()
            raise
        except Exception:
            self._n_failed += 1  # It counts as taken only if the trainer chooses to go on past it.
            raise
        shares = self._position.shares
        self._position.shares = shares._replace(taken=shares.taken + (1 + self._n_failed) * self._sampler.batch_size)
        self._n_failed = 0
        return batch


def make_loader(
    dataset: Loadable,
    batch_size: int = 16,
    num_workers: int = 4,
    shuffle: bool = True,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    remainder: Remainder = "pad",
    *,
    drop_last: bool = False,
    mix: int = 16,
    varying: Collection[str] = (),
    collate_fn: Callable[[list[Any]], Any] | None = None,
    **options: Any,
) -> Loader:
    """A loader that gives each sample once an epoch over all ranks. Other options go to torch's DataLoader.

    `remainder` says what happens when the ranks cannot have equal shares: "pad" repeats a sample on the
    short ones, "drop" leaves the spare ones out, and "exact" leaves the shares uneven. `drop_last` also
    leaves out a last, short batch. A rank reads from `mix` shards at a time. Arrays named in `varying`
    always get `<name>_length`.
    """
    if not isinstance(dataset, Loadable):
        raise UsageError(f"make_loader takes a ShardDataset or a MotionDataset, not a {type(dataset).__name__}")
    if remainder not in get_args(Remainder):
        raise UsageError(f"remainder must be 'pad', 'drop' or 'exact', not {remainder!r}")
    if batch_size < 1 or mix < 1 or seed < 0:
        raise UsageError("batch_size and mix must be at least 1, and seed at least 0")
    if not options.get("in_order", True):
        raise UsageError("in_order=False would make the order depend on the workers, and a saved state wrong")
    rank, world_size = rank_and_world_size(rank, world_size)
    order = EpochOrder(dataset.counts, int(seed), 0, bool(shuffle), int(mix))
    batches = _Batches(
        _Position(order, RankShares(int(world_size), remainder, 0)), int(rank), int(batch_size), drop_last
    )
    collate_fn = collate_fn or ForTransfer(Collate(dataset.varying_fields() | set(varying)))
    options.setdefault("persistent_workers", num_workers > 0)
    return Loader(dataset, batches, num_workers=num_workers, collate_fn=collate_fn, **options)
