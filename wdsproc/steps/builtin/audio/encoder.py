"""The step `audio` at work. A row is one window, which for most samples is the whole sound."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from wdsproc.errors import SampleError
from wdsproc.format.samples.audio import PendingAudio, resampled
from wdsproc.models.audio.base import AudioModel
from wdsproc.models.audio.codecs import Codec
from wdsproc.models.audio.windows import Window
from wdsproc.models.device import exact_inference
from wdsproc.models.transfer import Device, Download
from wdsproc.steps.base import describe_value
from wdsproc.steps.batching import Padding, Row
from wdsproc.steps.builtin.audio.step import AudioStep
from wdsproc.steps.encoder import Encoder, Prepared, Result

_USUAL_SECONDS = 10  # `batch_size` counts windows of this length.


class AudioEncoder(Encoder):
    takes_pending = (PendingAudio,)

    def __init__(self, step: AudioStep, model: AudioModel, device: Device) -> None:
        super().__init__()
        self._step, self._model, self._device, self._pools = step, model, device, step.pool == "mean"
        self._dtype = torch.int16 if isinstance(model, Codec) else torch.float32
        frame_rate = model.sample_rate / model.windowing.hop
        self.constants = {"sample_rate": model.sample_rate, "frame_rate": frame_rate, "resampler": "soxr HQ"}
        if isinstance(model, Codec):
            self.constants["codebook_size"] = model.codebook_size
        if not model.has_fixed_cost:
            # The sort is stable and puts long rows first, so the windows of one sound keep their order.
            rows_to_sort = 256 if device.is_gpu else 8
            self.padding = Padding(_USUAL_SECONDS * model.sample_rate, rows_to_sort, short_rows_factor=4)

    def prepare_sample(self, values: Sequence[Any]) -> Prepared:
        frame_counts: list[int] = []  # It grows as the windows are decoded.
        return Prepared(self._rows(self._blocks(values[0]), frame_counts), frame_counts)

    def collate(self, rows: list[Row]) -> tuple[torch.Tensor, list[Window]]:
        """The windows lie end to end. Whatever padding a model needs is added on the device."""
        windows = [row.input for row in rows]
        buffer = self._device.host_buffer((sum(row.length for row in rows),), torch.float32)
        np.concatenate([window.samples for window in windows], out=buffer.numpy())
        return buffer, windows

    @exact_inference()
    def forward(self, batch: tuple[torch.Tensor, list[Window]]) -> Download:
        buffer, windows = batch
        sounds = self._device.upload(buffer).split([len(window.samples) for window in windows])
        encoded = zip(self._model.encode(sounds, windows), windows, strict=True)
        kept = [frames[window.kept].to(self._dtype) for frames, window in encoded]
        if self._pools:
            kept = [frames.mean(dim=0, keepdim=True) for frames in kept]
        return self._device.download(torch.cat(kept))

    def collect(self, rows: list[Row], launched: Download) -> Iterator[np.ndarray]:
        """Each is a copy, because a sample that waits for its turn must not keep its whole batch in memory."""
        ends = np.cumsum([1 if self._pools else row.input.kept.stop - row.input.kept.start for row in rows])
        return (frames.copy() for frames in np.split(launched.wait(), ends[:-1]))

    def finish(self, outputs: list[np.ndarray], context: list[int]) -> Result:
        frames, frame_counts = np.concatenate(outputs), context
        counts: dict[str, float] = {"frames": sum(frame_counts)}
        if len(outputs) > 1:
            counts["sounds_in_windows"] = 1
        return Result({"": np.average(frames, axis=0, weights=frame_counts) if self._pools else frames}, counts)

    def _blocks(self, value: Any) -> Iterable[np.ndarray]:
        """The sound at the model's rate."""
        source, rate, array_rate = self._step.source, self._model.sample_rate, self._step.array_rate
        if isinstance(value, PendingAudio):
            return value.blocks(rate)
        if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f"):
            raise SampleError(
                f"{source} is {describe_value(value)}, and the step needs one file with sound, "
                "or a float array (N,) from -1 to 1"
            )
        if array_rate is None:
            raise SampleError(f"{source} is an array, which has no sample rate. Give the step its `array_rate`")
        seconds = (value[None, at : at + array_rate].astype(np.float32) for at in range(0, len(value), array_rate))
        return (block[0] for block in resampled(seconds, array_rate, rate))

    def _rows(self, blocks: Iterable[np.ndarray], frame_counts: list[int]) -> Iterator[Row]:
        model, source = self._model, self._step.source
        for window in model.windowing.cut(blocks):
            if len(window.samples) < model.fewest_samples:
                raise SampleError(
                    f"{source} has {len(window.samples)} samples at {model.sample_rate} Hz, "
                    f"and the model needs at least {model.fewest_samples}"
                )
            if not np.isfinite(window.samples).all():  # A codec would turn them into codes that look valid.
                raise SampleError(f"{source} holds NaN or infinity")
            start, stop, _ = window.kept.indices(model.count_frames(len(window.samples)))
            frame_counts.append(stop - start)
            samples = model.prepare(window.samples)
            output_bytes = 0 if self._pools else (stop - start) * model.width * self._dtype.itemsize
            ready = replace(window, samples=samples, kept=slice(start, stop))
            yield Row(ready, max(samples.nbytes, output_bytes), length=len(samples))
