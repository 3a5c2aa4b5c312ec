"""Step `text`: captions to embeddings, with any sentence-transformers model."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from cachetools import LRUCache

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.options import Needs
from wdsproc.models.transfer import Device, Download
from wdsproc.steps.base import Contents, Count, describe_value
from wdsproc.steps.batching import Padding, Row
from wdsproc.steps.encoder import Encoder, Outcome, Prepared, Result
from wdsproc.steps.pins import Pins
from wdsproc.steps.pretrained import PretrainedStep

CAPTIONS = Needs(kinds=("text",))
CACHE_BYTES = 256 << 20
_BYTES_AROUND_ROW = 600  # The Python objects of one entry in the cache.


class TextStep(PretrainedStep):
    output: Literal["pooled", "tokens"] = "pooled"
    max_tokens: Count | None = None

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        return Contents("embedding", "text", is_pooled=options["output"] == "pooled")

    @property
    def needs(self) -> Needs:
        return CAPTIONS

    @property
    def suffixes(self) -> list[str]:
        return [".npy"] if self.output == "pooled" else [".npy", "_ids.npy", "_mask.npy"]

    def settled(self, pins: Pins) -> Self:
        precision = self.precision or pins.fast_precision(self.use)
        # As in sentence-transformers itself, a name without an owner is one of its own models.
        model = self.model if "/" in self.model else f"sentence-transformers/{self.model}"
        return PretrainedStep.settled(self.model_copy(update={"precision": precision, "model": model}), pins)

    def default_batch_size(self, on_gpu: bool) -> int:
        return 512 if on_gpu else 64

    def load(self, device: Device) -> Encoder:
        return _TextEncoder(self, device)


class _Encoded(NamedTuple):
    embedding: np.ndarray
    ids: np.ndarray | None
    was_cut: bool


class _TextEncoder(Encoder):
    """A row is one caption. The cache holds rows, so a caption that is still on its way is not encoded again either."""

    padding = Padding(usual_length=32, rows_to_sort=4096)

    def __init__(self, step: TextStep, device: Device) -> None:
        from wdsproc.models.sentences import SentenceModel

        super().__init__()
        self._step, self._device, self._per_token = step, device, step.output == "tokens"
        self._model = SentenceModel(step.model, step.revision, device, str(step.precision), step.max_tokens)
        if self._per_token and not self._model.has_tokens:
            raise UsageError("it gives no embeddings per token. Use `output: pooled`")
        self._cache: LRUCache[str, Row] = LRUCache(CACHE_BYTES, lambda row: row.nbytes)
        self._lock = threading.Lock()  # For the cache and the tokenizer.
        self._width = 0
        empty = self._rows_of([""])[""]
        self.compute([empty])
        self._width = empty.output.embedding.shape[-1]
        self.constants["empty_embedding"] = empty.output.embedding.astype(step.dtype)
        if self._per_token:
            self.constants["empty_ids"] = empty.output.ids
        if step.compile:
            self._model.compile()

    def prepare(self, samples: Sequence[Sequence[Any]]) -> list[Prepared | Outcome]:
        found = [self._captions(value) for (value,) in samples]
        rows = self._rows_of(caption for captions in found if isinstance(captions, list) for caption in captions)
        return [
            Prepared([rows[it] for it in captions], isinstance(value, str)) if isinstance(captions, list) else captions
            for (value,), captions in zip(samples, found, strict=True)
        ]

    def collate(self, rows: list[Row]) -> Any:
        with self._lock if self._model.tokenises_to_pad else nullcontext():
            return self._model.pad([row.input for row in rows])

    def forward(self, batch: Any) -> list[Download]:
        return [self._device.download(tensor) for tensor in self._model(batch, self._per_token)]

    def collect(self, rows: list[Row], launched: list[Download]) -> Iterator[_Encoded]:
        """Each is a copy, so that a cached caption does not keep its whole batch in memory."""
        for row, embedding, *tokens in zip(rows, *(download.wait() for download in launched), strict=True):
            if self._per_token:
                ids, is_real = tokens[0], tokens[1] != 0
                yield _Encoded(embedding[is_real], ids[is_real], row.input.was_cut)
            else:
                yield _Encoded(embedding.copy(), None, row.input.was_cut)

    def finish(self, outputs: list[_Encoded], context: bool) -> Result:
        captions, is_single, width = outputs, context, self._width
        if self._step.output == "pooled":
            arrays = {"": np.array([caption.embedding for caption in captions], np.float32).reshape(-1, width)}
        else:
            length = self._step.max_tokens or max((len(caption.embedding) for caption in captions), default=0)
            arrays = {
                "": np.zeros((len(captions), length, width), np.float32),
                "ids": np.full((len(captions), length), self._model.pad_id, np.int64),
                "mask": np.zeros((len(captions), length), bool),
            }
            for row, caption in enumerate(captions):
                real = (row, slice(len(caption.embedding)))
                arrays[""][real], arrays["ids"][real], arrays["mask"][real] = caption.embedding, caption.ids, True
        n_cut = sum(caption.was_cut for caption in captions)
        return Result(
            {name: value[0] for name, value in arrays.items()} if is_single else arrays,
            {"cut_captions": n_cut} if n_cut else {},
        )

    def _rows_of(self, captions: Iterable[str]) -> dict[str, Row]:
        distinct = dict.fromkeys(captions)
        with self._lock:
            rows = {caption: self._cache[caption] for caption in distinct if caption in self._cache}
            new = [caption for caption in distinct if caption not in rows]
            for tokenised in self._model.tokenise(new) if new else ():
                n_numbers = self._width * (tokenised.length if self._per_token else 1)
                nbytes = 4 * n_numbers + len(tokenised.caption) + _BYTES_AROUND_ROW
                row = rows[tokenised.caption] = Row(tokenised, nbytes, length=tokenised.length)
                if nbytes <= self._cache.maxsize:
                    self._cache[tokenised.caption] = row
        return rows

    def _captions(self, value: Any) -> list[str] | SampleError:
        captions = [value] if isinstance(value, str) else value
        if not isinstance(captions, list) or not all(isinstance(caption, str) for caption in captions):
            return SampleError(f"{self._step.source} is {describe_value(value)}, not text or a list of texts")
        try:
            "".join(captions).encode()
        except UnicodeEncodeError:
            return SampleError(f"{self._step.source} holds half of a surrogate pair, which is not text")
        return [clean_caption(caption) for caption in captions]


def clean_caption(caption: str) -> str:
    """Without what an editor adds unasked: a byte-order mark, carriage returns and final newlines."""
    return caption.removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\r\n")
