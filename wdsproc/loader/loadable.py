"""What `make_loader` needs from a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset

from wdsproc.loader.epochs.order import Order
from wdsproc.loader.epochs.plain import EpochOrder
from wdsproc.loader.epochs.upcoming import Upcoming

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class BatchRequest:
    """All that a worker needs to make a batch, so that workers keep no state between batches."""

    addresses: np.ndarray  # A row each: shard and position.
    seed: int
    epoch: int
    upcoming: Upcoming


class Loadable(Dataset[Any], ABC):
    """A dataset that `make_loader` takes. Its items are addressed by shard and by position in the shard."""

    @property
    @abstractmethod
    def counts(self) -> np.ndarray:
        """The number of items in each shard."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash by which a saved loader state is recognised as this dataset's."""

    @abstractmethod
    def varying_fields(self) -> set[str]:
        """Names of the arrays that always get `<name>_length`."""

    @abstractmethod
    def fetch(self, request: BatchRequest) -> list[Any]: ...

    @abstractmethod
    def measure(self, name: str, is_length: bool) -> Iterator["pa.Array"]:
        """For each shard that has items, their lengths, or their shapes as text. A missing one is null."""

    @abstractmethod
    def describe(self, shard: int, position: int) -> str:
        """An item's key and shard, for a message."""

    def time_last_fields(self) -> set[str]:
        """Names of the arrays whose `<name>_length` is their last axis."""
        return set()

    def order(self, seed: int, shuffle: bool, mix: int) -> Order:
        """The order of the first epoch."""
        return EpochOrder(self.counts, seed, 0, shuffle, mix)

    def numbers(self, addresses: np.ndarray) -> list[int]:
        """Convert rows of shard and position to the numbers that index the dataset."""
        starts = self.counts.cumsum() - self.counts
        numbers: list[int] = (starts[addresses[:, 0]] + addresses[:, 1]).tolist()
        return numbers

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __getitems__(self, request: BatchRequest | Sequence[int]) -> list[Any]:
        """A whole batch. torch's DataLoader calls this, with plain numbers if it is not ours."""
        return self.fetch(request) if isinstance(request, BatchRequest) else [self[number] for number in request]
