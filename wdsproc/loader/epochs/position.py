"""Where a loader stands in an epoch, and the JSON values that save it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from wdsproc.errors import UsageError
from wdsproc.loader.epochs.order import Batching, Order, RankShares

_STATE_VERSION = 1


@dataclass(frozen=True)
class Position:
    """A place in an epoch. It is the same on every rank, as long as the ranks take their batches in step."""

    order: Order
    shares: RankShares
    earlier: tuple[RankShares, ...] = ()  # This epoch's divisions before it was resumed with other ranks.

    @property
    def n_divided(self) -> int:
        """The samples that `shares` divides between the ranks."""
        return self.order.size_after(self.earlier)

    def addresses(self, rank: int) -> Iterator[np.ndarray]:
        """Blocks of the rows that this rank has yet to take."""
        return self.order.addresses(rank, self.shares, self.earlier)

    def at_start_of(self, epoch: int) -> "Position":
        return Position(replace(self.order, epoch=epoch), self.shares._replace(taken=0))

    def advanced(self, n_samples: int) -> Self:
        return replace(self, shares=self.shares._replace(taken=self.shares.taken + n_samples))

    def divided(self, fresh: RankShares) -> "Position":
        """The same place, with the rest of the epoch divided anew if the ranks have changed."""
        if self.shares._replace(taken=0) == fresh:
            return self
        return Position(self.order, fresh, tuple(shares for shares in (*self.earlier, self.shares) if shares.taken))

    def state(self, fingerprint: str) -> dict[str, Any]:
        return {
            "version": _STATE_VERSION,
            "dataset": fingerprint,
            "seed": self.order.seed,
            "shuffle": self.order.shuffle,
            "mix": self.order.mix,
            "epoch": self.order.epoch,
            "deals": [_saved(shares) for shares in (*self.earlier, self.shares)],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], fingerprint: str, order: Order) -> Self:
        """Restore a saved position. `order` is any order of the dataset, and takes the state's seed and settings."""
        if state.get("version") != _STATE_VERSION:
            raise UsageError(
                "this is not the state of a wdsproc loader, or it is from a newer wdsproc. "
                "Pass what loader.state_dict() returned, or upgrade wdsproc"
            )
        if state["dataset"] != fingerprint:
            raise UsageError(
                f"this state is from another dataset: its fingerprint is {state['dataset']}, and this one's is "
                f"{fingerprint}. Besides the content, that covers conditions, splits, a blend's weights and the "
                f"grouping. If you meant the change, use set_epoch({state['epoch']}) instead"
            )
        order = replace(order, seed=state["seed"], epoch=state["epoch"], shuffle=state["shuffle"], mix=state["mix"])
        *earlier, shares = map(_loaded, state["deals"])
        return cls(order, shares, tuple(earlier))


def _saved(shares: RankShares) -> dict[str, Any]:
    saved = shares._asdict()
    batching = saved.pop("batching")
    return saved | {"batching": batching._asdict()} if batching else saved


def _loaded(saved: Mapping[str, Any]) -> RankShares:
    batching = Batching(**saved["batching"]) if "batching" in saved else None
    return RankShares(saved["world_size"], saved["remainder"], saved["taken"], batching)
