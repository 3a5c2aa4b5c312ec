"""Step `frames`: an image or a sequence of frames to embeddings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format import limits
from wdsproc.format.pixels import concatenate
from wdsproc.steps.base import Count, Encoder, Outcome, Result, describe_value
from wdsproc.steps.pretrained import PretrainedStep


class FramesStep(PretrainedStep):
    size: Count | tuple[Count, Count] | None = None
    stride: Count = 1
    features: Literal["global", "patches"] = "global"
    pool: Literal["none", "mean"] = "none"

    def default_batch_size(self, device: str) -> int:
        return 8 if device == "cpu" else 256

    def samples_per_call(self, batch_size: int) -> int:
        return max(batch_size, 32)

    def load(self, device: str) -> Encoder:
        return _FramesEncoder(self, device)


class _FramesEncoder(Encoder):
    """`batch_size` counts frames, whichever samples they belong to."""

    def __init__(self, step: FramesStep, device: str) -> None:
        from wdsproc.models.vision import VisionModel

        super().__init__()
        self._step, self._device = step, device
        self._model = VisionModel(step.model, step.revision, device, str(step.precision))
        declared = self._model.preprocessing
        self._preprocessing = declared if step.size is None else declared.with_size(step.size)

    def __call__(self, columns: Sequence[list[Any]], batch_size: int) -> list[Outcome]:
        outcomes: list[Outcome] = [None] * len(columns[0])
        by_output_size: defaultdict[tuple[int, int], dict[int, np.ndarray]] = defaultdict(dict)
        for place, value in enumerate(columns[0]):
            try:
                clip = self._clip(value)
                by_output_size[self._preprocessing.output_size(*clip.shape[1:3])][place] = clip
            except SampleError as error:
                outcomes[place] = error
        for clips in by_output_size.values():
            for place, rows in zip(clips, self._embed(list(clips.values()), batch_size), strict=True):
                if self._step.pool == "mean" or columns[0][place].ndim == 3:
                    rows = rows.mean(axis=0, dtype=np.float64)
                outcomes[place] = Result({"": rows})
        return outcomes

    def _clip(self, value: Any) -> np.ndarray:
        is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (3, 4)
        if not (is_pixels and value.shape[-1] == 3 and value.size):
            raise SampleError(
                f"{self._step.sources[0]} is {describe_value(value)}, not images or a uint8 array (T, H, W, 3)"
            )
        height, width = self._preprocessing.resized_size(*value.shape[-3:-1])
        limits.IMAGE_PIXELS.check(height * width, f"the image, once resized to {width} x {height},")
        clip: np.ndarray = value[None] if value.ndim == 3 else value[:: self._step.stride]
        return clip

    def _embed(self, clips: list[np.ndarray], batch_size: int) -> list[np.ndarray]:
        import torch

        from wdsproc.models.device import to_device, to_numpy

        features = []
        for pieces in _batches(clips, batch_size):
            alike = (concatenate(list(run)) for _, run in groupby(pieces, lambda piece: piece.shape[1:]))
            pixels = [self._preprocessing(to_device(frames, self._device)) for frames in alike]
            batch = pixels[0] if len(pixels) == 1 else torch.cat(pixels)
            features.append(self._model(batch, patches=self._step.features == "patches"))
        # One copy to the host for the whole call, so the device never waits between batches.
        return np.split(to_numpy(torch.cat(features)), np.cumsum([len(clip) for clip in clips])[:-1])


def _batches(clips: list[np.ndarray], batch_size: int) -> Iterator[list[np.ndarray]]:
    """The frames in order, as pieces of clips that add up to `batch_size`."""
    pieces, room = [], batch_size
    for rest in clips:
        while len(rest):
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(pieces[-1])
            if not room:
                yield pieces
                pieces, room = [], batch_size
    if pieces:
        yield pieces
