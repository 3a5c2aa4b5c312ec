"""Steps that cost next to nothing, so that only the work around them is timed."""

import atexit
import re
from pathlib import Path

import numpy as np

JOBS = {"small_array": "latents.npy", "corner_pixels": "frame_*.jpg", "caption_length": "txt", "corner_pixel": "jpg"}


def small_array(batch):
    return [latents[0] * 2 for latents in batch]


def corner_pixels(batch):
    return [frames[:, 0, 0] for frames in batch]


def caption_length(batch):
    return [np.array([len(caption)]) for caption in batch]


def corner_pixel(batch):
    return [pixels[0, 0] for pixels in batch]


class WithPeakMemory:
    def __init__(self, device, path):
        atexit.register(lambda: Path(path).write_text(str(peak_megabytes())))

    def __call__(self, batch):
        return small_array(batch)


def peak_megabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def recipe(job: str, shards, output) -> dict:
    return {"input": shards, "output": output, "steps": {"new": {"use": f"{__file__}:{job}", "from": JOBS[job]}}}
