"""A fair, seeded sample of a stream whose length is unknown."""

import heapq
import random
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Reservoir(Generic[_Item]):
    """Each item draws a lot, and the highest lots stay, as far as there is room."""

    def __init__(self, most_items: int, most_bytes: float = float("inf"), seed: int = 0) -> None:
        self._most_items, self._room, self._random = most_items, most_bytes, random.Random(seed)
        self._held: list[tuple[float, int, int, _Item]] = []
        self._highest_dropped = -1.0
        self.n_seen = 0

    def add(self, item: _Item, nbytes: int = 0) -> None:
        self.n_seen += 1
        if (lot := self._random.random()) > self._highest_dropped:
            heapq.heappush(self._held, (lot, self.n_seen, nbytes, item))
            self._room -= nbytes
        while len(self._held) > self._most_items or (self._room < 0 and len(self._held) > 1):
            self._highest_dropped, _, freed, _ = heapq.heappop(self._held)
            self._room += freed

    @property
    def items(self) -> list[_Item]:
        """In the order in which they came."""
        return [held[3] for held in sorted(self._held, key=lambda held: held[1])]
