"""What the engine needs from a step: its options, its identity, and an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from wdsproc.format.dataset.info import Info
from wdsproc.format.samples.selectors import Selector
from wdsproc.models.transfer import Device
from wdsproc.steps.encoder import Encoder
from wdsproc.steps.pins import Pins

Precision = Literal["float32", "bfloat16", "float16"]
Count = Annotated[int, Field(gt=0, strict=True)]
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def recipe_folder(validation: ValidationInfo) -> Path:
    assert validation.context is not None
    folder: Path = validation.context["folder"]
    return folder


@dataclass(frozen=True)
class Upstream:
    """What is known of a step's input before any sample is read."""

    infos: Sequence[Info] = ()  # Of each input folder.
    outputs: Collection[str] = ()  # The run's output folders.
    made_by: Sequence[dict[str, Any]] = ()  # The steps that wrote what it reads, as `dataset_info.json` has them.


@dataclass(frozen=True)
class Contents:
    """What a step's main field is. Code outside `steps/` asks this, and never tests a step's name."""

    kind: Literal["embedding", "latent", "tokens", "reward", "unknown"] = "unknown"
    of: Literal["pictures", "text", "motion", "actions", "unknown"] = "unknown"
    is_pooled: bool = False  # One row stands for all of a caption's tokens, or for all of a sequence's frames.


class Step(BaseModel, ABC):
    """A step's entry in the recipe."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # Raised whenever the same options come to give other values, and when a default changes.
    values_version: ClassVar[int] = 1
    # Options that do not change values, or that `identity` replaces with what they stand for.
    not_identifying: ClassVar[set[str]] = {"batch_size", "compile"}

    not_recorded: ClassVar[set[str]] = {"use", "batch_size", "compile", "precision", "revision"}
    # Options that YAML must not take for numbers, besides `version` and `revision`.
    read_as_text: ClassVar[tuple[str, ...]] = ()

    use: str
    sources: Texts = Field(alias="from", min_length=1, max_length=1)
    batch_size: Count | None = None
    dtype: Literal["float32", "float16", "float64"] = "float32"
    precision: Precision | None = None

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        """From the options that `provenance` recorded, so that it is known for every dataset."""
        return Contents()

    @property
    def title(self) -> str:
        """What is loaded, for messages."""
        return self.use

    @property
    def selectors(self) -> list[Selector]:
        return [Selector(text) for text in self.sources]

    @property
    def suffixes(self) -> list[str] | None:
        """What follows the step's name in each field that it writes; None if only running it can tell."""
        return [".npy"]

    def settled(self, pins: Pins) -> Self:
        """A copy with the defaults that depend on the machine or the day filled in."""
        return self.model_copy(update={"precision": self.precision or "float32"})

    def bound(self, upstream: Upstream) -> Self:
        """A settled step, completed from its input and checked against it."""
        return self

    def identity(self, pins: Pins) -> dict[str, Any]:
        """All that decides a settled step's values. Defaults stay out, so a new option changes no old fingerprint."""
        options = self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=self.not_identifying)
        return options | {"values_version": self.values_version}

    def provenance(self, pins: Pins) -> dict[str, Any]:
        """What `dataset_info.json` says about a settled step, beside its fingerprint and fields."""
        options = self.model_dump(mode="json", by_alias=True, exclude=self.not_recorded)
        if len(self.sources) == 1:
            options["from"] = self.sources[0]
        return {"use": self.use, "options": options, "precision": self.precision}

    def summarise(self, counts: Mapping[str, float]) -> dict[str, Any]:
        """What to report, from the sums of its results' counts."""
        return dict(counts)

    def default_batch_size(self, on_gpu: bool) -> int:
        """In rows. A step that needs no device has no batches."""
        return 1

    def own_files(self) -> list[Path]:
        """What a node must be sent, if it lacks them, to run a user's step."""
        return []

    def copied_to(self, root: Path) -> Self:
        """The step on a node where those files are under this root."""
        return self

    @abstractmethod
    def load(self, device: Device) -> Encoder: ...


def describe_value(value: Any) -> str:
    return f"a {value.dtype} array of shape {value.shape}" if hasattr(value, "shape") else f"{value!r:.60}"
