"""The text tower of CLIP or SigLIP, whose embeddings share a space with those of the same model's pictures."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import transformers

from wdsproc.models.device import compiled, dtype_named, exact_inference, to_numpy
from wdsproc.models.pretrained import load_quietly, masks_unread, noting_missing_weights, refuse_missing_weights
from wdsproc.models.tokens import TOWERS, Tokenised, check_layer, check_max_tokens
from wdsproc.models.transfer import Device


class TextTower:
    """A text tower with the methods of `SentenceModel`. Its tokenizer is not safe to use from two threads at once."""

    has_tokens, tokenises_to_pad = True, False

    def __init__(
        self,
        location: str,
        revision: str | None,
        device: Device,
        precision: str,
        max_tokens: int | None = None,
        prefix: str | None = None,
        layer: int | None = None,
    ) -> None:
        load_quietly()
        place = {"revision": revision, "trust_remote_code": False}
        whole = transformers.AutoConfig.from_pretrained(location, **place)
        self._tower, config = TOWERS[whole.model_type], whole.text_config
        if whole.model_type == "clip":  # The text tower's own config often has a default here.
            config.projection_dim = whole.projection_dim
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(location, **place)
        self._device, self._prefix, self._layer = device, prefix or "", layer
        self._n_positions = config.max_position_embeddings
        self._max_tokens = max_tokens or self._n_positions
        check_max_tokens(self._max_tokens, self._tokenizer, self._n_positions)
        if layer is not None:
            check_layer(layer, config.num_hidden_layers)
        model_class = getattr(transformers, self._tower.model_class)
        with noting_missing_weights() as missing:
            model = model_class.from_pretrained(location, config=config, dtype=dtype_named(precision), **place)
        refuse_missing_weights(missing)
        self.network = model.to(device.name).eval()

    @property
    def pad_id(self) -> int:
        return int(self._tokenizer.pad_token_id or 0)

    def compile(self) -> None:
        self.network.forward = compiled(self.network.forward, True)

    def tokenise(self, captions: Sequence[str]) -> list[Tokenised]:
        texts = [self._prefix + caption for caption in captions]
        if self._tower.needs_lower_case:
            texts = [text.lower() for text in texts]
        tokenised, cut = [], self._tokenizer(texts, truncation=True, max_length=self._max_tokens)["input_ids"]
        for caption, text, ids in zip(captions, texts, cut, strict=True):
            was_cut = len(ids) == self._max_tokens and len(self._tokenizer(text, verbose=False)["input_ids"]) > len(ids)
            length = self._n_positions if self._tower.needs_full_length else max(1, len(ids))
            features = np.array([[self.pad_id] * length, [0] * length])
            features[0, : len(ids)], features[1, : len(ids)] = ids, 1
            tokenised.append(Tokenised(caption, length, was_cut, features))
        return tokenised

    def pad(self, batch: Sequence[Tokenised]) -> torch.Tensor:
        """The ids and the mask in one tensor (2, N, L), so that a batch is one copy to the device."""
        buffer = self._device.host_buffer((2, len(batch), max(it.length for it in batch)), torch.int64)
        padded = buffer.numpy()
        padded[0], padded[1] = self.pad_id, 0
        for row, tokenised in enumerate(batch):
            padded[:, row, : tokenised.length] = tokenised.features
        return buffer

    @exact_inference()
    def __call__(self, batch: Any, per_token: bool) -> list[torch.Tensor]:
        """Run the network without a mask: SigLIP was trained without one, and CLIP's tokens never see later ones."""
        ids, mask = self._device.upload(batch)
        with masks_unread() if self._device.is_gpu else nullcontext():
            output = self.network(input_ids=ids, output_hidden_states=self._layer is not None)
        if not per_token:
            return [output[self._tower.pooled_output].float()]
        states = output.last_hidden_state if self._layer is None else output.hidden_states[self._layer]
        return [states.float(), ids, mask]


def embed_with_text_tower(location: str, revision: str | None, text: str) -> np.ndarray:
    """Embed one text on the CPU."""
    tower = TextTower(location, revision, Device("cpu"), "float32")
    (embeddings,) = tower(tower.pad(tower.tokenise([text])), per_token=False)
    return to_numpy(embeddings[0])
