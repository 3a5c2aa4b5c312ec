"""Group a tar's files into samples. Files belong together if their paths agree up to the first dot of the name."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import numpy as np

from wdsproc.errors import ShardError
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.tar.header import FOLDER, HARD_LINK, Entry
from wdsproc.format.tar.index import IndexBuilder, ShardIndex
from wdsproc.format.tar.scan import Files, scan_entries

_SLASH = ord("/")
# Hidden files, webdataset's `__name__` metadata, and what macOS and Windows leave in folders.
_SYSTEM_FILE = re.compile(r"__[^/]*__(/|$)|(.*/)?(__MACOSX/|\.[^/]*$|(?i:thumbs\.db|desktop\.ini)$)", re.DOTALL)


def skip_reason(name: str) -> str | None:
    """Return why a file belongs to no sample, or None if it belongs to one."""
    if _SYSTEM_FILE.match(name):
        return "hidden and system files"
    return None if "." in name.rpartition("/")[2] else "files without an extension"


def split_name(name: str) -> tuple[str, str]:
    """Split a member's name into its key and its field."""
    dot = name.index(".", name.rfind("/") + 1)
    return name[:dot], name[dot + 1 :]


def scan_index(source: Source, stop_after: int | None = None) -> ShardIndex:
    """Index a tar's samples, or only those that begin in its first `stop_after` bytes."""
    builder, skipped, whole = IndexBuilder(), Counter[str](), True
    # This loop runs for every member, so it compares bytes and decodes only the first name of each sample. `prefix` is
    # the current sample's key with its dot, and `cut` is the length of that. No name matches the first prefix.
    key, prefix, cut = "", b"\0", 0
    fields: list[bytes] = []
    for names, spans in _files(source, skipped):
        left_out: list[int] = []
        row = -1
        while (row := row + 1) < len(names):
            name = names[row]
            if name[:cut] == prefix and _SLASH not in (field := name[cut:]):
                fields.append(field)
                continue
            text = _decode(name)
            if reason := skip_reason(text):
                skipped[reason] += 1
                left_out.append(row)
                continue
            if fields:
                if stop_after is not None and spans[row, 0] > stop_after:
                    left_out += range(row, len(names))
                    whole = False
                    break
                builder.add_run(key, _layout(tuple(fields)))
            key, cut = split_name(text)[0], name.index(b".", name.rfind(b"/") + 1) + 1
            prefix = name[:cut]
            # Most samples have the same fields as the one before. One comparison tells, and skips all their rows.
            if fields and b"\0".join(names[row : row + len(fields)]) == prefix + (b"\0" + prefix).join(fields):
                row += len(fields) - 1
            else:
                fields = [name[cut:]]
        builder.add_spans(np.delete(spans, left_out, axis=0) if left_out else spans)
        if not whole:
            break
    if fields:
        builder.add_run(key, _layout(tuple(fields)))
    index = builder.build()
    index.skipped, index.whole = dict(skipped), whole
    return index


def _files(source: Source, skipped: Counter[str]) -> Iterator[Files]:
    """Yield the regular files. A hard link counts as one, and points at its target's data."""
    earlier: dict[bytes, list[int]] | None = None  # Names are remembered only in a tar that has links.
    for count, found in enumerate(scan_entries(source)):
        if isinstance(found, Entry):
            if found.kind != HARD_LINK:
                if found.kind != FOLDER:
                    skipped["symbolic links and special files"] += 1
                continue
            if earlier is None:
                earlier = {}
                for before in islice(scan_entries(source), count):
                    if isinstance(before, Files):
                        earlier.update(zip(before.names, before.spans.tolist(), strict=True))
            if found.link not in earlier:
                raise ShardError(f"{_decode(found.name)} is a hard link to {_decode(found.link)}, which is not in it")
            offset, size, _ = earlier[found.link]
            found = Files([found.name], np.array([[offset, size, 0]]))
        if earlier is not None:
            earlier.update(zip(found.names, found.spans.tolist(), strict=True))
        yield found


@lru_cache(maxsize=256)
def _layout(fields: tuple[bytes, ...]) -> tuple[str, ...]:
    return tuple(map(_decode, fields))


def _decode(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
