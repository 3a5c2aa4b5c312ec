"""A picture or video as its VAE got it, beside what its latents decode to."""

from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsproc.errors import UsageError
from wdsproc.format.dataset.info import written_name
from wdsproc.format.samples.pending import PendingFrames, decoded
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.steps.builtin.vae.step import VaeStep
from wdsproc.steps.recorded import recorded_step
from wdsproc.terminal import warn

if TYPE_CHECKING:
    from wdsproc.inference.latent_codec import LatentCodec

# A CPU takes up to a minute for each megapixel, so this is all that one report or GIF decodes.
_MOST_PIXELS = 1 << 22


class Reconstructor:
    def __init__(self, name: str, entry: dict[str, Any]) -> None:
        self.field, self._entry = written_name(entry, f"{name}.npy"), entry
        self._pixels_left = _MOST_PIXELS

    def clips(self, sample: Sample) -> dict[str, np.ndarray]:
        """uint8 (T, H, W, 3) by label. It is empty if there is no reconstruction, and a video may be cut short."""
        stored = Selector.of_field(self.field)
        if self._pixels_left <= 0 or not stored.positions(sample.fields) or self._loaded is None:
            return {}
        step, codec = self._loaded
        latents, constants = stored.read(sample), self._entry["constants"]
        frame_pixels = latents.shape[-2] * latents.shape[-1] * constants["pixels_per_latent"] ** 2
        if "frames_per_latent" in constants:
            n_more = self._pixels_left // frame_pixels // constants["frames_per_latent"]
            latents = latents[:, : 1 + n_more]
        pixels = codec.decode(latents)
        reconstruction = pixels.reshape(-1, *pixels.shape[-3:])
        self._pixels_left -= len(reconstruction) * frame_pixels
        original = _original(step, sample, len(reconstruction))
        return ({} if original is None else {"original": original}) | {"from its latents": reconstruction}

    def source_fields(self, sample: Sample) -> set[str]:
        """The members that `clips` shows as the original."""
        positions = self._loaded[0].selectors[0].positions(sample.fields) if self._loaded else ()
        return {sample.fields[position] for position in positions}

    @cached_property
    def _loaded(self) -> "tuple[VaeStep, LatentCodec] | None":
        from wdsproc.inference.latent_codec import LatentCodec

        try:
            step = recorded_step(self._entry)
            assert isinstance(step, VaeStep)
            return step, LatentCodec(step)
        except (UsageError, OSError) as error:
            warn(f"note: there is no reconstruction from {self.field}: {error}")
            return None


def _original(step: VaeStep, sample: Sample, most_frames: int) -> np.ndarray | None:
    """Resized and cropped as for the VAE. None if the output did not keep it."""
    from wdsproc.steps.builtin.vae.pixels import framed

    source = step.selectors[0]
    if not source.positions(sample.fields):
        return None
    value = source.fetch(sample)
    frames = framed(value if isinstance(value, PendingFrames) else decoded(value), step.framing)
    return np.stack([frame for frame, _ in islice(frames, most_frames)])
