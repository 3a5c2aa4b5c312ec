"""Write one output shard under a temporary name, then publish it and record that it is done."""

import time
from collections import Counter
from contextlib import ExitStack
from functools import cached_property

from wdsproc.engine.recipe.fingerprints import ResolvedStep, settled_choices
from wdsproc.engine.worker.item import Item
from wdsproc.engine.worker.new_fields import NewFields
from wdsproc.engine.worker.shard_work import ShardWork
from wdsproc.engine.worker.tabling import ShardTable
from wdsproc.errors import ShardError
from wdsproc.format.dataset.output_folder import notes_name, rejects_name, shard_name, table_of
from wdsproc.format.dataset.records import ClipCounts, FileIdentity, Note, NoteTotals, Record, StepRecord
from wdsproc.format.dataset.result_table import Details
from wdsproc.format.samples.sample import Sample, repeated_field
from wdsproc.format.storage.atomic import PendingFile, Stamp
from wdsproc.format.storage.limits import sample_limits
from wdsproc.format.tar.write import TarWriter


class ShardOutput:
    def __init__(self, work: ShardWork) -> None:
        self.work = work
        self.n_done = 0  # Of the input's samples.
        self._files = ExitStack()
        self._tar: tuple[PendingFile, TarWriter] | None = None
        self._rejects: tuple[PendingFile, TarWriter] | None = None
        self._notes: list[Note] = []
        self._table = ShardTable(work.task.steps)
        self._fingerprints = {step.name: step.fingerprint for step in work.task.steps}
        self._cutting_step = next((step.name for step in work.task.steps if step.step.cuts_samples), None)
        self._clip_counts = Counter[str]()
        self._first_rejected_clip: Note | None = None

    def add(self, item: Item) -> None:
        task, original = self.work.task, item.sample
        self.n_done += not item.is_clip
        self.work.drop_if_foreseen(item)
        if item.n_clips:
            self._add_cut(item)
            return
        sample = original.pick(task.keep.positions(original.fields))
        if not item.verdict:
            self._check_fields(item, sample)
        if item.verdict:
            self._add_dropped(item, item.verdict)
            return
        for name, result in item.results.items():
            self._new_fields.add(name, result)
            sample += result
        if item.counts:
            self._note_counts(item)
        self._tar = self._tar or self._new_tar()
        self._table.add_written(item, self._tar[1].add(task.rename.apply(sample) if task.rename.rules else sample))

    def publish(self) -> tuple[Record, Stamp]:
        """Put the files in place. The old record is forgotten first, so a crash leaves the shard pending."""
        work, store, stem = self.work, self.work.task.store, self.work.task.location.stem
        self._check_rejected_clips()
        digest = ""
        if self._tar:
            digest, index = self._tar[1].finish()
            self._tar[0].sync()
            store.write_index(stem, index, digest)
        work.input.file.check_unchanged()
        work.input.add_ons.check_unchanged()
        for key, constants in work.tally.constants.items():
            store.write_constants(key, constants)
        table = store.write_table(stem, self._table.build(stem, work.input.digest, digest, sample_limits()))

        store.ledger.forget(stem)
        self._keep_results_that_moved()
        output = None
        if self._tar:
            output = FileIdentity(*store.folder.publish(self._tar[0], shard_name(stem)), digest)
        else:
            store.remove_shard(stem)
        notes, rejects = None, None
        if self._notes:
            notes = store.write_notes(stem, self._notes)
        else:
            store.folder.remove([notes_name(stem)])
        if self._rejects:
            rejects = store.write_rejects(stem, self._rejects[0], self._rejects[1].finish()[0])
        else:
            store.folder.remove([rejects_name(stem)])
        record = self._record(output, notes, rejects, table)
        stamp = store.ledger.write(record)
        previous = work.task.earlier.record
        if previous and previous.stem == stem and table_of(previous) not in ("", table_of(record)):
            store.folder.remove([table_of(previous)])  # The input is the same, so no other shard can need it.
        return record, stamp

    def close(self) -> None:
        """Remove whatever was not published."""
        self._files.close()

    @cached_property
    def _new_fields(self) -> NewFields:
        return NewFields(self.work.task, self.work.input.index.layouts)

    def _check_fields(self, item: Item, kept: Sample) -> None:
        rename = self.work.task.rename
        if not (kept.fields or any(result.fields for result in item.results.values())):
            self.work.reject(item, None, "`keep` leaves it no field")
        elif rename.rules and (repeated := repeated_field(rename.names_of(kept.fields))):
            self.work.reject(item, None, f"`rename` gives it the field {repeated} twice")

    def _add_cut(self, item: Item) -> None:
        name = str(self._cutting_step)
        self._clip_counts.update(n_cut=1, n_clips=item.n_clips)
        self._note_counts(item)
        self._table.add_unwritten(item)
        self._table.add(name, item.digests[name], Details(counts=item.counts[name], n_clips=item.n_clips))

    def _add_dropped(self, item: Item, verdict: Note) -> None:
        self._notes.append(verdict)
        self._table.add_unwritten(item)
        if item.is_clip:
            self._clip_counts[f"n_{verdict.outcome}"] += 1
        if verdict.outcome == "rejected":
            self._rejects = self._rejects or self._new_tar()
            if item.is_clip:
                self._first_rejected_clip = self._first_rejected_clip or verdict
                self._rejects[1].add(item.sample.overlaid(item.results[str(self._cutting_step)]))
            else:
                self._rejects[1].add(item.sample)

    def _note_counts(self, item: Item) -> None:
        for name, counts in item.counts.items():
            self._notes.append(Note(item.sample.key, "counted", name, self._fingerprints[name], counts=counts))

    def _check_rejected_clips(self) -> None:
        max_rejects, n_clips = self.work.task.max_rejects, self._clip_counts["n_clips"]
        if self._first_rejected_clip and self._clip_counts["n_rejected"] > max_rejects.allowed(n_clips):
            raise ShardError(max_rejects.complaint(n_clips, "clips", self._first_rejected_clip))

    def _keep_results_that_moved(self) -> None:
        """Samples that have left this shard may be in one that is still to come, which will need their results."""
        work, lookup = self.work, self.work.input.lookup
        for old in lookup.own.shards:
            is_replaced = old.header.stem == work.task.location.stem and old.header.source_digest != work.input.digest
            if is_replaced and old.header.output_digest and not lookup.has_taken_all_samples_of(old):
                work.task.store.set_aside(old.header.stem, old.header.output_digest)

    def _new_tar(self) -> tuple[PendingFile, TarWriter]:
        file = self._files.enter_context(self.work.task.store.folder.new_file())
        return file, TarWriter(file.write)

    def _record(
        self, output: FileIdentity | None, notes: FileIdentity | None, rejects: FileIdentity | None, table: FileIdentity
    ) -> Record:
        work, task, totals = self.work, self.work.task, NoteTotals(self._notes)
        return Record(
            stem=task.location.stem,
            place=task.location.place,
            source=FileIdentity(*work.input.file.stamp, work.input.digest),
            output=output,
            steps=[self._step_record(step, totals) for step in task.steps],
            keep=list(task.keep.patterns),
            limits=sample_limits(),
            n_samples=len(self._tar[1]) if self._tar else 0,
            n_filtered=totals.outcomes["filtered"],
            n_rejected=totals.outcomes["rejected"],
            skipped=work.input.index.skipped,
            fields=self._new_fields.specs(),
            finished_at=time.time(),
            notes=notes,
            rejects=rejects,
            pins=settled_choices(task.steps),
            add_ons=[add_on.digest for add_on in task.add_ons],
            n_not_joined=sum(note.outcome == "filtered" and note.step is None for note in self._notes),
            table=table,
            rename=task.rename.rules,
            clips=ClipCounts(**self._clip_counts) if self._cutting_step else None,
        )

    def _step_record(self, step: ResolvedStep, totals: NoteTotals) -> StepRecord:
        name, add_ons = step.name, self.work.input.add_ons.read_by(step)
        suffixes = self._new_fields.suffixes_of(name)
        return StepRecord(name, step.fingerprint, suffixes, totals.n_dropped[name], dict(totals.counts[name]), add_ons)
