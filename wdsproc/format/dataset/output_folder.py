"""An output folder: the shards, `dataset_info.json`, and everything under `.wdsproc/`."""

import errno
import fcntl
import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from wdsproc.errors import UsageError, WdsprocError, name_some, redact
from wdsproc.format.dataset.info import FORMAT_VERSION, INFO_NAME, Info, check_format_version, encode_info
from wdsproc.format.dataset.ledger import Ledger
from wdsproc.format.dataset.records import Note, RunState, json_line
from wdsproc.format.storage import addresses
from wdsproc.format.storage.atomic import PendingFile, parse_json_object
from wdsproc.format.storage.filesystem import Folder
from wdsproc.format.tar.index import ShardIndex

HIDDEN = ".wdsproc"
_STATE, _PARTS, _TEMPORARY = (f"{HIDDEN}/{name}" for name in ("run.json", "parts.json", "tmp"))
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class OutputFolder:
    """`part` names a writer that shares the folder with others."""

    def __init__(self, address: addresses.Address, part: str | None = None, scratch: Path | None = None) -> None:
        self.folder = Folder.at(address, f"{_TEMPORARY}/{part}" if part else _TEMPORARY, scratch)
        self.ledger, self._part = Ledger(self.folder), part
        self.is_remote = addresses.is_remote(self.folder.address)
        self.path = addresses.public(self.folder.address) if self.is_remote else Path(address)

    def write_info(self, info: Info) -> None:
        self.folder.update(INFO_NAME, encode_info(info))

    def read_index(self, stem: str, digest: str) -> ShardIndex | None:
        return ShardIndex.parse(self.read_index_bytes(stem), digest)

    def read_index_bytes(self, stem: str) -> bytes:
        return self.folder.read(_index_name(stem)) or b""

    def write_index(self, stem: str, index: ShardIndex, digest: str) -> None:
        with self.folder.new_file() as file:
            index.write(file, digest)
            self.folder.publish(file, _index_name(stem))

    def write_rejects(self, stem: str, tar: PendingFile | None) -> None:
        if tar:
            self.folder.publish(tar, _rejects_name(stem))
        else:
            self.folder.remove([_rejects_name(stem)])

    def remove_shard(self, stem: str) -> None:
        self.folder.remove([shard_name(stem), _index_name(stem), _rejects_name(stem), _notes_name(stem)])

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

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other writers out, except other parts. An object store has no locks."""
        with ExitStack() as held:
            if not self.is_remote:
                held.enter_context(self._flock("lock", fcntl.LOCK_SH if self._part else fcntl.LOCK_EX))
                if self._part:
                    held.enter_context(self._flock(f"locks/{self._part}", fcntl.LOCK_EX))
            yield

    def read_state(self) -> RunState | None:
        """None unless `wdsproc run` has written here."""
        if (stored := self._read_json(_STATE)) is None:
            return None
        check_format_version(stored.get("format_version", FORMAT_VERSION), self.folder.address_of(_STATE))
        return RunState(**stored)

    def write_state(self, state: RunState) -> None:
        self.folder.update(_STATE, json_line(state))

    def claim_for_parts(self, recipe: dict[str, Any], replace: bool) -> None:
        """The first part of an unfinished dataset says what all of them run."""
        (self.folder.update if replace else self.folder.create)(_PARTS, json_line(recipe))

    def recipe_of_parts(self) -> dict[str, Any] | None:
        return self._read_json(_PARTS)

    def forget_parts(self) -> None:
        self.folder.remove([_PARTS] if self.folder.stat(_PARTS) else [])

    def failed_stems(self) -> list[str]:
        return [name.removesuffix(".txt") for name in self.folder.entries(f"{HIDDEN}/failures")]

    def read_failure(self, stem: str) -> str:
        return (self.folder.read(f"{HIDDEN}/failures/{stem}.txt") or b"").decode()

    def write_failure(self, stem: str, message: str) -> None:
        self.folder.write(f"{HIDDEN}/failures/{stem}.txt", redact(message).encode(errors="backslashreplace"))

    def forget_failures(self) -> None:
        self.folder.remove_folder(f"{HIDDEN}/failures")

    def read_notes(self, stem: str) -> list[Note]:
        return [Note(**json.loads(line)) for line in (self.folder.read(_notes_name(stem)) or b"").splitlines()]

    def write_notes(self, stem: str, notes: list[Note]) -> None:
        if notes:
            self.folder.write(_notes_name(stem), b"".join(map(json_line, notes)))
        else:
            self.folder.remove([_notes_name(stem)])

    def read_constants(self, fingerprint: str) -> dict[str, Any]:
        return self._read_json(f"{HIDDEN}/constants/{fingerprint}.json") or {}

    def write_constants(self, fingerprint: str, constants: dict[str, Any]) -> None:
        self.folder.update(f"{HIDDEN}/constants/{fingerprint}.json", json_line(constants))

    def keep_constants_of(self, fingerprints: Iterable[str]) -> None:
        others = self.folder.entries(f"{HIDDEN}/constants").keys() - {f"{it}.json" for it in fingerprints}
        self.folder.remove(f"{HIDDEN}/constants/{name}" for name in others)

    def _read_json(self, name: str) -> dict[str, Any] | None:
        data = self.folder.read(name)
        return None if data is None else parse_json_object(data, self.folder.address_of(name))

    @contextmanager
    def _flock(self, name: str, kind: int) -> Iterator[None]:
        """The system releases it when its process dies, however it dies."""
        (path := Path(self.path, HIDDEN, name)).parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                raise WdsprocError(f"another run is writing to {self.path}. Wait for it to end, or stop it") from None
            except OSError as error:
                if error.errno not in _NO_LOCKS_HERE:  # Lustre is often mounted without locks.
                    raise
            yield


def shard_name(stem: str) -> str:
    return f"{stem}.tar"


def _index_name(stem: str) -> str:
    return f"{HIDDEN}/indexes/{stem}.index"


def _rejects_name(stem: str) -> str:
    """A tar of the rejected samples' members, under a name that no reader takes for a shard."""
    return f"{HIDDEN}/rejects/{stem}.members"


def _notes_name(stem: str) -> str:
    return f"{HIDDEN}/notes/{stem}.jsonl"
