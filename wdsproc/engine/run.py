"""Run a recipe: plan, hand the pending shards to a launcher, and finish each output folder."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, overload

from wdsproc.engine.dispatch import dispatch
from wdsproc.engine.forecast import DryRun, forecast
from wdsproc.engine.launch.devices import Devices
from wdsproc.engine.launch.launcher import Launcher
from wdsproc.engine.launch.local_pool import LocalPool
from wdsproc.engine.launch.ray_pool import RayCluster
from wdsproc.engine.launch.torchrun import leave_together
from wdsproc.engine.planning import commit
from wdsproc.engine.planning.other_outputs import EarlierOutput, OtherOutputs
from wdsproc.engine.planning.parts import Part
from wdsproc.engine.planning.plan import Plan, make_plan
from wdsproc.engine.planning.settling import settle
from wdsproc.engine.recipe.inputs import Input, open_input
from wdsproc.engine.recipe.preflight import check_fields
from wdsproc.engine.recipe.recipe import Recipe, RecipeSource, load_recipe
from wdsproc.engine.summary import OutputSummary, RunFailed, RunSummary
from wdsproc.engine.trial import Trial, try_recipe
from wdsproc.errors import UsageError, WdsprocError, redact
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.storage.addresses import Address, Addresses, local_path
from wdsproc.steps.base import Upstream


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
    part: str | None = None,
    new_recipe: bool = False,
    ray: str | None = None,
    retry_rejected: bool = False,
) -> RunSummary | DryRun | Trial:
    """Bring a recipe's output up to date. The recipe is a YAML file or a dict; the options are the command's.

    Raises `UsageError` for a wrong recipe, and `RunFailed` if any shard fails.
    """
    started = time.monotonic()
    if try_samples is not None and (try_samples < 1 or dry_run or part or ray):
        raise UsageError("--try takes a number of samples above 0, and does not go with --dry-run, --part or --ray")
    if shard_timeout is not None and not shard_timeout > 0:
        raise UsageError("--shard-timeout takes a number of seconds above 0")
    loaded = load_recipe(recipe, input, output)
    own_part = None if part is None else Part.parse(part)
    devices = Devices(device, workers, own_part.on_node if own_part else None)
    scratch_folder = None if scratch is None else local_path(scratch)
    if scratch_folder:
        scratch_folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        cluster = RayCluster(ray, device, workers, cleanup) if ray else None
        inputs = [open_input(split, loaded) for split in loaded.splits]
        part_name = str(own_part) if own_part else None
        stores = [OutputFolder(split.output, part_name, scratch_folder) for split in loaded.splits]
        existing = [EarlierOutput(store, state) for store in stores if (state := store.read_state())]
        others = OtherOutputs([], []) if force else OtherOutputs.open(loaded, scratch_folder)
        has_bfloat16 = (cluster or devices).has_bfloat16
        steps, pins = settle(loaded, [] if force else existing, others.found, _upstream(loaded, inputs), has_bfloat16)
        if try_samples is not None:
            check_fields(inputs[0], steps, loaded, scratch_folder)
            return try_recipe(loaded, inputs, steps, try_samples, devices, scratch_folder)

        # A new folder is locked only after the checks, so that a refused run leaves nothing behind.
        old_stores = [earlier.store for earlier in existing]
        if not dry_run:
            for store in old_stores:
                cleanup.enter_context(store.lock())
        plans = [
            make_plan(loaded, dataset, store, steps, own_part, force, retry_rejected)
            for dataset, store in zip(inputs, stores, strict=True)
        ]
        _check(plans, others, prune, scratch_folder)
        if dry_run:
            return DryRun.of(plans, [forecast(plan, others.found) for plan in plans])
        pool = None
        if n_pending := sum(len(plan.todo) for plan in plans):
            pool = cluster.pool(plans) if cluster else LocalPool(devices.slots(n_pending), len(steps), loaded.folder)
        for store in stores:
            if store not in old_stores:
                cleanup.enter_context(store.lock())
                if not own_part and store.read_state() is not None:
                    raise WdsprocError(f"another run has just written to {store.path}. Run again")
        for plan in plans:
            cleanup.callback(plan.store.remove_temporary_files)
            commit.claim(plan, new_recipe)
        for plan in plans:
            commit.begin(plan, pins)

        summary = RunSummary(workers=pool.labels if pool else [], step_names=list(loaded.steps))
        for plan in plans:
            if not plan.todo:
                commit.finish_if_done(plan, pins)
        stopped_early = False
        if pool:
            with Launcher(pool, shard_timeout) as launcher:
                stopped_early = dispatch(plans, others.found, launcher, summary, pins)
    summary.outputs, summary.seconds = [OutputSummary.of(plan) for plan in plans], time.monotonic() - started
    if part == "auto":
        leave_together(redact(loaded.splits[0].output), bool(summary.failures))
    if summary.failures:
        raise RunFailed(summary, stopped_early)
    return summary


def _upstream(recipe: Recipe, inputs: Sequence[Input]) -> Upstream:
    return Upstream(
        infos=[info for dataset in inputs for info in dataset.infos.values()],
        outputs=[split.output for split in recipe.splits],
        add_on_infos=[info for dataset in inputs for info in dataset.add_on_infos],
    )


def _check(plans: Sequence[Plan], others: OtherOutputs, prune: bool, scratch: Path | None) -> None:
    """Refuse a run that would discard results or cannot work, before anything is changed."""
    for plan in plans:
        if not prune:
            plan.require_nothing_lost()
        if plan.todo:
            check_fields(plan.input, plan.steps, plan.recipe, scratch)
    if any(plan.todo for plan in plans):
        others.check(plans[0].steps)
