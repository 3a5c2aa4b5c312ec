"""What `.wdsproc/` remembers: a record for each finished shard, and notes on single samples."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from wdsproc.format.dataset.info import FieldSpec
from wdsproc.format.storage.atomic import Stamp


@dataclass(frozen=True, slots=True)
class FileIdentity:
    """A file's content, and the stamp that stands for it while it stays the same."""

    size: int
    version: int | str
    digest: str

    def has(self, stamp: Stamp) -> bool:
        return (self.size, self.version) == stamp and self.version != ""


@dataclass(frozen=True, slots=True)
class StepRecord:
    name: str
    key: str  # The step's fingerprint.
    suffixes: list[str]  # Its fields, less its name: ".npy", "_mask.npy".
    n_dropped: int
    counts: dict[str, float]


@dataclass(frozen=True, slots=True)
class Record:
    """Proof that one input shard was processed, and how."""

    stem: str
    place: str
    source: FileIdentity
    output: FileIdentity | None  # None when no sample was left to write.
    steps: list[StepRecord]
    keep: list[str]
    limits: list[int]
    n_samples: int
    n_filtered: int
    n_rejected: int
    skipped: dict[str, int]
    fields: dict[str, FieldSpec]
    finished_at: float

    @property
    def n_in(self) -> int:
        return self.n_samples + self.n_filtered + self.n_rejected

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        nested: dict[str, Any] = {
            "source": FileIdentity(**stored["source"]),
            "output": stored["output"] and FileIdentity(**stored["output"]),
            "steps": [StepRecord(**step) for step in stored["steps"]],
            "fields": {name: _field_spec(**spec) for name, spec in stored["fields"].items()},
        }
        return cls(**stored | nested)


@dataclass(frozen=True, slots=True)
class Note:
    """What a step had to say about one sample."""

    key: str
    outcome: Literal["rejected", "filtered", "counted"]
    step: str | None = None  # None when the sample was unusable before any step.
    step_key: str | None = None  # The step's fingerprint.
    reason: str = ""
    traceback: str = ""
    counts: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"key {self.key}" + (f", step {self.step}" if self.step else "") + f": {self.reason}"


@dataclass
class RunState:
    """What the latest run set out to do, and what earlier runs settled."""

    format_version: int
    pins: dict[str, Any] = field(default_factory=dict)
    identities: dict[str, dict[str, Any]] = field(default_factory=dict)  # By fingerprint: what it covers.
    n_shards: int = 0
    pending: list[str] = field(default_factory=list)
    started_at: float = 0.0
    forced: dict[str, float] = field(default_factory=dict)  # Records that --force has yet to replace: `finished_at`.


def _as_dict(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


_JSON = json.JSONEncoder(default=_as_dict, separators=(",", ":"), check_circular=False)


def json_line(value: Any) -> bytes:
    return _JSON.encode(value).encode() + b"\n"


def _field_spec(dtype: str | None, shape: list[int | None] | None, count: int) -> FieldSpec:
    return FieldSpec(dtype, None if shape is None else tuple(shape), count)
