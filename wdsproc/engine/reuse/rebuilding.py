"""Make a table for a shard that has none, because the first release wrote it or because the table is lost.

What its steps read is hashed now: from the very input shard if that is at hand, or else from the members that it kept.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import xxhash

from wdsproc.engine.recipe.fingerprints import ResolvedStep, own_fingerprint
from wdsproc.engine.recipe.renaming import Renaming
from wdsproc.engine.reuse.digests import Checksums, InputDigest, hash_member
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.indexes import index_of
from wdsproc.format.dataset.output_folder import OutputFolder, shard_name
from wdsproc.format.dataset.records import Note, Record, StepRecord
from wdsproc.format.dataset.result_table import Details, TableBuilder, TableStep, combined_checksum
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.samples.patterns import WILDCARD
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import FieldFilter, Selector
from wdsproc.format.tar.header import padded
from wdsproc.steps.pins import digest_of_json

Identities = Mapping[str, dict[str, Any]]  # By fingerprint.


class Original(NamedTuple):
    """A sample of the input shard that an old output was made from."""

    sample: Sample
    joined: Sample | None  # With the add-ons' fields, if the add-ons are still the same.


@dataclass(frozen=True)
class _OldStep:
    record: StepRecord
    suffix_of: dict[str, str]  # By stored field.
    own_key: str = ""
    digest: InputDigest | None = None  # None unless the recipe has a use for its results.
    reads_only_kept: bool = False  # `keep` cannot have left out anything that it would read.
    usual_suffixes: Sequence[str] = ()  # For a shard in which no sample was left to show them.


class TableRebuilder:
    def __init__(self, store: OutputFolder, record: Record, identities: Identities, steps: Sequence[ResolvedStep]):
        self._store, self.record = store, record
        self._renaming = Renaming(record.rename)
        known = {**identities, **{step.fingerprint: step.identity for step in steps}}
        self._steps = [self._old_step(old, known.get(old.key, {}), steps) for old in record.steps]
        self._written = {field for step in self._steps for field in step.suffix_of}

    @property
    def is_of_use(self) -> bool:
        return any(step.digest for step in self._steps)

    @property
    def would_use_input(self) -> bool:
        """Whether the input shard would give more than the members that the output kept."""
        has_dropped = self.record.n_filtered or self.record.n_rejected
        return any(step.digest and (has_dropped or not step.reads_only_kept) for step in self._steps)

    def rebuild(self, original_of: Callable[[str], Original | None] | None) -> bytes:
        """`original_of` finds a key in the input shard."""
        record, notes = self.record, self._store.read_notes(self.record)
        original_of = None if record.clips else original_of  # A clip's key is not that of an input sample.
        table = TableBuilder([TableStep(it.record.name, it.record.key, it.own_key) for it in self._steps if it.digest])
        notes_by_key = defaultdict[str, dict[str | None, Note]](dict)
        for note in notes or ():
            notes_by_key[note.key][note.step] = note
        if record.output and (stamp := self._store.folder.stat(shard_name(record.stem))):
            location = ShardLocation.of(self._store.folder.address, shard_name(record.stem), stamp)
            with OpenShard(location, self._store.folder.scratch) as shard:
                # A damaged value must not get a fresh checksum.
                if shard.digest() == record.output.digest:
                    index = index_of(shard, record.output.digest)
                    for stored in shard.samples(index):
                        original = original_of(stored.key) if original_of else None
                        counted = notes_by_key.pop(stored.key, {})
                        self._add_stored(table, stored, original, None if notes is None else counted)
        for key, by_step in notes_by_key.items():
            verdict = next((note for note in by_step.values() if note.outcome != "counted" and note.step), None)
            if verdict and original_of and (original := original_of(key)):
                self._add_dropped(table, original, verdict)
        output_digest = record.output.digest if record.output else ""
        return table.build(record.stem, record.source.digest, output_digest, record.limits)

    def _old_step(self, old: StepRecord, identity: dict[str, Any], steps: Sequence[ResolvedStep]) -> _OldStep:
        suffix_of = {self._renaming.name_of(old.name + suffix): suffix for suffix in old.suffixes}
        own_key = own_fingerprint(identity) if digest_of_json(identity) == old.key else ""
        present = next((it.step for it in steps if it.own_fingerprint == own_key and not it.step.cuts_samples), None)
        if present is None:
            return _OldStep(old, suffix_of)
        # The old selectors name the steps that they read as those were called then.
        selectors = [*map(_plain_selector, identity["from"]), *present.selectors[len(present.sources) :]]
        digest = InputDigest(own_key, selectors, len(present.sources))
        usual_suffixes = [".npy"] if present.suffixes is None else present.suffixes
        return _OldStep(old, suffix_of, own_key, digest, all(map(self._reads_only_kept, selectors)), usual_suffixes)

    def _reads_only_kept(self, selector: Selector) -> bool:
        keep = self.record.keep
        if selector.is_key:
            return True
        if self.record.rename or self.record.clips or any(";" in pattern for pattern in keep):
            return False
        left_out = [pattern[1:] for pattern in keep if pattern.startswith("!")]
        return all(
            pattern in FieldFilter(keep) and not any(_may_overlap(pattern, other) for other in left_out)
            for pattern in selector.patterns
        )

    def _add_stored(
        self, table: TableBuilder, stored: Sample, original: Original | None, notes: dict[str | None, Note] | None
    ) -> None:
        """Without the notes, a step that counts anything has to run again."""
        is_original = [not (it in self._written or self._renaming.may_give(it)) for it in stored.fields]
        kept = stored.pick([position for position, wanted in enumerate(is_original) if wanted])
        inputs = _Inputs(original or Original(kept, None))
        for step in self._steps:
            name = step.record.name
            members = stored.pick([position for position, it in enumerate(stored.fields) if it in step.suffix_of])
            suffixes = tuple(step.suffix_of[field] for field in members.fields)
            checksums = [hash_member(members, position) for position in range(len(suffixes))]
            is_whole = (suffixes or not step.record.suffixes) and (notes is not None or not step.record.counts)
            if is_whole and (digest := inputs.digest_for(step, is_complete=original is not None)):
                start = members.offsets[0] - members.headers[0] if suffixes else 0
                end = members.offsets[-1] + padded(members.sizes[-1]) if suffixes else 0
                counts = notes[name].counts if notes and name in notes else {}
                table.add_stored(name, digest, combined_checksum(checksums), start, end, suffixes, counts)
            inputs.add_result(members.renamed(name + suffix for suffix in suffixes), checksums)

    def _add_dropped(self, table: TableBuilder, original: Original, verdict: Note) -> None:
        """Its earlier results are gone. Made-up checksums stand in for them, which no real result will have."""
        inputs = _Inputs(original)
        for step in self._steps:
            name, digest = step.record.name, inputs.digest_for(step, is_complete=True)
            if name == verdict.step:
                if digest:
                    table.add(name, digest, Details.of_verdict(verdict))
                return
            suffixes = tuple(step.record.suffixes or step.usual_suffixes)
            checksums = [xxhash.xxh3_64_digest((digest or b"") + suffix.encode()) for suffix in suffixes]
            if digest:
                table.add(name, digest, Details.of_unstored(suffixes, checksums, {}), combined_checksum(checksums))
            inputs.add_result(Sample.from_bytes(verdict.key, {name + suffix: b"" for suffix in suffixes}), checksums)


class _Inputs:
    """What the old steps saw of one sample, one step after another."""

    def __init__(self, original: Original) -> None:
        self._plain, self._joined = original
        self._of_results: Checksums = {}
        self._of_plain: Checksums = {}

    def add_result(self, result: Sample, checksums: Sequence[bytes]) -> None:
        self._plain = self._plain.overlaid(result)
        self._joined = self._joined and self._joined.overlaid(result)
        self._of_results.update(zip(result.fields, checksums, strict=True))

    def digest_for(self, step: _OldStep, is_complete: bool) -> bytes | None:
        """None if what the step read is not known for sure. `is_complete` says that no original member is missing."""
        seen = self._joined if step.record.add_ons else self._plain
        if step.digest is None or seen is None:
            return None
        if not (is_complete or step.reads_only_kept):
            # A member that was left out could have been preferred to any but the one that is named first.
            names = set(map(str.lower, seen.fields))
            if not all(selector.is_key or selector.patterns[0] in names for selector in step.digest.selectors):
                return None
        return step.digest(seen, self._of_results, {} if step.record.add_ons else self._of_plain)


def _plain_selector(spec: str | dict[str, Any]) -> Selector:
    """It selects the same members as `spec`, and is never used to decode them."""
    if isinstance(spec, str):
        return Selector(spec)
    return Selector({key: value for key, value in spec.items() if key in ("field", "default")})


def _may_overlap(first: str, second: str) -> bool:
    are_globs = WILDCARD.search(first) and WILDCARD.search(second)
    return bool(are_globs) or fnmatchcase(first, second) or fnmatchcase(second, first)
