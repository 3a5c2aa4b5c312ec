"""What the steps that read pictures accept."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples.options import Size
from wdsproc.format.samples.pending import PendingFrames
from wdsproc.steps.base import describe_value


def frames_of(value: Any, needed: Callable[[int, int], Size]) -> tuple[Iterable[np.ndarray], bool]:
    """Return a field's uint8 frames, and whether it is one picture. `needed` gives a frame's size after resizing."""
    if isinstance(value, PendingFrames):
        return value.frames(needed), value.is_one_picture
    is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (3, 4)
    if not (is_pixels and value.shape[-1] == 3 and value.size):
        raise SampleError(f"it is {describe_value(value)}, not images, a video or a uint8 array (T, H, W, 3)")
    return value.reshape(-1, *value.shape[-3:]), value.ndim == 3
