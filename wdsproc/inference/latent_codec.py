"""`LatentCodec` decodes a dataset's VAE latents back to pictures."""

import numpy as np
import torch

from wdsproc.errors import UsageError
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.storage.addresses import Address, Addresses
from wdsproc.models.device import exact_inference, to_numpy
from wdsproc.steps.builtin.vae.step import VaeStep
from wdsproc.steps.contents import PICTURE_LATENTS, step_named
from wdsproc.steps.recorded import recorded_step


class LatentCodec:
    """Decodes the latents that a dataset's step `vae` stored."""

    def __init__(self, step: VaeStep, device: str = "cpu") -> None:
        self._vae = step.load_vae(device)

    @classmethod
    def from_dataset(
        cls, shards: Addresses, step: str = "vae", model: Address | None = None, device: str = "cpu"
    ) -> "LatentCodec":
        """Load the VAE and the scaling that the step of this name used. Give `model` if the VAE's folder has moved."""
        entry = step_named(open_dataset(shards).info, step, PICTURE_LATENTS)
        found = recorded_step(entry, device, model)
        assert isinstance(found, VaeStep)
        return cls(found, device)

    def decode(self, latents: np.ndarray | torch.Tensor) -> np.ndarray:
        """Decode latents (C, h, w) to a uint8 picture (H, W, 3), or (C, t, h, w) to a video (T, H, W, 3).

        A batch of latents gives a batch.
        """
        vae = self._vae
        array = (to_numpy(latents) if isinstance(latents, torch.Tensor) else np.asarray(latents)).astype(np.float32)
        n_axes, axes = (4, "t, h, w") if vae.family.takes_video else (3, "h, w")
        if array.ndim not in (n_axes, n_axes + 1) or array.shape[-n_axes] != vae.n_channels or not array.size:
            raise UsageError(f"decode takes latents ({vae.n_channels}, {axes}) or a batch of them, not {array.shape}")
        if not np.isfinite(array).all():
            raise UsageError("the latents hold NaN or infinity. Check the model or the sampler that made them")
        with exact_inference():  # Pictures are decoded one at a time, because a large one takes gigabytes.
            clips = np.concatenate([vae.decode(one[None]) for one in array.reshape(-1, *array.shape[-n_axes:])])
        decoded = clips if vae.family.takes_video else clips[:, 0]
        return decoded if array.ndim > n_axes else decoded[0]
