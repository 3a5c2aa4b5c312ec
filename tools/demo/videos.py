"""Drawn demonstrations in XIRL's layout: a disc or a stick pushes a block into a green zone."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from wdsproc.convert.pack_videos import pack_videos
from wdsproc.convert.writer import ShardLimits
from wdsproc.format.dataset.info import read_info

N_PER_CLASS, _SIDE = 4, 128


def draw_video(agent: str, random: np.random.Generator) -> list[Image.Image]:
    start, block = random.uniform((0.15, 0.85), (0.85, 0.9)), random.uniform((0.35, 0.6), (0.65, 0.68))
    end, behind = random.uniform((0.45, 0.13), (0.55, 0.17)), np.array([0, 0.15])
    frames = []
    for time in np.linspace(0, 1, random.integers(10, 17)):
        block_at = block + (end - block) * max(0, time - 0.3) / 0.7
        x, y = 2 * _SIDE * (start + (block_at + behind - start) * min(1, time / 0.3))
        image = Image.new("RGB", (2 * _SIDE, 2 * _SIDE), (236, 236, 230))
        canvas = ImageDraw.Draw(image)
        canvas.rectangle((0, 0, 2 * _SIDE, 0.56 * _SIDE), (150, 205, 150))
        canvas.regular_polygon((*2 * _SIDE * block_at, 26), 4, fill=(205, 70, 60))
        if agent == "disc":
            canvas.circle((x, y), 19, (70, 90, 130))
        else:
            canvas.rounded_rectangle((x - 44, y - 19, x + 44, y - 4), 6, (70, 90, 130))
        frames.append(image.reduce(2))
    return frames


def write_demo(shards: Path, n_per_class: int = N_PER_CLASS) -> None:
    files, packed, random = shards / "raw/demo-files", shards / "raw/demos", np.random.default_rng(0)
    if read_info(packed).get("complete"):
        return
    for agent in ("disc", "stick"):
        for number in range(n_per_class):
            (folder := files / agent / str(number)).mkdir(parents=True, exist_ok=True)
            for time, frame in enumerate(draw_video(agent, random)):
                frame.save(folder / f"{time}.png")
    for report in pack_videos([files], packed, ShardLimits(max_samples=4)):
        print(report)
