"""How the commands that write a dataset turn names into keys, and keep the keys unique.

A key that the user chose, as a file's name or in a column, must stay recognisable, so `require_unique_keys` refuses a
repeat. A key that wdsproc makes up gets a number from `claim_unique_key` instead. `reshard` changes no key: the writer
only keeps equal keys in different shards.
"""

import re
from collections.abc import Callable, Iterable

from wdsproc.errors import UsageError
from wdsproc.format.samples.key_hashes import key_hash, key_hashes, repeated_hashes


def key_of_path(path: str) -> str:
    """Replace the dots in a path's last part with dashes, because every reader ends a key at the first of them."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + name.replace(".", "-")


def key_in_class(class_name: str, name: str) -> str:
    """Make the key `<class>/<name>`. Dots and a leading `__`, which marks a tar's own metadata, become dashes."""
    return re.sub(r"^__|\.", "-", f"{class_name}/{name}")


def key_in_source(source_name: str, name: str) -> str:
    """Make the key `<source>-<name>`. Dots and leading underscores become dashes."""
    return re.sub(r"^_+|\.", "-", f"{source_name}-{name}")


def claim_unique_key(wanted: str, taken: set[str]) -> str:
    """Return the first of `wanted`, `wanted-2`, `wanted-3` and so on that is not in `taken`, and add it there."""
    key, number = wanted, 1
    while key in taken:
        number += 1
        key = f"{wanted}-{number}"
    taken.add(key)
    return key


def require_unique_keys(read_keys: Callable[[], Iterable[tuple[str, object]]], advice: str) -> None:
    """Refuse a repeated key, with a message that names both of its origins and ends in `advice`.

    `read_keys` gives each key with its origin, such as a row or a file. The first pass keeps only hashes, so that a
    huge table fits in memory. If two hashes are equal, a second pass compares the keys themselves.
    """
    suspects = set(repeated_hashes(key_hashes(key for key, _ in read_keys())).tolist())
    if not suspects:
        return
    origins: dict[str, object] = {}
    for key, origin in read_keys():
        if key in origins:
            raise UsageError(f"{origins[key]} and {origin} would both have the key '{key}'. {advice}")
        if key_hash(key) in suspects:
            origins[key] = origin
