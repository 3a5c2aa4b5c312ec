"""Step `vae`: a picture or a video to the latents that a diffusion model is trained on."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, StrictBool, model_validator

from wdsproc.errors import UsageError, require_extra
from wdsproc.format.samples.options import Needs
from wdsproc.format.samples.selectors import KEY, Selector
from wdsproc.models.diffusion.families import VAES
from wdsproc.models.diffusion.framing import Buckets, BucketsWithoutUpscaling, Framing, OneSize
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Contents, Count
from wdsproc.steps.encoder import Encoder
from wdsproc.steps.pins import Pins
from wdsproc.steps.pretrained import PretrainedStep
from wdsproc.terminal import warn

if TYPE_CHECKING:
    from wdsproc.models.diffusion.vae import Vae

# A VAE's first layers hold half a kilobyte for each pixel, several times over. So a batch is counted in pixels.
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS, _MOST_PICTURES = 1 << 18, 1 << 22, 32


def buckets_among(counts: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the counts of samples by bucket, named `WIDTHxHEIGHT`, or `WIDTHxHEIGHTxFRAMES` for a video VAE."""
    return {name: count for name, count in counts.items() if re.fullmatch(r"\d+(x\d+)+", name)}


class VaeStep(PretrainedStep):
    size: Count | tuple[Count, Count] | None = None
    buckets: Count | None = None
    bucket_step: Count = 64
    min_side: Count | None = None
    max_side: Count | None = None
    upscale: StrictBool = True
    latent: Literal["mean", "sample"] = "mean"
    seed: Annotated[int, Field(ge=0, strict=True)] = 0
    std: StrictBool = False
    flip: StrictBool = False
    scaled: StrictBool = True
    tiling: StrictBool = False
    _class_name: str = PrivateAttr("")
    _subfolder: str = PrivateAttr("")  # Where the VAE is in `model`.

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if (self.size is None) == (self.buckets is None):
            raise ValueError("give either `size`, for one shape, or `buckets`, such as `buckets: 1024`")
        if self.buckets is not None and self.buckets < self.bucket_step:
            raise ValueError(
                f"`buckets` is the side of a square in pixels, and at least `bucket_step`: {self.bucket_step}"
            )
        for name, side in (("min_side", self.min_side), ("max_side", self.max_side)):
            if side is not None and not (self.buckets and self.upscale):
                raise ValueError(f"`{name}` goes only with `buckets`, and not with `upscale: false`")
            if side is not None and side % self.bucket_step:
                raise ValueError(f"`{name}` must be a multiple of `bucket_step`, which is {self.bucket_step}")
        if self.buckets and not (self.min_side or 0) <= self.buckets <= (self.max_side or self.buckets):
            raise ValueError("`buckets` must lie between `min_side` and `max_side`")
        return self

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        return Contents("latent", "pictures")

    @property
    def needs(self) -> Needs:
        return Needs(kinds=("image", "video"), arrays=True)

    @property
    def selectors(self) -> list[Selector]:
        return [*super().selectors, Selector(KEY)]

    @property
    def suffixes(self) -> list[str]:
        is_written = {"": True, "_size": True, "_std": self.std, "_flipped": self.flip}
        is_written["_flipped_std"] = self.flip and self.std
        return [f"{output}.npy" for output in is_written if is_written[output]]

    @property
    def framing(self) -> Framing:
        step = self.bucket_step
        if self.size is not None:
            return OneSize(self.size if isinstance(self.size, tuple) else (self.size, self.size), step, self.upscale)
        assert self.buckets is not None
        if not self.upscale:
            return BucketsWithoutUpscaling(self.buckets, step)
        half = max(1, self.buckets // 2 // step) * step
        twice = math.ceil(2 * self.buckets / step) * step
        return Buckets(self.buckets, step, self.min_side or half, self.max_side or twice)

    def settled(self, pins: Pins) -> Self:
        require_extra("diffusion", "diffusers")
        step = super().settled(pins)
        subfolder, config = step._find_vae()
        class_name = config["_class_name"]
        if (self.std or self.latent == "sample") and not VAES[class_name].has_distribution:
            raise UsageError(f"an {class_name} gives no distribution, so `std` and `latent: sample` do not apply")
        # As in diffusers, `force_upcast` has the class's default where the config lacks it, and affects only float16.
        if step.precision == "float16" and config.get("force_upcast", VAES[class_name].upcasts_by_default):
            warn(f"note: {self.model} overflows in float16, as its `force_upcast` says, so it computes in float32")
            step = step.model_copy(update={"precision": "float32"})
        if self.selectors[0].options.size and not VAES[class_name].takes_video:
            warn(
                "warning: with `size` in `from`, pictures are resized twice, and the recorded original size is wrong. "
                "Leave it out of `from`"
            )
        step._class_name, step._subfolder = class_name, subfolder
        return step

    def identity(self, pins: Pins) -> dict[str, Any]:
        identity = super().identity(pins)
        if self.latent == "mean":
            identity.pop("seed", None)
        return identity

    def summarise(self, counts: Mapping[str, float]) -> dict[str, Any]:
        """Put the buckets last, from the fullest down, because a summary shows only the first counts."""
        buckets = dict(sorted(buckets_among(counts).items(), key=lambda bucket: (-bucket[1], bucket[0])))
        return {name: count for name, count in counts.items() if name not in buckets} | buckets

    def default_batch_size(self, on_gpu: bool) -> int:
        framing = self.framing
        n_pixels = framing.size[0] * framing.size[1] if isinstance(framing, OneSize) else framing.side**2
        return max(1, min(_MOST_PICTURES, (_GPU_BATCH_PIXELS if on_gpu else _CPU_BATCH_PIXELS) // n_pixels))

    def load(self, device: Device) -> Encoder:
        from wdsproc.steps.builtin.vae.encoder import VaeEncoder

        vae = self.load_vae(device.name)
        if isinstance(self.framing, OneSize) and any(side % vae.stride for side in self.framing.size):
            raise UsageError(f"`size` must be a multiple of {vae.stride}, the pixels that one of its latents covers")
        if (self.buckets or not self.upscale) and self.bucket_step % vae.stride:
            raise UsageError(f"`bucket_step` must be a multiple of {vae.stride}, the pixels that one latent covers")
        return VaeEncoder(self, vae, device)

    def load_vae(self, device: str) -> "Vae":
        from wdsproc.models.diffusion.vae import Vae, load_network

        network = load_network(self._class_name, self.model, self.revision, self._subfolder)
        return Vae(network, device, str(self.precision), scaled=self.scaled, tiling=self.tiling)

    def _find_vae(self) -> tuple[str, dict[str, Any]]:
        """Return the VAE's subfolder within `model`, and its config. A pipeline may have a `config.json` too."""
        class_name = None
        for subfolder in ("", "vae"):
            config = self.read_json(f"{subfolder}/config.json".lstrip("/")) or {}
            class_name = config.get("_class_name", class_name)
            if str(class_name) in VAES:
                return subfolder, config
        if class_name is None:
            raise UsageError(
                f"{self.model} is neither a VAE nor a pipeline in diffusers' layout: "
                "no config.json or vae/config.json names a class. Save it with diffusers' `save_pretrained`"
            )
        raise UsageError(
            f"{self.model} holds a {class_name}, and the step `vae` knows {', '.join(VAES)}. "
            "Any other can run in a step of your own"
        )

    def _weights(self, pins: Pins) -> str | None:
        """Hash only the VAE of a pipeline's folder, so that training its denoiser makes no latent stale."""
        return pins.digest(Path(self.model, self._subfolder)) if self.is_folder else self.revision
