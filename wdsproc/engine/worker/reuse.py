"""What a sample takes from its shard's old output, and which steps it still needs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from wdsproc.engine.recipe.fingerprints import ResolvedStep, match_steps
from wdsproc.engine.worker.refiltering import FilterMemory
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
    steps: Sequence[ResolvedStep], old_steps: Mapping[str, StepRecord], stored: Sample | None, notes: Sequence[Note]
) -> Reuse:
    """From what the old output holds for one sample, and the notes on it. This reads no file and changes nothing.

    `old_steps` has the steps whose results are still valid, in their old order and under their new names.
    """
    note_by_step = {(note.step, note.step_key): note for note in notes}
    reuse = Reuse()
    for position, step in enumerate(steps):
        old = old_steps.get(step.name)
        note = note_by_step.get((old.name, old.key)) if old else None
        # A sample that was stored was not left out. Only a damaged note without a checksum can say that it was.
        if note and note.outcome != "counted" and stored is None:
            # A new filter must see a rejected sample, or that would go on counting towards `max_rejects`.
            passed = list(old_steps)[: list(old_steps).index(step.name)]
            needs = _never_met(steps[:position], passed) if note.outcome == "rejected" else set()
            return Reuse(needs | _new_filters(steps[:position], passed), verdict=replace(note, step=step.name))
        if old and stored and (result := _result_in(stored, old, step)):
            reuse.results[step.name] = result
            if note and note.counts:
                reuse.counts[step.name] = note.counts
        else:
            reuse.needs.add(step.name)
    return reuse


def _never_met(steps: Sequence[ResolvedStep], passed: Collection[str]) -> set[str]:
    """The steps that are not among those that a sample passed, and the steps that they read."""
    names: set[str] = set()
    for step in reversed(steps):
        if step.name not in passed or step.name in names:
            names |= {step.name, *step.reads}
    return names


def _new_filters(steps: Sequence[ResolvedStep], passed: Collection[str]) -> set[str]:
    """Those that need no model see the dropped samples too, so that their counts are those of a first run."""
    return {step.name for step in steps if step.step.suffixes == [] and not step.reads and step.name not in passed}


def _result_in(stored: Sample, old: StepRecord, step: ResolvedStep) -> Sample | None:
    """A step's members, under the name that the step has now. A filter has none, and has passed what was stored."""
    if step.step.suffixes == []:
        return stored.pick([])
    new_names = {old.name + suffix: step.name + suffix for suffix in old.suffixes}
    members = stored.pick([position for position, field in enumerate(stored.fields) if field in new_names])
    return members.renamed(new_names[field] for field in members.fields) if members.fields else None


class OldOutput:
    """The samples and notes that an earlier run made from the same input shard."""

    def __init__(
        self, store: OutputFolder, record: Record, steps: Sequence[ResolvedStep], add_ons: Mapping[str, list[str]]
    ) -> None:
        """`add_ons` has the add-on shards that each step now depends on."""
        self._steps, matches = steps, match_steps(steps, record.steps)
        self._old_steps = {name: old for name, old in matches.items() if old.add_ons == add_ons[name]}
        self._refiltered: dict[str, Note] = {}  # By key.
        notes = store.read_notes(record)
        if notes is None:
            self._old_steps = _valid_without_notes(steps, self._old_steps)
        self._notes = _by_key(notes or (), record.retry_rejected or record.limits != sample_limits())
        self._shard: tuple[Source, ShardIndex] | None = None
        name = shard_name(record.stem)
        if self._old_steps and record.output and (stamp := store.folder.stat(name)):
            shard = OpenShard(ShardLocation.of(store.folder.address, name, stamp), store.folder.scratch)
            # A damaged value must not be copied into a new shard under a fresh checksum.
            if shard.digest() == record.output.digest:
                self._shard = shard.source, store.read_index(record.stem, record.output.digest) or shard.scan()

    def refilter(self, memory: FilterMemory, sample_of: Callable[[str], Sample | None]) -> None:
        """Hold a filter against the samples that were dropped by one which has changed since."""
        valid = {(old.name, old.key) for old in self._old_steps.values()}
        notes = (note for key, notes in self._notes.items() for note in notes if key not in self._refiltered)
        outdated = [note for note in notes if note.values and (note.step, note.step_key) not in valid]
        self._refiltered |= {note.key: note for note in memory.still_filtered(outdated, sample_of)}

    def reuse_for(self, key: str) -> Reuse:
        if note := self._refiltered.get(key):
            position = [step.name for step in self._steps].index(str(note.step))
            return Reuse(_new_filters(self._steps[:position], self._old_steps), verdict=note)
        stored = None
        if self._shard:
            source, index = self._shard
            if key in index.position_of:
                stored = index.sample(index.position_of[key], source)
        return decide(self._steps, self._old_steps, stored, self._notes.get(key, ()))


def _valid_without_notes(steps: Sequence[ResolvedStep], old_steps: Mapping[str, StepRecord]) -> dict[str, StepRecord]:
    """Only a step can give each sample's counts again. Its results may be random, so its readers run again too."""
    again = {name for name, old in old_steps.items() if old.counts}
    for step in steps:
        if not again.isdisjoint(step.reads):
            again.add(step.name)
    return {name: old for name, old in old_steps.items() if name not in again}


def _by_key(notes: Iterable[Note], retry_rejected: bool) -> Mapping[str, list[Note]]:
    """A sample whose rejection is forgotten goes through the steps again."""
    by_key = defaultdict[str, list[Note]](list)
    for note in notes:
        if not (retry_rejected and note.outcome == "rejected"):
            by_key[note.key].append(note)
    return by_key
