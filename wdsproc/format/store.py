"""An output folder: the shards, `dataset_info.json`, and everything under `.wdsproc/`."""

import errno
import fcntl
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wdsproc.errors import UsageError, WdsprocError, name_some
from wdsproc.format.files import PendingFile, read_json_object, write_whole
from wdsproc.format.index import ShardIndex
from wdsproc.format.info import FORMAT_VERSION, INFO_NAME, Info, check_format_version, encode_info
from wdsproc.format.records import Note, Record, RunState, json_line

HIDDEN = ".wdsproc"
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class Store:
    path: Path

    def shard_path(self, stem: str) -> Path:
        return self.path / f"{stem}.tar"

    def index_path(self, stem: str) -> Path:
        return self.path / HIDDEN / "indexes" / f"{stem}.index"

    def rejects_path(self, stem: str) -> Path:
        """A tar of the rejected samples' members, under a name that no reader takes for a shard."""
        return self.path / HIDDEN / "rejects" / f"{stem}.members"

    @property
    def temporary_folder(self) -> Path:
        return self.path / HIDDEN / "tmp"

    def new_file(self) -> PendingFile:
        return PendingFile(self.temporary_folder)

    def write_info(self, info: Info) -> None:
        self._write(self.path / INFO_NAME, encode_info(info))

    def write_index(self, stem: str, index: ShardIndex, digest: str) -> None:
        index.save(self.index_path(stem), digest, self.temporary_folder)

    def remove_shard(self, stem: str) -> None:
        for path in (self.shard_path(stem), self.index_path(stem), self.rejects_path(stem), self._notes_path(stem)):
            path.unlink(missing_ok=True)

    def remove_temporary_files(self) -> None:
        shutil.rmtree(self.temporary_folder, ignore_errors=True)

    def require_empty(self) -> None:
        """Refuse a folder that holds files which are not ours to replace."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"the output {self.path} is a file. Name a folder")
        if names := sorted(path.name for path in self.path.glob("[!.]*") if path.name != "lost+found"):
            raise UsageError(
                f"the output folder {self.path} already holds other files: {name_some(names)}. "
                "Name a new or empty folder"
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other writers out. The system releases the lock when its process dies, however it dies."""
        (self.path / HIDDEN).mkdir(parents=True, exist_ok=True)
        with (self.path / HIDDEN / "lock").open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise WdsprocError(f"another run is writing to {self.path}. Wait for it to end, or stop it") from None
            except OSError as error:
                if error.errno not in _NO_LOCKS_HERE:  # Lustre is often mounted without locks.
                    raise
            yield

    def read_state(self) -> RunState | None:
        """None unless `wdsproc run` has written here."""
        path = self.path / HIDDEN / "run.json"
        if not path.is_file():
            return None
        stored = read_json_object(path)
        check_format_version(stored.get("format_version", FORMAT_VERSION), path)
        return RunState(**stored)

    def write_state(self, state: RunState) -> None:
        self._write(self.path / HIDDEN / "run.json", json_line(state))

    def read_records(self) -> dict[str, Record | None]:
        """By stem: the manifest, overlaid with newer records. None marks a shard that must be made again."""
        records: dict[str, Record | None] = {}
        if self._manifest.exists():
            with self._manifest.open("rb") as lines:
                records.update((record.stem, record) for line in lines if (record := _parse_record(line)))
        for path in self._records.glob("*.json"):
            records[path.stem] = _parse_record(path.read_bytes())
        return records

    def write_record(self, record: Record) -> None:
        self._write(self._records / f"{record.stem}.json", json_line(record))

    def forget_record(self, stem: str) -> None:
        """Deleting the record's file would not do: the manifest may hold an older one."""
        self._write(self._records / f"{stem}.json", json_line(None))

    def fold_records(self, records: Iterable[Record]) -> None:
        """Make these the only records, in one file."""
        self._write(self._manifest, b"".join(map(json_line, records)))
        shutil.rmtree(self._records, ignore_errors=True)

    def read_notes(self, stem: str) -> list[Note]:
        path = self._notes_path(stem)
        return [Note(**json.loads(line)) for line in path.read_bytes().splitlines()] if path.exists() else []

    def write_notes(self, stem: str, notes: list[Note]) -> None:
        if notes:
            self._write(self._notes_path(stem), b"".join(map(json_line, notes)))
        else:
            self._notes_path(stem).unlink(missing_ok=True)

    def read_constants(self, step_key: str) -> dict[str, Any]:
        path = self._constants / f"{step_key}.json"
        return read_json_object(path) if path.exists() else {}

    def write_constants(self, step_key: str, constants: dict[str, Any]) -> None:
        self._write(self._constants / f"{step_key}.json", json_line(constants))

    def keep_constants_of(self, step_keys: Iterable[str]) -> None:
        for path in set(self._constants.glob("*.json")) - {self._constants / f"{key}.json" for key in step_keys}:
            path.unlink()

    def _write(self, target: Path, data: bytes) -> None:
        write_whole(target, data, self.temporary_folder)

    def _notes_path(self, stem: str) -> Path:
        return self.path / HIDDEN / "notes" / f"{stem}.jsonl"

    @property
    def _records(self) -> Path:
        return self.path / HIDDEN / "records"

    @property
    def _constants(self) -> Path:
        return self.path / HIDDEN / "constants"

    @property
    def _manifest(self) -> Path:
        return self.path / HIDDEN / "manifest.jsonl"


def _parse_record(line: bytes) -> Record | None:
    """A record that cannot be read proves nothing, and its shard is made again."""
    try:
        return Record.from_json(json.loads(line))
    except (ValueError, KeyError, TypeError):
        return None
