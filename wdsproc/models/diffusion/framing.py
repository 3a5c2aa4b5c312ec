"""To which size a picture is resized, and how it is then cropped. Sizes are (height, width).

Buckets follow the rules of kohya-ss/sd-scripts, so that a picture lands in the bucket that its users expect.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from wdsproc.errors import SampleError

Size = tuple[int, int]


class Fit(NamedTuple):
    """How one picture is resized and then cropped."""

    original: Size
    resized: Size
    target: Size  # The size of the crop, which is taken from the middle of the resized picture.

    @property
    def conditioning(self) -> tuple[int, ...]:
        """SDXL's six numbers: the original size, the crop's top and left in resized pixels, and the target size."""
        top, left = ((resized - target) // 2 for resized, target in zip(self.resized, self.target, strict=True))
        return (*self.original, top, left, *self.target)


@dataclass(frozen=True)
class OneSize:
    """Every picture is resized to cover one size and is cropped to it.

    Without `upscale`, a small one is only cropped.
    """

    size: Size
    step: int
    upscale: bool

    def fit(self, height: int, width: int) -> Fit:
        if self.upscale or (height >= self.size[0] and width >= self.size[1]):
            return _covering((height, width), self.size)
        target = _cropped(height, self.size[0], self.step), _cropped(width, self.size[1], self.step)
        return _checked(Fit((height, width), (height, width), target), self.step)


@dataclass(frozen=True)
class Buckets:
    """Every picture goes to the bucket whose aspect ratio is nearest to its own."""

    side: int  # No bucket has a larger area than a square of this side.
    step: int
    min_side: int
    max_side: int

    @cached_property
    def sizes(self) -> list[Size]:
        """All buckets, sorted by width and then height. Of two that fit equally well, the first wins."""
        square = _floored(self.side, self.step)
        sizes = {(square, square)}
        for width in range(self.min_side, self.max_side + 1, self.step):
            height = min(self.max_side, _floored(self.side**2 // width, self.step))
            if height >= self.min_side:
                sizes |= {(height, width), (width, height)}
        return sorted(sizes, key=lambda size: (size[1], size[0]))

    def fit(self, height: int, width: int) -> Fit:
        original = height, width
        if original in self.sizes:
            return Fit(original, original, original)
        return _covering(original, min(self.sizes, key=lambda size: abs(size[1] / size[0] - width / height)))


@dataclass(frozen=True)
class BucketsWithoutUpscaling:
    """Each picture keeps its size, or is shrunk to the largest area, and is cropped to multiples of `step`."""

    side: int
    step: int

    def fit(self, height: int, width: int) -> Fit:
        resized = self._shrunk(width / height) if height * width > self.side**2 else (height, width)
        target = _floored(resized[0], self.step), _floored(resized[1], self.step)
        return _checked(Fit((height, width), resized, target), self.step)

    def _shrunk(self, ratio: float) -> Size:
        """Make either the width or the height a multiple of `step`, whichever keeps the aspect ratio better."""
        exact_width = math.sqrt(self.side**2 * ratio)
        width, height = self._on_step(exact_width), self._on_step(self.side**2 / exact_width)
        height_for_width, width_for_height = self._on_step(width / ratio), self._on_step(height * ratio)
        if not (height and height_for_width):
            return height_for_width, width  # The picture is too narrow for any bucket.
        if abs(width / height_for_width - ratio) < abs(width_for_height / height - ratio):
            return _rounded(width / ratio), width
        return height, _rounded(height * ratio)

    def _on_step(self, length: float) -> int:
        return _floored(_rounded(length), self.step)


Framing = OneSize | Buckets | BucketsWithoutUpscaling


def _covering(original: Size, target: Size) -> Fit:
    """Scale a picture, keeping its aspect ratio, until it just covers the target."""
    scale = max(target[0] / original[0], target[1] / original[1])
    return Fit(original, (_rounded(original[0] * scale), _rounded(original[1] * scale)), target)


def _checked(fit: Fit, step: int) -> Fit:
    if not all(fit.target):
        height, width = fit.original
        raise SampleError(
            f"the picture of {width} x {height} would have a side under `bucket_step: {step}` "
            "once it fits the area, and `upscale: false` does not enlarge it"
        )
    return fit


def _cropped(length: int, most: int, step: int) -> int:
    return most if length >= most else _floored(length, step)


def _floored(length: int, step: int) -> int:
    return length - length % step


def _rounded(length: float) -> int:
    """Round to the nearest integer. Halves go up, whereas Python's `round` would go to the even number."""
    return int(length + 0.5)
