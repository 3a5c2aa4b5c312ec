"""`--dry-run`: count the results that a run would reuse and compute.

Where a shard's record does not tell, this makes the run's lookups and none of its computations.
"""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from wdsproc.engine.dispatch import task_for
from wdsproc.engine.messages import Task
from wdsproc.engine.planning.earlier import find_earlier
from wdsproc.engine.planning.other_outputs import EarlierOutput
from wdsproc.engine.planning.plan import Plan, Todo
from wdsproc.engine.worker.item import Item
from wdsproc.engine.worker.lookup import SharedIndex
from wdsproc.engine.worker.shard_work import ShardWork
from wdsproc.errors import name_some
from wdsproc.format.dataset.records import Record
from wdsproc.format.storage.filesystem import Folder
from wdsproc.terminal import Progress, count, table, warn

_HARMLESS = ("keep changed", "rename changed", "steps reordered", "input renamed")  # Reasons that cost no result.


@dataclass
class Forecast:
    """Samples, by step. Only a run can tell which samples a step drops, so `computed` is an upper bound."""

    steps: list[str]
    reused: Counter[str] = field(default_factory=Counter)
    computed: Counter[str] = field(default_factory=Counter)
    n_uncut: int = 0  # Samples that have yet to be cut, and whose clips therefore cannot be counted.
    n_uncounted_shards: int = 0  # Those that are not read, because no earlier result can serve them.

    def lines(self) -> list[str]:
        shards = f"every sample of {count(self.n_uncounted_shards, 'shard')} without earlier results"
        if not (self.reused.total() or self.computed.total()):
            return [f"  every step computes {shards}"] if self.steps and self.n_uncounted_shards else []
        rows = [(name, f"{self.reused[name]:,} reused, {self.computed[name]:,} to compute") for name in self.steps]
        if self.n_uncut:
            rows.append(("and", f"the later steps for the clips of {count(self.n_uncut, 'sample')}"))
        if self.n_uncounted_shards:
            rows.append(("and", shards))
        return ["Results:", *table(rows)]


@dataclass
class DryRun:
    """For each output folder, the number of shards that each reason applies to, and what becomes of the results."""

    reasons: dict[Path | str, dict[str, int]]
    n_shards: dict[Path | str, int]
    n_pending: dict[Path | str, int]
    pruned: dict[Path | str, list[str]]
    results: dict[Path | str, Forecast] = field(default_factory=dict)

    @classmethod
    def of(cls, plans: Sequence[Plan], forecasts: Sequence[Forecast]) -> "DryRun":
        return cls(
            {plan.store.path: Counter(reason for todo in plan.todo for reason in todo.reasons) for plan in plans},
            {plan.store.path: len(plan.share) for plan in plans},
            {plan.store.path: len(plan.todo) for plan in plans},
            {plan.store.path: list(plan.lost) for plan in plans},
            {plan.store.path: found for plan, found in zip(plans, forecasts, strict=True)},
        )

    @property
    def reused(self) -> Counter[str]:
        return sum((found.reused for found in self.results.values()), Counter[str]())

    @property
    def computed(self) -> Counter[str]:
        return sum((found.computed for found in self.results.values()), Counter[str]())

    def __str__(self) -> str:
        lines = []
        for path, reasons in self.reasons.items():
            total = count(self.n_shards[path], "shard")
            pending = f"would process {self.n_pending[path]:,} of {total}"
            lines.append(f"{path}: {pending if reasons else f'nothing to do, {total} up to date'}")
            lines += (f"  {reason}, {number:,} of {total}" for reason, number in reasons.items())
            if self.pruned[path]:
                lines.append(f"  would discard {name_some(self.pruned[path])}, after taking the results that serve")
            lines += self.results[path].lines()
        return "\n".join(lines)


def forecast(plan: Plan, others: Sequence[EarlierOutput]) -> Forecast:
    found, shared = Forecast([step.name for step in plan.steps]), SharedIndex()
    with (
        tempfile.TemporaryDirectory(dir=plan.store.folder.scratch) as folder,
        Progress("looking up", "shard") as progress,
    ):
        earlier = find_earlier(plan, others, Folder.at(folder, scratch=plan.store.folder.scratch))
        for number, todo in enumerate(plan.todo):
            task = task_for(number, plan, todo, earlier[todo.location.stem])
            if todo.previous and not others and _record_tells(plan, todo.previous, todo):
                _add_recorded(found, plan, todo.previous)
            elif task.earlier.own or task.earlier.outdated or task.earlier.others or task.earlier.record:
                _look_up(found, task, shared)
            elif listing := plan.input.listing(todo.location):
                _add_new_samples(found, task, listing["nsamples"])
            else:
                found.n_uncounted_shards += 1
            progress.update((number + 1) / len(plan.todo), number + 1)
    return found


def _record_tells(plan: Plan, record: Record, todo: Todo) -> bool:
    """Whether steps were only added, changed or removed, and no dropped sample can come back. Nothing is read then."""
    names = {step.fingerprint: step.name for step in plan.steps}
    if record.clips or any(step.step.cuts_samples for step in plan.steps):
        return False
    if any(
        names.get(old.key, old.name) != old.name or (old.n_dropped and old.key not in names) for old in record.steps
    ):
        return False
    step_names = tuple(f"{name}: " for name in (*(it.name for it in plan.steps), *(it.name for it in record.steps)))
    return all(reason.startswith(step_names) or reason in _HARMLESS for reason in todo.reasons)


def _add_recorded(found: Forecast, plan: Plan, record: Record) -> None:
    n_dropped = {(old.name, old.key): old.n_dropped for old in record.steps}
    n_dropped_later = 0
    for step in reversed(plan.steps):
        if (step.name, step.fingerprint) in n_dropped:
            n_dropped_later += n_dropped[step.name, step.fingerprint]
            found.reused[step.name] += record.n_samples + n_dropped_later
        else:  # A new filter sees all dropped samples, and any other new step the rejected ones.
            most = n_dropped_later if step.step.suffixes == [] else record.n_rejected
            found.computed[step.name] += record.n_samples + min(most, n_dropped_later)


def _add_new_samples(found: Forecast, task: Task, n_samples: int) -> None:
    for step in task.steps:
        found.computed[step.name] += n_samples
        if step.step.cuts_samples:
            found.n_uncut += n_samples
            return


def _look_up(found: Forecast, task: Task, shared: SharedIndex) -> None:
    work = ShardWork.open(task, shared)
    for chunk in work.chunks():
        _follow(found, work, chunk.items, 0)
    if work.opened:
        work.opened.close()
    if work.tally.error:
        warn(f"warning: {task.location} would fail: {work.tally.error}")
    found.reused += work.tally.reused


def _follow(found: Forecast, work: ShardWork, items: list[Item], position: int) -> None:
    """Take samples through the steps from this position on, as many at a time as a run would hold."""
    if position == len(work.task.steps):
        for item in items:
            work.drop_if_foreseen(item)
            item.results.clear()
        return
    step = work.task.steps[position]
    known = [item for item in items if item.results.keys() >= set(step.reads)]
    unknown = [item for item in items if not item.results.keys() >= set(step.reads)]  # It reads a new result.
    for group in filter(None, chain(work.input.lookup.take(known, step) if known else (), [unknown])):
        n_needed = sum(item.needs(step) for item in group)
        found.computed[step.name] += n_needed
        if step.step.cuts_samples:
            found.n_uncut += n_needed
            group = [it for item in group if not item.needs(step) for it in (item, *item.clips)]
        _follow(found, work, group, position + 1)
