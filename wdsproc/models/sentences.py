"""sentence-transformers models, in two halves: captions to tokens on the host, and tokens to embeddings."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import PreTrainedTokenizerBase

from wdsproc.errors import UsageError
from wdsproc.models.device import compiled, dtype_named, exact_inference
from wdsproc.models.pretrained import load_quietly, masks_unread, noting_missing_weights, refuse_missing_weights
from wdsproc.models.tokens import Tokenised, check_layer, check_max_tokens
from wdsproc.models.transfer import Device

_MASK = "attention_mask"
Features = dict[str, Any]  # What the network takes.


class SentenceModel:
    """A sentence-transformers model. Its tokenizer is not safe to use from two threads at once."""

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
        dtype, self._device = dtype_named(precision), device
        # Without a dtype, a checkpoint computes in whatever it was saved in: float16 for sentence-t5.
        options = {"revision": revision, "device": device.name, "model_kwargs": {"dtype": dtype}}
        with noting_missing_weights() as missing:
            self.network = SentenceTransformer(location, **options).to(dtype).eval()
        # Many checkpoints leave out BERT's pooler, because sentence-transformers pools the tokens itself.
        reads_pooler = "pooler_output" in str(getattr(self.network[0], "modality_config", ""))
        refuse_missing_weights(name for name in missing if reads_pooler or not name.startswith("pooler."))
        self._tokenizer: Any = getattr(self.network, "tokenizer", None)
        self.has_tokens = isinstance(self._tokenizer, PreTrainedTokenizerBase)
        own_prompt = self.network.prompts.get(self.network.default_prompt_name or "")
        self._prompt = (own_prompt if prefix is None else prefix) or None
        if layer is not None:
            self._take_tokens_from(layer)
        if max_tokens is not None:
            self._set_limit(max_tokens)
        elif self.has_tokens and (most := self._n_positions()):
            self.network.max_seq_length = min(self.network.max_seq_length or most, most)
        # Two captions of different lengths show what the network takes, and how that is padded.
        self._example = self._preprocess(["a", "a b c d e f g h"])
        self._names = [name for name, value in self._example.items() if torch.is_tensor(value)]
        # If we cannot pad the model's inputs ourselves, `pad` has the model tokenise the whole batch again.
        self.tokenises_to_pad = not (self.has_tokens and self._has_plain_padding())

    @property
    def pad_id(self) -> int:
        return int(self._tokenizer.pad_token_id or 0)

    def compile(self) -> None:
        if (transformer := getattr(self.network[0], "auto_model", None)) is not None:
            transformer.forward = compiled(transformer.forward, True)

    def tokenise(self, captions: Sequence[str]) -> list[Tokenised]:
        limit = self.network.max_seq_length or float("inf")
        if self.tokenises_to_pad:
            lengths = zip(captions, map(self._uncut_length, captions), strict=True)
            return [Tokenised(caption, int(min(length, limit)), length > limit, None) for caption, length in lengths]
        padded, tokenised = self._preprocess(captions), []
        stacked = np.stack([padded[name].numpy() for name in self._names], axis=1)
        for caption, features, is_real in zip(captions, stacked, padded[_MASK].numpy() != 0, strict=True):
            length = int(is_real.sum())
            was_cut = length >= limit and self._uncut_length(caption) > limit
            tokenised.append(Tokenised(caption, length, was_cut, features[:, is_real]))
        return tokenised

    def pad(self, batch: Sequence[Tokenised]) -> torch.Tensor | Features:
        """Pad a batch into one tensor (features, N, L) if the model allows, so that it is one copy to the device."""
        if self.tokenises_to_pad:
            return self._preprocess([tokenised.caption for tokenised in batch])
        longest = max(tokenised.length for tokenised in batch)
        buffer = self._device.host_buffer((len(self._names), len(batch), longest), torch.int64)
        padded, pads_left = buffer.numpy(), self._example[_MASK][0, 0] == 0
        for features, name in zip(padded, self._names, strict=True):
            features.fill(int(self._example[name][0, 0 if pads_left else -1]))
        for row, tokenised in enumerate(batch):
            start = longest - tokenised.length if pads_left else 0
            padded[:, row, start : start + tokenised.length] = tokenised.features
        return buffer

    @exact_inference()
    def __call__(self, batch: torch.Tensor | Features, per_token: bool) -> list[torch.Tensor]:
        """Return the embeddings (N, D) or, with `per_token`, the tokens' embeddings (N, L, D), ids and mask."""
        if isinstance(batch, torch.Tensor):
            features = self._example | dict(zip(self._names, self._device.upload(batch), strict=True))
        else:
            features = {name: self._device.upload(it) if torch.is_tensor(it) else it for name, it in batch.items()}
        with masks_unread() if self._device.is_gpu else nullcontext():
            output = self.network(features)
        if per_token:
            return [output["token_embeddings"].float(), output["input_ids"], output[_MASK]]
        return [output["sentence_embedding"][:, : self.network.truncate_dim].float()]

    def _preprocess(self, captions: Sequence[str]) -> Features:
        # A model that also takes images would download a bare caption that looks like an image's address.
        is_multimodal = bool({"image", "audio", "video"} & set(getattr(self.network, "modalities", ())))
        inputs: list[Any] = [{"text": text} for text in captions] if is_multimodal else list(captions)
        return dict(self.network.preprocess(inputs, prompt=self._prompt))

    def _has_plain_padding(self) -> bool:
        """Whether the inputs are whole numbers (N, L), which are padded only as far as the longest caption."""
        mask = self._example.get(_MASK)
        if mask is None or mask.ndim != 2 or mask[0].all() or not mask[1].all():
            return False
        tensors = [self._example[name] for name in self._names]
        return all(tensor.shape == mask.shape and tensor.dtype == torch.int64 for tensor in tensors)

    def _uncut_length(self, caption: str) -> int:
        """Count a caption's tokens before truncation. Without a transformers tokenizer, count its words."""
        if not self.has_tokens:
            return len(caption.split()) + 1
        return len(self._tokenizer((self._prompt or "") + caption, truncation=False, verbose=False)["input_ids"])

    def _set_limit(self, max_tokens: int) -> None:
        if not self.has_tokens:
            raise UsageError("it has no limit on tokens, so `max_tokens` does not apply")
        check_max_tokens(max_tokens, self._tokenizer, self._n_positions() or max_tokens)
        self.network.max_seq_length = max_tokens

    def _take_tokens_from(self, layer: int) -> None:
        """Make the modules after the transformer, such as the pooling, get the states of this layer."""
        first = self.network[0]
        if getattr(first, "module_output_name", None) != "token_embeddings" or not self.has_tokens:
            raise UsageError("it has no layers of token states, so `layer` does not apply")
        check_layer(layer, first.auto_model.config.num_hidden_layers)
        first.auto_model.config.output_hidden_states = True

        def replace_tokens(module: Any, inputs: Any, features: Features) -> None:
            features["token_embeddings"] = features.pop("all_layer_embeddings")[layer]

        first.register_forward_hook(replace_tokens)

    def _n_positions(self) -> int | None:
        """How many tokens the model has positions for, if it has such a limit."""
        transformer = getattr(self.network[0], "auto_model", None)
        table = getattr(getattr(transformer, "embeddings", None), "position_embeddings", None)
        if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
            # MPNet and RoBERTa count positions from after the padding's, so 514 rows serve 512 tokens.
            return table.num_embeddings - table.padding_idx - 1
        declared = getattr(getattr(transformer, "config", None), "max_position_embeddings", None) or 0
        return declared if declared > 0 else None
