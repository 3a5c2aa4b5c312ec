"""The interface that the engine needs from a step: its options, its identity, and an encoder."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationInfo

from wdsproc.format.dataset.info import Info
from wdsproc.format.samples.options import AS_STORED, Needs
from wdsproc.format.samples.selectors import Selector
from wdsproc.models.transfer import Device
from wdsproc.steps.encoder import Encoder
from wdsproc.steps.pins import Pins

Precision = Literal["float32", "bfloat16", "float16"]
Count = Annotated[int, Field(gt=0, strict=True)]
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def _as_selectors(value: Any) -> Any:
    specs = value if isinstance(value, list | tuple) else [value]
    for spec in specs:
        if not isinstance(spec, str | Mapping):
            raise ValueError(f"a selector is text, or a mapping such as {{field: mp4, as: video}}, not {spec!r:.80}")
        if isinstance(spec, Mapping) and spec.get("start") == "random":
            raise ValueError("`start: random` is for the loader, since a step's results are computed only once")
        try:
            json.dumps(spec, sort_keys=True)
        except TypeError as error:
            raise ValueError(f"a selector holds only plain values, such as JSON can hold ({error})") from None
    return specs


Specs = Annotated[list[str | dict[str, Any]], BeforeValidator(_as_selectors)]


def recipe_folder(validation: ValidationInfo) -> Path:
    assert validation.context is not None
    folder: Path = validation.context["folder"]
    return folder


@dataclass(frozen=True)
class Upstream:
    """What is known of a step's input before any sample is read."""

    infos: Sequence[Info] = ()  # The dataset_info.json of each input folder.
    outputs: Collection[str] = ()  # The run's output folders.
    add_on_infos: Sequence[Info] = ()  # The same for each folder that `join` names.
    # For each selector, the steps that wrote what it reads, as `dataset_info.json` has them.
    made_by_selector: Sequence[Sequence[dict[str, Any]]] = ()

    @property
    def made_by(self) -> Sequence[dict[str, Any]]:
        """The steps that wrote what the first selector reads."""
        return self.made_by_selector[0] if self.made_by_selector else ()


@dataclass(frozen=True)
class Contents:
    """What a step's main field is. Code outside `steps/` asks this, and never tests a step's name."""

    kind: Literal["embedding", "latent", "states", "tokens", "reward", "score", "unknown"] = "unknown"
    of: Literal["pictures", "text", "motion", "actions", "audio", "unknown"] = "unknown"
    is_pooled: bool = False  # One row stands for all of a caption's tokens, or for all of a sequence's frames.


class Step(BaseModel, ABC):
    """A step's entry in the recipe.

    A step is immutable. Before a run, `settled` and then `bound` return completed copies of it. The engine hashes the
    last copy's `identity` into a fingerprint, and each worker calls `load` to get an encoder.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    # Raise this whenever the same options come to give other values, or a default changes.
    values_version: ClassVar[int] = 1
    # Options that do not change values, or that `identity` replaces with what they stand for.
    not_identifying: ClassVar[set[str]] = {"batch_size", "compile"}
    # Options that `provenance` leaves out of the recorded options.
    not_recorded: ClassVar[set[str]] = {"use", "batch_size", "compile", "precision", "revision"}
    # Options that YAML must not take for numbers, besides `version` and `revision`.
    read_as_text: ClassVar[tuple[str, ...]] = ()
    # Its outcomes are `Clips`, which take the place of their sample and lack the member that it read.
    cuts_samples: ClassVar[bool] = False

    use: str
    sources: Specs = Field(alias="from", min_length=1, max_length=1)
    batch_size: Count | None = None
    dtype: Literal["float32", "float16", "float64"] = "float32"
    precision: Precision | None = None
    _picture_rules: dict[str, str] | None = PrivateAttr(None)

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        """Say what the main field is. This needs only the recorded options, so it also works for old datasets."""
        return Contents()

    @property
    def title(self) -> str:
        """The name of what the step loads, for messages."""
        return self.use

    @property
    def needs(self) -> Needs:
        """How the step's fields are decoded, where `from` does not say."""
        return Needs(arrays=True)

    @property
    def selectors(self) -> list[Selector]:
        needs = replace(self.needs, rules=self._picture_rules)
        return [Selector(spec, needs) for spec in self.sources]

    @property
    def source(self) -> str:
        """The first selector in short form."""
        first = self.sources[0]
        return first if isinstance(first, str) else str(first["field"])

    @property
    def suffixes(self) -> list[str] | None:
        """What follows the step's name in each field that it writes, or None if only running it can tell."""
        return [".npy"]

    def settled(self, pins: Pins) -> Self:
        """Return a copy with the defaults that can vary between runs filled in, such as precision and revision."""
        step = self.model_copy(update={"precision": self.precision or "float32"})
        step._picture_rules = pins.picture_rules()
        return step

    def bound(self, upstream: Upstream) -> Self:
        """Check a settled step against its input, and return it with whatever it takes from there."""
        return self

    def identity(self, pins: Pins) -> dict[str, Any]:
        """Return all that decides a settled step's values.

        Options that have their default are left out, so that adding an option changes no existing fingerprint.
        """
        options = self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=self.not_identifying)
        selectors = self.selectors[: len(self.sources)]
        return options | {"from": [selector.identity for selector in selectors], "values_version": self.values_version}

    def provenance(self, pins: Pins) -> dict[str, Any]:
        """Return what `dataset_info.json` records about a settled step, beside its fingerprint and fields."""
        options = self.model_dump(mode="json", by_alias=True, exclude=self.not_recorded)
        if len(self.sources) == 1:
            options["from"] = self.sources[0]
        entry = {"use": self.use, "options": options, "precision": self.precision}
        if self._picture_rules != AS_STORED and any(selector.rules for selector in self.selectors):
            entry["pictures"] = self._picture_rules
        return entry

    def summarise(self, counts: Mapping[str, float]) -> dict[str, Any]:
        """Turn the sums of the results' counts into the figures that a run reports."""
        return dict(counts)

    def default_batch_size(self, on_gpu: bool) -> int:
        """Return the number of rows in a batch. A step that needs no device has no batches."""
        return 1

    def own_files(self) -> list[Path]:
        """List the files that a cluster's node needs to run a user's step."""
        return []

    def hidden_files(self) -> dict[str, Path]:
        """List the dot files in the folders that the step reads, by names that stay the same when those move."""
        return {}

    def copied_to(self, root: Path) -> Self:
        """Return the step for a node on which `own_files` have been copied under this root."""
        return self

    @abstractmethod
    def load(self, device: Device) -> Encoder: ...


def describe_value(value: Any) -> str:
    return f"a {value.dtype} array of shape {value.shape}" if hasattr(value, "shape") else f"{value!r:.60}"
