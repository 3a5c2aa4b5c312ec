"""Cut a stream of sound into the windows that a model takes, so that a long file is never whole in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(slots=True)
class Carry:
    """Where a model may leave its state after one window of a sound, for the next."""

    state: Any = None


@dataclass(frozen=True, slots=True)
class Window:
    samples: np.ndarray
    kept: slice  # Of the frames that the model gives for it. The others are only context.
    before: Carry | None  # None in a sound's first window.
    after: Carry | None  # None in its last.

    @property
    def is_whole_sound(self) -> bool:
        return self.before is None and self.after is None


@dataclass(frozen=True)
class Windowing:
    """Windows begin on frame boundaries, so their kept frames lie exactly where those of one pass would."""

    hop: int  # Samples from one frame to the next.
    n_frames: int  # In a full window, with its context.
    frames_before: int = 0
    frames_after: int = 0

    def cut(self, blocks: Iterable[np.ndarray]) -> Iterator[Window]:
        """A sound that fits into one window is that window, even if it is empty. Only the last may be short."""
        size, last_kept = self.n_frames * self.hop, self.n_frames - self.frames_after
        stride = (last_kept - self.frames_before) * self.hop
        waiting, n_waiting = [np.empty(0, np.float32)], 0
        first_kept, before = 0, None
        for block in blocks:
            waiting.append(block)
            n_waiting += len(block)
            if n_waiting <= size:
                continue
            samples = np.concatenate(waiting)
            while len(samples) > size:
                after = Carry()
                yield Window(samples[:size], slice(first_kept, last_kept), before, after)
                samples, first_kept, before = samples[stride:], self.frames_before, after
            waiting, n_waiting = [samples], len(samples)
        yield Window(np.concatenate(waiting), slice(first_kept, None), before, None)
