"""Step `similarity`: the cosine of two embeddings. Of a picture's and its caption's, that is a CLIP score."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PrivateAttr, field_validator

from wdsproc.errors import SampleError, UsageError
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Contents, Specs, Step, Upstream
from wdsproc.steps.encoder import Encoder, Outcome, Result
from wdsproc.steps.origins import require_same_space
from wdsproc.steps.vectors import embedding_rows, unit_length
from wdsproc.terminal import warn


class SimilarityStep(Step):
    sources: Specs = Field(alias="from")
    precision: Literal["float32"] | None = None
    _contents: list[Contents] = PrivateAttr(default_factory=lambda: [Contents(), Contents()])

    @field_validator("sources")
    @classmethod
    def _check_count(cls, sources: Specs) -> Specs:
        if len(sources) != 2:
            raise ValueError("name two embeddings, as in from: [image.npy, caption.npy]")
        return sources

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        return Contents("score")

    def bound(self, upstream: Upstream) -> Self:
        from wdsproc.steps.contents import contents_of  # It needs the list of all steps, which includes this one.

        step, known = self.model_copy(), []
        names = [selector.text for selector in self.selectors]
        makers_of_each = upstream.made_by_selector or [(), ()]
        step._contents = [contents_of(makers[0] if makers else None) for makers in makers_of_each]
        for name, makers in zip(names, makers_of_each, strict=True):
            for maker in makers:
                if contents_of(maker).kind == "embedding":
                    known.append(maker)
                elif contents_of(maker) != Contents():
                    raise UsageError(
                        f"{name} is from the step `{maker['use']}`, which writes no embeddings. "
                        "Name two fields of embeddings in `from`"
                    )
        for maker in known[1:]:
            require_same_space(known[0], maker, " and ".join(names))
        if known and Contents() in step._contents:
            name = names[step._contents.index(Contents())]
            warn(
                f"warning: no built-in step made {name}, so nothing shows that it is in the other embedding's space. "
                "Make sure that one model made both"
            )
        return step

    def load(self, device: Device) -> Encoder:
        return _SimilarityEncoder([selector.text for selector in self.selectors], self._contents)


class _SimilarityEncoder(Encoder):
    def __init__(self, names: list[str], contents: list[Contents]) -> None:
        super().__init__()
        self._names, self._contents = names, contents

    def prepare_sample(self, values: Sequence[Any]) -> Outcome:
        """As in `search`, a sample with several captions scores as its best one."""
        first, second = map(_directions, self._names, values, self._contents)
        if first.shape[1] != second.shape[1]:
            raise SampleError(f"{self._names[0]} is {first.shape[1]} wide, and {self._names[1]} is {second.shape[1]}")
        return Result({"": (first @ second.T).max().clip(-1, 1)})


def _directions(name: str, value: Any, contents: Contents) -> np.ndarray:
    try:
        rows = embedding_rows(value, contents)
    except SampleError as error:
        raise SampleError(f"{name}: {error}") from None
    if not rows.any():
        raise SampleError(f"{name} is all zeros, and so has no cosine")
    return unit_length(rows.astype(np.float64))
