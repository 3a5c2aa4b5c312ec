"""A fair, seeded sample of a stream whose length is unknown."""

import heapq
import random
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Reservoir(Generic[_Item]):
    """Gives each item a random priority, and keeps those of the highest priorities that fit within the limits."""

    def __init__(self, most_items: int, most_bytes: float = float("inf"), seed: int = 0) -> None:
        self._most_items, self._room, self._random = most_items, most_bytes, random.Random(seed)
        self._held: list[tuple[float, int, int, _Item]] = []  # A heap of priority, position, bytes and item.
        self._highest_dropped = -1.0
        self.n_seen = 0

    def add(self, item: _Item, nbytes: int = 0) -> None:
        self.n_seen += 1
        priority = self._random.random()
        if priority > self._highest_dropped:
            heapq.heappush(self._held, (priority, self.n_seen, nbytes, item))
            self._room -= nbytes
        while len(self._held) > self._most_items or (self._room < 0 and len(self._held) > 1):
            self._highest_dropped, _, freed, _ = heapq.heappop(self._held)
            self._room += freed

    @property
    def items(self) -> list[_Item]:
        """The items that are kept, in the order in which they were added."""
        return [held[3] for held in sorted(self._held, key=lambda held: held[1])]
