"""The changes to an output folder that come before and after its shards are processed."""

import time
from typing import Any

from wdsproc.engine.plan import Plan
from wdsproc.format.info import FieldSpec, Info, add_specs, declared, finished_info, shard_entry, unfinished_info
from wdsproc.format.records import Record
from wdsproc.format.selectors import FieldFilter


def begin(plan: Plan, pins: dict[str, Any]) -> None:
    """Claim the folder and call it unfinished, before any shard changes."""
    state, store = plan.state, plan.store
    state.pins |= pins
    state.identities |= {step.key: step.identity for step in plan.steps}
    store.remove_temporary_files()
    if not (plan.todo or plan.lost or plan.retired):
        if store.read_state() is None:
            store.write_state(state)
        return
    state.n_shards, state.started_at = len(plan.input.shards), time.time()
    state.pending = [todo.location.stem for todo in plan.todo]
    store.write_state(state)
    store.write_info(unfinished_info())
    for stem in plan.lost:
        store.forget_record(stem)
        store.remove_shard(stem)


def finish(plan: Plan, keep: FieldFilter, pins: dict[str, Any]) -> None:
    """Once every record is current. Files that would not change are not touched."""
    state, store = plan.state, plan.store
    records = [plan.current[shard.stem] for shard in plan.input.shards]
    for stem in plan.retired:
        store.remove_shard(stem)
    store.fold_records(records)
    state.pins, state.pending, state.forced, state.failures = pins, [], {}, {}
    state.identities = {step.key: step.identity for step in plan.steps}
    store.write_state(state)
    store.keep_constants_of(state.identities)
    store.write_info(_describe(plan, records, keep))


def _describe(plan: Plan, records: list[Record], keep: FieldFilter) -> Info:
    inherited = plan.input.info
    fields = {name: spec for name, spec in declared(inherited, "fields").items() if name in keep}
    steps = {
        name: entry | {"fields": kept}
        for name, entry in declared(inherited, "steps").items()
        if (kept := [field for field in entry["fields"] if field in keep])
    }
    specs: dict[str, FieldSpec] = {}
    for record in records:
        add_specs(specs, record.fields)
    n_samples = sum(record.n_samples for record in records)
    fields |= {name: spec.declaration(n_samples) for name, spec in specs.items()}
    for position, step in enumerate(plan.steps):
        suffixes = dict.fromkeys(suffix for record in records for suffix in record.steps[position].suffixes)
        steps[step.name] = {
            "key": step.key,
            **step.provenance,
            "fields": [step.name + suffix for suffix in suffixes],
            "counts": plan.step_counts(position),
            "constants": plan.store.read_constants(step.key),
        }
    shards = (
        shard_entry(record.stem, record.n_samples, record.output.size, record.output.digest, record.source.digest)
        for record in records
        if record.output
    )
    n_filtered, n_rejected = sum(record.n_filtered for record in records), sum(record.n_rejected for record in records)
    return finished_info(inherited, shards, fields, steps, n_filtered, n_rejected)
