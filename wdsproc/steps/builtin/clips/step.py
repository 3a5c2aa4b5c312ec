"""The options of the step `clips`, and how it reads its field."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from wdsproc.errors import UsageError
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.options import Needs
from wdsproc.format.samples.patterns import match
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Count, Step, Upstream
from wdsproc.steps.builtin.clips.encoder import ClipsEncoder
from wdsproc.steps.builtin.clips.rows import PendingRows
from wdsproc.steps.builtin.clips.windows import Windows, exact
from wdsproc.steps.encoder import Encoder

_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_Positive = Annotated[_Number, Field(ge=0.001)]
_WORST_QUALITY = 51


class ClipsStep(Step):
    cuts_samples = True
    not_recorded: ClassVar[set[str]] = Step.not_recorded | {"dtype"}

    length: _Positive
    stride: _Positive | None = None
    min_length: Annotated[_Number, Field(ge=0)] | None = None
    quality: _Number = 18.0
    size: Count | tuple[Count, Count] | None = None
    fps: Annotated[_Positive, Field(le=1000)] | None = None
    precision: Literal["float32"] | None = None

    @field_validator("dtype")
    @classmethod
    def _refuse_dtype(cls, _: str) -> str:
        raise ValueError("the clips of an array keep its dtype, so leave this key out")

    @field_validator("quality")
    @classmethod
    def _check_quality(cls, quality: float) -> float:
        if not 0 <= quality <= _WORST_QUALITY:
            raise ValueError(
                f"this is H.264's CRF, from 0 (lossless) to {_WORST_QUALITY} (the worst). 18 is the default"
            )
        return quality

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if (self.min_length or 0) > self.length:
            raise ValueError("`min_length` cannot be more than `length`")
        written = self.sources[0] if isinstance(self.sources[0], dict) else {}
        if written.get("as") in ("image", "raw", "text", "bytes"):
            raise ValueError(f"a video, a recording or an array can be cut, and `as: {written['as']}` gives none")
        for name in ("start", "frames"):
            if name in written:
                raise ValueError(f"the whole video is cut, so take `{name}` out of `from`")
        for name in ("size", "fps"):
            if name in written and getattr(self, name):
                raise ValueError(f"`{name}` is given twice, so take it out of `from`")
        return self

    @property
    def needs(self) -> Needs:
        return Needs(kinds=("video", "audio"), arrays=True)

    @property
    def selectors(self) -> list[Selector]:
        """Unlike other readers, this one keeps a recording's channels unless the selector says `mono: true`."""
        needs = replace(self.needs, rules={**(self._picture_rules or {}), "mono": False})
        return [_LongSelector(self.sources[0], needs)]

    @property
    def suffixes(self) -> None:
        return None

    def bound(self, upstream: Upstream) -> Self:
        (selector,) = self.selectors
        given = [
            name
            for name in ("quality", "size", "fps")
            if name in self.model_fields_set and getattr(self, name) is not None
        ]
        if given and not selector.rules:
            raise UsageError(f"`{given[0]}` is for videos, and '{selector.text}' is not read as one")
        return self

    def summarise(self, counts: Mapping[str, float]) -> dict[str, Any]:
        return {name: round(count, 3) for name, count in counts.items()}

    def load(self, device: Device) -> Encoder:
        min_length = self.length if self.min_length is None else self.min_length
        windows = Windows(exact(self.length), exact(self.stride or self.length), exact(min_length))
        video_options = {name: value for name in ("size", "fps") if (value := getattr(self, name))}
        return ClipsEncoder(windows, self.quality, video_options)


class _LongSelector(Selector):
    """It leaves a plain `.npy` member unread, since that may be larger than memory."""

    def fetch(self, sample: Sample) -> Any:
        positions, is_glob = match(self.patterns, sample.fields)
        if len(positions) == 1 and not (is_glob or self._kind or self._expression):
            (at,) = positions
            if sample.fields[at].lower().rpartition(".")[2] == "npy":
                return PendingRows(
                    sample.fields[at], StoredMember(sample.sources[at], sample.offsets[at], sample.sizes[at])
                )
        return super().fetch(sample)
