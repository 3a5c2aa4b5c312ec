"""transformers vision models, as functions from pixels to features."""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

# Importing this name from the top of transformers 5.17 would require torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from wdsproc.errors import UsageError
from wdsproc.models.device import dtype_named
from wdsproc.models.preprocess import Preprocessing
from wdsproc.models.pretrained import load_quietly, noting_missing_weights, refuse_missing_weights


@dataclass(frozen=True)
class _Family:
    model_class: str
    global_output: str | None = "pooler_output"  # None stands for the class token.
    fixed_size: bool = False  # Its position embeddings fit one size unless it is told to interpolate them.
    options: dict[str, Any] = field(default_factory=dict)


_CLIP = _Family("CLIPVisionModelWithProjection", "image_embeds", fixed_size=True)
_SIGLIP = _Family("SiglipVisionModel", fixed_size=True)
_FAMILIES = {
    "dinov2": _Family("Dinov2Model"),
    "dinov2_with_registers": _Family("Dinov2WithRegistersModel"),
    # Most ViT checkpoints have no pooler, and transformers would fill one with random weights.
    "vit": _Family("ViTModel", None, fixed_size=True, options={"add_pooling_layer": False}),
    "resnet": _Family("ResNetModel"),
    "convnext": _Family("ConvNextModel"),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
}


class VisionModel:
    """The image tower of a transformers model, with the preprocessing that it declares."""

    def __init__(self, location: str, revision: str | None, device: str, precision: str) -> None:
        load_quietly()
        config = transformers.AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=False)
        if config.model_type not in _FAMILIES:
            raise UsageError(
                f"it is a '{config.model_type}' model, and the step `frames` knows {', '.join(_FAMILIES)}. "
                "Any other can run in a step of your own"
            )
        self._family = _FAMILIES[config.model_type]
        self._config = getattr(config, "vision_config", config)
        if config.model_type == "clip":  # The image tower's own config often has a default here.
            self._config.projection_dim = config.projection_dim
        self._dtype = dtype_named(precision)
        options = {"revision": revision, "config": self._config, "dtype": self._dtype, **self._family.options}
        with noting_missing_weights() as missing:
            model = getattr(transformers, self._family.model_class).from_pretrained(location, **options)
        refuse_missing_weights(missing)
        self.network = model.to(device).eval()
        self.preprocessing = Preprocessing.declared_by(
            AutoImageProcessor.from_pretrained(location, revision=revision, backend="pil", trust_remote_code=False)
        )

    def __call__(self, pixels: torch.Tensor, patches: bool) -> torch.Tensor:
        """Return float32 features (N, D) or, with `patches`, (N, P, D) with the patches row by row."""
        height, width = pixels.shape[2:]
        options = {}
        if self._family.fixed_size and not height == width == self._config.image_size:
            options["interpolate_pos_encoding"] = True
        output = self.network(pixel_values=pixels.to(self._dtype), **options)
        hidden: torch.Tensor = output.last_hidden_state
        if not patches:
            name = self._family.global_output
            features = hidden[:, 0] if name is None else output[name].flatten(1)
        elif hidden.ndim == 4:
            features = hidden.flatten(2).transpose(1, 2)
        else:  # The class and register tokens come first.
            n_patches = (height // self._config.patch_size) * (width // self._config.patch_size)
            features = hidden[:, -n_patches:]
        # A view would keep all of the hidden state alive.
        return features.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
