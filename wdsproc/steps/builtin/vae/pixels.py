"""A sample's frames, resized and cropped as the VAE gets them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsproc.format.samples.images import PendingPixels
from wdsproc.format.storage import limits
from wdsproc.models.diffusion.framing import Fit, Framing
from wdsproc.models.preprocess import Preprocessing
from wdsproc.steps.pictures import frames_of


def framed(value: Any, framing: Framing) -> Iterator[tuple[np.ndarray, Fit]]:
    """Yield each frame with its fit, which is the same for all. Only one frame at a time is held at full size."""
    frames, _ = frames_of(value, lambda height, width: framing.fit(height, width).resized)
    fit = None
    for frame in frames:
        if fit is None:
            # With `fast: true` the frame is already smaller than the picture, whose header has the true size.
            fit = framing.fit(*(value.shape[-3:-1] if isinstance(value, PendingPixels) else frame.shape[:2]))
            height, width = fit.resized
            limits.IMAGE_PIXELS.check(height * width, f"the image, once resized to {width} x {height},")
        yield Preprocessing(fit.resized, fit.target, "lanczos").shrink(frame), fit
