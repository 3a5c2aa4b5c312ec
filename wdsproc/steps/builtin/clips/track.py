"""A sound that is decoded once, from its beginning, while overlapping stretches are taken from it."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.storage import limits

# FFmpeg's names for the usual layouts of one to eight channels, which are those that FLAC assumes.
_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")

Block = tuple[int, np.ndarray]  # The number of its first sample, and float32 (C, N).


class Track:
    """It holds only the blocks of the latest stretch. So no stretch may start before an earlier one did."""

    def __init__(self, first: Block, later: Iterator[Block], rate: int) -> None:
        self.rate, self._later, self._held = rate, later, deque([first])
        self.start = first[0]
        self._end: int = self.start + first[1].shape[1]
        self.n_channels = len(first[1])
        if self.n_channels > len(_LAYOUTS):
            raise SampleError(
                f"the sound has {self.n_channels} channels, and a clip holds at most {len(_LAYOUTS)}. "
                "Mix them with `as: audio, mono: true`"
            )
        self.layout = _LAYOUTS[self.n_channels - 1]

    def reach(self, start: int, stop: int) -> int:
        """Decode this stretch. The result is `stop`, or the sound's end if that comes first."""
        while self._held and self._held[0][0] + self._held[0][1].shape[1] <= start:
            self._held.popleft()
        while self._end < stop and (block := self._next_block()):
            if self._end > start:
                self._held.append(block)
                self._check_size(min(self._end, stop) - start)
        return min(stop, self._end)

    def read(self, start: int, stop: int) -> np.ndarray:
        """(C, stop - start), with silence wherever there is no sound."""
        self.reach(start, stop)
        self._check_size(stop - start)
        samples = np.zeros((self.n_channels, stop - start), np.float32)
        for position, block in self._held:
            first, last = max(start, position), min(stop, position + block.shape[1])
            if first < last:
                samples[:, first - start : last - start] = block[:, first - position : last - position]
        return samples

    def finish(self) -> int:
        """Decode the rest, which shows whether the file is whole, and give the sound's end."""
        while self._next_block():
            pass
        return self._end

    def _next_block(self) -> Block | None:
        if block := next(self._later, None):
            self._end = max(self._end, block[0] + block[1].shape[1])
        return block

    def _check_size(self, n_samples: int) -> None:
        limits.SEQUENCE_BYTES.check(4 * self.n_channels * n_samples, "the decoded sound of one clip")


def in_a_row(blocks: Iterator[np.ndarray], position: int = 0) -> Iterator[Block]:
    for block in blocks:
        yield position, block
        position += block.shape[1]
