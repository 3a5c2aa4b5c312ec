"""Where the records are: a file for each shard that was finished lately, and a manifest for the rest.

So that resuming need not fetch every file, a launcher also keeps copies of its records in a journal.
A copy counts only while its file has the stamp that it names, so the journal can never be wrong.
"""

import json
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from wdsproc.format.dataset.records import Record, json_line
from wdsproc.format.storage import remote
from wdsproc.format.storage.atomic import Stamp
from wdsproc.format.storage.filesystem import Folder

_MANIFEST, _RECORDS, _JOURNAL = (f".wdsproc/{name}" for name in ("manifest.jsonl", "records", "journal"))
_COPIES_IN_A_FILE = 500
_SECONDS_BETWEEN_WRITES = 2.0


@dataclass
class Records:
    by_stem: dict[str, Record | None]  # None marks a shard that must be made again.
    files: list[str]  # Those that a manifest of these records makes needless.


@dataclass(frozen=True)
class Ledger:
    folder: Folder

    def read(self) -> Records:
        """The manifest comes last: a file that has gone by then is in it."""
        listed = {name: stamp for name, stamp in self.folder.entries(_RECORDS).items() if name.endswith(".json")}
        journal = [f"{_JOURNAL}/{name}" for name in self.folder.entries(_JOURNAL)]
        lines: dict[str, bytes | None] = {}
        for data in remote.together(self.folder.read, journal if listed else []):
            for line in (data or b"").splitlines():
                label, _, copy = line.partition(b"\t")
                with suppress(ValueError):
                    name, *stamp = json.loads(label)
                    if listed.get(name) == tuple(stamp) and stamp[1]:
                        lines[name] = copy
        missing = [name for name in listed if name not in lines]
        lines.update(
            zip(missing, remote.together(lambda it: self.folder.read(f"{_RECORDS}/{it}"), missing), strict=True)
        )
        manifest = (self.folder.read(_MANIFEST) or b"").splitlines()
        records: dict[str, Record | None] = {it.stem: it for it in map(_parse, manifest) if it}
        records |= {name.removesuffix(".json"): _parse(line) for name, line in lines.items() if line is not None}
        return Records(records, [*(f"{_RECORDS}/{name}" for name in listed), *journal])

    def write(self, record: Record) -> Stamp:
        return self.folder.write(f"{_RECORDS}/{record.stem}.json", json_line(record))

    def forget(self, stem: str) -> None:
        """Deleting the record's file would not do: the manifest may hold an older one."""
        self.folder.write(f"{_RECORDS}/{stem}.json", json_line(None))

    def fold(self, records: Iterable[Record], files: Iterable[str] | None = None) -> None:
        """Make these the manifest, in place of these files or of all."""
        self.folder.update(_MANIFEST, b"".join(map(json_line, records)))
        if files is not None:
            self.folder.remove(files)
        else:
            self.folder.remove_folder(_RECORDS)
            self.folder.remove_folder(_JOURNAL)


class Journal:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._name = folder, ""
        self._lines: list[bytes] = []
        self._written_at, self._has_news = time.monotonic(), False

    def add(self, record: Record, stamp: Stamp) -> None:
        if not self._lines:
            self._name = f"{_JOURNAL}/{secrets.token_hex(8)}.tsv"
        self._lines.append(json.dumps([f"{record.stem}.json", *stamp]).encode() + b"\t" + json_line(record))
        self._has_news = True
        if len(self._lines) == _COPIES_IN_A_FILE or time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        if self._has_news:
            with suppress(OSError):  # Without it, planning merely takes more requests.
                self._folder.write(self._name, b"".join(self._lines))
        if len(self._lines) == _COPIES_IN_A_FILE:
            self._lines = []
        self._written_at, self._has_news = time.monotonic(), False


def _parse(line: bytes) -> Record | None:
    """A record that cannot be read proves nothing, and its shard is made again."""
    try:
        return Record.from_json(json.loads(line))
    except (ValueError, KeyError, TypeError):
        return None
