"""Compare the input, the recipe and the output's records, and decide what is left to do. Nothing is changed."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from wdsproc.engine.planning.parts import Part
from wdsproc.engine.recipe.fingerprints import ResolvedStep, describe_change
from wdsproc.engine.recipe.recipe import Recipe, Split
from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.dataset import Dataset, open_dataset
from wdsproc.format.dataset.discovery import ShardLocation, shard_filenames
from wdsproc.format.dataset.info import FORMAT_VERSION
from wdsproc.format.dataset.output_folder import OutputFolder, shard_name
from wdsproc.format.dataset.records import FileIdentity, Record, RunState
from wdsproc.format.dataset.shard import digest_of_shard
from wdsproc.format.samples.sample import numeric_order
from wdsproc.format.storage.addresses import PIPE, public
from wdsproc.format.storage.atomic import Stamp
from wdsproc.format.storage.limits import sample_limits
from wdsproc.terminal import Progress

_HASHING_THREADS = 8


@dataclass(frozen=True, slots=True)
class Todo:
    location: ShardLocation
    previous: Record | None
    reasons: tuple[str, ...]


@dataclass
class Plan:
    """For one output folder."""

    recipe: Recipe
    input: Dataset
    store: OutputFolder
    steps: list[ResolvedStep]
    part: Part | None = None
    state: RunState = field(init=False)
    made_at: float = field(default_factory=time.time)
    current: dict[str, Record] = field(default_factory=dict)  # By stem.
    todo: list[Todo] = field(default_factory=list)  # Of this part's share.
    lost: dict[str, str] = field(default_factory=dict)  # Outputs that only --prune may discard, and why.
    retired: list[str] = field(default_factory=list)  # Outputs whose input is gone, and that hold nothing to lose.
    refreshed: list[Record] = field(default_factory=list)  # Current ones whose files were touched or moved.
    record_files: list[str] = field(default_factory=list)

    @property
    def share(self) -> list[ShardLocation]:
        """Of the whole input, never of what is pending, so that parts which start at other times agree."""
        return self.input.shards[self.part.number :: self.part.count] if self.part else self.input.shards

    @property
    def is_done(self) -> bool:
        return len(self.current) == len(self.input.shards)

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
    if public(split.output) in map(public, dataset.infos):
        raise UsageError(f"the output folder {split.output} is the input folder. Name another")
    by_stem: dict[str, ShardLocation] = {}
    for shard in dataset.shards:
        # Lower case, because some file systems would take two such names for one.
        if (other := by_stem.setdefault(shard.stem.lower(), shard)) is not shard:
            raise UsageError(
                f"{other} and {shard} would both become {shard.stem}.tar. "
                "Rename one, or give each folder its own output with `splits`"
            )
    return dataset


def make_plan(
    recipe: Recipe,
    input: Dataset,
    store: OutputFolder,
    steps: list[ResolvedStep],
    part: Part | None = None,
    force: bool = False,
) -> Plan:
    """Other parts may be writing. They write the state, then a shard, then its record, so we read those backwards."""
    plan = Plan(recipe, input, store, steps, part)
    found = store.ledger.read()
    records, plan.record_files, outputs = found.by_stem, found.files, store.folder.entries()
    if (state := store.read_state()) is None:
        store.require_empty(outputs)
    plan.state = state or RunState(FORMAT_VERSION)
    stems = {shard.stem for shard in input.shards}
    if foreign := shard_filenames(outputs.keys() - map(shard_name, stems | records.keys())):
        raise UsageError(f"{store.path} holds shards that this recipe did not write: {name_some(foreign)}. Move them")
    orphans = {stem: record for stem, record in records.items() if stem not in stems}
    own = {shard.stem for shard in plan.share}
    # Another part's files are for that part to hash, unless one of them may be a renamed input.
    same_input = _same_inputs(input.shards, records, list(filter(None, orphans.values())), stems if orphans else own)
    intact = _intact_outputs(store, list(same_input.values()), outputs, own)
    for shard in input.shards:
        recorded, record = records.get(shard.stem), same_input.get(shard.stem)
        todo: Todo | None
        if record is None:
            is_known_to_differ = recorded and (shard.stem in own or recorded.source.size != shard.size)
            if recorded and is_known_to_differ and recorded.n_in and recorded.place != shard.place:
                place = "another pipe" if recorded.place.startswith(PIPE) else recorded.place
                plan.lost[shard.stem] = f"made from {place}, and the input now has other content"
            reason = "input changed" if recorded else "unfinished" if shard.stem in records else "new input"
            todo = Todo(shard, None, (reason,))
        else:
            if force and shard.stem in own:
                plan.state.forced[record.stem] = record.finished_at
            todo = _todo_for(plan, shard, record, record.stem in intact)
            if todo is None:
                plan.current[shard.stem] = intact[record.stem]
                plan.refreshed += [] if intact[record.stem] is recorded else [intact[record.stem]]
        if todo and shard.stem in own:
            plan.todo.append(todo)
    digests = {record.source.digest for record in same_input.values()} if orphans else set()
    for stem, record in orphans.items():
        if shard_name(stem) in outputs and not (record and record.source.digest in digests):
            plan.lost[stem] = "no longer in the input"
        else:
            plan.retired.append(stem)
    return plan


def _todo_for(plan: Plan, shard: ShardLocation, record: Record, is_intact: bool) -> Todo | None:
    if plan.state.forced.get(record.stem) == record.finished_at:  # Also after a forced run that was cut short.
        return Todo(shard, None, ("forced",))
    reasons = [] if is_intact else ["output missing or damaged"]
    reasons += ["input renamed"] * (record.stem != shard.stem)
    reasons += _recipe_changes(record, plan)
    return Todo(shard, record, tuple(reasons)) if reasons else None


def _same_inputs(
    shards: list[ShardLocation], records: Mapping[str, Record | None], orphans: list[Record], may_hash: Collection[str]
) -> dict[str, Record]:
    """By stem, the record that was made from each shard's content, with where and when its file now is."""
    by_size = defaultdict[int, list[Record]](list)
    for orphan in orphans:
        by_size[orphan.source.size].append(orphan)
    same = {}
    suspects: dict[ShardLocation, list[Record]] = {}
    for shard in shards:
        record = records.get(shard.stem)
        if record and record.place == shard.place and record.source.has(shard.stamp):
            same[shard.stem] = record
        elif shard.stem in may_hash and not shard.is_pipe:
            alike = [record] * (record.source.size == shard.size) if record else by_size.get(shard.size)
            if alike:
                suspects[shard] = alike
    for shard, digest in _digests(suspects):
        if old := next((old for old in suspects[shard] if old.source.digest == digest), None):
            same[shard.stem] = replace(old, place=shard.place, source=FileIdentity(*shard.stamp, digest))
    return same


def _intact_outputs(
    store: OutputFolder, records: list[Record], outputs: Mapping[str, Stamp | None], may_hash: Collection[str]
) -> dict[str, Record]:
    """By their own stem, the records whose output is as they say."""
    intact, suspects = {}, {}
    for record in records:
        stamp = outputs.get(shard_name(record.stem))
        if record.output.has(stamp) if record.output and stamp else not (record.output or stamp):
            intact[record.stem] = record
        elif record.output and stamp and stamp.size == record.output.size and record.stem in may_hash:
            suspects[ShardLocation.of(store.folder.address, shard_name(record.stem), stamp)] = record, record.output
    for shard, digest in _digests(suspects):
        record, output = suspects[shard]
        if digest == output.digest:
            intact[record.stem] = replace(record, output=FileIdentity(*shard.stamp, digest))
    return intact


def _digests(shards: Collection[ShardLocation]) -> Iterator[tuple[ShardLocation, str]]:
    """Hashing is needed only for files that were touched or moved, but then often for all of them."""
    if shards:
        with Progress("hashing touched files", "shard") as progress, ThreadPoolExecutor(_HASHING_THREADS) as pool:
            for done, pair in enumerate(zip(shards, pool.map(digest_of_shard, shards), strict=True), 1):
                progress.update(done / len(shards), done)
                yield pair


def _recipe_changes(record: Record, plan: Plan) -> Iterator[str]:
    if [(old.name, old.key) for old in record.steps] != [(step.name, step.fingerprint) for step in plan.steps]:
        yield from list(_step_changes(record, plan)) or ["steps reordered"]
    if record.keep != list(plan.recipe.keep.patterns):
        yield "keep changed"
    if record.n_rejected and record.limits != sample_limits():
        yield "size limits changed"
    elif record.n_rejected and record.n_rejected > plan.recipe.max_rejects.allowed(record.n_in):
        yield "more rejected samples than max_rejects allows"


def _step_changes(record: Record, plan: Plan) -> Iterator[str]:
    old_fingerprints = {old.name: old.key for old in record.steps}
    new_fingerprints = {step.name: step.fingerprint for step in plan.steps}
    for step in plan.steps:
        if old_fingerprints.get(step.name) == step.fingerprint:
            continue
        if step.fingerprint in old_fingerprints.values():
            yield f"{step.name}: stored results under a new name"
        elif step.name in old_fingerprints:
            old_identity = plan.state.identities.get(old_fingerprints[step.name], step.public_identity)
            yield f"{step.name}: {describe_change(old_identity, step.public_identity) or 'changed'}"
        else:
            yield f"{step.name}: new step"
    for old in record.steps:
        if old.key not in new_fingerprints.values():
            if old.name not in new_fingerprints:
                yield f"{old.name}: removed"
            if old.n_dropped:
                yield f"{old.name}: the samples that it dropped go through every step again"
