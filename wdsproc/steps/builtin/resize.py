"""Step `resize`: a picture, or each of a sequence's frames, as a smaller picture file."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from wdsproc.errors import SampleError
from wdsproc.format.samples import codecs, images
from wdsproc.format.samples.options import Needs, Options, Size
from wdsproc.format.samples.patterns import WILDCARD
from wdsproc.format.samples.picture_writing import check_sides
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Count, Step
from wdsproc.steps.encoder import Encoder


class ResizeStep(Step):
    not_identifying: ClassVar[set[str]] = Step.not_identifying | {"dtype"}
    not_recorded: ClassVar[set[str]] = Step.not_recorded | {"dtype"}

    size: Count | tuple[Count, Count]
    format: Literal["jpg", "png", "webp"] = "jpg"
    quality: Annotated[int, Field(ge=1, le=100, strict=True)] = 95
    precision: Literal["float32"] | None = None

    @field_validator("format", mode="before")
    @classmethod
    def _as_extension(cls, name: Any) -> Any:
        return name.lower().replace("jpeg", "jpg") if isinstance(name, str) else name

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.format == "png" and "quality" in self.model_fields_set:
            raise ValueError("PNG is lossless, and so has no `quality`")
        if isinstance(self.size, tuple):
            try:
                check_sides(self.format, *self.size)
            except SampleError as error:
                raise ValueError(str(error)) from None
        return self

    @property
    def needs(self) -> Needs:
        return Needs(kinds=("image", "video"), arrays=True)

    @property
    def suffixes(self) -> list[str] | None:
        """Frames are numbered, and only a sample tells how many it has."""
        (source,), (selector,) = self.sources, self.selectors
        named_kind = source.get("as") if isinstance(source, dict) else None
        has_picture_names = all(codecs.extension(pattern) in images.EXTENSIONS for pattern in selector.patterns)
        reads_pictures = named_kind == "image" if named_kind else has_picture_names
        return [f".{self.format}"] if reads_pictures and not any(map(WILDCARD.search, selector.patterns)) else None

    def size_for(self, height: int, width: int) -> Size:
        """A short side never enlarges."""
        if isinstance(self.size, int) and min(height, width) <= self.size:
            return height, width
        return Options(size=self.size).resized(height, width)

    def load(self, device: Device) -> Encoder:
        from wdsproc.steps.builtin.resize_encoder import ResizeEncoder

        return ResizeEncoder(self)
