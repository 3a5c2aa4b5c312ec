"""Keys that come from a column."""

from array import array

import numpy as np
import xxhash

from wdsproc.convert.files import without_dots
from wdsproc.convert.table.base import Row, Table
from wdsproc.errors import UsageError
from wdsproc.format.tar.grouping import skip_reason

_CURE = "Name another column, or leave out --key to number the rows"


def key_of(row: Row, column: str) -> str:
    value = row.cells.get(column)
    if value is None or isinstance(value, bytes | dict | list):
        raise UsageError(f"{row.place} has no text or number in '{column}', for its key. {_CURE}")
    key = without_dots(str(value).strip().removeprefix("./"))
    # Readers pass over some names, and whoever unpacks a shard must not be led out of their folder.
    if "\0" in key or {"", ".", ".."}.intersection(key.split("/")) or skip_reason(f"{key}.json"):
        raise UsageError(f"{row.place}: '{value}' cannot be a key, which is a file's path inside a shard. {_CURE}")
    return key


def check_keys(table: Table, column: str) -> None:
    """Every row must have a key of its own. This holds 8 bytes for each, and not the keys."""
    hashes = np.asarray(array("Q", (_hash(key_of(row, column)) for row in table.rows([column]))))
    hashes.sort()
    suspects = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    places: dict[str, str] = {}
    for row in table.rows([column]) if suspects else ():
        if _hash(key := key_of(row, column)) in suspects:
            if key in places:
                raise UsageError(f"{places[key]} and {row.place} both have the key '{key}'. {_CURE}")
            places[key] = row.place


def _hash(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode(errors="surrogatepass"))
