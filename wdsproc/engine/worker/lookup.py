"""Just before a step would run on a sample, look for its result in the tables of earlier runs."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from wdsproc.engine.messages import Task
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.reuse.digests import InputDigest
from wdsproc.engine.reuse.index import ResultIndex, read_tables
from wdsproc.engine.reuse.old_shards import Entry, Fetched, OldShard, fetch
from wdsproc.engine.worker.clips import ClipMaker, spooled
from wdsproc.engine.worker.foresight import foresee, note_of
from wdsproc.engine.worker.item import Item
from wdsproc.engine.worker.tally import Tally
from wdsproc.format.dataset.records import Note
from wdsproc.format.storage.byte_sources import Spool

_BYTES_AT_A_TIME = 8 << 20


class SharedIndex:
    """The tables that may serve any shard. A worker reads them once, when a shard's own tables first fall short."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: tuple[object, ResultIndex] | None = None

    def for_task(self, task: Task) -> ResultIndex:
        with self._lock:
            if self._latest is None or self._latest[0] != task.earlier.shared:
                tables = ((file.output, table) for file, table in read_tables(task.earlier.shared))
                self._latest = task.earlier.shared, ResultIndex(tables, task.steps, task.store.folder.scratch)
            return self._latest[1]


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
        self._task, self.own, self._spool, self._tally, self._drop = task, own, spool, tally, drop
        self._shared, self._shared_index = shared, None if task.earlier.shared else ResultIndex([], [], None)
        self._is_first_run = not (own.shards or task.earlier.shared)
        self._digests = {
            step.name: InputDigest(step.own_fingerprint, step.selectors, len(step.step.sources)) for step in task.steps
        }
        self._n_taken = {step.name: Counter[OldShard]() for step in task.steps}

    def foresee(self, items: Sequence[Item], steps: Sequence[ResolvedStep]) -> None:
        """Samples come from other shards only if the input has changed."""
        if self.own.has_dropped_samples or (self._task.earlier.record is None and self._others.has_dropped_samples):
            foresee(items, steps, self._digests, self._find)

    def take(self, items: list[Item], step: ResolvedStep) -> Iterator[list[Item]]:
        """Give back the items, a few megabytes of results at a time. Those that still need the step must compute it."""
        found: list[list[Entry]] = []
        with self._tally.working("reuse"):
            digest_of = self._digests[step.name]
            for item in items:
                if item.needs(step):
                    digest = digest_of(item.seen_by(step), item.result_checksums, item.original_checksums)
                    item.digests[step.name] = digest
            if not self._is_first_run:
                found = [self._find(step.name, it.digests[step.name]) if it.needs(step) else [] for it in items]
        if not any(found):
            yield items
            return
        for group in _groups([entries[0].size if entries else 0 for entries in found]):
            with self._tally.working("reuse"):
                self._take(items[group], found[group], step)
            yield items[group]

    def has_taken_all_samples_of(self, shard: OldShard) -> bool:
        """Whether no sample of an old shard can have moved to another shard."""
        n_stored = {step.n_stored for step in shard.header.steps} - {0}
        return any(taken[shard] == max(n_stored, default=0) for taken in self._n_taken.values())

    @property
    def _others(self) -> ResultIndex:
        if self._shared_index is None:
            self._shared_index = self._shared.for_task(self._task)
        return self._shared_index

    def _find(self, step: str, digest: bytes) -> list[Entry]:
        return self._find_in(self.own, step, digest) or self._find_in(self._others, step, digest)

    def _find_in(self, index: ResultIndex, step: str, digest: bytes) -> list[Entry]:
        entries = index.find(step, digest)
        if self._task.earlier.retry_rejected:
            return [entry for entry in entries if entry.details.verdict != "rejected"]
        return entries

    def _take(self, items: Sequence[Item], found: Sequence[list[Entry]], step: ResolvedStep) -> None:
        wanted = [(item, entries) for item, entries in zip(items, found, strict=True) if entries]
        results = self._fetch(step, [item.digests[step.name] for item, _ in wanted], [it for _, it in wanted])
        for (item, entries), result in zip(wanted, results, strict=True):
            if result and result[0].details.n_clips:
                self._take_clips(item, step, result[0])
            elif result:
                details, members = result[0].details, result[1]
                fields = tuple([step.name + suffix for suffix in details.suffixes])
                item.add_result(
                    step.name, members.as_result(item.sample.key, fields), members.checksums, details.counts
                )
                item.nbytes += result[0].size
            elif all(entry.details.verdict for entry in entries):
                self._drop(item, note_of(item, step, entries[0].details))
        self._tally.count_reused(step.name, sum(not item.needs(step) for item, _ in wanted))

    def _take_clips(self, parent: Item, step: ResolvedStep, entry: Entry) -> None:
        """The sample is cut again unless each clip is either stored or stays filtered."""
        clips = list(map(ClipMaker(parent, step), range(entry.details.n_clips)))
        digests = [clip.digests[step.name] for clip in clips]
        found = [self._find(step.name, digest) for digest in digests]
        for group in _groups([entries[0].size if entries else 0 for entries in found]):
            for clip, result in zip(clips[group], self._fetch(step, digests[group], found[group]), strict=True):
                if result:
                    fields = tuple(step.name + suffix for suffix in result[0].details.suffixes)
                    members = result[1].as_result(clip.sample.key, fields)
                    data = list(map(members.sources[0].read, members.offsets, members.sizes))
                    clip.add_result(step.name, spooled(members.key, fields, data, self._spool), result[1].checksums, {})
        self.foresee(clips, self._task.steps[self._task.steps.index(step) :])
        if all(clip.results or (clip.foreseen and clip.foreseen.verdict.outcome == "filtered") for clip in clips):
            parent.clips, parent.n_clips, parent.counts[step.name] = clips, len(clips), entry.details.counts

    def _fetch(
        self, step: ResolvedStep, digests: Sequence[bytes], found: Sequence[list[Entry]]
    ) -> list[tuple[Entry, Fetched] | None]:
        """For each digest, an entry whose bytes are sound. If none of those found is, the shared tables are asked."""
        results: list[tuple[Entry, Fetched] | None] = [None] * len(found)
        self._fetch_into(results, dict(enumerate(found)), step)
        missing = [position for position, result in enumerate(results) if result is None]
        self._fetch_into(results, {at: self._others.find(step.name, digests[at]) for at in missing}, step)
        return results

    def _fetch_into(
        self, results: list[tuple[Entry, Fetched] | None], found: dict[int, list[Entry]], step: ResolvedStep
    ) -> None:
        untried = {
            at: [it for it in entries if it.details.is_stored and not it.details.verdict]
            for at, entries in found.items()
        }
        while tried := {at: entries.pop() for at, entries in untried.items() if entries and not results[at]}:
            for (at, entry), members in zip(tried.items(), fetch(list(tried.values())), strict=True):
                if members:
                    results[at] = entry, members
                    self._n_taken[step.name][entry.shard] += entry.size > 0


def _groups(sizes: Sequence[int]) -> Iterator[slice]:
    """Consecutive positions whose sizes add up to a few megabytes."""
    start, before = 0, 0
    for end, total in enumerate(accumulate(sizes), 1):
        if total - before >= _BYTES_AT_A_TIME or end == len(sizes):
            yield slice(start, end)
            start, before = end, total
