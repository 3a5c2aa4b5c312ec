"""What travels through a worker: samples, in chunks, each with the shard that it belongs to."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from wdsproc.engine.joining import OpenAddOns
from wdsproc.engine.messages import Task
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.worker.refiltering import FilterMemory, filter_memories
from wdsproc.engine.worker.reuse import OldOutput, Reuse
from wdsproc.engine.worker.tally import Tally
from wdsproc.errors import redact
from wdsproc.format.dataset.records import Note
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.samples.sample import Sample, repeated_field
from wdsproc.format.tar.index import ShardIndex

_CHUNK_SAMPLES = 64


@dataclass(slots=True)
class Item:
    """A sample, and what the steps have made of it so far. Only one thread at a time changes it."""

    sample: Sample
    joined: Sample  # With the add-ons' fields.
    reuse: Reuse
    results: dict[str, Sample] = field(default_factory=dict)  # By step name, whether reused or new.
    counts: dict[str, dict[str, float]] = field(default_factory=dict)
    verdict: Note | None = None  # Why it is left out.
    nbytes: int = 0  # Of its new results, which are in memory until it is written.

    def needs(self, step: ResolvedStep) -> bool:
        return self.verdict is None and step.name in self.reuse.needs

    def seen_by(self, step: ResolvedStep) -> Sample:
        """The input's fields and the earlier results. A result hides an input field of its name."""
        seen = self.joined
        for name in step.reads:
            seen = seen.overlaid(self.results[name])
        return seen


@dataclass(frozen=True)
class InputShard:
    file: OpenShard
    index: ShardIndex
    digest: str
    add_ons: OpenAddOns
    add_ons_read: dict[str, list[str]]  # By step, the digests of the add-on shards that its values depend on.
    filters: dict[str, FilterMemory]  # By step.
    old_output: OldOutput | None
    close: Callable[[], None]

    @classmethod
    def open(cls, task: Task) -> "InputShard":
        with ExitStack() as files:
            file = files.enter_context(OpenShard(task.location, task.store.folder.scratch))
            index, digest, old_output = file.scan(), file.digest(), None
            add_ons = OpenAddOns(task.add_ons, task.store.folder.scratch, files)
            add_ons.check_origin(digest)
            add_ons_read = add_ons.read_by(task.steps)
            filters = filter_memories(task.steps, add_ons_read)
            if task.previous and task.previous.source.digest == digest:
                old_output = OldOutput(task.store, task.previous, task.steps, add_ons_read)

                def joined_sample(key: str) -> Sample | None:
                    return add_ons.joined(index.sample(index.position_of[key], file.source))

                for memory in filters.values():
                    old_output.refilter(memory, joined_sample)
            return cls(file, index, digest, add_ons, add_ons_read, filters, old_output, files.pop_all().close)


@dataclass(frozen=True)
class ShardWork:
    """One shard on its way through a worker. Only its tally changes."""

    task: Task
    tally: Tally
    opened: InputShard | None  # None if it could not be read, which the tally explains.

    @classmethod
    def open(cls, task: Task) -> "ShardWork":
        tally, opened = Tally(), None
        with tally.working("read"):
            opened = InputShard.open(task)
        return cls(task, tally, opened)

    @property
    def input(self) -> InputShard:
        assert self.opened is not None
        return self.opened

    @property
    def n_samples(self) -> int:
        count = len(self.opened.index) if self.opened else 0
        return min(count, self.task.first or count)

    def chunks(self) -> Iterator["Chunk"]:
        """The samples in order. The last chunk is empty, and comes early if the shard fails."""
        for start in range(0, self.n_samples, _CHUNK_SAMPLES):
            if self.tally.error:
                break
            positions = range(start, min(start + _CHUNK_SAMPLES, self.n_samples))
            yield Chunk(self, [self._item(position) for position in positions])
        yield Chunk(self, [], is_last=True)

    def reject(self, item: Item, step: ResolvedStep | None, reason: object, traceback: str = "") -> None:
        name, fingerprint = (step.name, step.fingerprint) if step else (None, None)
        self.drop(item, Note(item.sample.key, "rejected", name, fingerprint, redact(str(reason)), redact(traceback)))

    def drop(self, item: Item, verdict: Note) -> None:
        item.verdict = verdict
        if verdict.outcome == "rejected":
            self.tally.count_rejection(verdict, self.task.max_rejects, len(self.input.index))

    def _item(self, position: int) -> Item:
        sample, old_output = self.input.index.sample(position, self.input.file.source), self.input.old_output
        if (joined := self.input.add_ons.joined(sample)) is None:
            return Item(sample, sample, Reuse(), verdict=Note(sample.key, "filtered", reason="an add-on lacks it"))
        reuse = old_output.reuse_for(sample.key) if old_output else Reuse({step.name for step in self.task.steps})
        item = Item(sample, joined, reuse, dict(reuse.results), dict(reuse.counts))
        if repeated := repeated_field(sample.fields):
            self.reject(item, None, f"the field {repeated} occurs twice")
        return item


@dataclass(frozen=True)
class Chunk:
    """Consecutive samples of one shard."""

    work: ShardWork
    items: list[Item]
    is_last: bool = False
