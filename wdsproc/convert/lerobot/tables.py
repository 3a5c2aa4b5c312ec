"""Parquet files, and their columns as arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from wdsproc.errors import UsageError, explain


def read_table(path: Path, without: str | None = None) -> pa.Table:
    """Read a Parquet file, leaving out the columns whose names begin with `without`."""
    try:
        with parquet.ParquetFile(path) as file:
            return file.read([name for name in file.schema_arrow.names if not (without and name.startswith(without))])
    except MemoryError:
        raise
    except (OSError, pa.ArrowException) as error:
        hint = ". If it is a Git LFS pointer, run `git lfs pull`" if path.is_file() else ""
        raise UsageError(f"cannot read {path} as Parquet ({explain(error)}){hint}") from None


def episode_columns(table: pa.Table, episode: int | None) -> dict[str, Any]:
    """Return the columns of one episode, or of the whole table, in frame order.

    A column of numbers is an array, and any other is a list.
    """
    if episode is not None:
        table = table.filter(compute.equal(table["episode_index"], episode))
    if "frame_index" in table.column_names and pa.types.is_integer(table["frame_index"].type):
        table = table.sort_by("frame_index")
    return {name: _values(table[name].combine_chunks()) for name in table.column_names}


def _values(column: pa.Array) -> Any:
    """Convert a column to an array if it holds numbers, or equally long lists of them, and otherwise to a list."""
    shape, flat = [len(column)], getattr(column, "storage", column)
    while isinstance(flat.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not flat.null_count:
        lengths = flat.value_lengths().unique()
        if len(lengths) != 1:
            break
        shape.append(lengths[0].as_py())
        flat = flat.flatten()
    if pa.types.is_floating(flat.type):  # A null becomes NaN.
        return flat.to_numpy(zero_copy_only=False).reshape(shape)
    if (pa.types.is_integer(flat.type) or pa.types.is_boolean(flat.type)) and not flat.null_count:
        return np.asarray(flat.to_numpy(zero_copy_only=False)).reshape(shape)
    return column.to_pylist()
