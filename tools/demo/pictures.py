"""Drawn pictures of mixed sizes and proportions, each with a caption."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from demo.scene import SOLIDS, draw
from demo.sequences import NAMES, RANGES
from wdsproc.convert.writer import ShardLimits, describe_written, new_dataset
from wdsproc.errors import require_extra
from wdsproc.format.dataset.info import read_info
from wdsproc.format.samples.sample import Sample

N_PICTURES = 256
_FLOOR_HUES = {"red": 0.0, "brown": 0.1, "green": 0.33, "teal": 0.5, "blue": 0.64, "purple": 0.8}
_PROPORTIONS = [1, 1, 4 / 3, 3 / 4, 3 / 2, 2 / 3, 16 / 9, 9 / 16]  # Width over height.


def draw_picture(random: np.random.Generator) -> tuple[Image.Image, str]:
    solid, colour = random.choice(list(SOLIDS)), random.choice(list(_FLOOR_HUES))
    factors = random.uniform(*np.transpose(RANGES))
    factors[NAMES.index("floor_hue")] = _FLOOR_HUES[colour]
    long_side, proportion = int(random.integers(80, 321)), random.choice(_PROPORTIONS)
    size = round(long_side * min(1, proportion)), round(long_side / max(1, proportion))
    return ImageOps.fit(draw(solid, factors, long_side), size), f"a {solid} on a {colour} floor"


def write_demo(shards: Path, n_pictures: int = N_PICTURES) -> None:
    packed, pipeline = shards / "raw/pictures", shards / "raw/tiny-sdxl"
    if read_info(packed).get("complete") and (pipeline / "model_index.json").exists():
        return
    require_extra("diffusion", "diffusers")
    from demo.tiny_sdxl import save_tiny_sdxl  # With torch and diffusers, which the other demos do not wait for.

    random = np.random.default_rng(0)
    drawn = [draw_picture(random) for _ in range(n_pictures)]
    if not read_info(packed).get("complete"):
        with new_dataset(packed, ShardLimits(max_samples=128)) as writer:
            for number, (picture, caption) in enumerate(drawn):
                picture.save(jpeg := io.BytesIO(), "JPEG", quality=90)
                writer.add(Sample.from_bytes(f"{number:06d}", {"jpg": jpeg.getvalue(), "txt": caption.encode()}))
            print(describe_written(packed, writer.finish({"description": "Drawings made by wdsproc's demo."})))
    error = save_tiny_sdxl([picture for picture, _ in drawn], pipeline)
    print(f"{pipeline}: its VAE was trained on the drawings, and explains {1 - error:.0%} of their variance")
