"""Run a recipe: plan, hand the pending shards to a launcher, and finish each output folder."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, overload

from wdsproc.engine import folder
from wdsproc.engine.devices import Devices
from wdsproc.engine.keys import key_steps
from wdsproc.engine.local import LocalLauncher
from wdsproc.engine.messages import Failed, Finished, Task
from wdsproc.engine.plan import Plan, make_plan, open_input, read_state
from wdsproc.engine.preflight import check_fields
from wdsproc.engine.recipe import Recipe, RecipeSource, load_recipe
from wdsproc.engine.summary import DryRun, OutputSummary, RunFailed, RunSummary
from wdsproc.engine.tracker import Tracker
from wdsproc.engine.trial import Trial, try_recipe
from wdsproc.errors import UsageError, WdsprocError
from wdsproc.format.locations import Address, Addresses, local_path
from wdsproc.format.store import Store
from wdsproc.steps.base import Upstream
from wdsproc.steps.pins import Pins
from wdsproc.terminal import Progress

_FAILURES_IN_A_ROW = 3


@overload
def run(recipe: RecipeSource, *, dry_run: Literal[True], **options: Any) -> DryRun: ...
@overload
def run(recipe: RecipeSource, *, try_samples: int, **options: Any) -> Trial: ...
@overload
def run(recipe: RecipeSource, **options: Any) -> RunSummary: ...
def run(  # type: ignore[misc]
    recipe: RecipeSource,
    *,
    input: Addresses | None = None,
    output: Address | None = None,
    device: str = "auto",
    workers: int | None = None,
    scratch: Address | None = None,
    try_samples: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    prune: bool = False,
    shard_timeout: float | None = None,
) -> RunSummary | DryRun | Trial:
    """Bring a recipe's output up to date. The recipe is a YAML file or a dict; the options are the command's.

    Raises `UsageError` for a wrong recipe, and `RunFailed` if any shard fails.
    """
    started = time.monotonic()
    _check_options(try_samples, dry_run, shard_timeout)
    checked = load_recipe(recipe, input, output)
    devices = Devices(device, workers)
    scratch_folder = None if scratch is None else local_path(scratch)
    if scratch_folder:
        scratch_folder.mkdir(parents=True, exist_ok=True)
    inputs = [open_input(split, checked) for split in checked.splits]
    stores = [Store(split.output) for split in checked.splits]
    recorded = {} if force else {name: pin for store in stores[::-1] for name, pin in read_state(store).pins.items()}
    pins = Pins(recorded, devices.has_bfloat16)
    infos = [info for dataset in inputs for info in dataset.infos.values()]
    steps = key_steps(checked.steps, pins, Upstream(infos, [str(store.path) for store in stores]))
    if try_samples is not None:
        check_fields(inputs[0].shards, steps, checked.keep, scratch_folder)
        return try_recipe(checked, inputs, steps, try_samples, devices, scratch_folder)

    with ExitStack() as held:
        # A new folder is locked only after the checks, so that a refused run leaves nothing behind.
        new_stores = [store for store in stores if store.read_state() is None]
        for store in stores:
            if store not in new_stores and not dry_run:
                held.enter_context(store.lock())
        plans = [make_plan(checked, shards, store, steps, force) for shards, store in zip(inputs, stores, strict=True)]
        for plan in plans:
            if not prune:
                plan.require_nothing_lost()
            if plan.todo:
                check_fields(plan.input.shards, steps, checked.keep, scratch_folder)
        if dry_run:
            return DryRun.of(plans)
        n_pending = sum(len(plan.todo) for plan in plans)
        slots = devices.slots(n_pending) if n_pending else []
        for store in new_stores:
            held.enter_context(store.lock())
            if store.read_state() is not None:
                raise WdsprocError(f"another run has just written to {store.path}. Run again")

        def finish_if_done(plan: Plan) -> None:
            if len(plan.current) == len(plan.input.shards):
                folder.finish(plan, checked.keep, pins.used)

        for plan in plans:
            held.callback(plan.store.remove_temporary_files)
            folder.begin(plan, pins.used)
            finish_if_done(plan)
        summary = RunSummary(workers=[slot.label for slot in slots])
        stopped_early = False
        if n_pending:
            with LocalLauncher(slots, len(steps), checked.folder, shard_timeout) as launcher:
                stopped_early = _process(checked, plans, scratch_folder, launcher, summary, finish_if_done)
    summary.outputs, summary.seconds = [OutputSummary.of(plan) for plan in plans], time.monotonic() - started
    if summary.failures:
        raise RunFailed(summary, stopped_early)
    return summary


def _check_options(try_samples: int | None, dry_run: bool, shard_timeout: float | None) -> None:
    if try_samples is not None and (try_samples < 1 or dry_run):
        raise UsageError("--try takes a number of samples above 0, and does not go with --dry-run")
    if shard_timeout is not None and not shard_timeout > 0:
        raise UsageError("--shard-timeout takes a number of seconds above 0")


def _process(
    recipe: Recipe,
    plans: Sequence[Plan],
    scratch: Path | None,
    launcher: LocalLauncher,
    summary: RunSummary,
    after_shard: Callable[[Plan], None],
) -> bool:
    """Whether a streak of failures stopped the work early."""
    pending = [(plan, todo) for plan in plans for todo in plan.todo]
    # Such a streak stops a run, so shards that failed before go last, where they block nothing.
    pending.sort(key=lambda pair: pair[1].location.stem in pair[0].state.failures)
    tasks = [
        Task(number, todo.location, plan.store, plan.steps, recipe.keep, recipe.max_rejects, todo.previous, scratch)
        for number, (plan, todo) in enumerate(pending)
    ]
    streak, n_left = 0, len(tasks)
    with Progress("wdsproc") as progress:
        tracker = Tracker(tasks, progress)
        for event in launcher.run(tasks):
            tracker.see(event)
            if not isinstance(event, Finished | Failed):
                continue
            plan, location = pending[event.task][0], tasks[event.task].location
            n_left -= 1
            if isinstance(event, Finished):
                streak = 0
                plan.current[location.stem] = event.record
                summary.encoded.update(event.encoded)
                for stage, seconds in event.seconds.items():
                    summary.stage_seconds[stage] = summary.stage_seconds.get(stage, 0.0) + seconds
                after_shard(plan)
            else:
                streak += 1
                summary.failures[str(location)] = plan.state.failures[location.stem] = event.message
                plan.store.write_state(plan.state)
                if streak == _FAILURES_IN_A_ROW and n_left:
                    return True
    return False
