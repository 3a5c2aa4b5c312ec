"""Take stock of the fields that the steps write in one shard, and refuse those whose names are taken."""

from collections import Counter
from collections.abc import Iterable

from wdsproc.engine.messages import Task
from wdsproc.engine.recipe.preflight import field_exists_error, kept_fields
from wdsproc.errors import UsageError
from wdsproc.format.dataset.info import FieldSpec, add_specs
from wdsproc.format.samples.arrays import NPY_HEADER_BYTES, describe_npy
from wdsproc.format.samples.sample import Sample

_PLAIN_TYPES = {"txt": "str", "json": "json"}


class NewFields:
    """`layouts` are the lists of fields that the input shard's samples have."""

    def __init__(self, task: Task, layouts: Iterable[tuple[str, ...]]) -> None:
        self._task, self._kept = task, kept_fields(layouts, task.steps, task.keep, task.rename)
        self._step_of_field: dict[str, str] = {}
        self._writers: dict[str, str] = {}  # By the name in the shard, in lower case.
        self._kinds = Counter[tuple[str, str, tuple[int, ...] | None]]()  # Field, dtype, shape.

    def add(self, step: str, result: Sample) -> None:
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

    def specs(self) -> dict[str, FieldSpec]:
        """By the names that they have in the shard."""
        specs: dict[str, FieldSpec] = {}
        for (field, dtype, shape), count in self._kinds.items():
            add_specs(specs, {self._task.rename.name_of(field): FieldSpec(dtype, shape, count)})
        return specs

    def suffixes_of(self, step: str) -> list[str]:
        return [field.removeprefix(step) for field, writer in self._step_of_field.items() if writer == step]

    def _claim(self, field: str, step: str) -> None:
        name = self._task.rename.name_of(field)
        if name.lower() in self._kept:
            raise field_exists_error(step, name, self._kept[name.lower()], self._task.location)
        if (other := self._writers.get(name.lower())) == step:
            raise UsageError(f"the step {step} would write {name} twice. Give its outputs different names")
        if other:
            raise UsageError(f"the steps {other} and {step} both write {name}. Rename one of them")
        self._step_of_field[field] = self._writers[name.lower()] = step
