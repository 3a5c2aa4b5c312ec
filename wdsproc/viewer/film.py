"""A `Film` is a few small frames that stand for a picture, a sequence or a video."""

import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

DEFAULT_FPS = 12
_SHORTEST_DELAY = 2  # In hundredths of a second. Browsers replace a shorter delay with a long one.


@dataclass
class Film:
    field: str
    frames: list[Image.Image]
    fps: float
    note: str = ""  # What it leaves out of the field, such as "48 of 300 frames".

    @classmethod
    def of_pictures(cls, field: str, pictures: Iterable[Image.Image], fps: float, note: str = "") -> "Film":
        """All frames get the size of the first."""
        first, *others = pictures
        return cls(field, [first, *(picture.resize(first.size) for picture in others)], fps, note)

    def save(self, target: Path | io.BytesIO, format: str, **options: int) -> None:
        """The file loops. GIF counts in hundredths of a second, so the delays vary a little to keep the rate."""
        starts = np.round(np.arange(len(self.frames) + 1) * 100 / self.fps).astype(int)
        milliseconds = np.diff(starts).clip(_SHORTEST_DELAY) * 10
        first, *others = self.frames
        duration = milliseconds.tolist() if others else 0
        first.save(target, format, save_all=True, append_images=others, duration=duration, loop=0, **options)


def evenly_spaced(length: int, most: int) -> range:
    """At most so many of a sequence's frame numbers. If only one is wanted, it is the middle one."""
    return range(length // 2 if most == 1 else 0, length, math.ceil(length / most))


def note_on_thinning(shown: range, length: int) -> str:
    """Empty if every frame is shown."""
    if len(shown) == length:
        return ""
    if len(shown) == 1:
        return f"only the middle one of {length:,} frames"
    return f"{len(shown):,} of {length:,} frames, evenly spaced"


def shrunk(pixels: np.ndarray, side: int) -> Image.Image:
    picture = Image.fromarray(pixels)
    picture.thumbnail((side, side))
    return picture
