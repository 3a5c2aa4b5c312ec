"""Just before a step would run on a sample, look for its result in the tables of earlier runs."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

from wdsproc.engine.messages import Task
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.reuse.digests import InputDigest
from wdsproc.engine.reuse.index import ResultIndex, TableFile, read_tables
from wdsproc.engine.reuse.old_shards import Entry, Fetched, OldShard, fetch
from wdsproc.engine.worker.clips import ClipMaker, spooled
from wdsproc.engine.worker.foresight import foresee, note_of
from wdsproc.engine.worker.item import Item
from wdsproc.engine.worker.tally import Tally
from wdsproc.format.dataset.records import Note
from wdsproc.format.storage.byte_sources import Spool

_BYTES_AT_A_TIME = 8 << 20
_Taken = tuple[Entry, Fetched]


class SharedIndex:
    """Tables that may serve any shard. A worker reads them once, when a shard's own tables first fall short."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[str, tuple[tuple[TableFile, ...], ResultIndex]] = {}

    def of(self, purpose: str, files: tuple[TableFile, ...], task: Task) -> ResultIndex:
        with self._lock:
            if purpose not in self._latest or self._latest[purpose][0] != files:
                tables = ((file.output, table) for file, table in read_tables(files))
                self._latest[purpose] = files, ResultIndex(tables, task.steps, task.store.folder.scratch)
            return self._latest[purpose][1]


class Lookup:
    """For one shard. Each stage's feeding thread calls it for its own step, so it never holds up the device."""

    def __init__(
        self,
        task: Task,
        own: ResultIndex,
        shared: SharedIndex,
        spool: Spool,
        tally: Tally,
        drop: Callable[[Item, Note], None],
    ) -> None:
        self.own, self._task, self._shared = own, task, shared
        self._spool, self._tally, self._drop = spool, tally, drop
        self._has_tables = bool(own.shards or task.earlier.outdated or task.earlier.others)
        self._digests = {
            step.name: InputDigest(step.own_fingerprint, step.selectors, len(step.step.sources)) for step in task.steps
        }
        self._n_taken = {step.name: Counter[OldShard]() for step in task.steps}

    def begin(self, items: Sequence[Item]) -> None:
        """Before the first step."""
        if self._task.earlier.outdated:
            for item in items:
                item.may_have_moved = self._may_have_moved(item)
        self.foresee(items, self._task.steps)

    def foresee(self, items: Sequence[Item], steps: Sequence[ResolvedStep]) -> None:
        is_new_content = self._task.earlier.record is None
        if (
            self.own.has_dropped_samples
            or (is_new_content and self._others.has_dropped_samples)
            or (any(item.may_have_moved for item in items) and self._outdated.has_dropped_samples)
        ):
            foresee(items, steps, self._digests, self._find)

    def take(self, items: list[Item], step: ResolvedStep) -> Iterator[list[Item]]:
        """Give the items back, a few megabytes of results at a time. Those that still need the step must compute it."""
        found: list[list[Entry]] = []
        with self._tally.working("reuse"):
            name, digest_of = step.name, self._digests[step.name]
            for item in items:
                if item.needs(step):
                    item.digests[name] = digest_of(item.seen_by(step), item.result_checksums, item.original_checksums)
            if self._has_tables:
                found = [self._find(item, name, item.digests[name]) if item.needs(step) else [] for item in items]
        if not any(found):
            yield items
            return
        for group in _groups(found):
            with self._tally.working("reuse"):
                self._take(items[group], found[group], step)
            yield items[group]

    def has_taken_all_samples_of(self, shard: OldShard) -> bool:
        """Whether no sample of an old shard can have moved to another shard."""
        n_samples = max(step.n_stored for step in shard.header.steps)
        return any(taken[shard] == n_samples for taken in self._n_taken.values())

    @cached_property
    def _outdated(self) -> ResultIndex:
        return self._shared.of("outdated", self._task.earlier.outdated, self._task)

    @cached_property
    def _others(self) -> ResultIndex:
        return self._shared.of("others", self._task.earlier.others, self._task)

    def _may_have_moved(self, item: Item) -> bool:
        """Not if some step has met it in this shard. So new captions make no worker read every shard's table."""
        for step in self._task.steps:
            if not step.reads:
                digest = self._digests[step.name](item.joined, {}, item.original_checksums)
                if self.own.find(step.name, digest):
                    return False
        return True

    def _indexes(self, item: Item) -> Iterator[ResultIndex]:
        """From the nearest on. The later ones are built only when they are reached."""
        yield self.own
        if item.may_have_moved:
            yield self._outdated
        yield self._others

    def _find(self, item: Item, step: str, digest: bytes) -> list[Entry]:
        for index in self._indexes(item):
            entries = index.find(step, digest)
            if self._task.earlier.retry_rejected:
                entries = [entry for entry in entries if entry.details.verdict != "rejected"]
            if entries:
                return entries
        return []

    def _take(self, items: Sequence[Item], found: Sequence[list[Entry]], step: ResolvedStep) -> None:
        n_taken = 0
        for item, entries, taken in zip(items, found, self._fetch(items, found, step), strict=True):
            if taken and taken[0].details.n_clips:
                self._take_clips(item, step, taken[0])
            elif taken:
                entry, members = taken
                result = members.as_result(item.sample.key, step.name, entry.details.suffixes)
                item.add_result(step.name, result, members.checksums, entry.details.counts)
                item.nbytes += entry.size
            elif entries and all(entry.details.verdict for entry in entries):
                self._drop(item, note_of(item, step, entries[0].details))
            n_taken += bool(entries) and not item.needs(step)
        self._tally.count_reused(step.name, n_taken)

    def _take_clips(self, parent: Item, step: ResolvedStep, cut: Entry) -> None:
        """The sample is cut again unless each clip is either stored or stays filtered."""
        clips = list(map(ClipMaker(parent, step), range(cut.details.n_clips)))
        found = [self._find(clip, step.name, clip.digests[step.name]) for clip in clips]
        for group in _groups(found):
            for clip, taken in zip(clips[group], self._fetch(clips[group], found[group], step), strict=True):
                if taken:
                    entry, members = taken
                    result = members.as_result(clip.sample.key, step.name, entry.details.suffixes)
                    clip.add_result(step.name, spooled(result, self._spool), members.checksums, {})
        self.foresee(clips, self._task.steps[self._task.steps.index(step) :])
        if all(clip.results or (clip.foreseen and clip.foreseen.verdict.outcome == "filtered") for clip in clips):
            parent.clips, parent.n_clips, parent.counts[step.name] = clips, len(clips), cut.details.counts

    def _fetch(self, items: Sequence[Item], found: Sequence[list[Entry]], step: ResolvedStep) -> list[_Taken | None]:
        """For each item, an entry whose bytes are sound. If none of those that were found is, all others are tried."""
        taken: list[_Taken | None] = [None] * len(items)
        self._fetch_into(taken, dict(enumerate(found)), step)
        others = {}
        for at, item in enumerate(items):
            if found[at] and not taken[at]:
                # After a kill, a table may describe a shard that was never published.
                digest, everywhere = item.digests[step.name], (self.own, self._outdated, self._others)
                others[at] = [it for index in everywhere for it in index.find(step.name, digest) if it not in found[at]]
        self._fetch_into(taken, others, step)
        return taken

    def _fetch_into(self, taken: list[_Taken | None], found: dict[int, list[Entry]], step: ResolvedStep) -> None:
        untried = {at: [entry for entry in entries if entry.details.is_result] for at, entries in found.items()}
        while tried := {at: entries.pop() for at, entries in untried.items() if entries and not taken[at]}:
            for (at, entry), members in zip(tried.items(), fetch(list(tried.values())), strict=True):
                if members:
                    taken[at] = entry, members
                    self._n_taken[step.name][entry.shard] += entry.size > 0


def _groups(found: Sequence[list[Entry]]) -> Iterator[slice]:
    """Consecutive positions whose results add up to a few megabytes."""
    start, before = 0, 0
    for end, total in enumerate(accumulate(entries[0].size if entries else 0 for entries in found), 1):
        if total - before >= _BYTES_AT_A_TIME or end == len(found):
            yield slice(start, end)
            start, before = end, total
