"""sentence-transformers models, as functions from captions to arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import PreTrainedTokenizerBase

from wdsproc.errors import UsageError
from wdsproc.models.device import compiled, to_numpy, use_precision
from wdsproc.models.pretrained import load_quietly


class SentenceModel:
    def __init__(
        self, location: str, revision: str | None, device: str, precision: str, max_tokens: int | None = None
    ) -> None:
        load_quietly()
        dtype = use_precision(precision)
        # Without a dtype, a checkpoint computes in whatever it was saved in: float16 for sentence-t5.
        self.network = SentenceTransformer(location, revision=revision, device=device, model_kwargs={"dtype": dtype})
        self.network.to(dtype)
        self._tokenizer: Any = getattr(self.network, "tokenizer", None)
        self.has_tokens = isinstance(self._tokenizer, PreTrainedTokenizerBase)
        self._prompt = self.network.prompts.get(self.network.default_prompt_name or "") or ""
        if max_tokens is not None:
            self._set_limit(max_tokens)

    @property
    def pad_id(self) -> int:
        return int(self._tokenizer.pad_token_id or 0)

    @property
    def token_limit(self) -> float:
        return self.network.max_seq_length or float("inf")

    def lengths(self, captions: Sequence[str]) -> list[int]:
        """Tokens in each caption before it is cut; words, for a model without a transformers tokenizer."""
        if not self.has_tokens:
            return [len(caption.split()) + 1 for caption in captions]
        texts = [self._prompt + caption for caption in captions]
        encoded = self._tokenizer(texts, truncation=False, return_attention_mask=False, verbose=False)
        return [len(ids) for ids in encoded["input_ids"]]

    def compile(self) -> None:
        if (transformer := getattr(self.network[0], "auto_model", None)) is not None:
            transformer.forward = compiled(transformer.forward, True)

    def pooled(self, batches: Sequence[Sequence[str]]) -> np.ndarray:
        """One copy to the host for all, so that the device computes a batch while the next is tokenised."""
        return to_numpy(torch.cat([self._encode(batch, convert_to_tensor=True) for batch in batches]).float())

    def tokens(self, captions: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each caption's embeddings (L, D) and ids (L,), without padding."""
        rows = self._encode(captions, output_value=None)
        embeddings, ids, masks = (
            to_numpy(torch.stack([row[name] for row in rows]))
            for name in ("token_embeddings", "input_ids", "attention_mask")
        )
        return [(embeddings[row][mask != 0], ids[row][mask != 0]) for row, mask in enumerate(masks)]

    def _encode(self, captions: Sequence[str], **options: Any) -> Any:
        # A model that also takes images would download a bare caption that looks like an image's address.
        inputs: list[Any] = [{"text": text} for text in captions] if self._is_multimodal else list(captions)
        return self.network.encode(inputs, batch_size=len(inputs), show_progress_bar=False, **options)

    @property
    def _is_multimodal(self) -> bool:
        return bool({"image", "audio", "video"} & set(getattr(self.network, "modalities", ())))

    def _set_limit(self, max_tokens: int) -> None:
        if not self.has_tokens:
            raise UsageError("it has no limit on tokens, so `max_tokens` does not apply")
        config = getattr(getattr(self.network[0], "auto_model", None), "config", None)
        most = getattr(config, "max_position_embeddings", None) or max_tokens
        least = self._tokenizer.num_special_tokens_to_add() + 1
        if not least <= max_tokens <= most:
            raise UsageError(f"`max_tokens` must be between {least} and {most} for it, not {max_tokens}")
        self.network.max_seq_length = max_tokens
