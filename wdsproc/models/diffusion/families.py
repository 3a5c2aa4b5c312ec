"""The classes of diffusers whose conventions we know. Any other is refused, because a wrong guess would be silent."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class VaeFamily:
    """The conventions of one VAE class in diffusers."""

    # Where the mean and deviation of each latent channel are kept, if the pipeline normalises with them.
    statistics: Literal["config", "buffers", "batch norm"] | None = None
    has_distribution: bool = True
    takes_video: bool = False
    has_time_axis: bool = False  # The network's input has one, so a picture goes in as a single frame.
    upcasts_by_default: bool = False  # Whether `force_upcast` is true where the config leaves it out.
    patch: int = 1  # Squares of so many latents a side become channels, before they are normalised.


VAES = {
    "AutoencoderKL": VaeFamily("config", upcasts_by_default=True),
    "AutoencoderKLFlux2": VaeFamily("batch norm", patch=2),
    "AutoencoderDC": VaeFamily(has_distribution=False),
    "AutoencoderTiny": VaeFamily(has_distribution=False),
    "AutoencoderKLQwenImage": VaeFamily("config", has_time_axis=True),
    "AutoencoderKLWan": VaeFamily("config", takes_video=True, has_time_axis=True),
    "AutoencoderKLHunyuanVideo": VaeFamily(takes_video=True, has_time_axis=True),
    "AutoencoderKLCogVideoX": VaeFamily(takes_video=True, has_time_axis=True, upcasts_by_default=True),
    "AutoencoderKLLTXVideo": VaeFamily("buffers", takes_video=True, has_time_axis=True),
}


@dataclass(frozen=True)
class PipelineFamily:
    """The conventions of one pipeline class's `encode_prompt`."""

    # Our name for each value that `encode_prompt` returns. "" is the main output, and None is not stored.
    returns: tuple[str | None, ...]
    n_encoders: int = 1  # The last one reads the most tokens.
    # The length that generation uses, which is not always `encode_prompt`'s default. None means CLIP's fixed length.
    max_tokens: int | None = None
    token_limit: int | None = None  # Generation refuses more.

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.returns if name is not None]

    @property
    def components(self) -> list[str]:
        """The tokenizers and text encoders, by their names in `model_index.json`."""
        endings = ("", "_2", "_3")[: self.n_encoders]
        return [kind + ending for ending in endings for kind in ("tokenizer", "text_encoder")]


PIPELINES = {
    "StableDiffusionPipeline": PipelineFamily(("", None)),
    "StableDiffusionXLPipeline": PipelineFamily(("", None, "pooled", None), 2),
    "StableDiffusion3Pipeline": PipelineFamily(("", None, "pooled", None), 3, max_tokens=256, token_limit=512),
    "FluxPipeline": PipelineFamily(("", "pooled", None), 2, max_tokens=512, token_limit=512),
    "WanPipeline": PipelineFamily(("", None), max_tokens=512),
    "LTXPipeline": PipelineFamily(("", "mask", None, None), max_tokens=128),
    "CogVideoXPipeline": PipelineFamily(("", None), max_tokens=226),
}
