"""The old output of a shard, as a lookup of results that are still valid."""

from collections import defaultdict
from collections.abc import Sequence

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.output_folder import OutputFolder, shard_name
from wdsproc.format.dataset.records import Note, Record
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.storage.limits import sample_limits
from wdsproc.format.tar.index import ShardIndex


class Previous:
    def __init__(self, store: OutputFolder, record: Record, steps: Sequence[ResolvedStep]) -> None:
        old_steps = {step.key: step for step in record.steps}
        # For each step that is still valid, its fields' old names and their names now.
        self._fields = {
            step.name: {old.name + suffix: step.name + suffix for suffix in old.suffixes}
            for step in steps
            if (old := old_steps.get(step.fingerprint))
        }
        self._steps, self._old_keys = steps, [step.key for step in record.steps]
        self._notes: defaultdict[str, dict[str | None, Note]] = defaultdict(dict)
        for note in store.read_notes(record.stem):
            if note.outcome != "rejected" or record.limits == sample_limits():
                self._notes[note.key][note.step_key] = note
        self._output: tuple[Source, ShardIndex] | None = None
        name = shard_name(record.stem)
        if self._fields and record.output and (stamp := store.folder.stat(name)):
            shard = OpenShard(ShardLocation.of(store.folder.address, name, stamp), store.folder.scratch)
            # A damaged value must not be copied into a new shard under a fresh checksum.
            if shard.digest() == record.output.digest:
                self._output = shard.source, store.read_index(record.stem, record.output.digest) or shard.scan()

    def note(self, key: str, step: ResolvedStep) -> Note | None:
        return self._notes[key].get(step.fingerprint) if key in self._notes else None

    def untried_before(self, step: ResolvedStep) -> set[str]:
        """The earlier steps that a sample which this step dropped has never met, and the steps that they read."""
        passed = self._old_keys[: self._old_keys.index(step.fingerprint)]
        untried: set[str] = set()
        for earlier in reversed(self._steps[: self._steps.index(step)]):
            if earlier.fingerprint not in passed or earlier.name in untried:
                untried |= {earlier.name, *earlier.reads}
        return untried

    def results(self, key: str) -> dict[str, Sample]:
        """By step name."""
        if self._output is None or key not in self._output[1].position_of:
            return {}
        source, index = self._output
        old = index.sample(index.position_of[key], source)
        results = {}
        for name, renaming in self._fields.items():
            picked = old.pick([position for position, field in enumerate(old.fields) if field in renaming])
            if picked.fields:
                results[name] = picked.renamed(renaming[field] for field in picked.fields)
        return results
