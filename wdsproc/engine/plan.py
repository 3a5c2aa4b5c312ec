"""Compare the input, the recipe and the output's records, and decide what is left to do. Nothing is changed."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from wdsproc.engine.keys import KeyedStep, describe_change
from wdsproc.engine.recipe import Recipe, Split
from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset import Dataset, open_dataset
from wdsproc.format.info import FORMAT_VERSION
from wdsproc.format.limits import sample_limits
from wdsproc.format.locations import ShardLocation, shard_names
from wdsproc.format.records import FileIdentity, Record, RunState
from wdsproc.format.sample import numeric_order
from wdsproc.format.sources import digest_of_file
from wdsproc.format.store import Store

_HASHING_THREADS = 8


@dataclass(frozen=True, slots=True)
class Todo:
    location: ShardLocation
    previous: Record | None
    reasons: tuple[str, ...]


@dataclass
class Plan:
    """For one output folder."""

    input: Dataset
    store: Store
    state: RunState
    steps: list[KeyedStep]
    current: dict[str, Record] = field(default_factory=dict)  # By stem.
    todo: list[Todo] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # Outputs that only --prune may discard, and why.
    retired: list[str] = field(default_factory=list)  # Outputs whose input is gone, and that hold nothing to lose.

    def step_counts(self, position: int) -> dict[str, Any]:
        """What a step reports about all the current shards. Their order is fixed, since floats are summed too."""
        counts = Counter[str]()
        for shard in self.input.shards:
            if record := self.current.get(shard.stem):
                counts.update(record.steps[position].counts)
        return self.steps[position].step.summarise(counts)

    def require_nothing_lost(self) -> None:
        stems = defaultdict(list)
        for stem, reason in self.lost.items():
            stems[reason].append(stem)
        if stems:
            causes = "; ".join(f"{name_some(names)}: {reason}" for reason, names in stems.items())
            raise UsageError(
                f"this run would discard results in {self.store.path}. {causes}. "
                "Check the input and the output, or pass --prune to discard them"
            )


def open_input(split: Split, recipe: Recipe) -> Dataset:
    """The input shards, sorted by stem."""
    dataset = open_dataset(split.inputs, recipe.folder)
    dataset.shards.sort(key=lambda shard: numeric_order(shard.stem))
    by_stem: dict[str, ShardLocation] = {}
    for shard in dataset.shards:
        if not shard.is_pipe and shard.folder == str(split.output):
            raise UsageError(f"the output folder {split.output} is the input folder. Name another")
        # Lower case, because some file systems would take two such names for one.
        if (other := by_stem.setdefault(shard.stem.lower(), shard)) is not shard:
            raise UsageError(
                f"{other} and {shard} would both become {shard.stem}.tar. "
                "Rename one, or give each folder its own output with `splits`"
            )
    return dataset


def read_state(store: Store) -> RunState:
    """Also refuses a folder that is someone else's."""
    state = store.read_state()
    if state is None:
        store.require_empty()
    return state or RunState(FORMAT_VERSION)


def make_plan(recipe: Recipe, input: Dataset, store: Store, steps: list[KeyedStep], force: bool) -> Plan:
    plan = Plan(input, store, read_state(store), steps)
    records = store.read_records()
    stems = {shard.stem for shard in input.shards}
    _refuse_foreign_shards(store, stems | set(records))
    orphans = {stem: record for stem, record in records.items() if stem not in stems}
    renamable: defaultdict[int, list[Record]] = defaultdict(list)
    for orphan in filter(None, orphans.values()):
        renamable[orphan.source.size].append(orphan)

    def look_up(shard: ShardLocation) -> Record | None:
        record = records.get(shard.stem)
        return _same_input(shard, [record] if record else renamable.get(shard.size, []))

    # Hashing is needed only for files that were touched or moved, but then often for all of them.
    suspects = [shard for shard in input.shards if not _is_untouched(shard, records.get(shard.stem))]
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        rechecked = dict(zip(suspects, pool.map(look_up, suspects), strict=True))

    digests = set()
    for shard in input.shards:
        recorded = records.get(shard.stem)
        record = rechecked.get(shard, recorded)
        if record is None:
            if recorded and recorded.n_in and recorded.place != shard.place:
                plan.lost[shard.stem] = f"made from {_place_name(recorded)}, and the input now has other content"
            reason = "input changed" if recorded else "unfinished" if shard.stem in records else "new input"
            plan.todo.append(Todo(shard, None, (reason,)))
            continue
        digests.add(record.source.digest)
        intact = _with_intact_output(record, store)
        reasons = [] if intact else ["output missing or damaged"]
        if record.stem != shard.stem:
            reasons.append("input renamed")
        reasons += _recipe_changes(record, recipe, plan)
        if force:
            plan.state.forced[record.stem] = record.finished_at
        if plan.state.forced.get(record.stem) == record.finished_at:  # Also after a forced run that was cut short.
            plan.todo.append(Todo(shard, None, ("forced",)))
        elif intact and not reasons:
            plan.current[shard.stem] = intact
        else:
            plan.todo.append(Todo(shard, record, tuple(reasons)))

    for stem, record in orphans.items():
        if store.shard_path(stem).exists() and not (record and record.source.digest in digests):
            plan.lost[stem] = "no longer in the input"
        else:
            plan.retired.append(stem)
    return plan


def _refuse_foreign_shards(store: Store, stems: set[str]) -> None:
    names = shard_names(store.path) if store.path.is_dir() else []
    if foreign := [name for name in names if name.removesuffix(".tar") not in stems]:
        raise UsageError(f"{store.path} holds shards that this recipe did not write: {name_some(foreign)}. Move them")


def _place_name(record: Record) -> str:
    return record.place if os.path.isabs(record.place) else "another pipe"


def _is_untouched(shard: ShardLocation, record: Record | None) -> bool:
    if record is None:
        return False
    return (record.place, record.source.size, record.source.mtime_ns) == (shard.place, shard.size, shard.mtime_ns)


def _same_input(shard: ShardLocation, candidates: list[Record]) -> Record | None:
    """The record that was made from this content, brought up to date with where and when the file now is."""
    alike = [record for record in candidates if record.source.size == shard.size]
    if shard.is_pipe or not alike:
        return None
    source = FileIdentity(shard.size, shard.mtime_ns, digest_of_file(shard.address))
    return next(
        (replace(old, place=shard.place, source=source) for old in alike if old.source.digest == source.digest), None
    )


def _with_intact_output(record: Record, store: Store) -> Record | None:
    path = store.shard_path(record.stem)
    try:
        status = path.stat()
    except FileNotFoundError:
        return None if record.output else record
    if record.output is None or status.st_size != record.output.size:
        return None
    if status.st_mtime_ns == record.output.mtime_ns:
        return record
    if digest_of_file(path) != record.output.digest:
        return None
    return replace(record, output=replace(record.output, mtime_ns=status.st_mtime_ns))


def _recipe_changes(record: Record, recipe: Recipe, plan: Plan) -> Iterator[str]:
    if [(old.name, old.key) for old in record.steps] != [(step.name, step.key) for step in plan.steps]:
        yield from list(_step_changes(record, plan)) or ["steps reordered"]
    if record.keep != list(recipe.keep.patterns):
        yield "keep changed"
    if record.n_rejected and record.limits != sample_limits():
        yield "size limits changed"
    elif record.n_rejected and record.n_rejected > recipe.max_rejects.allowed(record.n_in):
        yield "more rejected samples than max_rejects allows"


def _step_changes(record: Record, plan: Plan) -> Iterator[str]:
    old_keys = {old.name: old.key for old in record.steps}
    new_keys = {step.name: step.key for step in plan.steps}
    for step in plan.steps:
        if old_keys.get(step.name) == step.key:
            continue
        if step.key in old_keys.values():
            yield f"{step.name}: stored results under a new name"
        elif step.name in old_keys:
            old_identity = plan.state.identities.get(old_keys[step.name], step.identity)
            yield f"{step.name}: {describe_change(old_identity, step.identity) or 'changed'}"
        else:
            yield f"{step.name}: new step"
    for old in record.steps:
        if old.key not in new_keys.values():
            if old.name not in new_keys:
                yield f"{old.name}: removed"
            if old.n_dropped:
                yield f"{old.name}: the samples that it dropped go through every step again"
