"""A transformers model's image preprocessing, which gives Pillow's results but is faster."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from wdsproc.errors import UsageError

_FILTERS = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_CONVNEXT_STRETCHES_FROM = 384


@dataclass(frozen=True)
class Preprocessing:
    """How a picture is resized, cropped and normalised for a model."""

    size: int | tuple[int, int] | None  # What it resizes to: the short side, or height and width.
    crop: tuple[int, int] | None
    filter: str
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    @classmethod
    def declared_by(cls, processor: Any) -> "Preprocessing":
        """Read a transformers image processor, and prove on a test picture that we read it right."""
        resize: int | tuple[int, int] | None = None
        crop = (processor.crop_size["height"], processor.crop_size["width"]) if processor.do_center_crop else None
        if processor.do_resize:
            short_side = processor.size.get("shortest_edge")
            resize = short_side or (processor.size.get("height"), processor.size.get("width"))
            if short_side and (crop_share := getattr(processor, "crop_pct", None)):
                crop = (short_side, short_side)
                resize = int(short_side / crop_share) if short_side < _CONVNEXT_STRETCHES_FROM else crop
        preprocessing = cls(
            resize,
            crop,
            _FILTERS.get(int(processor.resample), "bicubic"),
            processor.rescale_factor if processor.do_rescale else 1.0,
            tuple(np.broadcast_to(processor.image_mean if processor.do_normalize else 0.0, 3).tolist()),
            tuple(np.broadcast_to(processor.image_std if processor.do_normalize else 1.0, 3).tolist()),
        )
        if not preprocessing._agrees_with(processor):
            raise UsageError(
                f"wdsproc cannot reproduce its preprocessing ({type(processor).__name__}). "
                "It can run in a step of your own"
            )
        return preprocessing

    def with_size(self, size: int | tuple[int, int]) -> "Preprocessing":
        """Return a copy for another size. A pair stretches the picture, and one number gives a square.

        The square is cropped from the picture, unless the model's own preprocessing stretches.
        """
        if isinstance(size, tuple):
            return replace(self, size=size, crop=None)
        if isinstance(self.size, tuple):
            return replace(self, size=(size, size), crop=None)
        return replace(self, size=size, crop=(size, size))

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size or (height, width)
        long_side = int(self.size * max(height, width) / min(height, width))
        return (self.size, long_side) if height <= width else (long_side, self.size)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        return self.crop or self.resized_size(height, width)

    def shrinks_on_host(self, height: int, width: int) -> bool:
        return math.prod(self.resized_size(height, width)) <= height * width

    def shrink(self, frame: np.ndarray) -> np.ndarray:
        """From uint8 (H, W, 3) to uint8 (h, w, 3), within one level of Pillow. It uses one core, without the GIL."""
        size = self.resized_size(*frame.shape[:2])
        if self._is_smooth and frame.strides[1] != frame.shape[2]:
            pixels = self._shrink_turned(frame, size)
        else:
            pixels = self._resample_bytes(_channels_last(frame), size)
        height, width = self.crop or size
        if height > size[0] or width > size[1]:
            pixels = _centre(_centre(pixels, 3, width), 2, height)
        # Even torch's views give up the GIL and must wait for it again, which costs far more than they do.
        resized = pixels.numpy()[0].transpose(1, 2, 0)
        top, left = (resized.shape[0] - height) // 2, (resized.shape[1] - width) // 2
        return np.ascontiguousarray(resized[top : top + height, left : left + width])

    def resize(self, frames: torch.Tensor) -> torch.Tensor:
        """From uint8 (N, H, W, 3) to float32 (N, 3, h, w), on any device."""
        pixels = frames.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        height, width = self.resized_size(*pixels.shape[2:])
        crop_height, crop_width = self.crop or (height, width)
        # Pillow resizes the width first, and rounds to bytes after each pass.
        pixels = _centre(self._resample(pixels, (pixels.shape[2], width)), 3, crop_width)
        return _centre(self._resample(pixels, (height, crop_width)), 2, crop_height)

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        offset, factor = _affine(self, pixels.device)
        return pixels.contiguous().to(torch.float32, copy=True).mul_(factor).add_(offset)

    @property
    def _is_smooth(self) -> bool:
        return self.filter != "nearest-exact"

    def _shrink_turned(self, frame: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
        """Shrink a rotated or mirrored view in its memory order, and turn it afterwards. The values are the same."""
        flipped = tuple(axis for axis in (0, 1) if frame.strides[axis] < 0)
        stored = np.flip(frame, flipped)
        if stored.strides[0] < stored.strides[1]:
            # The upright picture's width has to be resized first, because each pass rounds to bytes.
            narrowed = self._resample_bytes(_channels_last(stored.swapaxes(0, 1)), (size[1], frame.shape[0]))
            pixels = self._resample_bytes(narrowed, (size[1], size[0])).transpose(2, 3)
        else:
            pixels = self._resample_bytes(_channels_last(stored), size)
        small = np.flip(pixels[0].permute(1, 2, 0).numpy(), flipped)
        if small.strides[2] == 1:  # Whole pixels copy three times as quickly as bytes.
            small = np.ascontiguousarray(small.view("V3")).view(np.uint8)
        return _channels_last(small)

    def _resample_bytes(self, pixels: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
        if pixels.shape[2:] == size:
            return pixels
        return functional.interpolate(pixels, size, mode=self.filter, antialias=self._is_smooth)

    def _resample(self, pixels: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
        if pixels.shape[2:] == size:
            return pixels
        resampled = functional.interpolate(pixels, size, mode=self.filter, antialias=self._is_smooth)
        return resampled.add_(0.5).floor_().clamp_(0, 255)

    def _agrees_with(self, processor: Any) -> bool:
        """Compare our result with the processor's own, on a random picture."""
        if isinstance(self.size, tuple) and None in self.size:
            return False
        picture = np.random.default_rng(0).integers(0, 256, (151, 203, 3), np.uint8)
        theirs = processor(images=picture, return_tensors="pt")["pixel_values"]
        ours = self.normalise(self.resize(torch.from_numpy(picture[None])))
        one_level = self.scale / min(self.std)
        return bool(theirs.shape == ours.shape and (theirs - ours).abs().mean() < 0.25 * one_level)


@lru_cache(maxsize=16)
def _affine(preprocessing: Preprocessing, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the offset and factor that normalise pixels. They are cached, as copying them would wait for the GPU."""
    mean, std = (torch.tensor(it, device=device).view(3, 1, 1) for it in (preprocessing.mean, preprocessing.std))
    return -mean / std, preprocessing.scale / std


def _channels_last(frame: np.ndarray) -> torch.Tensor:
    """View a frame as (1, 3, H, W) with its channels last in memory, for which torch has a fast uint8 kernel."""
    batch = np.require(frame, requirements=["C", "W"]).reshape(1, *frame.shape)
    return torch.from_numpy(batch.transpose(0, 3, 1, 2))


def _centre(pixels: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    """Crop an axis to its middle, or pad it with black if it is too short."""
    spare = pixels.shape[axis] - length
    if spare >= 0:
        return pixels.narrow(axis, spare // 2, length)
    before = -(spare // 2)
    return functional.pad(pixels, (0, 0) * (3 - axis) + (before, -spare - before))
