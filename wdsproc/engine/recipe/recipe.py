"""A checked recipe: what to read, which steps to run, and where to write."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from wdsproc.engine.recipe.recipe_file import read_recipe_file
from wdsproc.engine.recipe.renaming import Renaming
from wdsproc.errors import UsageError, suggestion
from wdsproc.format.dataset.records import Note
from wdsproc.format.samples.options import Options
from wdsproc.format.samples.sample import repeated_field
from wdsproc.format.samples.selectors import FieldFilter
from wdsproc.format.storage.addresses import (
    CACHED,
    PIPE,
    Address,
    Addresses,
    as_list,
    is_http,
    is_remote,
    join,
    local_path,
    resolved,
)
from wdsproc.steps import BUILT_IN
from wdsproc.steps.base import Step, Texts
from wdsproc.steps.user.step import UserStep

RecipeSource = Address | Mapping[str, Any]
_Model = TypeVar("_Model", bound=BaseModel)
_STEP_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")


@dataclass(frozen=True)
class MaxRejects:
    text: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\d+|\d+(\.\d+)? ?%", self.text):
            raise UsageError(f"max_rejects must be a count such as 10 or a share such as 5%, not {self.text}")

    def allowed(self, n_samples: int) -> int:
        """How many of so many samples may be rejected."""
        if not self.text.endswith("%"):
            return int(self.text)
        return math.ceil(Fraction(self.text.rstrip(" %")) * n_samples / 100)

    def complaint(self, total: int, noun: str, first: Note) -> str:
        return (
            f"more than {self.allowed(total):,} of its {total:,} {noun} were rejected "
            f"(max_rejects: {self.text}). Mend the cause, or raise max_rejects. "
            f"The first was {first}\n{first.traceback}".rstrip()
        )


@dataclass(frozen=True)
class Split:
    inputs: list[str]
    output: str
    add_ons: list[str]


@dataclass(frozen=True)
class Recipe:
    folder: Path  # What relative paths are relative to.
    splits: list[Split]
    keep: FieldFilter
    max_rejects: MaxRejects
    steps: dict[str, Step]
    rename: Renaming
    reuse: list[str]
    split_names: list[str]


def _path_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_path_as_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class _Entries(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: Annotated[Texts, BeforeValidator(_path_as_text), Field(min_length=1)]
    output: Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
    splits: Texts | None = None
    keep: Texts = ["*"]
    max_rejects: str = Field("5%", coerce_numbers_to_str=True)
    steps: dict[str, dict[str, Any]] | None = None
    join: Annotated[Texts, BeforeValidator(_path_as_text)] = []
    rename: dict[str, str] = {}
    reuse: Annotated[Texts, BeforeValidator(_path_as_text)] = []


def load_recipe(source: RecipeSource, input: Addresses | None = None, output: Address | None = None) -> Recipe:
    """`input` and `output` replace the recipe's own, and are relative to the working folder."""
    if isinstance(source, Mapping):
        folder, content, title = Path.cwd(), dict(source), "the recipe"
    else:
        folder, content, title = Path(source).absolute().parent, read_recipe_file(Path(source)), os.fspath(source)
    try:
        if not isinstance(content, dict):
            raise UsageError("it must be a mapping with the keys input, output and steps")
        if input is not None:
            content["input"] = list(map(_from_working_folder, as_list(input)))
        if output is not None:
            content["output"] = _from_working_folder(os.fspath(output))
        entries = _validate(_Entries, content, "", folder)
        steps = {name: _step(name, options, folder) for name, options in (entries.steps or {}).items()}
        rename = Renaming(entries.rename)
        _refuse_shared_fields(steps, rename)
        _check_place_of_clips(steps)
        if not entries.keep and all(step.suffixes == [] for step in steps.values()):
            raise UsageError("with `keep: []` and no step that writes a field, there is nothing to write")
        splits, keep, max_rejects = _splits(entries, folder), FieldFilter(entries.keep), MaxRejects(entries.max_rejects)
        reuse = [resolved(address, folder) for address in entries.reuse]
        if resolved(entries.output, folder) in reuse:
            raise UsageError("`reuse` names the output itself, whose results are reused in any case. Take it out")
        return Recipe(folder, splits, keep, max_rejects, steps, rename, reuse, entries.splits or [])
    except UsageError as error:
        raise UsageError(f"{title}: {error}") from None


def _from_working_folder(address: str) -> Address:
    return address if address.startswith(PIPE) or is_remote(address) else local_path(address)


def _splits(entries: _Entries, folder: Path) -> list[Split]:
    output = resolved(entries.output, folder)
    if is_http(output) or output.startswith(CACHED):
        raise UsageError("the output cannot be a web address or a cache. Name a folder, or one in an object store")
    if not entries.splits:
        return [Split(entries.input, output, entries.join)]
    if any(address.startswith(PIPE) for address in entries.input):
        raise UsageError("`splits` names folders inside the input, so the input cannot be a pipe")
    if len(set(entries.splits)) < len(entries.splits):
        raise UsageError("`splits` names a split twice")
    return [
        Split(
            [join(address, split) for address in entries.input],
            resolved(join(output, split)),
            [join(address, split) for address in entries.join],
        )
        for split in entries.splits
    ]


def _step(name: str, options: dict[str, Any], folder: Path) -> Step:
    if not _STEP_NAME.fullmatch(name):
        raise UsageError(f"the step name '{name}' becomes a field name, so use only letters, digits, _ and -")
    use = options.get("use")
    if not isinstance(use, str) or (use not in BUILT_IN and ":" not in use):
        problem = "the key 'use' is missing." if use is None else f"there is no step '{use}'."
        raise UsageError(
            f"steps.{name}: {problem}{suggestion(str(use), BUILT_IN)} "
            f"`use` is one of {', '.join(BUILT_IN)}, or your own as file.py:name"
        )
    step = _validate(BUILT_IN.get(use, UserStep), options, f"steps.{name}.", folder)
    try:
        _ = step.selectors
    except UsageError as error:
        raise UsageError(f"steps.{name}.from: {error}") from None
    return step


def _check_place_of_clips(steps: dict[str, Step]) -> None:
    writers = [name for name, step in steps.items() if step.suffixes != []]
    for name in writers[1:]:
        if steps[name].cuts_samples:
            raise UsageError(
                f"steps.{name}: it cuts samples into clips, so it must be the first step that writes, "
                f"and {writers[0]} comes before it. Change their order, or run them as two recipes"
            )


def _refuse_shared_fields(steps: dict[str, Step], rename: Renaming) -> None:
    writers: dict[str, str] = {}
    for name, step in steps.items():
        for field in (name, *(name + suffix for suffix in step.suffixes or [])):
            if (other := writers.setdefault(field.lower(), name)) != name:
                raise UsageError(f"the steps {other} and {name} would both write {field}. Rename one of them")
    written = tuple(name + suffix for name, step in steps.items() for suffix in step.suffixes or [])
    if repeated := repeated_field(rename.names_of(written)):
        raise UsageError(f"rename: two of the steps' fields would be written as {repeated}")


def _validate(model: type[_Model], content: dict[str, Any], where: str, folder: Path) -> _Model:
    try:
        return model.model_validate(content, context={"folder": folder})
    except ValidationError as error:
        keys = [field.alias or name for name, field in model.model_fields.items()]
        problems: dict[str, str] = {}
        for detail in error.errors():
            depth = 2 if detail["loc"][:1] == ("steps",) else 1
            place = (where + ".".join(map(str, detail["loc"][:depth]))).rstrip(".")
            problems.setdefault(place, f"{place}: {_problem(detail, keys)}")
        raise UsageError("\n  ".join(problems.values())) from None


def _problem(detail: Mapping[str, Any], keys: list[str]) -> str:
    if detail["type"] == "extra_forbidden":
        if "from" in keys and (key := detail["loc"][0]) in ("as", "default", *Options.model_fields):
            return f"unknown key. It belongs in the selector, as in from: {{field: ..., {key}: ...}}"
        return "unknown key." + (suggestion(str(detail["loc"][0]), keys) or f" The keys are {', '.join(keys)}")
    if detail["type"] == "missing":
        return "this key is missing"
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    return f"{detail['msg'].removeprefix('Input ')} (found {detail['input']!r:.80})"
