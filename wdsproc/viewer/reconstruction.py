"""A picture or video as its VAE got it, beside what its latents decode to."""

from collections.abc import Callable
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

if TYPE_CHECKING:
    from wdsproc.inference.latent_codec import LatentCodec

# A CPU takes up to a minute for each megapixel, so this is all that one report or GIF decodes.
_MOST_PIXELS = 1 << 22


class Reconstructor:
    """It decodes the latents of one `vae` step. `note` is told why, whenever it cannot."""

    def __init__(self, name: str, entry: dict[str, Any], note: Callable[[str], None]) -> None:
        self.field, self._entry, self._note = written_name(entry, f"{name}.npy"), entry, note
        self._pixels_left = _MOST_PIXELS

    def can_decode(self, sample: Sample) -> bool:
        if not Selector.of_field(self.field).positions(sample.fields):
            return False
        if self._pixels_left <= 0:
            self._note(f"decoding {self.field} on the CPU is slow, so it stopped after {_MOST_PIXELS >> 20} megapixels")
            return False
        return self._loaded is not None

    def clips(self, sample: Sample) -> tuple[dict[str, np.ndarray], bool]:
        """uint8 (T, H, W, 3) by label, and whether they are whole. A video ends where the budget of pixels does."""
        assert self._loaded is not None
        step, codec = self._loaded
        stored, constants = Selector.of_field(self.field).read(sample), self._entry["constants"]
        frame_pixels = stored.shape[-2] * stored.shape[-1] * constants["pixels_per_latent"] ** 2
        latents = stored
        if "frames_per_latent" in constants:  # The first latent of a video is one frame, and each later one several.
            n_later = self._pixels_left // frame_pixels // constants["frames_per_latent"]
            latents = stored[:, : 1 + n_later]
        pixels = codec.decode(latents)
        reconstruction = pixels.reshape(-1, *pixels.shape[-3:])
        self._pixels_left -= len(reconstruction) * frame_pixels
        clips = {}
        if (original := _original(step, sample, len(reconstruction))) is not None:
            clips["original"] = original
        clips["from its latents"] = reconstruction
        return clips, latents.shape == stored.shape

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
            self._note(f"there is no reconstruction from {self.field}: {error}")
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
