"""The samples' keys for `pack table --key`, which come from a column."""

from wdsproc.convert.keys import key_of_path, require_unique_keys
from wdsproc.convert.table.base import Row, Table
from wdsproc.errors import UsageError
from wdsproc.format.tar.grouping import skip_reason

_ADVICE = "Name another column, or leave out --key to number the rows"


def key_of(row: Row, column: str) -> str:
    value = row.cells.get(column)
    if value is None or isinstance(value, bytes | dict | list):
        raise UsageError(f"{row} has no text or number in '{column}', for its key. {_ADVICE}")
    key = key_of_path(str(value).strip().removeprefix("./"))
    # Readers skip hidden and system files, and unpacking a shard must not write outside the target folder.
    if "\0" in key or {"", ".", ".."}.intersection(key.split("/")) or skip_reason(f"{key}.json"):
        raise UsageError(f"{row}: '{value}' cannot be a key, which is a file's path inside a shard. {_ADVICE}")
    return key


def check_keys(table: Table, column: str) -> None:
    """Refuse a table in which a row has no usable key, or the key of another row."""
    require_unique_keys(lambda: ((key_of(row, column), row) for row in table.rows([column])), _ADVICE)
