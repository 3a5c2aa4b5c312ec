"""The encoder of the step `vae`. A row is one picture or one whole clip. Nothing is padded, as that changes latents."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from wdsproc.errors import SampleError
from wdsproc.format.samples.pending import PendingFrames
from wdsproc.format.storage import limits
from wdsproc.models.device import compiled, exact_inference
from wdsproc.models.diffusion.framing import Fit
from wdsproc.models.diffusion.vae import Vae
from wdsproc.models.transfer import Device, Download
from wdsproc.steps.batching import Padding, Row
from wdsproc.steps.builtin.vae.pixels import framed
from wdsproc.steps.builtin.vae.step import VaeStep
from wdsproc.steps.encoder import Encoder, Prepared, Result
from wdsproc.steps.noise import noise_source


class _Sample(NamedTuple):
    key: str
    fit: Fit
    n_frames: int
    n_cut_frames: int


class VaeEncoder(Encoder):
    takes_pending = (PendingFrames,)

    def __init__(self, step: VaeStep, vae: Vae, device: Device) -> None:
        super().__init__()
        self._step, self._vae, self._device, self._framing = step, vae, device, step.framing
        self._encode = compiled(vae.encode, step.compile)
        self._n_moments = 2 if step.std or step.latent == "sample" else 1
        self.constants = {"shift": vae.shift, "scale": vae.scale, "pixels_per_latent": vae.stride}
        if vae.family.takes_video:
            self.constants["frames_per_latent"] = vae.frames_per_latent
            # Nothing is padded, since a batch has one shape. This makes `batch_size` count frames and not clips.
            self.padding = Padding(usual_length=1, rows_to_sort=1)

    def prepare_sample(self, values: Sequence[Any]) -> Prepared:
        value, key = values
        frames: list[np.ndarray] = []
        for frame, fit in framed(value, self._framing):  # noqa: B007
            if frames and not self._vae.family.takes_video:
                raise SampleError(f"{self._step.source} has several frames, and this VAE takes single pictures")
            frames.append(frame)
            limits.SEQUENCE_BYTES.check(len(frames) * frame.nbytes, "the clip, which `frames` or `fps` would cut,")
        clip = frames[: self._vae.usable_frames(len(frames))]
        row = Row(clip, len(clip) * clip[0].nbytes, shape=(len(clip), *fit.target), length=len(clip))
        return Prepared([row], _Sample(key, fit, len(clip), len(frames) - len(clip)))

    def collate(self, rows: list[Row]) -> torch.Tensor:
        first = rows[0].input
        buffer = self._device.host_buffer((len(rows), len(first), *first[0].shape), torch.uint8)
        for clip, row in zip(buffer.numpy(), rows, strict=True):
            np.stack(row.input, out=clip)
        return buffer

    @exact_inference()
    def forward(self, batch: torch.Tensor) -> Download:
        """Encode a batch to (N, views, moments, C, ...).

        With `flip`, the mirrored picture is a second view, because its latent is not the mirrored latent.
        """
        clips = self._device.upload(batch)
        views = [clips, clips.flip(3)] if self._step.flip else [clips]
        moments = [torch.stack(self._encode(view)[: self._n_moments], dim=1) for view in views]
        return self._device.download(torch.stack(moments, dim=1).float())

    def collect(self, rows: list[Row], launched: Download) -> Iterator[np.ndarray]:
        """Yield copies, so that a sample that waits for a rare bucket does not keep its whole batch in memory."""
        return (moments.copy() for moments in launched.wait())

    def finish(self, outputs: list[np.ndarray], context: _Sample) -> Result:
        (views,), step, vae = outputs, self._step, self._vae
        shift, scale = vae.per_channel(vae.shift), vae.per_channel(vae.scale)
        noise = noise_source(step.seed, context.key) if step.latent == "sample" else None
        arrays = {}
        for name, moments in zip(("", "flipped"), views, strict=False):
            arrays[name] = (moments[0] - shift) * scale
            if len(moments) == 2:
                std = np.exp(moments[1] / 2) * scale
                if noise is not None:
                    arrays[name] += std * noise.standard_normal(std.shape)
                if step.std:
                    arrays[f"{name}_std".lstrip("_")] = std
        return Result(arrays | {"size": np.array(context.fit.conditioning, np.int64)}, self._counts(context))

    def _counts(self, sample: _Sample) -> dict[str, float]:
        height, width = sample.fit.target
        bucket = f"{width}x{height}x{sample.n_frames}" if self._vae.family.takes_video else f"{width}x{height}"
        counts: dict[str, float] = {bucket: 1}
        if sample.n_cut_frames:
            counts |= {"cut_videos": 1, "cut_frames": sample.n_cut_frames}
        return counts
