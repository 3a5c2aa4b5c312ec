"""Step `prompt`: a caption to the states that a diffusion pipeline hands to its denoiser."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import PrivateAttr

from wdsproc.errors import UsageError, require_extra
from wdsproc.format.samples.options import Needs
from wdsproc.models.diffusion.families import PIPELINES, PipelineFamily
from wdsproc.models.transfer import Device, Download
from wdsproc.steps.base import Contents, Count
from wdsproc.steps.batching import Row
from wdsproc.steps.captions import CAPTIONS, CaptionEncoder
from wdsproc.steps.encoder import Encoder, Result
from wdsproc.steps.pins import Pins, digest_of_json
from wdsproc.steps.pretrained import PretrainedStep

CACHE_BYTES = 1 << 30  # One caption of Flux takes 8 MB.
_LARGE_FROM = 4096  # A constant of this many numbers gets its own file, to keep `dataset_info.json` small.


class PromptStep(PretrainedStep):
    max_tokens: Count | None = None
    compile: Literal[False] = False
    _index: dict[str, Any] | None = PrivateAttr(None)  # The pipeline's `model_index.json`.

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        return Contents("states", "text")

    @property
    def needs(self) -> Needs:
        return CAPTIONS

    @property
    def suffixes(self) -> list[str]:
        """The pipeline's outputs or, until the pipeline is known, all that any pipeline gives."""
        outputs = self.family.outputs if self._index else ["", "pooled", "mask"]
        return [f"_{output}.npy" if output else ".npy" for output in outputs]

    @property
    def index(self) -> dict[str, Any]:
        assert self._index is not None
        return self._index

    @property
    def family(self) -> PipelineFamily:
        return PIPELINES[self.index["_class_name"]]

    def settled(self, pins: Pins) -> Self:
        require_extra("diffusion", "diffusers")
        precision = self.precision or pins.fast_precision(self.use)
        step = PretrainedStep.settled(self.model_copy(update={"precision": precision}), pins)
        step._index = step._read_index()
        family = step.family
        if self.max_tokens and family.max_tokens is None:
            raise UsageError("this pipeline's CLIP encoders have a fixed length, so `max_tokens` does not apply")
        if self.max_tokens and self.max_tokens > (family.token_limit or self.max_tokens):
            raise UsageError(f"this pipeline generates with at most {family.token_limit} tokens, not {self.max_tokens}")
        return step.model_copy(update={"max_tokens": self.max_tokens or family.max_tokens})

    def default_batch_size(self, on_gpu: bool) -> int:
        """Return the most captions in a batch. With T5's long states, the limit on bytes is reached first."""
        return 128 if on_gpu else 8

    def load(self, device: Device) -> Encoder:
        return _PromptEncoder(self, device)

    def _read_index(self) -> dict[str, Any]:
        index = self.read_json("model_index.json")
        if index is None:
            raise UsageError(
                f"{self.model} is not a pipeline in diffusers' layout: it has no model_index.json. "
                "Name the whole pipeline as `model`"
            )
        if str(class_name := index.get("_class_name")) not in PIPELINES:
            raise UsageError(
                f"{self.model} is a {class_name}, and the step `prompt` knows {', '.join(PIPELINES)}. "
                "Any other can run in a step of your own"
            )
        for name in PIPELINES[index["_class_name"]].components:
            match index.get(name):
                case [str(), str()] if not self.is_folder or Path(self.model, name).is_dir():
                    pass
                case _:
                    raise UsageError(
                        f"{self.model} has no {name}, which a {class_name} needs for its prompts. "
                        "Name a complete pipeline as `model`"
                    )
        return index

    def _weights(self, pins: Pins) -> str | None:
        """Hash only a folder's tokenizers and text encoders, so that training its denoiser makes no result stale."""
        if not self.is_folder:
            return self.revision
        digests = {name: pins.digest(Path(self.model, name)) for name in self.family.components}
        settings = [self.index["_class_name"], self.index.get("force_zeros_for_empty_prompt", True)]
        return digest_of_json([digests, settings])


class _Caption(NamedTuple):
    text: str
    is_cut: bool


class _States(NamedTuple):
    arrays: list[np.ndarray]  # One for each output.
    was_cut: bool

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


class _PromptEncoder(CaptionEncoder):
    def __init__(self, step: PromptStep, device: Device) -> None:
        from wdsproc.models.diffusion.prompts import PromptModel

        super().__init__(step.source, CACHE_BYTES)
        self._device, self._outputs = device, step.family.outputs
        self._model = PromptModel(step.index, step.model, step.revision, device, str(step.precision), step.max_tokens)
        empty = Row(_Caption("", False), 0)
        self.compute([empty])
        self._empty: _States = empty.output
        for output, array in zip(self._outputs, self._empty.arrays, strict=True):
            negative = np.zeros_like(array) if self._model.has_zeros_as_negative else array
            with np.errstate(over="ignore"):
                stored = negative if negative.dtype == bool else negative.astype(step.dtype)
            if not np.isfinite(stored).all():
                raise UsageError(
                    f"the empty caption's states overflow `dtype: {step.dtype}` or `precision`. Use float32"
                )
            place = self.large_constants if stored.size >= _LARGE_FROM else self.constants
            place[f"negative_{output}".rstrip("_")] = stored

    def new_rows(self, captions: list[str]) -> Iterator[Row]:
        for caption, is_cut in zip(captions, self._model.are_cut(captions), strict=True):
            yield Row(_Caption(caption, is_cut), self._empty.nbytes)

    def collate(self, rows: list[Row]) -> list[str]:
        """List the texts. The pipeline tokenises them itself, while the device is busy with the batch before."""
        return [row.input.text for row in rows]

    def forward(self, batch: list[str]) -> list[Download]:
        return [self._device.download(tensor) for tensor in self._model(batch)]

    def collect(self, rows: list[Row], launched: list[Download]) -> Iterator[_States]:
        """Yield a copy of each caption's states, so that a cached caption does not keep its whole batch in memory."""
        for row, *arrays in zip(rows, *(download.wait() for download in launched), strict=True):
            yield _States([array.copy() for array in arrays], row.input.is_cut)

    def finish(self, outputs: list[_States], context: bool) -> Result:
        captions, is_single, arrays = outputs, context, {}
        for position, (name, empty) in enumerate(zip(self._outputs, self._empty.arrays, strict=True)):
            each = [caption.arrays[position] for caption in captions]
            arrays[name] = each[0] if is_single else np.array(each, empty.dtype).reshape(-1, *empty.shape)
        counts = {"cut_captions": sum(caption.was_cut for caption in captions), "empty_lists": int(not captions)}
        return Result(arrays, {name: number for name, number in counts.items() if number})
