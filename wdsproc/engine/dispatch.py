"""Give the pending shards to a launcher, record what it reports, and finish each output once its shards are done."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from wdsproc.engine.launch.launcher import Launcher
from wdsproc.engine.messages import Earlier, Failed, Finished, Task
from wdsproc.engine.planning import commit
from wdsproc.engine.planning.earlier import borrow_constants, find_earlier
from wdsproc.engine.planning.other_outputs import EarlierOutput
from wdsproc.engine.planning.plan import Plan, Todo
from wdsproc.engine.summary import RunSummary
from wdsproc.engine.tracker import Tracker
from wdsproc.errors import redact
from wdsproc.format.dataset.ledger import Journal
from wdsproc.terminal import Progress

_FAILURES_IN_A_ROW = 3


def dispatch(
    plans: Sequence[Plan],
    others: Sequence[EarlierOutput],
    launcher: Launcher,
    summary: RunSummary,
    pins: dict[str, Any],
) -> bool:
    """Gives whether too many failures in a row stopped the work early."""
    earlier = [find_earlier(plan, others, plan.store.folder) for plan in plans]
    without_constants = [borrow_constants(plan, others) if plan.todo else frozenset() for plan in plans]
    failed_before = [set(plan.store.failed_stems()) for plan in plans]
    # Each with the position of its plan.
    pending = [(number, todo) for number, plan in enumerate(plans) for todo in plan.todo]
    # Failures in a row stop a run, so the shards that failed before go last, where they block no others.
    pending.sort(key=lambda pair: pair[1].location.stem in failed_before[pair[0]])
    tasks = [
        replace(
            task_for(number, plans[at], todo, earlier[at][todo.location.stem]), load_if_reused=without_constants[at]
        )
        for number, (at, todo) in enumerate(pending)
    ]
    journals, n_finished = [Journal(plan.store.folder) for plan in plans], Counter[int]()
    streak, n_left = 0, len(tasks)
    with Progress("wdsproc", is_long=True) as progress:
        tracker = Tracker(tasks, progress)
        for event in launcher.run(tasks):
            tracker.see(event)
            if not isinstance(event, Finished | Failed):
                continue
            at, location, n_left = pending[event.task][0], tasks[event.task].location, n_left - 1
            if isinstance(event, Failed):
                summary.failures[str(location)] = redact(event.message)
                with suppress(OSError):  # The store itself may be what failed.
                    plans[at].store.write_failure(location.stem, event.message)
                streak += 1
                if streak == _FAILURES_IN_A_ROW and n_left:
                    break
                continue
            streak = 0
            plans[at].current[location.stem] = event.record
            summary.add(event)
            journals[at].add(event.record, event.record_stamp)
            n_finished[at] += 1
            if n_finished[at] == len(plans[at].todo):
                if plans[at].part:
                    journals[at].flush()
                commit.finish_if_done(plans[at], pins)
    for plan, journal in zip(plans, journals, strict=True):
        if not plan.is_done:
            journal.flush()
    return n_left > 0


def task_for(number: int, plan: Plan, todo: Todo, earlier: Earlier) -> Task:
    shard, recipe = todo.location, plan.recipe
    options = recipe.keep, recipe.max_rejects, plan.input.add_ons_of(shard), recipe.rename
    return Task(number, shard, plan.store, plan.steps, *options, earlier, load=todo.load)
