"""Batches whose results Accelerate can gather.

`gather_for_metrics` joins the ranks' batches, and after the last step cuts the result off at the number of real
samples. So padding must come after every real sample of that step.
"""

from collections.abc import Iterator

import numpy as np

from wdsproc.loader.epochs.order import Remainder, share_bounds, share_size
from wdsproc.loader.epochs.position import Position
from wdsproc.loader.epochs.sampler import Batches, EpochSampler
from wdsproc.terminal import warn


def warn_of_padded_groups(sampler: EpochSampler, world_size: int) -> None:
    """Warn that metrics will count padding, if the loader does not shuffle and so is likely meant for them."""
    if not sampler.shuffle and sampler.remainder == "pad" and world_size > 1:
        warn(
            "warning: gather_for_metrics cannot leave out the samples that pad each group's last step. For exact "
            "metrics, gather the keys too and count each once, or make this loader without grouping"
        )


class PaddedLast(Batches):
    """Each rank has its own stretch of shards, as without Accelerate, but the padding moves to the last ranks."""

    def _rows(self, position: Position, rank: int) -> Iterator[np.ndarray]:
        world_size, remainder, taken, _ = position.shares
        n_divided = position.n_divided
        n_rows = share_size(n_divided, rank, world_size, remainder)
        n_unpadded = n_divided % world_size or world_size  # The first ranks have no padding.
        for rows in super()._rows(position, rank):
            if remainder == "pad" and rank >= n_unpadded and taken + len(rows) == n_rows:
                # Each padded rank's batch ends in its repeat. Move all the repeats to the end, and divide again.
                last_step = position.advanced(taken - position.shares.taken)
                padded = [np.concatenate(list(last_step.addresses(other))) for other in range(n_unpadded, world_size)]
                step = np.concatenate([batch[:-1] for batch in padded] + [batch[-1:] for batch in padded])
                rows = np.split(step, len(padded))[rank - n_unpadded]
            taken += len(rows)
            yield rows


class InTurn(Batches):
    """The ranks take turns along one order, so that gathered results are in that order.

    The sampler has a single rank, and `batch_size` is that of a step over all ranks.
    """

    def __init__(
        self, sampler: EpochSampler, batch_size: int, drop_last: bool, place: tuple[int, int], fill: bool = False
    ) -> None:
        """With `fill`, the last batches are padded to the full size."""
        self._rank, self._world_size = place
        self._remainder: Remainder = sampler.remainder
        self._fill = fill and self._world_size > 1
        super().__init__(sampler, batch_size * self._world_size, drop_last)

    def _count(self, position: Position, rank: int) -> int:
        n_full, n_spare = divmod(position.order.n_samples(rank, position.shares, position.earlier), self.batch_size)
        has_short = not self.drop_last and share_size(n_spare, self._rank, self._world_size, self._remainder) > 0
        return n_full + int(has_short)

    def _rows(self, position: Position, rank: int) -> Iterator[np.ndarray]:
        for step in super()._rows(position, rank):
            start, stop = share_bounds(len(step), self._rank, self._world_size, self._remainder)
            if self._remainder == "pad":
                size = -(-(self.batch_size if self._fill else len(step)) // self._world_size)
                yield step[np.arange(self._rank * size, (self._rank + 1) * size) % len(step)]
            elif start < stop:
                yield step[start:stop]
