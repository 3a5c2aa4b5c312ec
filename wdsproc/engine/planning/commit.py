"""The changes to an output folder that come before and after its shards are processed."""

from dataclasses import replace
from typing import Any

from wdsproc.engine.planning.plan import Plan, make_plan
from wdsproc.engine.recipe.fingerprints import describe_change, settled_choices
from wdsproc.engine.recipe.preflight import is_cut
from wdsproc.errors import UsageError
from wdsproc.format.dataset.constant_files import keep_constant_files
from wdsproc.format.dataset.info import (
    PINS_KEY,
    RENAME_KEY,
    FieldSpec,
    Info,
    add_specs,
    declared,
    finished_info,
    shard_entry,
    unfinished_info,
    written_names,
)
from wdsproc.format.dataset.output_folder import TABLES
from wdsproc.format.dataset.records import Record
from wdsproc.format.dataset.result_table import label_of, list_tables
from wdsproc.format.storage.remote import together
from wdsproc.steps.pins import digest_of_json


def claim(plan: Plan, new_recipe: bool) -> None:
    """Check that all parts run one recipe. With different ones they would undo each other's work for ever."""
    if plan.part is None:
        plan.store.forget_parts()
        return
    for shard in plan.input.shards:
        shard.require_version("--part")
    ours = {
        "the input": digest_of_json([(shard.stem, shard.size) for shard in plan.input.shards]),
        "keep": list(plan.recipe.keep.patterns),
        "the list of steps": [step.name for step in plan.steps],
        **{f"step {step.name}": step.fingerprint for step in plan.steps},
    }
    if rules := plan.recipe.rename.rules:
        ours["rename"] = digest_of_json(list(rules.items()))
    if add_ons := plan.input.add_ons:
        ours["join"] = digest_of_json([[add_on.digest for add_on in of_shard] for of_shard in add_ons.values()])
    if new_recipe or not plan.is_done:
        plan.store.claim_for_parts(ours, replace=new_recipe)
    if change := describe_change(plan.store.recipe_of_parts() or ours, ours):
        raise UsageError(
            f"this part's recipe differs from that of the parts which began {plan.store.path}: {change}. "
            "Once they have stopped, run without --part, or give every part --new-recipe"
        )


def begin(plan: Plan, pins: dict[str, Any]) -> None:
    """Mark the dataset incomplete, before any shard changes.

    An idle part must not do so: another may already have finished it.
    """
    state, store = plan.state, plan.store
    state.pins, state.is_first_release = state.pins | pins, False
    state.identities |= {step.fingerprint: step.public_identity for step in plan.steps}
    store.remove_temporary_files()
    if plan.part and not plan.is_done:  # The part that finishes the dataset will not hash this part's files.
        together(store.ledger.write, plan.refreshed)
    if not (plan.todo or plan.gone):
        if store.read_state_file() is None:
            store.write_state(state)
        return
    state.n_shards, state.started_at = len(plan.input.shards), plan.made_at
    state.pending = [shard.stem for shard in plan.input.shards if shard.stem not in plan.current]
    store.write_state(state)
    if plan.has_rebuilt_records:
        store.keep_last_info()
    store.write_info(unfinished_info())
    # Marked in their records, these shards are pending for other parts too, and after an interruption.
    retried = (todo.previous for todo in plan.todo if todo.previous and todo.previous.retry_rejected)
    together(store.ledger.write, retried)
    _forget_forced_results(plan)


def _forget_forced_results(plan: Plan) -> None:
    """Remove the tables and records of what --force replaces, so that an interrupted run cannot reuse them.

    A note in `run.json` would not do, because that file may be lost, and parts overwrite each other's.
    """
    store = plan.store
    forced = {todo.location.stem for todo in plan.todo if plan.is_forced or todo.is_forced}
    if not (forced or plan.is_forced):
        return
    stems = {shard.stem for shard in plan.input.shards}
    tables = list_tables(store.folder, TABLES)
    store.folder.remove(name for name in tables if label_of(name) in forced or label_of(name) not in stems)
    together(store.ledger.forget, sorted(forced | ({record.stem for record in plan.outdated} - stems)))


def finish_if_done(plan: Plan, pins: dict[str, Any]) -> None:
    """Mark the dataset complete if every shard is up to date, whichever run made it.

    A file that would not change is not touched, so a run with nothing to do writes nothing.
    """
    latest = plan
    if plan.part and (plan.todo or not plan.is_done):  # Other parts may have finished shards meanwhile.
        latest = make_plan(plan.recipe, plan.input, plan.store, plan.steps, plan.part)
        plan.current = latest.current
    if not latest.is_done:
        return
    state, store = latest.state, plan.store
    choices = settled_choices(plan.steps)
    records = [latest.current[shard.stem] for shard in plan.input.shards]
    records = [record if record.pins == choices else replace(record, pins=choices) for record in records]
    together(store.remove_shard, latest.gone)
    store.ledger.fold(records, latest.record_files if plan.part else None)
    state.pins, state.pending, state.forced = pins, [], {}
    state.is_first_release = False
    state.identities = {step.fingerprint: step.public_identity for step in plan.steps}
    store.write_state(state)
    store.keep_constants_of(state.identities)
    store.keep_notes_and_rejects_of(latest.current)
    store.keep_results_of(records)
    store.forget_failures()
    info = _describe(latest, records)
    keep_constant_files(store.folder, info["steps"], plan.input.infos)
    store.write_info(info | {PINS_KEY: choices})
    store.forget_last_info()
    store.forget_parts()
    store.remove_abandoned_files()


def _describe(plan: Plan, records: list[Record]) -> Info:
    """The finished `dataset_info.json`."""
    inherited, recipe, new_name = plan.input.info, plan.recipe, plan.recipe.rename.name_of

    def is_kept(field: str) -> bool:
        return field in recipe.keep and not is_cut(field, plan.steps)

    fields = {new_name(name): spec for name, spec in declared(inherited, "fields").items() if is_kept(name)}
    steps = {}
    for name, entry in declared(inherited, "steps").items():
        if kept := {first: new_name(field) for first, field in written_names(entry).items() if is_kept(field)}:
            # A step of this recipe may have taken the name, if the field was renamed.
            free_name = name
            while free_name in recipe.steps or (free_name != name and free_name in inherited["steps"]):
                free_name += "-earlier"
            if free_name != name:
                kept = {free_name + first.removeprefix(name): field for first, field in kept.items()}
            steps[free_name] = _with_fields(entry, kept)
    specs: dict[str, FieldSpec] = {}
    for record in records:
        add_specs(specs, record.fields)
    n_samples = sum(record.n_samples for record in records)
    fields |= {name: spec.declaration(n_samples) for name, spec in specs.items()}
    steps |= {step.name: _describe_step(plan, position, records) for position, step in enumerate(plan.steps)}
    shards = (
        shard_entry(record.stem, record.n_samples, record.output.size, record.output.digest, record.source.digest)
        for record in records
        if record.output
    )
    n_filtered, n_rejected = sum(record.n_filtered for record in records), sum(record.n_rejected for record in records)
    info = finished_info(inherited, shards, fields, steps, n_filtered, n_rejected)
    if clips := plan.clip_counts():
        info |= {"n_cut": clips.n_cut, "n_clips": clips.n_clips}
    return info | ({RENAME_KEY: recipe.rename.rules} if recipe.rename.rules else {})


def _describe_step(plan: Plan, position: int, records: list[Record]) -> Info:
    step = plan.steps[position]
    suffixes = dict.fromkeys(suffix for record in records for suffix in record.steps[position].suffixes)
    fields = {step.name + suffix: plan.recipe.rename.name_of(step.name + suffix) for suffix in suffixes}
    entry = {
        "key": step.fingerprint,
        **step.provenance,
        "fields": [],
        "counts": plan.step_counts(position),
        "constants": (plan.store.read_constants(step.fingerprint) or {}) if suffixes else {},
    }
    if any(record.steps[position].add_ons for record in records):
        entry["joined"] = True  # Then the input's own members do not tell what it read.
    return _with_fields(entry, fields)


def _with_fields(entry: Info, written: dict[str, str]) -> Info:
    entry = {key: value for key, value in entry.items() if key != "fields_before_rename"}
    entry["fields"] = list(written.values())
    return entry if entry["fields"] == list(written) else entry | {"fields_before_rename": list(written)}
