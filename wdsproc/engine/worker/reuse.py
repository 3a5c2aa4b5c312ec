"""What a sample takes from its shard's old output, and which steps it still needs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.output_folder import OutputFolder, shard_name
from wdsproc.format.dataset.records import Note, Record, StepRecord
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.storage.limits import sample_limits
from wdsproc.format.tar.index import ShardIndex


@dataclass(slots=True)
class Reuse:
    """The decision for one sample. Steps go by their names in the current recipe."""

    needs: set[str] = field(default_factory=set)
    results: dict[str, Sample] = field(default_factory=dict)
    counts: dict[str, dict[str, float]] = field(default_factory=dict)
    verdict: Note | None = None  # Why it was left out. That stands, unless a step that it needs drops it first.


def decide(
    steps: Sequence[ResolvedStep], old_steps: Sequence[StepRecord], stored: Sample | None, notes: Sequence[Note]
) -> Reuse:
    """From what the old output holds for one sample, and the notes on it. This reads no file and changes nothing."""
    old_by_fingerprint = {old.key: old for old in old_steps}
    note_by_fingerprint = {note.step_key: note for note in notes}
    reuse = Reuse()
    for position, step in enumerate(steps):
        old, note = old_by_fingerprint.get(step.fingerprint), note_by_fingerprint.get(step.fingerprint)
        if old and note and note.outcome != "counted":
            # A new filter must see a rejected sample, or that would go on counting towards `max_rejects`.
            passed = old_steps[: old_steps.index(old)]
            needs = _never_met(steps[:position], passed) if note.outcome == "rejected" else set()
            return Reuse(needs, verdict=replace(note, step=step.name))
        if old and stored and (result := _result_in(stored, old, step.name)):
            reuse.results[step.name] = result
            if note:
                reuse.counts[step.name] = note.counts
        else:
            reuse.needs.add(step.name)
    return reuse


def _never_met(steps: Sequence[ResolvedStep], passed: Sequence[StepRecord]) -> set[str]:
    """The steps that are not among those that a sample passed, and the steps that they read."""
    fingerprints = {old.key for old in passed}
    names: set[str] = set()
    for step in reversed(steps):
        if step.fingerprint not in fingerprints or step.name in names:
            names |= {step.name, *step.reads}
    return names


def _result_in(stored: Sample, old: StepRecord, name: str) -> Sample | None:
    """A step's members, under the name that the step has now."""
    new_names = {old.name + suffix: name + suffix for suffix in old.suffixes}
    members = stored.pick([position for position, field in enumerate(stored.fields) if field in new_names])
    return members.renamed(new_names[field] for field in members.fields) if members.fields else None


class OldOutput:
    """The samples and notes that an earlier run made from the same input shard."""

    def __init__(self, store: OutputFolder, record: Record, steps: Sequence[ResolvedStep]) -> None:
        self._steps, self._old_steps = steps, record.steps
        self._notes = _notes_by_key(store, record)
        self._shard: tuple[Source, ShardIndex] | None = None
        name = shard_name(record.stem)
        is_useful = not {step.fingerprint for step in steps}.isdisjoint(old.key for old in record.steps)
        if is_useful and record.output and (stamp := store.folder.stat(name)):
            shard = OpenShard(ShardLocation.of(store.folder.address, name, stamp), store.folder.scratch)
            # A damaged value must not be copied into a new shard under a fresh checksum.
            if shard.digest() == record.output.digest:
                self._shard = shard.source, store.read_index(record.stem, record.output.digest) or shard.scan()

    def reuse_for(self, key: str) -> Reuse:
        stored = None
        if self._shard:
            source, index = self._shard
            if key in index.position_of:
                stored = index.sample(index.position_of[key], source)
        return decide(self._steps, self._old_steps, stored, self._notes.get(key, ()))


def _notes_by_key(store: OutputFolder, record: Record) -> Mapping[str, list[Note]]:
    """Rejections are forgotten when the size limits have changed, so that those samples are tried again."""
    notes = defaultdict[str, list[Note]](list)
    for note in store.read_notes(record.stem):
        if note.outcome != "rejected" or record.limits == sample_limits():
            notes[note.key].append(note)
    return notes
