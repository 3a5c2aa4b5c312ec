"""From uint8 RGB pixels to a picture file. The same pixels give the same bytes, and other threads run meanwhile."""

import io
import tempfile
from typing import NamedTuple

import numpy as np

from wdsproc.errors import SampleError


class Format(NamedTuple):
    name: str  # As Pillow has it.
    longest_side: int


# By extension.
FORMATS = {"jpg": Format("JPEG", 65_500), "png": Format("PNG", 2**31 - 1), "webp": Format("WEBP", 16_383)}


def check_sides(extension: str, height: int, width: int) -> None:
    if max(height, width) > (longest := FORMATS[extension].longest_side):
        raise SampleError(
            f"the result would be {width} x {height}, and a .{extension} file holds at most {longest:,} pixels a side. "
            "Use a smaller `size`, or `format: png`"
        )


def encode_picture(pixels: np.ndarray, extension: str, quality: int, profile: bytes = b"") -> bytes:
    """The file has no metadata but the colour profile. PNG ignores the quality."""
    from PIL import Image

    check_sides(extension, pixels.shape[0], pixels.shape[1])
    # Pillow's JPEG encoder lets other threads run only if it has a real file. simplejpeg's uses a less exact DCT.
    with tempfile.TemporaryFile() if extension == "jpg" else io.BytesIO() as file:
        Image.fromarray(pixels).save(file, FORMATS[extension].name, quality=quality, icc_profile=profile)
        file.seek(0)
        return file.read()
