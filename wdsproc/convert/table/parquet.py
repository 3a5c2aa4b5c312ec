"""Parquet, a few rows at a time, however large its row groups are."""

import json
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from wdsproc.convert.table.base import Row, Table
from wdsproc.errors import UsageError, explain, is_system_error

_BUFFER_BYTES, _BATCH_BYTES, _MOST_BATCH_ROWS = 1 << 20, 4 << 20, 256


class Parquet(Table):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(paths)
        for path in paths:
            with _opened(path) as file:
                schema = file.schema_arrow
                self.n_rows += file.metadata.num_rows
            if len(set(schema.names)) < len(schema.names):
                raise UsageError(f"{path} has two columns of one name: {', '.join(schema.names)}. Rename one")
            self.columns[path] = schema.names
            self.embedded |= dict.fromkeys(column.name for column in schema if _holds_bytes(column.type))
            for column, names in _class_names(schema).items():
                if self.class_names.setdefault(column, names) != names:
                    raise UsageError(
                        f"{path} numbers the classes of '{column}' otherwise than {paths[0]} does. Pack them apart"
                    )

    def rows(self, only: Collection[str] | None = None) -> Iterator[Row]:
        for path in self.paths:
            for number, cells in enumerate(_cells(path, only), 1):
                yield Row(path, "row", number, cells)


def _cells(path: Path, only: Collection[str] | None) -> Iterator[dict[str, Any]]:
    """Yield each row's cells. Another thread reads the next batch meanwhile."""
    with _opened(path) as file, ThreadPoolExecutor(1) as reader:
        batches = _batches(file, only)
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            names = batch.schema.names
            for values in zip(*map(_values, batch.columns), strict=True):
                yield dict(zip(names, values, strict=True))


def _batches(file: parquet.ParquetFile, only: Collection[str] | None) -> Iterator[pa.RecordBatch]:
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        n_rows = min(_MOST_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        yield from file.iter_batches(n_rows, [number], None if only is None else list(only), use_threads=False)


def _values(column: pa.Array) -> list[Any]:
    """Convert a column to Python values. Times become text, because Python's own types cannot hold nanoseconds."""
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        column = column.cast(pa.string())
    # A float32 of 0.7 is a little less than a float64 of 0.7. Converted through text, it meets `json.score >= 0.7`.
    if (as_digits := _float32_as(pa.string(), column.type)) != column.type:
        column = column.cast(as_digits).cast(_float32_as(pa.float64(), column.type))
    values: list[Any] = column.to_pylist()
    return values


def _float32_as(other: pa.DataType, kind: pa.DataType) -> pa.DataType:
    """Return the type `kind` with `other` in place of each float32, also within lists and structs."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_float32_as(other, field.type)) for field in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind):
        item = _float32_as(other, kind.value_type)
        return kind if item == kind.value_type else pa.large_list(item)
    return other if pa.types.is_float32(kind) else kind


@contextmanager
def _opened(path: Path) -> Iterator[parquet.ParquetFile]:
    try:
        # Without a buffer, and with pre-buffering, pyarrow reads a whole row group at once.
        with parquet.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (OSError, ValueError, pa.ArrowException) as error:
        if is_system_error(error) or isinstance(error, MemoryError):
            raise
        raise UsageError(
            f"cannot read {path} as Parquet ({explain(error)}). If it is a Git LFS pointer, run `git lfs pull`"
        ) from None


def _holds_bytes(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name != "arrow.uuid" and _holds_bytes(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _holds_bytes(kind.value_type)
    if kind.num_fields:
        return any(_holds_bytes(kind.field(number).type) for number in range(kind.num_fields))
    return "binary" in str(kind)  # Arrow has four such types.


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Read the names of each Hugging Face `ClassLabel` column's classes from the schema. The column holds numbers."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = about.get("info", {}).get("features") or {}
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }
