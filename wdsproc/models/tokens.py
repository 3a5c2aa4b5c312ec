"""What the two kinds of text model share. This needs no torch."""

from typing import Any, NamedTuple

import numpy as np

from wdsproc.errors import UsageError


class Tower(NamedTuple):
    """How one family's text tower is loaded and fed."""

    model_class: str
    pooled_output: str
    # It pools its last position, so it needs the padding that it was trained with.
    needs_full_length: bool = False
    # It was trained on lower case, although its tokenizer may keep capitals.
    needs_lower_case: bool = False


# The text towers of models that put pictures and captions in one space, by the whole model's type.
TOWERS = {
    "clip": Tower("CLIPTextModelWithProjection", "text_embeds"),
    "siglip": Tower("SiglipTextModel", "pooler_output", needs_full_length=True, needs_lower_case=True),
    "siglip2": Tower("Siglip2TextModel", "pooler_output", needs_full_length=True, needs_lower_case=True),
}


class Tokenised(NamedTuple):
    """One caption's tokens, before padding."""

    caption: str
    length: int
    was_cut: bool
    features: np.ndarray | None  # (F, length): the ids, the mask and so on. None if the model pads in its own way.


def check_max_tokens(max_tokens: int, tokenizer: Any, most: int) -> None:
    least = tokenizer.num_special_tokens_to_add() + 1
    if not least <= max_tokens <= most:
        raise UsageError(f"`max_tokens` must be between {least} and {most} for it, not {max_tokens}")


def check_layer(layer: int, n_layers: int) -> None:
    """Check an index into transformers' `hidden_states`, which begin with the input embeddings."""
    if not -n_layers - 1 <= layer <= n_layers:
        raise UsageError(f"`layer` must be between {-n_layers - 1} and {n_layers} for it, not {layer}")
