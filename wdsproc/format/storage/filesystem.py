"""A local or remote folder, in which a file appears whole or not at all. Names are relative to it."""

import os
import secrets
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR
from typing import Any

import xxhash

from wdsproc.format.storage import addresses, remote
from wdsproc.format.storage.atomic import PendingFile, Stamp

# In these stores an upload becomes visible only once it is whole, so it needs no temporary name.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "hf")


@dataclass(frozen=True)
class Folder(ABC):
    address: str
    staging: str = ""  # The subfolder for files that are still being written.
    scratch: Path | None = None  # The local folder in which a file is written before its upload.

    @staticmethod
    def at(address: addresses.Address, staging: str = "", scratch: Path | None = None) -> "Folder":
        text = os.fspath(address)
        return (_Remote if addresses.is_remote(text) else _Local)(text, staging, scratch)

    def address_of(self, name: str) -> str:
        return addresses.join(self.address, name) if name else self.address

    @abstractmethod
    def entries(self, name: str = "") -> dict[str, Stamp | None]:
        """Return the stamp of each file in a folder, and None for each subfolder. A missing folder has no entries."""

    @abstractmethod
    def stat(self, name: str) -> Stamp | None: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def new_file(self) -> PendingFile: ...

    @abstractmethod
    def publish(self, file: PendingFile, name: str) -> Stamp: ...

    @abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """Write the file unless it exists. If several processes try at once, one of them succeeds."""

    @abstractmethod
    def move(self, name: str, new_name: str) -> None: ...

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None: ...

    @abstractmethod
    def remove_folder(self, name: str) -> None: ...

    def remove_staged_files(self) -> None:
        self.remove_folder(self.staging)

    def write(self, name: str, data: bytes) -> Stamp:
        with self.new_file() as file:
            file.write(data)
            return self.publish(file, name)

    def update(self, name: str, data: bytes) -> None:
        """Write the file, unless it already has this content."""
        if self.read(name) != data:
            self.write(name, data)


class _Local(Folder):
    def entries(self, name: str = "") -> dict[str, Stamp | None]:
        try:
            folder = self.address_of(name)
            return {entry: _stat(f"{folder}/{entry}") for entry in os.listdir(folder)}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def stat(self, name: str) -> Stamp | None:
        return _stat(self.address_of(name))

    def read(self, name: str) -> bytes | None:
        try:
            return Path(self.address, name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def new_file(self) -> PendingFile:
        return PendingFile(Path(self.address, self.staging))

    def publish(self, file: PendingFile, name: str) -> Stamp:
        file.sync()
        stamp = Stamp.of(file.path.stat())  # Before the rename, so that it is surely this file's.
        file.publish(Path(self.address, name))
        return stamp

    def create(self, name: str, data: bytes) -> None:
        with self.new_file() as file:
            file.write(data)
            file.sync()
            try:
                os.link(file.path, self.address_of(name))
            except OSError:  # It exists, or this file system has no links.
                if self.stat(name) is None:
                    self.publish(file, name)

    def move(self, name: str, new_name: str) -> None:
        (target := Path(self.address, new_name)).parent.mkdir(parents=True, exist_ok=True)
        Path(self.address, name).replace(target)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            Path(self.address, name).unlink(missing_ok=True)

    def remove_folder(self, name: str) -> None:
        shutil.rmtree(Path(self.address, name), ignore_errors=True)


class _Remote(Folder):
    def entries(self, name: str = "") -> dict[str, Stamp | None]:
        # A web server has no listing to rely on.
        return {} if addresses.is_http(self.address) else remote.list_folder(self.address_of(name))

    def stat(self, name: str) -> Stamp | None:
        return remote.stat(self.address_of(name))

    def read(self, name: str) -> bytes | None:
        try:
            return remote.read(self.address_of(name))
        except PermissionError:
            if addresses.is_http(self.address):  # A URL that is signed for one shard opens no other file.
                return None
            raise

    def new_file(self) -> PendingFile:
        return PendingFile(self._upload_folder, is_durable=False)

    def remove_staged_files(self) -> None:
        shutil.rmtree(self._upload_folder, ignore_errors=True)
        super().remove_staged_files()

    def publish(self, file: PendingFile, name: str) -> Stamp:
        file.sync()
        target, size = self.address_of(name), file.path.stat().st_size

        def upload(system: Any, path: str) -> Stamp:
            if self._is_object_store:
                system.put_file(str(file.path), path)
            else:
                staged = f"{path.removesuffix(name)}{self.staging}/{secrets.token_hex(8)}.tmp"
                for folder in (staged, path):
                    system.makedirs(folder.rpartition("/")[0], exist_ok=True)
                system.put_file(str(file.path), staged)
                system.mv(staged, path)
            remote.forget_listings(system, path)
            if (stamp := remote.stamp_of(remote.details(system, path), target)) is None or stamp.size != size:
                raise ConnectionError("the stored file is not as large as the one that was sent")
            return stamp

        return remote.request(target, upload)

    def create(self, name: str, data: bytes) -> None:
        if self._is_object_store:
            with suppress(FileExistsError):
                remote.request(self.address_of(name), lambda system, path: system.pipe_file(path, data, mode="create"))
        elif self.stat(name) is None:
            self.write(name, data)

    def move(self, name: str, new_name: str) -> None:
        def move(system: Any, path: str) -> None:
            target = path.removesuffix(name) + new_name
            if self._is_object_store:
                system.cp_file(path, target)  # `mv` would take the name for a glob.
                system.rm_file(path)
            else:
                system.makedirs(target.rpartition("/")[0], exist_ok=True)
                system.mv(path, target)

        remote.request(self.address_of(name), move)

    def remove(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            with suppress(FileNotFoundError):
                remote.request(self.address_of(name), lambda system, path: system.rm_file(path))

        remote.together(remove, names)

    def remove_folder(self, name: str) -> None:
        entries = self.entries(name)
        self.remove(f"{name}/{entry}" for entry, stamp in entries.items() if stamp)
        for inner in (entry for entry, stamp in entries.items() if entry and stamp is None):
            self.remove_folder(f"{name}/{inner}")

    @property
    def _upload_folder(self) -> Path:
        """The local folder for files before their upload. Its name is stable, so the next run can clean it up."""
        name = xxhash.xxh3_64_hexdigest(os.fsencode(f"{os.getuid()} {addresses.public(self.address)} {self.staging}"))
        return Path(self.scratch or tempfile.gettempdir(), f"wdsproc-{name}")

    @property
    def _is_object_store(self) -> bool:
        return addresses.public(self.address).partition("://")[0] in _OBJECT_STORES


def has_stamp(address: str, stamp: Stamp) -> bool:
    return remote.has_stamp(address, stamp) if addresses.is_remote(address) else _stat(address) == stamp


def _stat(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return None if S_ISDIR(status.st_mode) else Stamp.of(status)
