"""`wdsproc query`: SQL over a dataset's columns, as a table, as JSON, or in a Parquet or CSV file."""

import codecs
import json
import math
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv, parquet

from wdsproc.errors import UsageError
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.storage.addresses import Addresses
from wdsproc.format.storage.atomic import PendingFile
from wdsproc.loader.access.catalog import Catalog
from wdsproc.loader.access.join import join_shards
from wdsproc.loader.access.table import SampleTable
from wdsproc.terminal import table

_FORMULA_STARTS = ("=", "+", "-", "@")


def query(shards: Addresses, statement: str, join: Sequence[Addresses] = ()) -> pa.Table:
    catalog = Catalog(join_shards(open_dataset(shards), [open_dataset(add_on) for add_on in join]))
    result = SampleTable(catalog).select(statement)
    # JSON and Parquet cannot have two columns of one name, as `SELECT jpg.width, png.width` gives.
    names: list[str] = []
    for name in result.column_names:
        while name in names:
            name += "_"
        names.append(name)
    return result.rename_columns(names)


def as_lines(result: pa.Table) -> list[str]:
    rows = (["NULL" if value is None else _as_text(value) for value in row.values()] for row in result.to_pylist())
    return table([result.column_names, *rows])


def as_json(result: pa.Table) -> str:
    return json.dumps(_plain(result.to_pylist()), indent=2)


def check_output_name(path: Path) -> None:
    """Require a name that ends in .parquet or .csv, which also keeps a shard from being overwritten."""
    if path.suffix.lower() not in (".parquet", ".csv"):
        raise UsageError(f"the name of {path} must end in .parquet or .csv")


def write(result: pa.Table, path: Path) -> None:
    buffer = pa.BufferOutputStream()
    if path.suffix.lower() == ".parquet":
        parquet.write_table(result, buffer)
    else:
        buffer.write(codecs.BOM_UTF8)  # Without it, Excel does not read the file as UTF-8.
        names = list(map(_not_a_formula, result.column_names))
        csv.write_csv(pa.table(list(map(_for_spreadsheet, result.columns)), names=names), buffer)
    with PendingFile(path.parent) as file:
        file.write(memoryview(buffer.getvalue()))
        file.publish(path)


def _for_spreadsheet(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    if any(is_kind(column.type) for is_kind in kinds):
        return column
    texts = [None if value is None else _not_a_formula(_as_text(value)) for value in column.to_pylist()]
    return pa.chunked_array([texts], pa.large_string())


def _not_a_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula, as it does even within quotes."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _as_text(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False) if isinstance(value, dict | list | tuple) else str(value)


def _plain(value: Any) -> Any:
    """Convert a value to the types that JSON has. NaN and infinity become None."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Decimal):  # DuckDB gives a sum of integers as a decimal.
        return int(value) if value == int(value) else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
