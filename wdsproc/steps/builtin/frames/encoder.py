"""The encoder of the step `frames`. A row is one frame, whether of a picture, a sequence or a video."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from wdsproc.format.samples.pending import PendingFrames
from wdsproc.format.storage import limits
from wdsproc.models.device import compiled, exact_inference
from wdsproc.models.transfer import Device, Download
from wdsproc.steps.batching import Row
from wdsproc.steps.encoder import Encoder, Prepared, Result
from wdsproc.steps.pictures import frames_of
from wdsproc.steps.vectors import unit_length


class Preprocessor(Protocol):
    """Resizes and normalises frames. Large ones shrink on the host and small ones on the device, to copy few bytes."""

    def resized_size(self, height: int, width: int) -> tuple[int, int]: ...
    def output_size(self, height: int, width: int) -> tuple[int, int]: ...
    def shrinks_on_host(self, height: int, width: int) -> bool: ...

    def shrink(self, frame: np.ndarray) -> np.ndarray:
        """On the host, from uint8 (H, W, 3) to uint8 (h, w, 3)."""

    def resize(self, frames: torch.Tensor) -> torch.Tensor:
        """On the device, from uint8 (N, H, W, 3) to (N, 3, h, w), still from 0 to 255."""

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """From (N, 3, h, w), from 0 to 255, to the model's float32 input."""


class _Frame(NamedTuple):
    pixels: np.ndarray
    is_shrunk: bool


class _Run(NamedTuple):
    """Consecutive frames of one shape in a batch's buffer."""

    start: int
    end: int
    shape: tuple[int, ...]
    is_shrunk: bool


class FramesEncoder(Encoder):
    takes_pending = (PendingFrames,)

    def __init__(
        self,
        model: Callable[[torch.Tensor, bool], torch.Tensor],
        preprocessor: Preprocessor,
        device: Device,
        *,
        patches: bool,
        pools: bool,
        normalizes: bool,
        compile: bool,
    ) -> None:
        super().__init__()
        self._model, self._preprocessor, self._device = compiled(model, compile), preprocessor, device
        self._patches, self._pools, self._normalizes = patches, pools, normalizes

    def prepare_sample(self, values: Sequence[Any]) -> Prepared:
        frames, is_picture = frames_of(values[0], self._preprocessor.resized_size)
        return Prepared(self._rows(frames), is_picture)

    def collate(self, rows: list[Row]) -> tuple[torch.Tensor, list[_Run]]:
        """Pack all frames into one buffer, even if those that have yet to be resized differ in size."""
        buffer = self._device.host_buffer((sum(row.nbytes for row in rows),), torch.uint8)
        runs, start = [], 0
        frames: Iterable[_Frame] = (row.input for row in rows)
        for (shape, is_shrunk), alike in groupby(frames, lambda frame: (frame.pixels.shape, frame.is_shrunk)):
            arrays = [frame.pixels for frame in alike]
            end = start + len(arrays) * arrays[0].nbytes
            np.concatenate(arrays, out=buffer.numpy()[start:end].reshape(-1, *shape[1:]))
            runs.append(_Run(start, end, shape, is_shrunk))
            start = end
        return buffer, runs

    @exact_inference()
    def forward(self, batch: tuple[torch.Tensor, list[_Run]]) -> Download:
        buffer, runs = batch
        uploaded, inputs = self._device.upload(buffer), []
        for run in runs:
            frames = uploaded[run.start : run.end].view(-1, *run.shape)
            resized = frames.permute(0, 3, 1, 2) if run.is_shrunk else self._preprocessor.resize(frames)
            inputs.append(self._preprocessor.normalise(resized))
        return self._device.download(self._model(inputs[0] if len(inputs) == 1 else torch.cat(inputs), self._patches))

    def collect(self, rows: list[Row], launched: Download) -> np.ndarray:
        return launched.wait()

    def finish(self, outputs: list[np.ndarray], context: bool) -> Result:
        is_picture = context
        features = outputs[0] if is_picture else np.stack(outputs)
        if self._pools and not is_picture:
            features = features.mean(axis=0, dtype=np.float64)
        return Result({"": unit_length(features) if self._normalizes else features})

    def _rows(self, frames: Iterable[np.ndarray]) -> Iterator[Row]:
        """Yield a row for each frame, with only one at full size at a time. A sample's frames all have one size."""
        preprocessor, output_size, shrinks = self._preprocessor, None, False
        for frame in frames:
            if output_size is None:
                size = frame.shape[0], frame.shape[1]
                height, width = preprocessor.resized_size(*size)
                limits.IMAGE_PIXELS.check(height * width, f"the image, once resized to {width} x {height},")
                output_size, shrinks = preprocessor.output_size(*size), preprocessor.shrinks_on_host(*size)
            pixels = preprocessor.shrink(frame) if shrinks else frame
            yield Row(_Frame(pixels, shrinks), pixels.nbytes, output_size)
