"""Write one output shard under a temporary name, then publish it and record that it is done."""

import time
from collections import Counter
from contextlib import ExitStack

from wdsproc.engine.recipe.fingerprints import ResolvedStep, settled_choices
from wdsproc.engine.recipe.preflight import field_exists_error
from wdsproc.engine.worker.shard_work import Item, ShardWork
from wdsproc.errors import UsageError
from wdsproc.format.dataset.info import FieldSpec, add_specs
from wdsproc.format.dataset.output_folder import notes_name, rejects_name, shard_name
from wdsproc.format.dataset.records import FileIdentity, Note, NoteTotals, Record, StepRecord
from wdsproc.format.samples.arrays import NPY_HEADER_BYTES, describe_npy
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.atomic import PendingFile, Stamp
from wdsproc.format.storage.limits import sample_limits
from wdsproc.format.tar.write import TarWriter

_PLAIN_TYPES = {"txt": "str", "json": "json"}


class ShardOutput:
    def __init__(self, work: ShardWork) -> None:
        self.work = work
        self.n_done = 0
        self._files = ExitStack()
        self._tar: tuple[PendingFile, TarWriter] | None = None
        self._rejects: tuple[PendingFile, TarWriter] | None = None
        self._notes: list[Note] = []
        self._step_of_field: dict[str, str] = {}
        self._kinds = Counter[tuple[str, str, tuple[int, ...] | None]]()  # Field, dtype, shape.

    def add(self, item: Item) -> None:
        task, original = self.work.task, item.sample
        self.n_done += 1
        sample = original.pick(task.keep.positions(original.fields))
        if item.reuse.verdict and not item.verdict:
            self.work.drop(item, item.reuse.verdict)
        if not (item.verdict or sample.fields or any(result.fields for result in item.results.values())):
            self.work.reject(item, None, "`keep` leaves it no field")
        if item.verdict:
            self._notes.append(item.verdict)
            if item.verdict.outcome == "rejected":
                self._rejects = self._rejects or self._new_tar()
                self._rejects[1].add(original)
            return
        for step in task.steps:
            result = item.results[step.name]
            self._take_stock(step.name, result)
            sample += result
            if step.name in item.counts:
                self._notes.append(
                    Note(sample.key, "counted", step.name, step.fingerprint, counts=item.counts[step.name])
                )
        self._tar = self._tar or self._new_tar()
        self._tar[1].add(sample)

    def publish(self) -> tuple[Record, Stamp]:
        """Between forgetting the old record and writing the new one, a crash leaves the shard to be made again."""
        work, store, stem = self.work, self.work.task.store, self.work.task.location.stem
        if self._tar:
            digest, index = self._tar[1].finish()
            self._tar[0].sync()
            store.write_index(stem, index, digest)
        work.input.file.check_unchanged()
        work.input.add_ons.check_unchanged()
        for key, constants in work.tally.constants.items():
            store.write_constants(key, constants)

        store.ledger.forget(stem)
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
        record = self._record(output, notes, rejects)
        return record, store.ledger.write(record)

    def close(self) -> None:
        """Remove whatever was not published."""
        self._files.close()

    def _new_tar(self) -> tuple[PendingFile, TarWriter]:
        file = self._files.enter_context(self.work.task.store.folder.new_file())
        return file, TarWriter(file.write)

    def _take_stock(self, step: str, result: Sample) -> None:
        for field, source, offset, size in zip(
            result.fields, result.sources, result.offsets, result.sizes, strict=True
        ):
            if self._step_of_field.get(field) != step:
                self._claim(field, step)
            if field.endswith(".npy"):
                dtype, shape, _ = describe_npy(source.read(offset, min(size, NPY_HEADER_BYTES)))
                self._kinds[field, dtype, shape] += 1
            else:
                self._kinds[field, _PLAIN_TYPES.get(field.rpartition(".")[2], "bytes"), None] += 1

    def _claim(self, field: str, step: str) -> None:
        if field in self.work.task.keep and field.lower() in map(str.lower, self.work.input.index.fields):
            raise field_exists_error(step, field, self.work.task.location)
        for taken, other in self._step_of_field.items():
            if taken.lower() == field.lower():
                raise UsageError(f"the steps {other} and {step} both write {field}. Rename one of them")
        self._step_of_field[field] = step

    def _record(self, output: FileIdentity | None, notes: FileIdentity | None, rejects: FileIdentity | None) -> Record:
        work, task = self.work, self.work.task
        fields: dict[str, FieldSpec] = {}
        for (field, dtype, shape), count in self._kinds.items():
            add_specs(fields, {field: FieldSpec(dtype, shape, count)})
        totals = NoteTotals(self._notes)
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
            fields=fields,
            finished_at=time.time(),
            notes=notes,
            rejects=rejects,
            pins=settled_choices(task.steps),
            add_ons=[add_on.digest for add_on in task.add_ons],
            n_not_joined=sum(note.outcome == "filtered" and note.step is None for note in self._notes),
        )

    def _step_record(self, step: ResolvedStep, totals: NoteTotals) -> StepRecord:
        name = step.name
        suffixes = [field.removeprefix(name) for field, writer in self._step_of_field.items() if writer == name]
        add_ons = self.work.input.add_ons_read[name]
        return StepRecord(name, step.fingerprint, suffixes, totals.n_dropped[name], dict(totals.counts[name]), add_ons)
