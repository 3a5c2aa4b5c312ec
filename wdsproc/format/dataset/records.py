"""What `.wdsproc/` remembers: a record for each finished shard, and notes on single samples."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from operator import add
from typing import Any, Literal

from wdsproc.format.dataset.info import FieldSpec
from wdsproc.format.storage.atomic import Stamp

Counts = dict[str, int | float]  # With `float` alone, pydantic would turn every count into one.
UNKNOWN_SIZE = -1


@dataclass(frozen=True, slots=True)
class FileIdentity:
    """A file's checksum, with the size and version by which to tell cheaply that it has not changed since."""

    size: int
    version: int | str
    digest: str

    def has(self, stamp: Stamp) -> bool:
        return (self.size, self.version) == stamp and self.version != ""

    def may_have_size(self, size: int) -> bool:
        return self.size in (size, UNKNOWN_SIZE)


@dataclass(frozen=True, slots=True)
class StepRecord:
    name: str
    key: str  # The step's fingerprint.
    suffixes: list[str]  # Its fields' names without the step's name, such as ".npy" and "_mask.npy".
    n_dropped: int
    counts: Counts
    add_ons: list[str] = field(default_factory=list)  # The digests of the add-on shards whose fields it reads.


@dataclass(frozen=True, slots=True)
class ClipCounts:
    """`n_cut` samples gave `n_clips` clips. The record's other counts include the clips that were dropped."""

    n_cut: int = 0
    n_clips: int = 0
    n_filtered: int = 0
    n_rejected: int = 0

    def __add__(self, other: "ClipCounts") -> "ClipCounts":
        return ClipCounts(*map(add, astuple(self), astuple(other)))


@dataclass(frozen=True, slots=True)
class Record:
    """Proof that one input shard was processed, and how."""

    stem: str
    place: str  # The input shard's `ShardLocation.place`.
    source: FileIdentity
    output: FileIdentity | None  # None when no sample was left to write.
    steps: list[StepRecord]
    keep: list[str]
    limits: list[int]  # What `limits.sample_limits` gave.
    n_samples: int
    n_filtered: int
    n_rejected: int
    skipped: dict[str, int]
    fields: dict[str, FieldSpec]
    finished_at: float
    # The first release wrote none of the following.
    notes: FileIdentity | None = None
    rejects: FileIdentity | None = None
    pins: dict[str, Any] | None = None  # A copy of what `run.json` has settled.
    retry_rejected: bool = False  # `--retry-rejected` has yet to reach this shard.
    add_ons: list[str] = field(default_factory=list)  # The digest of each joined shard, or "" where there is none.
    n_not_joined: int = 0  # The filtered samples that an add-on lacks.
    table: FileIdentity | None = None  # Its result table.
    rename: dict[str, str] = field(default_factory=dict)
    clips: ClipCounts | None = None  # If the recipe cuts samples into clips.

    @property
    def n_in(self) -> int:
        n_gained = self.clips.n_clips - self.clips.n_cut if self.clips else 0
        return self.n_samples + self.n_filtered + self.n_rejected - n_gained

    @property
    def has_notes(self) -> bool:
        return bool(self.n_filtered or self.n_rejected or any(step.counts for step in self.steps))

    @property
    def is_rebuilt(self) -> bool:
        """Whether the record was rebuilt from `dataset_info.json`. It then says only enough to find results."""
        return self.source.size == UNKNOWN_SIZE


@dataclass(frozen=True, slots=True)
class Note:
    """Why one sample was rejected or filtered, or what a step counted in it."""

    key: str
    outcome: Literal["rejected", "filtered", "counted"]
    step: str | None = None  # None when the sample was left out before any step.
    step_key: str | None = None  # The step's fingerprint.
    reason: str = ""
    traceback: str = ""
    counts: Counts = field(default_factory=dict)

    def __str__(self) -> str:
        return f"key {self.key}" + (f", step {self.step}" if self.step else "") + f": {self.reason}"


class NoteTotals:
    """The totals of a shard's notes, to compare with the counts in its record."""

    def __init__(self, notes: Iterable[Note]) -> None:
        self.outcomes = Counter[str]()
        self.n_dropped = Counter[str | None]()  # By step.
        self.counts = defaultdict[str | None, Counter[str]](Counter)  # By step.
        for note in notes:
            self.outcomes[note.outcome] += 1
            self.n_dropped[note.step] += note.outcome != "counted"
            self.counts[note.step].update(note.counts)

    def agree_with(self, record: Record) -> bool:
        if (self.outcomes["filtered"], self.outcomes["rejected"]) != (record.n_filtered, record.n_rejected):
            return False
        return all((self.n_dropped[it.name], self.counts[it.name]) == (it.n_dropped, it.counts) for it in record.steps)


@dataclass
class RunState:
    """What the latest run set out to do, and what earlier runs settled."""

    format_version: int
    pins: dict[str, Any] = field(default_factory=dict)
    # What each fingerprint covers. That is empty in a state which was recovered from the records.
    identities: dict[str, dict[str, Any]] = field(default_factory=dict)
    n_shards: int = 0
    pending: list[str] = field(default_factory=list)  # The stems of the shards that the run set out to write.
    started_at: float = 0.0
    # By stem, the `finished_at` of each record that --force has yet to replace.
    forced: dict[str, float] = field(default_factory=dict)
    is_first_release: bool = True  # No later release, whose fingerprints cover more, has run here yet.
