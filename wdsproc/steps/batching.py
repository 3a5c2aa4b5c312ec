"""How large a batch is, and which rows share one. Nothing else decides that."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 16 << 20, 384 << 20
_SORTED_BYTES = 128 << 20
_BATCHES_BEFORE_FULL_SIZE = 16


@dataclass(slots=True, eq=False)
class Row:
    """What `batch_size` counts: one frame, caption or clip. A sample has any number of rows."""

    input: Any
    nbytes: int  # The size of its input, and of its output too if that is known to be larger.
    shape: Hashable = None  # Only rows of one shape share a batch.
    length: int = 1  # This matters where a batch is padded to its longest row.
    output: Any = None
    # Samples with the same content may share a row, which is then computed once.
    is_taken: bool = False  # It has been added to a batch, or computed already.
    is_waiting: bool = False  # Its batch is not full yet.
    owner: Any = None  # The sample that brought it, until it has been computed.


@dataclass(frozen=True)
class Padding:
    """How a model that pads its rows is batched. Many rows are sorted by length, so that there is little padding."""

    usual_length: int  # A batch of longer rows holds fewer than `batch_size`.
    rows_to_sort: int
    short_rows_factor: int = 1  # A batch of shorter rows holds up to this many times `batch_size`.


class BatchSize:
    """One step's batch size. It is lowered when the device runs out of memory, and comes back afterwards."""

    def __init__(self, chosen: int | None, default: int, on_gpu: bool = False, padding: Padding | None = None) -> None:
        self.full = self.current = chosen or default
        self.is_exact = chosen is not None and padding is None  # Large rows do not make a batch smaller.
        self._padding = padding
        self._most_bytes: float = _GPU_BATCH_BYTES if on_gpu else _CPU_BATCH_BYTES
        if self.is_exact:
            self._most_bytes = math.inf
        self._batches_before_retry, self._n_fitted = _BATCHES_BEFORE_FULL_SIZE, 0

    def is_enough(self, n_rows: int, nbytes: int) -> bool:
        """Whether so many rows of one shape should be cut into batches now."""
        if self._padding:
            return n_rows >= max(self._padding.rows_to_sort, self.current) or nbytes >= _SORTED_BYTES
        return n_rows >= self.current or nbytes >= self._most_bytes

    def cut(self, rows: list[Row]) -> list[list[Row]]:
        """Split rows of one shape into batches of the current size."""
        size, padding = self.current, self._padding
        if padding is None:
            return [rows[start : start + size] for start in range(0, len(rows), size)]
        lengths = [row.length for row in rows]
        most_rows = size * padding.short_rows_factor if size > 1 else 1
        batches = batches_by_cost(lengths, most_rows, size * padding.usual_length)
        return [[rows[position] for position in batch] for batch in batches]

    def lower(self, rows: list[Row]) -> None:
        """Halve the size until these rows, two or more that did not fit in memory, are no longer one batch."""
        self._n_fitted = 0
        while len(self.cut(rows)) == 1:
            self.current //= 2

    def note_fitted(self) -> None:
        """Count a batch that fitted. After enough of them the full size is tried again, as one sample may be to blame.

        On a device that is simply too small, the wait doubles each time, so that few attempts are wasted.
        """
        self._n_fitted += 1
        if self._n_fitted < self._batches_before_retry:
            return
        if self.current < self.full:
            self.current, self._batches_before_retry = self.full, 2 * self._batches_before_retry
        else:
            self._batches_before_retry = _BATCHES_BEFORE_FULL_SIZE
        self._n_fitted = 0


@dataclass
class _Group:
    rows: list[Row] = field(default_factory=list)
    nbytes: int = 0


class Gatherer:
    """Collects rows from many samples, by shape, until they fill batches."""

    def __init__(self, size: BatchSize) -> None:
        self._size = size
        self._groups: dict[Hashable, _Group] = {}

    @property
    def n_waiting(self) -> int:
        return sum(len(group.rows) for group in self._groups.values())

    @property
    def spare_bytes(self) -> int:
        """The bytes of the waiting rows, without the largest group, which the batch size already limits."""
        sizes = [group.nbytes for group in self._groups.values()]
        return sum(sizes) - max(sizes, default=0)

    def add(self, row: Row) -> list[list[Row]]:
        """Add a row, and return the batches that it completes."""
        row.is_taken = row.is_waiting = True
        group = self._groups.get(row.shape) or self._groups.setdefault(row.shape, _Group())
        group.rows.append(row)
        group.nbytes += row.nbytes
        return self._take(row.shape) if self._size.is_enough(len(group.rows), group.nbytes) else []

    def take_oldest(self) -> list[list[Row]]:
        """Return the rows of the shape that has waited longest as batches, even if those are not full."""
        return self._take(next(iter(self._groups)))

    def take_all(self) -> list[list[Row]]:
        return [batch for shape in list(self._groups) for batch in self._take(shape)]

    def _take(self, shape: Hashable) -> list[list[Row]]:
        return self._size.cut(self._groups.pop(shape).rows)


def batches_by_cost(lengths: Sequence[int], most_items: int, most_cost: int) -> Iterator[list[int]]:
    """Group positions into batches, longest first.

    A batch costs its number of items times its longest length. A single item may exceed `most_cost`.
    """
    order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    start = 0
    while start < len(order):
        count = max(1, min(most_items, most_cost // max(1, lengths[order[start]])))
        yield order[start : start + count]
        start += count
