"""Moving pictures."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_gif(path: Path, frames: np.ndarray, fps: float) -> None:
    """From uint8 (T, H, W, 3), looping. GIF counts in hundredths of a second, so the delays vary to keep the rate."""
    first, *others = map(Image.fromarray, frames)
    delays = np.diff(np.round(np.arange(len(frames) + 1) * 100 / fps).astype(int)) * 10
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, "GIF", save_all=True, append_images=others, duration=delays.tolist() if others else 0, loop=0)
