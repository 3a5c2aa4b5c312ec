"""Compare the input, the recipe and the output's records, and decide what is left to do. Nothing is changed."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from wdsproc.engine.planning.files import Checked, check_outputs, same_inputs
from wdsproc.engine.planning.parts import Part
from wdsproc.engine.planning.reasons import recipe_changes
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.recipe.inputs import Input
from wdsproc.engine.recipe.recipe import Recipe
from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.discovery import ShardLocation, shard_filenames
from wdsproc.format.dataset.info import FORMAT_VERSION, INFO_NAME, DamagedInfoError, is_unfinished, read_info
from wdsproc.format.dataset.output_folder import TABLES, OutputFolder, shard_name, table_of
from wdsproc.format.dataset.records import ClipCounts, Record, RunState
from wdsproc.format.dataset.recovery import rebuilt_records
from wdsproc.format.storage.addresses import PIPE


@dataclass(frozen=True, slots=True)
class Todo:
    """A shard that has to be written, and why."""

    location: ShardLocation
    previous: Record | None  # Made from the same content.
    reasons: tuple[str, ...]
    load: frozenset[str] = frozenset()  # The steps whose constants are lost.

    @property
    def is_forced(self) -> bool:
        return "forced" in self.reasons


@dataclass
class Plan:
    """What is left to do in one output folder."""

    recipe: Recipe
    input: Input
    store: OutputFolder
    steps: list[ResolvedStep]
    part: Part | None = None
    state: RunState = field(init=False)
    made_at: float = field(default_factory=time.time)
    current: dict[str, Record] = field(default_factory=dict)  # By stem.
    todo: list[Todo] = field(default_factory=list)  # Of this part's share.
    lost: dict[str, str] = field(default_factory=dict)  # Outputs that only --prune may discard, and why.
    gone: list[str] = field(default_factory=list)  # Stems that the input no longer has. They serve until the end.
    refreshed: list[Record] = field(default_factory=list)  # Current records whose files were touched or moved.
    record_files: list[str] = field(default_factory=list)  # The files that the records were read from.
    has_rebuilt_records: bool = False  # `dataset_info.json` stands in for some lost records.
    tables: list[str] = field(default_factory=list)  # The names of the output's tables of results.
    outdated: list[Record] = field(default_factory=list)  # Records whose input has changed or gone.
    tables_of_same_inputs: set[str] = field(default_factory=set)  # Of all other records.
    is_forced: bool = False  # This run was given --force.
    retry_rejected: bool = False

    @property
    def share(self) -> list[ShardLocation]:
        """This part's shards. They are dealt from the whole input, so that parts which start later agree."""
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

    def clip_counts(self) -> ClipCounts | None:
        """Of all the current shards. None unless the recipe cuts samples into clips."""
        if not any(step.step.cuts_samples for step in self.steps):
            return None
        return sum((record.clips for record in self.current.values() if record.clips), ClipCounts())

    def require_nothing_lost(self) -> None:
        stems = defaultdict(list)
        for stem, reason in self.lost.items():
            stems[reason].append(stem)
        if stems:
            causes = "; ".join(f"{name_some(names)}: {reason}" for reason, names in stems.items())
            raise UsageError(
                f"this run would discard results in {self.store.path}. {causes}. "
                "Check the input and the output, or pass --prune. That reuses what it can, and discards the rest"
            )


def make_plan(
    recipe: Recipe,
    input: Input,
    store: OutputFolder,
    steps: list[ResolvedStep],
    part: Part | None = None,
    force: bool = False,
    retry_rejected: bool = False,
) -> Plan:
    """Other parts may be writing. They write the state, then a shard, then its record, so we read those backwards."""
    plan = Plan(recipe, input, store, steps, part, is_forced=force, retry_rejected=retry_rejected)
    found = store.ledger.read()
    records, plan.record_files, outputs = found.by_stem, found.files, store.folder.entries()
    if (state := store.read_state()) is None:
        _require_new(store, outputs, force)
    plan.state = state or RunState(FORMAT_VERSION, is_first_release=False)
    if force:
        plan.state.pins = {}
    stems, own = {shard.stem for shard in input.shards}, {shard.stem for shard in plan.share}
    if shard_filenames(outputs.keys() - map(shard_name, records)):
        rebuilt = rebuilt_records(store.read_last_info(), input.infos.values())
        plan.has_rebuilt_records, records = bool(rebuilt.keys() - records.keys()), rebuilt | records
    if foreign := shard_filenames(outputs.keys() - map(shard_name, stems | records.keys())):
        raise UsageError(f"{store.path} holds shards that this recipe did not write: {name_some(foreign)}. Move them")

    orphans = {stem: record for stem, record in records.items() if stem not in stems}
    # Another part's files are for that part to hash, unless one of them may be a renamed input.
    same_input = same_inputs(input.shards, records, list(filter(None, orphans.values())), stems if orphans else own)
    tables = {f"{TABLES}/{name}": stamp for name, stamp in store.folder.entries(TABLES).items()}
    plan.tables = sorted(tables)
    checked = check_outputs(store, same_input, outputs | tables, own)
    for shard in input.shards:
        is_own, recorded = shard.stem in own, records.get(shard.stem)
        if shard.stem not in checked:
            todo = _todo_without_record(plan, shard, records, is_own)
        else:
            todo = _todo_with_record(plan, shard, checked[shard.stem], force and is_own, retry_rejected and is_own)
        if not todo.reasons:
            plan.current[shard.stem] = record = checked[shard.stem].record
            if record is not recorded:
                plan.refreshed.append(record)
        elif is_own:
            plan.todo.append(todo)
    _plan_lost_constants(plan, same_input.values())

    same_stems = {record.stem for record in same_input.values()}
    plan.outdated = [record for stem, record in records.items() if record and stem not in same_stems]
    plan.tables_of_same_inputs = set(map(table_of, same_input.values()))

    digests = {record.source.digest for record in same_input.values()} if orphans else set()
    for stem, orphan in orphans.items():
        if shard_name(stem) in outputs and not (orphan and orphan.source.digest in digests):
            plan.lost[stem] = "no longer in the input"
    plan.gone = list(orphans)
    return plan


def _require_new(store: OutputFolder, names: Collection[str], force: bool) -> None:
    """Refuse a folder that has files but no bookkeeping, since nothing then says how those files were made."""
    try:
        was_begun = INFO_NAME in names and is_unfinished(read_info(store.folder.address))
    except DamagedInfoError as error:
        raise UsageError(
            f"{store.path} has no folder .wdsproc/, and nothing else says how its shards were made: {error}. "
            "Restore one of the two, or name a new folder"
        ) from None
    if not was_begun:
        store.require_empty(names)
    elif shard_filenames(names) and not force:
        raise UsageError(
            f"{store.path} holds an unfinished dataset, but not the folder .wdsproc/ that says how its shards "
            "were made. Copy that folder too, or pass --force to compute them again"
        )


def _todo_without_record(plan: Plan, shard: ShardLocation, records: Mapping[str, Record | None], is_own: bool) -> Todo:
    """For a shard whose content no record was made from, as far as this part can tell."""
    if (recorded := records.get(shard.stem)) is None:
        return Todo(shard, None, ("unfinished" if shard.stem in records else "new input",))
    is_known_to_differ = is_own or not recorded.source.may_have_size(shard.size)
    if is_known_to_differ and recorded.n_in and recorded.place != shard.place:
        place = "another pipe" if recorded.place.startswith(PIPE) else recorded.place or "an unrecorded place"
        plan.lost[shard.stem] = f"made from {place}, and the input now has other content"
    return Todo(shard, None, ("input changed",))


def _todo_with_record(plan: Plan, shard: ShardLocation, checked: Checked, force: bool, retry_rejected: bool) -> Todo:
    """For a shard whose content is as its record says. The result has no reasons if the shard is up to date."""
    record = checked.record
    if force:
        plan.state.forced[record.stem] = record.finished_at
    if plan.state.forced.get(record.stem) == record.finished_at:  # Also after a forced run that was cut short.
        return Todo(shard, None, ("forced",))
    if retry_rejected and record.n_rejected:
        record = replace(record, retry_rejected=True)
    reasons = [f"{kind} missing or damaged" for kind in checked.damaged]
    if record.stem != shard.stem:
        reasons.append("input renamed")
    if record.add_ons != [add_on.digest for add_on in plan.input.add_ons_of(shard)] and not record.is_rebuilt:
        reasons.append("an add-on in `join` changed")
    return Todo(shard, record, (*reasons, *recipe_changes(record, plan.recipe, plan.steps, plan.state)))


def _plan_lost_constants(plan: Plan, records: Collection[Record]) -> None:
    """Only a loaded step can give its constants, so one shard is rewritten by a worker that loads it."""
    with_results = {old.key for record in records for old in record.steps if old.suffixes}
    stored = (step for step in plan.steps if step.fingerprint in with_results)
    if not (names := [step.name for step in stored if plan.store.read_constants(step.fingerprint) is None]):
        return
    if not plan.todo:
        # A part without shards cannot mend this, and must not finish the dataset either.
        shard = min(plan.share or plan.input.shards, key=lambda shard: shard.size)
        record = plan.current.pop(shard.stem, None)
        if not plan.share:
            return
        plan.todo.append(Todo(shard, record, ()))
    reasons = (*plan.todo[0].reasons, *(f"{name}: constants missing or damaged" for name in names))
    plan.todo[0] = replace(plan.todo[0], reasons=reasons, load=frozenset(names))
