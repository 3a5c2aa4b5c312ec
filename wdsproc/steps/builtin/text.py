"""Step `text`: captions to embeddings, with any sentence-transformers model or the text tower of CLIP or SigLIP."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import PrivateAttr, StrictBool, StrictInt

from wdsproc.errors import UsageError
from wdsproc.format.samples.options import Needs
from wdsproc.models.tokens import TOWERS
from wdsproc.models.transfer import Device, Download
from wdsproc.steps.base import Contents, Count
from wdsproc.steps.batching import Padding, Row
from wdsproc.steps.captions import CAPTIONS, CaptionEncoder
from wdsproc.steps.encoder import Encoder, Result
from wdsproc.steps.files import file_in
from wdsproc.steps.pins import Pins
from wdsproc.steps.pretrained import PretrainedStep
from wdsproc.steps.vectors import unit_length
from wdsproc.terminal import warn

if TYPE_CHECKING:
    from wdsproc.models.sentences import SentenceModel
    from wdsproc.models.text_towers import TextTower

CACHE_BYTES = 256 << 20
_BYTES_AROUND_ROW = 600  # The Python objects of one entry in the cache.


class TextStep(PretrainedStep):
    output: Literal["pooled", "tokens"] = "pooled"
    max_tokens: Count | None = None
    prefix: str | None = None
    normalize: StrictBool = False
    layer: StrictInt | None = None
    _is_unpadded: bool = PrivateAttr(False)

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
        step = PretrainedStep.settled(self.model_copy(update={"precision": precision, "model": model}), pins)
        # The first release ran SigLIP through sentence-transformers, which did not pad it. An output that holds such
        # results goes on in that way, because an upgrade must not recompute anything.
        if step._needs_padding() and pins.has_results_of(PretrainedStep.identity(step, pins)):
            step._is_unpadded = True
            warn(
                f"warning: this output's captions were embedded without the padding that {self.model} was trained "
                "with, so they match no picture. They are kept, and new ones are made alike. --force corrects them"
            )
        return step

    def identity(self, pins: Pins) -> dict[str, Any]:
        return super().identity(pins) | ({"padding": "full"} if self._needs_padding() else {})

    def provenance(self, pins: Pins) -> dict[str, Any]:
        return super().provenance(pins) | ({"unpadded": True} if self._is_unpadded else {})

    def default_batch_size(self, on_gpu: bool) -> int:
        return 512 if on_gpu else 64

    def load(self, device: Device) -> Encoder:
        return _TextEncoder(self, self._load_model(device), device)

    def _load_model(self, device: Device) -> "SentenceModel | TextTower":
        arguments = self.model, self.revision, device, str(self.precision), self.max_tokens, self.prefix, self.layer
        if self._tower() is None:
            from wdsproc.models.sentences import SentenceModel

            return SentenceModel(*arguments)
        if self.layer is not None and self.output == "pooled":
            raise UsageError("only its last layer is projected to an embedding, so `layer` needs `output: tokens`")
        from wdsproc.models.text_towers import TextTower

        return TextTower(*arguments)

    def _needs_padding(self) -> bool:
        # A run with nothing to do needs no model. Loading reads the file again, and reports it if that fails.
        with suppress(UsageError):
            tower = self._tower()
            return tower is not None and TOWERS[tower].needs_full_length
        return False

    def _tower(self) -> str | None:
        """Return the model's type if it is in `TOWERS`. A model that sentence-transformers saved is left to that."""
        if self._is_unpadded:
            return None
        model_type = str((self.read_json("config.json") or {}).get("model_type"))
        if model_type in TOWERS and file_in(self.model, self.revision, "modules.json") is None:
            return model_type
        return None


class _Encoded(NamedTuple):
    embedding: np.ndarray
    ids: np.ndarray | None
    was_cut: bool


class _TextEncoder(CaptionEncoder):
    padding = Padding(usual_length=32, rows_to_sort=4096)

    def __init__(self, step: TextStep, model: "SentenceModel | TextTower", device: Device) -> None:
        super().__init__(step.source, CACHE_BYTES)
        self._step, self._device, self._per_token = step, device, step.output == "tokens"
        self._model = model
        if self._per_token and not self._model.has_tokens:
            raise UsageError("it gives no embeddings per token. Use `output: pooled`")
        self._width = 0
        empty = self.rows_of([""])[""]
        self.compute([empty])
        self._width = empty.output.embedding.shape[-1]
        self.constants["empty_embedding"] = empty.output.embedding.astype(step.dtype)
        if self._per_token:
            self.constants["empty_ids"] = empty.output.ids
        if step.compile:
            self._model.compile()

    def new_rows(self, captions: list[str]) -> Iterator[Row]:
        for tokenised in self._model.tokenise(captions):
            n_numbers = self._width * (tokenised.length if self._per_token else 1)
            yield Row(tokenised, 4 * n_numbers + len(tokenised.caption) + _BYTES_AROUND_ROW, length=tokenised.length)

    def collate(self, rows: list[Row]) -> Any:
        with self._lock if self._model.tokenises_to_pad else nullcontext():
            return self._model.pad([row.input for row in rows])

    def forward(self, batch: Any) -> list[Download]:
        return [self._device.download(tensor) for tensor in self._model(batch, self._per_token)]

    def collect(self, rows: list[Row], launched: list[Download]) -> Iterator[_Encoded]:
        """Yield a copy of each embedding, so that a cached caption does not keep its whole batch in memory."""
        embeddings, *of_tokens = (download.wait() for download in launched)
        if self._step.normalize:
            embeddings = unit_length(embeddings)
        for row, embedding, *tokens in zip(rows, embeddings, *of_tokens, strict=True):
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
