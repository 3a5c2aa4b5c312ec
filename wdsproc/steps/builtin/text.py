"""Step `text`: captions to embeddings, with any sentence-transformers model."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from cachetools import LRUCache

from wdsproc.errors import SampleError, UsageError
from wdsproc.steps.base import Count, Encoder, Outcome, Result, describe_value
from wdsproc.steps.batching import batches_by_cost
from wdsproc.steps.pins import Pins
from wdsproc.steps.pretrained import PretrainedStep

CACHE_BYTES = 256 << 20
_TOKENS_PER_CAPTION = 32  # A batch of longer captions holds fewer than `batch_size`.


class TextStep(PretrainedStep):
    output: Literal["pooled", "tokens"] = "pooled"
    max_tokens: Count | None = None

    @property
    def suffixes(self) -> list[str]:
        return [".npy"] if self.output == "pooled" else [".npy", "_ids.npy", "_mask.npy"]

    def settled(self, pins: Pins) -> Self:
        precision = self.precision or pins.fast_precision(self.use)
        # As in sentence-transformers itself, a name without an owner is one of its own models.
        model = self.model if "/" in self.model else f"sentence-transformers/{self.model}"
        return PretrainedStep.settled(self.model_copy(update={"precision": precision, "model": model}), pins)

    def default_batch_size(self, device: str) -> int:
        return 64 if device == "cpu" else 512

    def samples_per_call(self, batch_size: int) -> int:
        """Many batches, so that captions of like length can be put together. Token outputs are too large for that."""
        return max(batch_size, 4096 if self.output == "pooled" else 256)

    def load(self, device: str) -> Encoder:
        return _TextEncoder(self, device)


class _Encoded(NamedTuple):
    embedding: np.ndarray
    ids: np.ndarray | None
    was_cut: bool
    nbytes: int


class _TextEncoder(Encoder):
    def __init__(self, step: TextStep, device: str) -> None:
        from wdsproc.models.sentences import SentenceModel

        super().__init__()
        self._step = step
        self._model = SentenceModel(step.model, step.revision, device, str(step.precision), step.max_tokens)
        if step.output == "tokens" and not self._model.has_tokens:
            raise UsageError("it gives no embeddings per token. Use `output: pooled`")
        self._cache: LRUCache[str, _Encoded] = LRUCache(CACHE_BYTES, lambda encoded: encoded.nbytes)
        self._empty = self._encode([""], 1)[""]
        self.constants["empty_embedding"] = self._empty.embedding.astype(step.dtype)
        if self._empty.ids is not None:
            self.constants["empty_ids"] = self._empty.ids
        if step.compile:
            self._model.compile()

    def __call__(self, columns: Sequence[list[Any]], batch_size: int) -> list[Outcome]:
        samples = [self._captions(value) for value in columns[0]]
        distinct = dict.fromkeys(caption for captions in samples if isinstance(captions, list) for caption in captions)
        known = {caption: self._cache[caption] for caption in distinct if caption in self._cache}
        known |= self._encode([caption for caption in distinct if caption not in known], batch_size)
        return [
            captions
            if isinstance(captions, SampleError)
            else self._result([known[caption] for caption in captions], isinstance(value, str))
            for value, captions in zip(columns[0], samples, strict=True)
        ]

    def _captions(self, value: Any) -> list[str] | SampleError:
        captions = [value] if isinstance(value, str) else value
        if not isinstance(captions, list) or not all(isinstance(caption, str) for caption in captions):
            return SampleError(f"{self._step.sources[0]} is {describe_value(value)}, not text or a list of texts")
        try:
            "".join(captions).encode()
        except UnicodeEncodeError:
            return SampleError(f"{self._step.sources[0]} holds half of a surrogate pair, which is not text")
        return [clean_caption(caption) for caption in captions]

    def _encode(self, captions: list[str], batch_size: int) -> dict[str, _Encoded]:
        encoded: dict[str, _Encoded] = {}
        lengths = self._model.lengths(captions) if captions else []
        costs = [int(min(length, self._model.token_limit)) for length in lengths]
        batches = list(batches_by_cost(costs, batch_size, batch_size * _TOKENS_PER_CAPTION))
        texts = [[captions[position] for position in batch] for batch in batches]
        rows: Iterator[tuple[np.ndarray, np.ndarray | None]]
        if self._step.output == "pooled" and batches:
            rows = ((row.copy(), None) for row in self._model.pooled(texts))
        else:
            rows = chain.from_iterable(map(self._model.tokens, texts))
        for position, (embedding, ids) in zip(chain.from_iterable(batches), rows, strict=True):
            text, was_cut = captions[position], lengths[position] > costs[position]
            encoded[text] = entry = _Encoded(embedding, ids, was_cut, embedding.nbytes + len(text) + 400)
            if entry.nbytes <= self._cache.maxsize:
                self._cache[text] = entry
        return encoded

    def _result(self, captions: list[_Encoded], is_single: bool) -> Result:
        width = self._empty.embedding.shape[-1]
        if self._step.output == "pooled":
            outputs = {"": np.array([caption.embedding for caption in captions], np.float32).reshape(-1, width)}
        else:
            length = self._step.max_tokens or max((len(caption.embedding) for caption in captions), default=0)
            outputs = {
                "": np.zeros((len(captions), length, width), np.float32),
                "ids": np.full((len(captions), length), self._model.pad_id, np.int64),
                "mask": np.zeros((len(captions), length), bool),
            }
            for row, caption in enumerate(captions):
                real = (row, slice(len(caption.embedding)))
                outputs[""][real], outputs["ids"][real], outputs["mask"][real] = caption.embedding, caption.ids, True
        n_cut = sum(caption.was_cut for caption in captions)
        return Result(
            {output: value[0] for output, value in outputs.items()} if is_single else outputs,
            {"cut_captions": n_cut} if n_cut else {},
        )


def clean_caption(caption: str) -> str:
    """Without what an editor adds unasked: a byte-order mark, carriage returns and final newlines."""
    return caption.removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\r\n")
