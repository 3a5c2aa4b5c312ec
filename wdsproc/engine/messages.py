"""What a launcher tells a worker, and what the worker reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.recipe.inputs import AddOnShard
from wdsproc.engine.recipe.recipe import MaxRejects
from wdsproc.engine.recipe.renaming import Renaming
from wdsproc.engine.reuse.index import TableFile
from wdsproc.errors import WdsprocError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.records import Record
from wdsproc.format.samples.selectors import FieldFilter
from wdsproc.format.storage.atomic import Stamp


@dataclass(frozen=True, slots=True)
class Earlier:
    """Where a shard's results may be found."""

    own: tuple[TableFile, ...] = ()  # Of what was made under its name, or from its content.
    outdated: tuple[TableFile, ...] = ()  # Of this output's shards whose input has changed or gone.
    others: tuple[TableFile, ...] = ()  # Of the outputs in `reuse`.
    record: Record | None = None  # Made from the same content. If it has no table, one is rebuilt.
    identities: dict[str, dict[str, Any]] = field(default_factory=dict)  # What the record's fingerprints cover.
    retry_rejected: bool = False


@dataclass(frozen=True, slots=True)
class Task:
    """Build one output shard."""

    number: int
    location: ShardLocation
    store: OutputFolder
    steps: list[ResolvedStep]
    keep: FieldFilter
    max_rejects: MaxRejects
    add_ons: tuple[AddOnShard, ...]
    rename: Renaming
    earlier: Earlier = field(default_factory=Earlier)
    first: int | None = None  # Only so many samples, for a trial.
    load: frozenset[str] = frozenset()  # Steps to load even if no sample needs them, because their constants are lost.
    load_if_reused: frozenset[str] = frozenset()  # Steps whose constants could not be copied with their results.


@dataclass(frozen=True)
class WantsTask:
    """The worker has begun its latest shard, and can open the next one meanwhile."""


@dataclass(frozen=True)
class Loading:
    """The worker has begun or ended loading a step's model."""

    step: str
    is_done: bool


@dataclass(frozen=True)
class Notice:
    """Something to tell the user while the run goes on."""

    text: str


@dataclass(frozen=True)
class Advanced:
    """So many of a shard's samples have been written."""

    task: int
    done: int
    total: int


@dataclass(frozen=True)
class Finished:
    task: int
    record: Record
    record_stamp: Stamp
    n_in_shard: int
    # These three count samples by step, as in `RunSummary`.
    encoded: dict[str, int]
    computed: dict[str, int]
    reused: dict[str, int]
    seconds: dict[str, float]  # By stage.
    began_at: float
    n_threads: int  # The worker's, for decoding.


@dataclass(frozen=True)
class Failed:
    task: int
    message: str


@dataclass(frozen=True)
class Fatal:
    """An error that every other shard would meet too, so the run stops."""

    error: WdsprocError


@dataclass(frozen=True)
class DeviceFailed:
    """The worker's device can no longer be trusted in this process."""

    task: int
    message: str


@dataclass(frozen=True)
class Gone:
    """The worker has ended unasked."""

    how: str


@dataclass(frozen=True)
class Tick:
    """The launcher gives this a few times a second, so that the progress line moves while no worker reports."""


Event = WantsTask | Loading | Notice | Advanced | Finished | Failed | Fatal | DeviceFailed | Gone | Tick
Report = Callable[[Event], None]
