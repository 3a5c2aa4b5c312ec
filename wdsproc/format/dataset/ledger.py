"""Where the records are: a file for each shard that was finished lately, and a manifest for the rest.

So that resuming need not fetch every file, a launcher also keeps copies of its records in a journal.
A copy counts only while its file has the stamp that it names, so the journal can never be wrong.
"""

import json
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from wdsproc.format.dataset.checked_json import checked_line, json_line, parse_line, validated
from wdsproc.format.dataset.records import Record
from wdsproc.format.storage import remote
from wdsproc.format.storage.atomic import Stamp
from wdsproc.format.storage.filesystem import Folder

MANIFEST = ".wdsproc/manifest.jsonl"
_RECORDS = ".wdsproc/records"
_JOURNAL = ".wdsproc/journal"
_COPIES_IN_A_FILE = 500
_SECONDS_BETWEEN_WRITES = 2.0


@dataclass
class Records:
    by_stem: dict[str, Record | None]  # None marks a shard that must be made again.
    files: list[str]  # The record files and journals that can be deleted once these records are in the manifest.


@dataclass(frozen=True)
class Ledger:
    """Reads and writes the records of one output folder."""

    folder: Folder

    def read(self) -> Records:
        """Read every record. A damaged one is left out if it is in the manifest, and is None if it has its own file.

        Read the manifest last: a record file deleted meanwhile has been merged into it.
        """
        listed = {name: stamp for name, stamp in self.folder.entries(_RECORDS).items() if name.endswith(".json")}
        journal = [f"{_JOURNAL}/{name}" for name in self.folder.entries(_JOURNAL)]
        recent: dict[str, Record | None] = {}
        for data in remote.together(self.folder.read, journal if listed else []):
            recent |= {record.stem: record for record in _valid_copies(data or b"", listed)}
        missing = [stem for name in listed if (stem := name.removesuffix(".json")) not in recent]
        lines = remote.together(lambda stem: self.folder.read(f"{_RECORDS}/{stem}.json"), missing)
        recent |= {
            stem: parse_line(Record, line) for stem, line in zip(missing, lines, strict=True) if line is not None
        }
        manifest = (parse_line(Record, line) for line in (self.folder.read(MANIFEST) or b"").splitlines())
        records = {record.stem: record for record in manifest if record} | recent
        return Records(records, [*(f"{_RECORDS}/{name}" for name in listed), *journal])

    def write(self, record: Record) -> Stamp:
        return self.folder.write(f"{_RECORDS}/{record.stem}.json", checked_line(record))

    def forget(self, stem: str) -> None:
        """Mark a shard as not done. Deleting its record's file would not do: the manifest may hold an older one."""
        self.folder.write(f"{_RECORDS}/{stem}.json", json_line(None))

    def fold(self, records: Iterable[Record], files: Iterable[str] | None = None) -> None:
        """Write these records as the manifest. Then delete `files`, or by default all record files and journals."""
        self.folder.update(MANIFEST, b"".join(map(checked_line, records)))
        if files is not None:
            self.folder.remove(files)
        else:
            self.folder.remove_folder(_RECORDS)
            self.folder.remove_folder(_JOURNAL)


class Journal:
    """Writes copies of many records into one file, so that a resumed run needs few requests to read them."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._name = folder, ""
        self._lines: list[bytes] = []
        self._written_at, self._has_unwritten_lines = time.monotonic(), False

    def add(self, record: Record, stamp: Stamp) -> None:
        if not self._lines:
            self._name = f"{_JOURNAL}/{secrets.token_hex(8)}.tsv"
        self._lines.append(json.dumps([f"{record.stem}.json", *stamp]).encode() + b"\t" + checked_line(record))
        self._has_unwritten_lines = True
        if len(self._lines) == _COPIES_IN_A_FILE or time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        if self._has_unwritten_lines:
            with suppress(OSError):  # Without it, planning merely takes more requests.
                self._folder.write(self._name, b"".join(self._lines))
        if len(self._lines) == _COPIES_IN_A_FILE:
            self._lines = []
        self._written_at, self._has_unwritten_lines = time.monotonic(), False


def _valid_copies(journal: bytes, listed: Mapping[str, Stamp | None]) -> Iterator[Record]:
    """Yield the journal's records whose own files are still as they were when the copies were made."""
    for line in journal.splitlines():
        label, _, copy = line.partition(b"\t")
        with suppress(ValueError):
            name, size, version = validated(tuple[str, int, int | str], json.loads(label))
            record = parse_line(Record, copy) if version and listed.get(name) == (size, version) else None
            if record and name == f"{record.stem}.json":
                yield record
