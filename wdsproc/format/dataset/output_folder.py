"""An output folder: the shards, `dataset_info.json`, and everything under `.wdsproc/`."""

import os
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import xxhash

from wdsproc.errors import UsageError, name_some, redact
from wdsproc.format.dataset import writers
from wdsproc.format.dataset.checked_json import checked_line, checked_mapping, json_line, parse_line, parse_mapping
from wdsproc.format.dataset.constant_files import file_of, read_constant_file, write_constant_file
from wdsproc.format.dataset.info import (
    INFO_NAME,
    DamagedInfoError,
    Info,
    check_format_version,
    encode_info,
    is_from_run,
    read_info,
)
from wdsproc.format.dataset.ledger import Ledger
from wdsproc.format.dataset.records import FileIdentity, Note, NoteTotals, Record, RunState
from wdsproc.format.dataset.recovery import recovered_state
from wdsproc.format.dataset.result_table import table_name, write_table
from wdsproc.format.storage import addresses
from wdsproc.format.storage.atomic import PendingFile
from wdsproc.format.storage.filesystem import Folder
from wdsproc.format.tar.index import ShardIndex

HIDDEN = ".wdsproc"
STATE = f"{HIDDEN}/run.json"
_PARTS = f"{HIDDEN}/parts.json"
_LAST_INFO = f"{HIDDEN}/last_info.json"
NOTES = f"{HIDDEN}/notes"
REJECTS = f"{HIDDEN}/rejects"
_CONSTANTS = f"{HIDDEN}/constants"
TABLES = f"{HIDDEN}/results"
# The next two folders exist only while the dataset is unfinished.
BORROWED = f"{HIDDEN}/borrowed"  # Result tables for the outputs in `reuse` that have none of their own.
_REPLACED = f"{HIDDEN}/replaced"  # Replaced shards whose results may still be needed.


class OutputFolder:
    """Reads and writes the files of one output. `part` is this writer's name if it shares the folder with others."""

    def __init__(self, address: addresses.Address, part: str | None = None, scratch: Path | None = None) -> None:
        self.folder = Folder.at(address, writers.temporary_folder(part), scratch)
        self.ledger, self._part = Ledger(self.folder), part
        self.is_remote = addresses.is_remote(self.folder.address)
        self.path = addresses.public(self.folder.address) if self.is_remote else Path(address)

    def write_info(self, info: Info) -> None:
        self.folder.update(INFO_NAME, encode_info(info))

    def read_index(self, stem: str, digest: str) -> ShardIndex | None:
        """Return a shard's stored index, if it is intact. To open a shard, use `indexes.ShardOpener`."""
        return ShardIndex.parse(self.read_index_bytes(stem), digest)

    def read_index_bytes(self, stem: str) -> bytes:
        return self.folder.read(_index_name(stem)) or b""

    def write_index(self, stem: str, index: ShardIndex, digest: str) -> None:
        with self.folder.new_file() as file:
            index.write(file, digest)
            self.folder.publish(file, _index_name(stem))

    def write_rejects(self, stem: str, tar: PendingFile, digest: str) -> FileIdentity:
        return FileIdentity(*self.folder.publish(tar, rejects_name(stem)), digest)

    def remove_shard(self, stem: str) -> None:
        self.folder.remove([shard_name(stem), _index_name(stem), rejects_name(stem), notes_name(stem)])

    def write_table(self, stem: str, data: bytes) -> FileIdentity:
        return write_table(self.folder, TABLES, stem, data)

    def set_aside(self, stem: str, digest: str) -> None:
        """Move the shard that has this digest out of the way of a new one, unless an earlier attempt has done so."""
        if self.folder.stat(shard_name(stem)) and not self.folder.stat(replaced_name(digest)):
            self.folder.move(shard_name(stem), replaced_name(digest))

    def keep_results_of(self, records: Iterable[Record]) -> None:
        """Delete all result tables but those of these records, and all that only an unfinished dataset needs."""
        self._keep_only(TABLES, map(table_of, records))
        for folder in {BORROWED, _REPLACED} & {f"{HIDDEN}/{name}" for name in self.folder.entries(HIDDEN)}:
            self.folder.remove_folder(folder)

    def remove_temporary_files(self) -> None:
        self.folder.remove_staged_files()

    def require_empty(self, names: Collection[str] | None = None) -> None:
        """Refuse a folder that holds files which are not ours to replace."""
        if not self.is_remote and os.path.isfile(self.path):
            raise UsageError(f"the output {self.path} is a file. Name a folder")
        names = self.folder.entries() if names is None else names
        if visible := sorted(name for name in names if not name.startswith(".") and name != "lost+found"):
            raise UsageError(
                f"the output folder {self.path} already holds other files: {name_some(visible)}. "
                "Name a new or empty folder"
            )

    def lock(self) -> AbstractContextManager[None]:
        return writers.lock(self.folder, self._part)

    def remove_abandoned_files(self) -> None:
        """Once the dataset is finished, remove the temporary files of writers that were killed."""
        if self._part:  # A writer that is not a part removes the whole temporary folder anyway.
            writers.remove_abandoned_files(self.folder, self._part)

    def read_state(self) -> RunState | None:
        """Return the state, or None if `wdsproc run` never wrote here.

        A lost `run.json` is rebuilt from other files.
        """
        if state := self.read_state_file():
            return state
        records, info = self.ledger.read().by_stem, self.read_last_info()
        if records or info or self.has_bookkeeping():
            return recovered_state(filter(None, records.values()), info)
        return None

    def read_state_file(self) -> RunState | None:
        """Return the content of `run.json`, or None if it is lost or damaged."""
        data = self.folder.read(STATE) or b""
        version = (parse_mapping(data) or {}).get("format_version")
        if isinstance(version, int):
            check_format_version(version, self.folder.address_of(STATE))
        return parse_line(RunState, data)

    def write_state(self, state: RunState) -> None:
        self.folder.update(STATE, checked_line(state))

    def has_bookkeeping(self) -> bool:
        """Whether anything that only a run writes is under `.wdsproc/`. Other commands write only indexes there."""
        return not self.folder.entries(HIDDEN).keys().isdisjoint(("run.json", "manifest.jsonl", "records", "constants"))

    def read_last_info(self) -> Info:
        """The `dataset_info.json` of the last run that finished here, or nothing if that is lost.

        Read the copy second: another part makes it before it overwrites the original.
        """
        for name in (INFO_NAME, _LAST_INFO):
            with suppress(DamagedInfoError):
                if is_from_run(info := read_info(self.folder.address, name)):
                    return info
        return {}

    def keep_last_info(self) -> None:
        """Copy the last finished `dataset_info.json`, to stand in for lost records until the next one is written."""
        if info := self.read_last_info():
            self.folder.update(_LAST_INFO, encode_info(info))

    def claim_for_parts(self, recipe: dict[str, Any], replace: bool) -> None:
        """Store the recipe that all parts must run. The first part to come decides, unless `replace` is set."""
        data = self.folder.read(_PARTS)
        is_damaged = data is not None and parse_mapping(data) is None
        if replace or is_damaged:
            self.folder.update(_PARTS, checked_mapping(recipe))
        else:
            self.folder.create(_PARTS, checked_mapping(recipe))

    def recipe_of_parts(self) -> dict[str, Any] | None:
        return parse_mapping(self.folder.read(_PARTS) or b"")

    def forget_last_info(self) -> None:
        if self.folder.stat(_LAST_INFO):
            self.folder.remove([_LAST_INFO])

    def forget_parts(self) -> None:
        if self.folder.stat(_PARTS):
            self.folder.remove([_PARTS])

    def failed_stems(self) -> list[str]:
        return [name.removesuffix(".txt") for name in self.folder.entries(f"{HIDDEN}/failures")]

    def read_failure(self, stem: str) -> str:
        return (self.folder.read(f"{HIDDEN}/failures/{stem}.txt") or b"").decode(errors="replace") or "unknown"

    def write_failure(self, stem: str, message: str) -> None:
        self.folder.write(f"{HIDDEN}/failures/{stem}.txt", redact(message).encode(errors="backslashreplace"))

    def forget_failures(self) -> None:
        self.folder.remove_folder(f"{HIDDEN}/failures")

    def read_notes(self, record: Record) -> list[Note] | None:
        """Return a shard's notes, or None if they are lost or damaged.

        An older record has no checksum of them, so they are checked against its counts instead.
        """
        if record.is_rebuilt:
            return None
        data = (self.folder.read(notes_name(record.stem)) or b"") if record.has_notes else b""
        if record.notes and xxhash.xxh3_128_hexdigest(data) != record.notes.digest:
            return None
        notes = [note for line in data.splitlines() if (note := parse_line(Note, line))]
        return notes if record.notes or NoteTotals(notes).agree_with(record) else None

    def write_notes(self, stem: str, notes: list[Note]) -> FileIdentity:
        data = b"".join(map(json_line, notes))
        return FileIdentity(*self.folder.write(notes_name(stem), data), xxhash.xxh3_128_hexdigest(data))

    def read_constants(self, fingerprint: str) -> dict[str, Any] | None:
        """Return a step's constants, or None if they are lost or damaged, or if the step was never loaded."""
        constants = parse_mapping(self.folder.read(constants_name(fingerprint)) or b"")
        files = filter(None, map(file_of, (constants or {}).values()))
        return constants if all(read_constant_file(self.folder, name) for name in files) else None

    def write_constants(self, fingerprint: str, constants: dict[str, Any]) -> None:
        """Store a step's constants. A value that is bytes is a large array, which gets a file of its own."""
        files = {name: write_constant_file(self.folder, it) for name, it in constants.items() if isinstance(it, bytes)}
        self.folder.update(constants_name(fingerprint), checked_mapping(constants | files))

    def copy_constants(self, other: "OutputFolder", theirs: str, ours: str) -> bool:
        """Copy the constants of fingerprint `theirs` in another output to `ours`. Return whether they were there."""
        if (constants := other.read_constants(theirs)) is None:
            return False
        files = {
            name: read_constant_file(other.folder, file) for name, it in constants.items() if (file := file_of(it))
        }
        self.write_constants(ours, constants | files)
        return True

    def keep_constants_of(self, fingerprints: Iterable[str]) -> None:
        self._keep_only(_CONSTANTS, map(constants_name, fingerprints))

    def keep_notes_and_rejects_of(self, stems: Collection[str]) -> None:
        """Delete the notes and rejects of all other shards.

        A shard that wrote no sample has only these files, so nothing else would find them once its record is lost.
        """
        self._keep_only(NOTES, map(notes_name, stems))
        self._keep_only(REJECTS, map(rejects_name, stems))

    def _keep_only(self, folder: str, names: Iterable[str]) -> None:
        found = {f"{folder}/{name}" for name, stamp in self.folder.entries(folder).items() if stamp}
        self.folder.remove(found - set(names))


def shard_name(stem: str) -> str:
    return f"{stem}.tar"


def table_of(record: Record) -> str:
    """Return the name of a record's result table, or "" for a record of the first release, which has none."""
    return table_name(TABLES, record.stem, record.table.digest) if record.table else ""


def replaced_name(digest: str) -> str:
    return f"{_REPLACED}/{digest}.members"


def _index_name(stem: str) -> str:
    return f"{HIDDEN}/indexes/{stem}.index"


def rejects_name(stem: str) -> str:
    """A tar of the rejected samples' members, under a name that no reader takes for a shard."""
    return f"{REJECTS}/{stem}.members"


def notes_name(stem: str) -> str:
    return f"{NOTES}/{stem}.jsonl"


def constants_name(fingerprint: str) -> str:
    return f"{_CONSTANTS}/{fingerprint}.json"
