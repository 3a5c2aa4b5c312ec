"""From stored pixels to what a viewer shows: upright, and over a background."""

import re
import struct
from typing import NamedTuple

import numpy as np

from wdsproc.format.samples.options import Size

ORIENTATION_TAG = 274
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_ENTRY_BYTES, _LONG = 12, 4


class Turn(NamedTuple):
    """How to rotate or mirror a stored picture to make it upright. The transposition comes before the flips."""

    transposes: bool = False
    flips_x: bool = False
    flips_y: bool = False

    @classmethod
    def of_exif(cls, orientation: object) -> "Turn":
        return _BY_EXIF.get(orientation, NO_TURN)

    @classmethod
    def of_display_matrix(cls, matrix: bytes) -> "Turn":
        """Return the turn that is nearest to FFmpeg's matrix, which takes (x, y) to (ax + cy, bx + dy)."""
        a, b, _, c, d = struct.unpack_from("=5i", matrix)
        return cls(False, a < 0, d < 0) if abs(a) >= abs(b) else cls(True, c < 0, b < 0)

    @property
    def inverse(self) -> "Turn":
        return Turn(True, self.flips_y, self.flips_x) if self.transposes else self

    def size(self, height: int, width: int) -> Size:
        return (width, height) if self.transposes else (height, width)

    def view(self, pixels: np.ndarray) -> np.ndarray:
        """Return a turned view of an (H, W) or (H, W, C) array, without copying it."""
        turned = pixels.swapaxes(0, 1) if self.transposes else pixels
        return turned[:: -1 if self.flips_y else 1, :: -1 if self.flips_x else 1]


NO_TURN = Turn()
_BY_EXIF: dict[object, Turn] = {
    2: Turn(flips_x=True),
    3: Turn(flips_x=True, flips_y=True),
    4: Turn(flips_y=True),
    5: Turn(transposes=True),
    6: Turn(transposes=True, flips_x=True),
    7: Turn(transposes=True, flips_x=True, flips_y=True),
    8: Turn(transposes=True, flips_y=True),
}


def exif_orientation(exif: bytes) -> int | None:
    """Read the orientation tag, or return None. Pillow's reader would take longer than decoding a small picture."""
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(directory + 2, directory + 2 + count * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind = struct.unpack_from(f"{order}HH", exif, entry)
            if tag == ORIENTATION_TAG:
                return int(struct.unpack_from(order + ("I" if kind == _LONG else "H"), exif, entry + 8)[0])
    except struct.error:
        pass
    return None


def xmp_orientation(xmp: bytes) -> int | None:
    return int(found[1]) if (found := _XMP_ORIENTATION.search(xmp)) else None


def over_background(rgba: np.ndarray, background: str) -> np.ndarray:
    """Lay uint8 (H, W, 4) over a plain colour, which gives (H, W, 3)."""
    from PIL import Image

    picture = Image.fromarray(rgba)
    flat = Image.new("RGB", picture.size, background)
    flat.paste(picture, mask=picture)
    return np.asarray(flat)


def copy_pixels(source: np.ndarray, target: np.ndarray) -> None:
    """Copy between uint8 (H, W, 3) arrays. From a turned view, whole pixels copy three times as quickly as bytes."""
    if source.strides[2] == target.strides[2] == 1 and source.strides[1] != 3:
        source, target = source.view("V3"), target.view("V3")
    target[...] = source
