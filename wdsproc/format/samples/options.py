"""The options of a selector in long form. Each kind of member says which of them it takes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, field_validator

Size = tuple[int, int]  # Height and width.
_Count = Annotated[int, Field(gt=0, strict=True)]
_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]

# How pictures are decoded where a selector does not say.
AS_SHOWN = {"orientation": "upright", "background": "white"}
AS_STORED = {"orientation": "stored", "background": "none"}


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    orientation: Literal["upright", "stored"] = "upright"
    background: Literal["white", "black", "none"] = "white"
    fast: StrictBool = False
    size: _Count | tuple[_Count, _Count] | None = None
    fps: Annotated[_Number, Field(gt=0)] | None = None
    frames: _Count | None = None
    start: Annotated[_Number, Field(ge=0)] | Literal["random"] = 0.0
    sample_rate: Annotated[int, Field(ge=100, le=1_000_000, strict=True)] | None = None
    mono: StrictBool = True
    encoding: str | None = None

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(f"Python knows no text encoding '{name}'") from None
        return name

    def resized(self, height: int, width: int) -> Size:
        """Return the size to which the option `size` scales a picture. A single number sets the short side."""
        if not isinstance(self.size, int):
            return self.size or (height, width)
        long_side = int(self.size * max(height, width) / min(height, width))
        return (self.size, long_side) if height <= width else (long_side, self.size)


@dataclass(frozen=True)
class Needs:
    """What the step or loader that uses a selector wants from it, beyond what the user wrote."""

    kinds: tuple[str, ...] = ()  # The first that fits reads a member whose extension says nothing.
    stride: int = 1  # Of a sequence of frames, only 0, s, 2s, ... are wanted.
    arrays: bool = False  # NumPy's arrays are wanted in place of torch's tensors.
    rules: dict[str, Any] | None = None  # The default orientation and background, in place of `AS_SHOWN`.
