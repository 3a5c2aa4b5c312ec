"""`dataset_info.json`: what a dataset holds and what made it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from wdsproc.errors import UsageError, WdsprocError
from wdsproc.format.dataset.checked_json import validated
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.addresses import Address
from wdsproc.format.storage.atomic import parse_json_object
from wdsproc.format.storage.filesystem import Folder

INFO_NAME = "dataset_info.json"
FORMAT_VERSION = 1
PINS_KEY = "wdsproc_pins"
DEDUP_KEY = "wdsproc_dedup"
RENAME_KEY = "wdsproc_rename"
Info = dict[str, Any]

# An output inherits every key of its input's file except these.
_OWN_KEYS = (
    "format_version",
    "complete",
    "n_samples",
    "n_filtered",
    "n_rejected",
    "n_cut",
    "n_clips",
    "wids_version",
    "shardlist",
    "fields",
    "steps",
    PINS_KEY,
    DEDUP_KEY,
    RENAME_KEY,
)


@dataclass(frozen=True, slots=True)
class FieldSpec:
    """What the values of a field have in common. None stands for whatever varies."""

    dtype: str | None
    shape: tuple[int | None, ...] | None
    count: int = 1

    def __add__(self, other: "FieldSpec") -> "FieldSpec":
        shape = self.shape
        if shape is None or other.shape is None or len(shape) != len(other.shape):
            shape = None
        elif shape != other.shape:
            shape = tuple(ours if ours == theirs else None for ours, theirs in zip(shape, other.shape, strict=True))
        return FieldSpec(self.dtype if self.dtype == other.dtype else None, shape, self.count + other.count)

    def declaration(self, n_samples: int) -> dict[str, Any]:
        optional = {"optional": True} if self.count < n_samples else {}
        return {"dtype": self.dtype, "shape": None if self.shape is None else list(self.shape), **optional}


@dataclass
class _ShardEntry:
    url: str
    nsamples: int
    filesize: int
    xxh3_128: str
    source_xxh3_128: str | None


@dataclass
class _StepEntry:
    key: str
    use: str
    options: dict[str, Any]
    fields: list[str]
    counts: dict[str, Any]
    constants: dict[str, Any]


@dataclass
class _Finished:
    """What every reader relies on in a finished dataset's file."""

    n_samples: int
    fields: dict[str, FieldSpec]
    steps: dict[str, _StepEntry]
    shardlist: list[_ShardEntry]
    wdsproc_pins: dict[str, Any] | None = None


def add_specs(total: dict[str, FieldSpec], more: Mapping[str, FieldSpec]) -> None:
    for field, spec in more.items():
        total[field] = total[field] + spec if field in total else spec


class DamagedInfoError(UsageError):
    """A `dataset_info.json` cannot be read."""


def read_info(folder: Address, name: str = INFO_NAME) -> Info:
    """Read and check a folder's `dataset_info.json`. The result is empty if the folder has none."""
    place = Folder.at(folder)
    data, path = place.read(name), place.address_of(name)
    try:
        info = {} if data is None else parse_json_object(data, path)
    except UsageError as error:
        raise DamagedInfoError(str(error)) from None
    if is_ours(info):
        check_format_version(info["format_version"], path)
        try:
            if info["complete"]:
                validated(_Finished, info)
        except ValidationError as error:
            problem = error.errors()[0]
            raise DamagedInfoError(
                f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
            ) from None
    return info


def is_ours(info: Info) -> bool:
    """Whether wdsproc wrote this file. Other tools use the name `dataset_info.json` too."""
    return isinstance(info.get("format_version"), int) and "complete" in info


def is_unfinished(info: Info) -> bool:
    return is_ours(info) and not info["complete"]


def is_from_run(info: Info) -> bool:
    """Whether it describes a finished output of `wdsproc run`. Packed shards name no source."""
    if not (is_ours(info) and info["complete"]) or DEDUP_KEY in info:
        return False
    shards = info["shardlist"]
    return all(entry["source_xxh3_128"] for entry in shards) if shards else PINS_KEY in info


def check_format_version(version: int, path: Address) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}, and this wdsproc reads {FORMAT_VERSION}. Upgrade it")


def require_finished(info: Info, folder: Address) -> None:
    if is_unfinished(info):
        raise WdsprocError(
            f"{folder} is unfinished: the command that writes it is still running, or was stopped. "
            "Run that command again to finish it; `wdsproc inspect` shows how far it got"
        )


def shard_entry(stem: str, n_samples: int, size: int, digest: str, source_digest: str | None) -> dict[str, Any]:
    return {
        "url": f"{stem}.tar",
        "nsamples": n_samples,
        "filesize": size,
        "xxh3_128": digest,
        "source_xxh3_128": source_digest,
    }


def unfinished_info() -> Info:
    return {"format_version": FORMAT_VERSION, "complete": False}


def finished_info(
    inherited: Info,
    shards: Iterable[dict[str, Any]],
    fields: Mapping[str, Any],
    steps: Mapping[str, Any],
    n_filtered: int = 0,
    n_rejected: int = 0,
) -> Info:
    shardlist = list(shards)
    n_samples = sum(shard["nsamples"] for shard in shardlist)
    info = {key: value for key, value in inherited.items() if key not in _OWN_KEYS}
    if "n_sequences" in info:
        info["n_sequences"] = n_samples
    return info | {
        "format_version": FORMAT_VERSION,
        "complete": True,
        "n_samples": n_samples,
        "n_filtered": n_filtered,
        "n_rejected": n_rejected,
        "fields": dict(fields),
        "steps": dict(steps),
        "wids_version": 1,
        "shardlist": shardlist,
    }


def declared(info: Info, key: str) -> dict[str, Any]:
    """Return a section such as `fields` or `steps`. It is empty for another tool's file, where it may mean anything."""
    return info.get(key, {}) if is_ours(info) else {}


def step_of_field(info: Info, field: str) -> dict[str, Any] | None:
    """The entry in `steps` of the step that wrote a field."""
    steps = declared(info, "steps").values()
    return next((step for step in steps if field.lower() in map(str.lower, step["fields"])), None)


def written_names(entry: Mapping[str, Any]) -> dict[str, str]:
    """Map each name that a step gave a field to the name that the field has in the shards, after `rename`."""
    return dict(zip(entry.get("fields_before_rename", entry["fields"]), entry["fields"], strict=True))


def written_name(entry: Mapping[str, Any], field: str) -> str:
    return written_names(entry).get(field, field)


def steps_selected(info: Info, selector: Selector) -> list[dict[str, Any]]:
    """The entries of the steps whose fields a selector reads."""
    return [step for step in declared(info, "steps").values() if selector.positions(tuple(step["fields"]))]


def rival_fields(steps_of_datasets: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the fields that two of the datasets made with different models or options."""
    fingerprints: dict[str, str] = {}
    rivals = []
    for step in (step for steps in steps_of_datasets for step in steps.values()):
        for field in step["fields"]:
            first_fingerprint = fingerprints.setdefault(field.lower(), step["key"])
            if first_fingerprint != step["key"]:
                rivals.append(field)
    return list(dict.fromkeys(rivals))


def encode_info(info: Info) -> bytes:
    """Indented JSON, except that each shard and each list of numbers stays on one line."""

    def render(value: Any, indent: str) -> str:
        inner = indent + "  "
        if isinstance(value, dict) and value:
            lines = (f"{inner}{json.dumps(key)}: {render(item, inner)}" for key, item in value.items())
            return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
        return json.dumps(value)

    return (render(info, "") + "\n").encode()
