"""Why a record no longer fits the recipe, in the words that `--dry-run` prints."""

from collections.abc import Iterator, Sequence

from wdsproc.engine.recipe.fingerprints import ResolvedStep, describe_change, own_fingerprint
from wdsproc.engine.recipe.recipe import MaxRejects, Recipe
from wdsproc.format.dataset.records import ClipCounts, Record, RunState, StepRecord
from wdsproc.format.storage.limits import sample_limits
from wdsproc.steps.pins import READS


def recipe_changes(record: Record, recipe: Recipe, steps: Sequence[ResolvedStep], state: RunState) -> Iterator[str]:
    if [(old.name, old.key) for old in record.steps] != [(step.name, step.fingerprint) for step in steps]:
        yield from list(_step_changes(record, steps, state)) or ["steps reordered"]
    if record.is_rebuilt:
        yield "record missing or damaged: results are taken from the shard that dataset_info.json lists"
        return
    if record.keep != list(recipe.keep.patterns):
        yield "keep changed"
    if list(record.rename.items()) != list(recipe.rename.rules.items()):
        yield "rename changed"
    if record.retry_rejected:
        yield "rejected samples are tried again"
    elif record.n_rejected and record.limits != sample_limits():
        yield "size limits changed"
    elif record.n_rejected and _has_too_many_rejects(record, recipe.max_rejects):
        yield "more rejected samples than max_rejects allows"


def _has_too_many_rejects(record: Record, max_rejects: MaxRejects) -> bool:
    clips = record.clips or ClipCounts()
    of_samples, of_clips = record.n_rejected - clips.n_rejected, clips.n_rejected
    return of_samples > max_rejects.allowed(record.n_in) or of_clips > max_rejects.allowed(clips.n_clips)


def _same_steps(steps: Sequence[ResolvedStep], old_steps: Sequence[StepRecord]) -> dict[str, StepRecord]:
    """The old steps whose fingerprints are still in the recipe, by the name that each has now."""
    unchanged = {(step.name, step.fingerprint) for step in steps} & {(old.name, old.key) for old in old_steps}
    unmatched = [step for step in steps if (step.name, step.fingerprint) not in unchanged]
    matches = {}
    for old in old_steps:
        if (old.name, old.key) in unchanged:
            matches[old.name] = old
        elif renamed := next((step for step in unmatched if step.fingerprint == old.key), None):
            matches[renamed.name] = old
            unmatched = [step for step in unmatched if step is not renamed]
    return matches


def _renamed_readers(
    steps: Sequence[ResolvedStep], record: Record, matches: dict[str, StepRecord], state: RunState
) -> dict[str, StepRecord]:
    """The steps whose fingerprints changed only because the steps that they read have new names."""
    found: dict[str, StepRecord] = {}
    for step in steps:
        known = matches | found
        if step.name in known or not step.reads or not known.keys() >= set(step.reads):
            continue
        old_reads = {known[name].name: known[name].key for name in step.reads}
        for old in record.steps:
            identity = state.identities.get(old.key, {})
            is_same = identity.get(READS) == old_reads and own_fingerprint(identity) == step.own_fingerprint
            if is_same and old not in known.values():
                found[step.name] = old
                break
    return found


def _step_changes(record: Record, steps: Sequence[ResolvedStep], state: RunState) -> Iterator[str]:
    matches = _same_steps(steps, record.steps)
    matches |= _renamed_readers(steps, record, matches, state)
    unmatched = {old.name: old for old in record.steps if old not in matches.values()}
    for step in steps:
        if step.name in matches:
            if matches[step.name].name != step.name:
                yield f"{step.name}: stored results under a new name"
        elif step.name in unmatched:
            old_identity = state.identities.get(unmatched[step.name].key) or step.public_identity
            yield f"{step.name}: {describe_change(old_identity, step.public_identity) or 'changed'}"
        else:
            yield f"{step.name}: new step"
    for old in unmatched.values():
        if all(step.name != old.name for step in steps):
            yield f"{old.name}: removed"
        if old.n_dropped:
            yield f"{old.name}: the samples that it dropped may come back"
