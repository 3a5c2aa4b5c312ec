"""A diffusers VAE: pixels to latents and back, and the scaling between its latents and its denoiser's."""

import warnings
from typing import Any

import diffusers
import numpy as np
import torch
from torch.nn import functional

from wdsproc.errors import UsageError
from wdsproc.models.device import dtype_named, to_numpy
from wdsproc.models.diffusion.families import VAES
from wdsproc.models.pretrained import refuse_missing_weights


def load_network(class_name: str, location: str, revision: str | None, subfolder: str) -> Any:
    """Load a diffusers VAE. From a pipeline on the hub, only the files in `subfolder` are downloaded."""
    diffusers.logging.set_verbosity_error()
    diffusers.logging.disable_progress_bar()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")  # diffusers passes it, not the user.
        network, report = getattr(diffusers, class_name).from_pretrained(
            location, revision=revision, subfolder=subfolder or None, output_loading_info=True
        )
    refuse_missing_weights(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked"))
    return network


class Vae:
    """A diffusers VAE, with the scaling that its pipeline applies.

    Pictures and clips alike are (N, T, H, W, 3) here. Latents have a time axis only if the VAE takes video.

    The denoiser takes `(latent - shift) * scale`, with a value of each for every channel. Without `scaled`, they are
    0 and 1, and the latents are the network's own.
    """

    def __init__(self, network: Any, device: str, precision: str, *, scaled: bool, tiling: bool) -> None:
        self.family, self._dtype = VAES[type(network).__name__], dtype_named(precision)
        self._config = config = network.config
        if config.get("in_channels", config.get("input_channels")) != 3 * self._pixel_patch**2:
            raise UsageError("it does not take RGB pictures. It can run in a step of your own")
        self._patch = self.family.patch if scaled else 1
        self.stride: int = self._patch * _stride_of(network)
        self.frames_per_latent: int = _frames_per_latent(network) if self.family.takes_video else 1
        self.n_channels: int = self._patch**2 * (config.get("latent_channels") or config["z_dim"])
        # This comes before the cast, which would round statistics that are kept among the weights.
        shift, scale = self._scaling(network) if scaled else (0.0, 1.0)
        self.shift, self.scale = (np.broadcast_to(it, self.n_channels).astype(np.float32) for it in (shift, scale))
        self.network = network.to(device, self._dtype).eval()
        if tiling:
            self.network.enable_tiling()

    def usable_frames(self, n_frames: int) -> int:
        """Return how many of so many frames the VAE can take. It would silently drop or misplace the rest."""
        return n_frames - (n_frames - 1) % self.frames_per_latent

    def per_channel(self, values: np.ndarray) -> np.ndarray:
        """Reshape `shift` or `scale` so that it broadcasts over latents."""
        return values.reshape(-1, 1, 1, 1) if self.family.takes_video else values.reshape(-1, 1, 1)

    def encode(self, clips: torch.Tensor) -> list[torch.Tensor]:
        """Encode uint8 clips to the latents' mean and, if they have one, their log-variance. Neither is scaled yet."""
        pixels = clips.permute(0, 4, 1, 2, 3).to(torch.float32, memory_format=torch.contiguous_format)
        pixels = pixels.div_(127.5).sub_(1).to(self._dtype)
        (encoded,) = self.network.encode(pixels if self.family.has_time_axis else pixels[:, :, 0], return_dict=False)
        moments = [encoded.mean, encoded.logvar] if self.family.has_distribution else [encoded]
        if self.family.has_time_axis and not self.family.takes_video:
            moments = [moment[:, :, 0] for moment in moments]
        if self._patch > 1:
            moments = [functional.pixel_unshuffle(moment, self._patch) for moment in moments]
        return moments

    def decode(self, latents: np.ndarray) -> np.ndarray:
        """Decode latents, scaled as the denoiser takes them, to uint8 clips."""
        unscaled = latents / self.per_channel(self.scale) + self.per_channel(self.shift)
        inputs = torch.from_numpy(unscaled).to(self.network.device, self._dtype)
        if self._patch > 1:
            inputs = functional.pixel_shuffle(inputs, self._patch)
        if self.family.has_time_axis and not self.family.takes_video:
            inputs = inputs[:, :, None]
        # The later decoders of LTX also remove noise, and are told that there is none.
        timestep = [inputs.new_zeros(len(inputs))] if self._config.get("timestep_conditioning") else []
        (pixels,) = self.network.decode(inputs, *timestep, return_dict=False)
        clips = (pixels if self.family.has_time_axis else pixels[:, :, None]).permute(0, 2, 3, 4, 1)
        return to_numpy(((clips.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).contiguous())

    @property
    def _pixel_patch(self) -> int:
        """The side of the squares of pixels that Wan 2.2's large VAE folds into channels. It is 1 for others."""
        return int(self._config.get("patch_size") or 1) if "z_dim" in self._config else 1

    def _scaling(self, network: Any) -> tuple[Any, Any]:
        """Return the shift and the scale that this family's pipelines apply."""
        config, statistics = self._config, self.family.statistics
        factor = config.get("scaling_factor", 1.0)
        if statistics == "batch norm":
            return to_numpy(network.bn.running_mean), to_numpy(network.bn.running_var + config.batch_norm_eps) ** -0.5
        if statistics == "buffers":
            return to_numpy(network.latents_mean), factor / to_numpy(network.latents_std)
        if statistics == "config" and config.latents_mean is not None and config.latents_std is not None:
            return config.latents_mean, factor / np.array(config.latents_std)
        return config.get("shift_factor") or 0.0, factor


def _stride_of(network: Any) -> int:
    config = network.config
    if hasattr(network, "spatial_compression_ratio"):
        return int(network.spatial_compression_ratio)
    n_blocks = len(config.get("encoder_block_out_channels") or config["block_out_channels"])
    return 1 << (n_blocks - 1)


def _frames_per_latent(network: Any) -> int:
    config = network.config
    declared = config.get("scale_factor_temporal") or config.get("temporal_compression_ratio")
    return int(declared or network.temporal_compression_ratio)
