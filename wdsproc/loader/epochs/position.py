"""Where a loader stands in an epoch, and the JSON values that save it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from wdsproc.errors import UsageError
from wdsproc.loader.epochs.order import EpochOrder, RankShares, Remainder

_STATE_VERSION = 1


@dataclass(frozen=True)
class Position:
    """It is the same on every rank, as long as the ranks take their batches in step."""

    order: EpochOrder
    shares: RankShares
    earlier: tuple[RankShares, ...] = ()  # Under other world sizes, in this same epoch.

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

    def divided(self, world_size: int, remainder: Remainder) -> "Position":
        """The same place, with the rest of the epoch divided anew if the ranks have changed."""
        fresh = RankShares(world_size, remainder, 0)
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
            "deals": [shares._asdict() for shares in (*self.earlier, self.shares)],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], fingerprint: str, counts: np.ndarray) -> Self:
        if state.get("version") != _STATE_VERSION:
            raise UsageError("this is not the state of a wdsproc loader, or it is from a newer wdsproc")
        if state["dataset"] != fingerprint:
            raise UsageError(
                f"this state is from another dataset: its fingerprint is {state['dataset']}, and this one's is "
                f"{fingerprint}. If the dataset was updated, use set_epoch({state['epoch']}) instead"
            )
        order = EpochOrder(counts, state["seed"], state["epoch"], state["shuffle"], state["mix"])
        *earlier, shares = (RankShares(**shares) for shares in state["deals"])
        return cls(order, shares, tuple(earlier))
