"""Look up a digest in any number of tables. The tables wait on disk, and memory holds 16 bytes for each result."""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.reuse.old_shards import Entry, OldShard
from wdsproc.format.dataset.result_table import ENTRY, Table, TableStep, read_details, read_table
from wdsproc.format.storage.byte_sources import Spool
from wdsproc.format.storage.filesystem import Folder
from wdsproc.format.storage.limits import sample_limits
from wdsproc.format.storage.remote import together
from wdsproc.format.tar.header import BLOCK

_TABLES_AT_ONCE = 32
_PREFIX_BYTES = 8  # So much of a digest is held in memory.


@dataclass(frozen=True, slots=True)
class TableFile:
    folder: str
    name: str  # Within the folder.
    output: str  # The folder that holds the table's shard.

    def read(self) -> Table | None:
        return read_table(Folder.at(self.folder), self.name)


def read_tables(files: Sequence[TableFile]) -> Iterator[tuple[TableFile, Table]]:
    """Those that are sound."""
    for start in range(0, len(files), _TABLES_AT_ONCE):
        some = files[start : start + _TABLES_AT_ONCE]
        yield from ((file, table) for file, table in zip(some, together(TableFile.read, some), strict=True) if table)


class ResultIndex:
    """Each table comes with the folder of its shard. With `is_read_whole`, a remote shard is downloaded at once."""

    def __init__(
        self,
        tables: Iterable[tuple[str, Table]],
        steps: Sequence[ResolvedStep],
        scratch: Path | None,
        is_read_whole: bool = False,
    ) -> None:
        self.shards: list[OldShard] = []
        self._spool = Spool(scratch)
        self._table_starts: list[int] = []
        self._details_starts: list[int] = []
        self._details_at = lru_cache(maxsize=1 << 16)(partial(read_details, self._spool))
        prefixes: dict[str, list[np.ndarray]] = {}
        places: dict[str, list[np.ndarray]] = {}
        for output, table in tables:
            if not (names := match_steps(steps, table.header.steps)):
                continue
            start = self._spool.append(table.data)
            self.shards.append(OldShard(Folder.at(output, scratch=scratch), table.header, is_read_whole))
            self._table_starts.append(start)
            self._details_starts.append(start + table.details_start)
            for old, offset in table.steps():
                if old.name in names and old.n_entries:
                    column = np.ndarray(old.n_entries, np.uint64, table.data, offset, (ENTRY.size,))
                    prefixes.setdefault(names[old.name], []).append(column.copy())
                    places.setdefault(names[old.name], []).append(start + offset + ENTRY.size * np.arange(len(column)))
        self._by_step = {name: _sorted(prefixes.pop(name), places.pop(name)) for name in list(prefixes)}
        self.has_dropped_samples = any(shard.header.has_dropped_samples for shard in self.shards)

    def find(self, step: str, digest: bytes) -> list[Entry]:
        """A rejection counts only while the size limits are those under which it was made."""
        if step not in self._by_step:
            return []
        prefixes, places = self._by_step[step]
        prefix, entries = int.from_bytes(digest[:_PREFIX_BYTES], sys.byteorder), []
        at = bisect_left(prefixes, prefix)
        while at < len(prefixes) and prefixes[at] == prefix:
            found, checksum, block, n_blocks, offset = ENTRY.unpack(self._spool.read(places[at], ENTRY.size))
            number = bisect_right(self._table_starts, places[at]) - 1
            shard, details = self.shards[number], self._details_at(self._details_starts[number] + offset)
            if found == digest and (details.verdict != "rejected" or shard.header.limits == sample_limits()):
                entries.append(Entry(shard, checksum, block * BLOCK, n_blocks * BLOCK, details))
            at += 1
        return entries


def _sorted(prefixes: list[np.ndarray], places: list[np.ndarray]) -> tuple[memoryview, memoryview]:
    """Python searches a memoryview for one number in less time than NumPy takes to begin."""
    joined = np.concatenate(prefixes)
    order = joined.argsort(kind="stable")
    return joined[order].data, np.concatenate(places)[order].data


def match_steps(steps: Sequence[ResolvedStep], old_steps: Sequence[TableStep]) -> dict[str, str]:
    """By its old name, the present name of each old step whose results can serve.

    Steps with the same options may give random results, so each keeps its own. The likeliest pairs are made first.
    """
    pairs = [(old, step) for old in old_steps for step in steps if old.own_key == step.own_fingerprint]
    pairs.sort(key=lambda pair: (pair[0].key != pair[1].fingerprint, pair[0].name != pair[1].name))
    names: dict[str, str] = {}
    for old, step in pairs:
        if old.name not in names and step.name not in names.values():
            names[old.name] = step.name
    return names
