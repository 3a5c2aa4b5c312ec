"""One shard on its way through a worker."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from wdsproc.engine.messages import Task
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.worker.faults import describe_failure
from wdsproc.engine.worker.reuse import Previous
from wdsproc.errors import SampleError, ShardError, is_disk_full, redact
from wdsproc.format.dataset.records import Note
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.samples.sample import Sample, repeated_field
from wdsproc.format.tar.index import ShardIndex


@dataclass(slots=True)
class Item:
    """A sample, and what the steps have made of it so far."""

    sample: Sample
    results: dict[str, Sample] = field(default_factory=dict)  # By step name.
    counts: dict[str, dict[str, float]] = field(default_factory=dict)  # By step name.
    verdict: Note | None = None  # Why it is left out.
    # An old rejection that still holds, unless one of the `untried` steps before it drops the sample first.
    awaited: Note | None = None
    untried: Collection[str] = ()

    def needs(self, step: ResolvedStep) -> bool:
        return (
            self.verdict is None and step.name not in self.results and (not self.awaited or step.name in self.untried)
        )

    def seen_by(self, step: ResolvedStep) -> Sample:
        """The input's fields and the earlier results. A result hides an input field of its name."""
        seen = self.sample
        for name in step.reads:
            seen = seen.overlaid(self.results[name])
        return seen


@dataclass
class Chunk:
    """Consecutive samples of one shard."""

    work: "ShardWork"
    items: list[Item]
    is_last: bool


class ShardWork:
    """Once `error` is set, every stage passes the shard's chunks along without working on them."""

    shard: OpenShard
    index: ShardIndex
    digest: str

    def __init__(self, task: Task) -> None:
        self.task, self.began_at = task, time.time()
        self.error: str | None = None
        self.encoded = Counter[str]()
        self.constants: dict[str, dict[str, Any]] = {}  # By step key.
        self.seconds = defaultdict[str, float](float)
        self._clock_lock = threading.Lock()
        self._previous: Previous | None = None
        self._rejected: list[Note] = []

    def open(self) -> None:
        task = self.task
        with self.working("read"):
            self.shard = OpenShard(task.location, task.store.folder.scratch)
            self.index = self.shard.scan()
            self.digest = self.shard.digest()
            if task.previous and task.previous.source.digest == self.digest:
                self._previous = Previous(task.store, task.previous, task.steps)

    def close(self) -> None:
        self._previous = None
        if hasattr(self, "shard"):
            self.shard.close()

    @property
    def n_samples(self) -> int:
        return min(len(self.index), self.task.first or len(self.index))

    def item(self, position: int) -> Item:
        item = Item(self.index.sample(position, self.shard.source))
        if repeated := repeated_field(item.sample.fields):
            self.reject(item, None, SampleError(f"the field {repeated} occurs twice"))
        elif self._previous:
            item.results = self._previous.results(item.sample.key)
            for step in self.task.steps:
                note = self._previous.note(item.sample.key, step)
                if note and note.outcome != "counted":
                    note = replace(note, step=step.name)
                    if note.outcome == "rejected" and (untried := self._previous.untried_before(step)):
                        item.awaited, item.untried = note, untried
                    else:
                        self.drop(item, note)
                    break
                if note and step.name in item.results:
                    item.counts[step.name] = note.counts
        return item

    def reject(self, item: Item, step: ResolvedStep | None, reason: object, traceback: str = "") -> None:
        name, key = (step.name, step.fingerprint) if step else (None, None)
        self.drop(item, Note(item.sample.key, "rejected", name, key, redact(str(reason)), redact(traceback)))

    def drop(self, item: Item, verdict: Note) -> None:
        item.verdict = verdict
        if verdict.outcome != "rejected":
            return
        self._rejected.append(verdict)
        allowed = self.task.max_rejects.allowed(len(self.index))
        if len(self._rejected) > allowed:
            first = self._rejected[0]
            self.fail(
                f"more than {allowed:,} of its {len(self.index):,} samples were rejected "
                f"(max_rejects: {self.task.max_rejects.text}). The first was {first}\n{first.traceback}".rstrip()
            )

    def fail(self, message: str) -> None:
        self.error = self.error or message

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            with self._clock_lock:
                self.seconds[stage] += time.perf_counter() - started

    @contextmanager
    def working(self, stage: str) -> Iterator[None]:
        """Time a piece of work, and let what is wrong with this shard's files fail this shard alone."""
        try:
            with self.timed(stage):
                yield
        except (ShardError, OSError, MemoryError) as error:
            if is_disk_full(error):
                raise
            self.fail(describe_failure(error))
