"""From what a user names (a folder, file, glob, brace pattern or pipe) to a list of shards."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import braceexpand
import xxhash

from wdsproc.errors import UsageError, name_some
from wdsproc.format.sample import numeric_order

PIPE = "pipe:"
Address = str | os.PathLike[str]
Addresses = Address | Sequence[Address]

_SUFFIXES = r"\.(?:tar(?:\.gz|\.bz2|\.xz)?|tgz|tbz2?|txz)"
_SHARD_SUFFIX = re.compile(_SUFFIXES + "$", re.IGNORECASE)
_SHARD_IN_COMMAND = re.compile(rf"""([^/\s'"=<>|;]+?){_SUFFIXES}\b""", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+]*(://|::)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ShardLocation:
    address: str  # An absolute path, or `pipe:` and a command.
    stem: str
    folder: str  # Where the file lies, or where the command runs.
    size: int = 0
    mtime_ns: int = 0

    @property
    def is_pipe(self) -> bool:
        return self.address.startswith(PIPE)

    @property
    def place(self) -> str:
        """Where the shard comes from. A command is hashed, because it may hold a secret."""
        return PIPE + _short_hash(self.address) if self.is_pipe else self.folder

    def __str__(self) -> str:
        return f"{self.stem} (from a pipe)" if self.is_pipe else self.address


def as_list(addresses: Addresses) -> list[str]:
    listed = [addresses] if isinstance(addresses, str | os.PathLike) else list(addresses)
    if not listed:
        raise UsageError("the list of shards is empty")
    return [os.fspath(address) for address in listed]


def find_shards(address: str, base: Path = Path(), may_be_empty: bool = False) -> list[ShardLocation]:
    """The shards at one address, a folder's or a glob's in numeric order. Paths are relative to `base`."""
    if address.startswith(PIPE):
        return [_pipe(command, base.absolute()) for command in _expand_braces(address)]
    path = local_path(address, base)
    # What exists is taken literally, so a folder's name may hold brackets and braces.
    root = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    if root == path:
        return [] if may_be_empty and not shard_names(path) else _at(path)
    shards: list[ShardLocation] = []
    missing = []
    for pattern in _expand_braces(str(path.relative_to(root))):
        matches = [root / pattern] if os.path.exists(root / pattern) else list(_glob(pattern, root))
        shards += (shard for match in matches for shard in _at(match))
        if not matches:
            missing.append(str(root / pattern))
    if missing:
        raise UsageError(f"no shard matches {name_some(missing)}")
    return shards


def shard_names(folder: Path) -> list[str]:
    """The visible files in a folder that are named like shards."""
    names = (name for name in os.listdir(folder) if not name.startswith(".") and _SHARD_SUFFIX.search(name))
    return sorted(names, key=numeric_order)


def split_names(folder: Path) -> list[str]:
    """The folders in a folder that hold shards."""
    return sorted(inner.name for inner in folder.glob("[!.]*/") if os.access(inner, os.R_OK) and shard_names(inner))


def local_path(address: Address, base: Path = Path()) -> Path:
    """An address that must be on this machine, made absolute."""
    text = os.fspath(address)
    if text.startswith(PIPE) or _URL.match(text):
        raise UsageError(
            f"a local path is needed, not a {text.partition(':')[0]}: address. "
            "To read remote shards, use a pipe such as 'pipe:curl -fsSL https://host/shard-{000..099}.tar'"
        )
    return (base / os.path.expanduser(text)).absolute()


def _expand_braces(pattern: str) -> list[str]:
    try:
        return list(braceexpand.braceexpand(pattern, escape=False))
    except ValueError:  # Unbalanced, and so meant literally.
        return [pattern]


def _glob(pattern: str, root: Path) -> Iterator[Path]:
    for name in sorted(glob.glob(pattern, root_dir=root, recursive=True), key=numeric_order):
        path = root / name
        # A final `*` also catches notes and dataset_info.json.
        if not pattern.endswith("*") or _SHARD_SUFFIX.search(name) or (path.is_dir() and shard_names(path)):
            yield path


def _at(path: Path) -> list[ShardLocation]:
    if not path.is_dir():
        return [_file(os.path.realpath(path.parent), path.name)]
    if names := shard_names(path):
        folder = os.path.realpath(path)
        return [_file(folder, name) for name in names]
    splits = split_names(path)
    hint = f". These folders in it have some: {name_some(splits)}" if splits else ""
    raise UsageError(f"no shards (*.tar, *.tar.gz, ...) in {path}{hint}")


def _file(folder: str, name: str) -> ShardLocation:
    address = os.path.join(folder, name)
    try:
        status = os.stat(address)
    except OSError as error:
        raise UsageError(f"cannot read {address}: {error.strerror}") from None
    return ShardLocation(address, _SHARD_SUFFIX.sub("", name), folder, status.st_size, status.st_mtime_ns)


def _pipe(address: str, base: Path) -> ShardLocation:
    named = _SHARD_IN_COMMAND.findall(address.removeprefix(PIPE))
    return ShardLocation(address, named[-1] if named else f"pipe-{_short_hash(address)}", str(base))


def _short_hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))
