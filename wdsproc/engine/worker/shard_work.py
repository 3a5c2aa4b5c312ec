"""What travels through a worker: samples, in chunks, each with the shard that it belongs to."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from wdsproc.engine.joining import OpenAddOns
from wdsproc.engine.messages import Task
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.reuse.index import ResultIndex, read_tables
from wdsproc.engine.reuse.rebuilding import Original, TableRebuilder
from wdsproc.engine.worker.item import Item
from wdsproc.engine.worker.lookup import Lookup, SharedIndex
from wdsproc.engine.worker.tally import Tally
from wdsproc.errors import redact
from wdsproc.format.dataset.output_folder import table_of
from wdsproc.format.dataset.records import Note
from wdsproc.format.dataset.result_table import Table
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.samples.sample import repeated_field
from wdsproc.format.storage.byte_sources import Spool
from wdsproc.format.tar.index import ShardIndex

_CHUNK_SAMPLES = 64


@dataclass(frozen=True)
class InputShard:
    file: OpenShard
    index: ShardIndex
    digest: str
    add_ons: OpenAddOns
    spool: Spool  # For its samples' clips.
    lookup: Lookup
    close: Callable[[], None]

    @classmethod
    def open(cls, task: Task, tally: Tally, shared: SharedIndex) -> "InputShard":
        scratch = task.store.folder.scratch
        with ExitStack() as files:
            file = files.enter_context(OpenShard(task.location, scratch))
            index, digest = file.scan(), file.digest()
            add_ons = OpenAddOns(task.add_ons, scratch, files)
            add_ons.check_origin(digest)
            files.callback((spool := Spool(scratch)).close)
            tables = ((task.store.folder.address, table) for table in _own_tables(task, file, index, add_ons))
            own = ResultIndex(tables, task.steps, scratch, is_read_whole=True)
            lookup = Lookup(task, own, shared, spool, tally, partial(_drop, task, tally, len(index)))
            return cls(file, index, digest, add_ons, spool, lookup, files.pop_all().close)


def _own_tables(task: Task, file: OpenShard, index: ShardIndex, add_ons: OpenAddOns) -> Iterator[Table]:
    """The tables of what earlier runs made under this shard's name, or from its content."""
    tables = {found.name: table for found, table in read_tables(task.earlier.own)}
    yield from tables.values()
    record = task.earlier.record
    if record is None or table_of(record) in tables or record.source.digest != file.digest():
        return
    rebuilder = TableRebuilder(task.store, record, task.earlier.identities, task.steps)
    has_same_add_ons = record.add_ons == [add_on.digest for add_on in task.add_ons]

    def original(key: str) -> Original | None:
        if key not in index.position_of:
            return None
        sample = index.sample(index.position_of[key], file.source)
        return Original(sample, add_ons.joined(sample) if has_same_add_ons else None)

    if rebuilder.is_of_use:
        yield Table.parse(rebuilder.rebuild(original))


def _drop(task: Task, tally: Tally, n_samples: int, item: Item, verdict: Note) -> None:
    """Rejected clips are compared with `max_rejects` at the shard's end, when the number of clips is known."""
    item.verdict = verdict
    if verdict.outcome == "rejected" and not item.is_clip:
        tally.count_rejection(verdict, task.max_rejects, n_samples)


@dataclass(frozen=True)
class ShardWork:
    """One shard on its way through a worker. Only its tally changes."""

    task: Task
    tally: Tally
    opened: InputShard | None  # None if it could not be read, which the tally explains.

    @classmethod
    def open(cls, task: Task, shared: SharedIndex) -> "ShardWork":
        tally, opened = Tally(), None
        with tally.working("read"):
            opened = InputShard.open(task, tally, shared)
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
            items = list(map(self._item, range(start, min(start + _CHUNK_SAMPLES, self.n_samples))))
            with self.tally.working("reuse"):
                self.input.lookup.begin(items)
            if self.tally.error:
                break
            yield Chunk(self, items)
        yield Chunk(self, [], is_last=True)

    def reject(self, item: Item, step: ResolvedStep | None, reason: object, traceback: str = "") -> None:
        name, fingerprint = (step.name, step.fingerprint) if step else (None, None)
        self.drop(item, Note(item.sample.key, "rejected", name, fingerprint, redact(str(reason)), redact(traceback)))

    def drop(self, item: Item, verdict: Note) -> None:
        _drop(self.task, self.tally, len(self.input.index), item, verdict)

    def drop_if_foreseen(self, item: Item) -> None:
        """After the last step. No step has found an earlier reason to drop the sample, so the old one stands."""
        if not item.foreseen or item.verdict:
            return
        self.drop(item, item.foreseen.verdict)
        for step in self.task.steps:
            is_spared = step.name in item.foreseen.passed and step.name not in item.results
            if (is_spared and not step.step.cuts_samples) or step.name == item.foreseen.verdict.step:
                self.tally.count_reused(step.name)

    def _item(self, position: int) -> Item:
        sample = self.input.index.sample(position, self.input.file.source)
        if (joined := self.input.add_ons.joined(sample)) is None:
            return Item(sample, sample, verdict=Note(sample.key, "filtered", reason="an add-on lacks it"))
        item = Item(sample, joined)
        if repeated := repeated_field(sample.fields):
            self.reject(item, None, f"the field {repeated} occurs twice")
        return item


@dataclass(frozen=True)
class Chunk:
    """Consecutive samples of one shard."""

    work: ShardWork
    items: list[Item]
    is_last: bool = False
