"""From what a user names (a folder, file, glob, brace pattern, URL or pipe) to a list of shards."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import braceexpand
import xxhash

from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.info import is_ours, read_info
from wdsproc.format.samples.sample import numeric_order
from wdsproc.format.storage import addresses, remote
from wdsproc.format.storage.addresses import PIPE, is_http, is_remote, local_path, public
from wdsproc.format.storage.atomic import Stamp
from wdsproc.format.storage.filesystem import Folder

_SUFFIXES = r"\.(?:tar(?:\.gz|\.bz2|\.xz)?|tgz|tbz2?|txz)"
_SHARD_SUFFIX = re.compile(_SUFFIXES + "$", re.IGNORECASE)
_SHARD_IN_COMMAND = re.compile(rf"""([^/\s'"=<>|;]+?){_SUFFIXES}\b""", re.IGNORECASE)
_MAGIC = re.compile(r"[*?]|\[.+\]")
_LISTED_FROM = 8  # For more shards of one folder than this, one listing is cheaper than a request each.


@dataclass(frozen=True, slots=True)
class ShardLocation:
    address: str = field(repr=False)  # An absolute path, a URL, or `pipe:` and a command.
    stem: str
    folder: str = field(repr=False)  # Where the file lies, or where the command runs.
    stamp: Stamp = Stamp(0, 0)  # noqa: RUF009

    @classmethod
    def of(cls, folder: str, name: str, stamp: Stamp) -> "ShardLocation":
        return cls(addresses.join(folder, name), _SHARD_SUFFIX.sub("", name), folder, stamp)

    @property
    def size(self) -> int:
        return self.stamp.size

    @property
    def is_pipe(self) -> bool:
        return self.address.startswith(PIPE)

    @property
    def is_read_remotely(self) -> bool:
        """And not from a local copy."""
        return is_remote(self.address) and not self.address.startswith(addresses.CACHED)

    @property
    def place(self) -> str:
        """Where the shard comes from. A command is hashed, because it may hold a secret."""
        return PIPE + _short_hash(self.address) if self.is_pipe else public(self.folder)

    def require_version(self, purpose: str) -> None:
        if self.stamp.version == "":
            raise UsageError(f"the server gives no ETag or date for {self}, and {purpose} needs one to notice a change")

    def __str__(self) -> str:
        return f"{self.stem} (from a pipe)" if self.is_pipe else public(self.address)


def find_shards(address: str, base: Path = Path(), may_be_empty: bool = False) -> list[ShardLocation]:
    """The shards at one address, a folder's or a glob's in numeric order. Paths are relative to `base`."""
    if address.startswith(PIPE):
        return [_pipe(command, base.absolute()) for command in expand_braces(address)]
    if is_remote(address):
        return _find_remote(address, may_be_empty)
    path = local_path(address, base)
    # What exists is taken literally, so a folder's name may hold brackets and braces.
    root = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    if root == path:
        return [] if may_be_empty and not shard_names(path) else _at(path)
    shards: list[ShardLocation] = []
    missing = []
    for pattern in expand_braces(str(path.relative_to(root))):
        matches = [root / pattern] if os.path.exists(root / pattern) else list(_glob(pattern, root))
        shards += dict.fromkeys(
            shard for match in matches for shard in _at(match)
        )  # `**` gives a folder and its files.
        if not matches:
            missing.append(str(root / pattern))
    if missing:
        raise UsageError(f"no shard matches {name_some(missing)}")
    return shards


def shard_names(folder: Path) -> list[str]:
    """The visible files in a folder that are named like shards."""
    return shard_filenames(os.listdir(folder))


def shard_filenames(names: Iterable[str]) -> list[str]:
    return sorted(
        (name for name in names if not name.startswith(".") and _SHARD_SUFFIX.search(name)), key=numeric_order
    )


def split_names(folder: Path) -> list[str]:
    """The folders in a folder that hold shards."""
    return sorted(inner.name for inner in folder.glob("[!.]*/") if os.access(inner, os.R_OK) and shard_names(inner))


def expand_braces(pattern: str) -> list[str]:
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
    return ShardLocation.of(folder, name, Stamp.of(status))


def _find_remote(address: str, may_be_empty: bool) -> list[ShardLocation]:
    patterns = [addresses.resolved(pattern) for pattern in expand_braces(address)]
    folders = Counter(addresses.split(pattern)[0] for pattern in patterns)
    many = [folder for folder, count in folders.items() if count > _LISTED_FROM and not is_http(folder)]
    listings = dict(zip(many, remote.together(remote.list_folder, many), strict=True))

    def from_listing(pattern: str) -> list[ShardLocation]:
        folder, name = addresses.split(pattern)
        stamp = listings.get(folder, {}).get(name)
        return [ShardLocation.of(folder, name, stamp)] if stamp else []

    found = {pattern: from_listing(pattern) for pattern in patterns}
    others = [pattern for pattern in patterns if not found[pattern]]
    found.update(zip(others, remote.together(_remote_at, others), strict=True))
    if (missing := [pattern for pattern in patterns if not found[pattern]]) and not may_be_empty:
        inside = Folder.at(missing[0]).entries()
        splits = sorted(name for name, stamp in inside.items() if stamp is None and not name.startswith("."))
        hint = f". It has these folders: {name_some(splits)}" if splits else ""
        web_hint = ". A web server lists nothing, so name the shards, as in shard-{000..099}.tar" * is_http(address)
        raise UsageError(f"no shard matches {name_some(missing)}{hint}{web_hint}")
    return [shard for pattern in patterns for shard in found[pattern]]


def _remote_at(pattern: str) -> list[ShardLocation]:
    folder, name = addresses.split(pattern)
    if _SHARD_SUFFIX.search(name) and (stamp := remote.stat(pattern)):
        return [ShardLocation(pattern, _SHARD_SUFFIX.sub("", name), folder, stamp)]
    if is_http(pattern):
        info = {} if _SHARD_SUFFIX.search(name) else read_info(pattern)
        names = [entry["url"] for entry in info.get("shardlist", [])] if is_ours(info) else []
        stamps = remote.together(Folder.at(pattern).stat, names)
        return [ShardLocation.of(pattern, name, stamp) for name, stamp in zip(names, stamps, strict=True) if stamp]
    # What exists is taken literally, as on a local disk.
    if (shards := _in_listing(pattern, remote.list_folder(pattern))) or not _MAGIC.search(pattern):
        return shards
    for match, stamp in sorted(remote.glob(pattern).items(), key=lambda pair: numeric_order(pair[0])):
        folder, name = addresses.split(match)
        if not any(part.startswith(".") for part in set(match.split("/")) - set(pattern.split("/"))):
            shards += _in_listing(folder, {name: stamp}) if stamp else _in_listing(match, remote.list_folder(match))
    return list(dict.fromkeys(shards))


def _in_listing(folder: str, entries: Mapping[str, Stamp | None]) -> list[ShardLocation]:
    return [ShardLocation.of(folder, name, stamp) for name in shard_filenames(entries) if (stamp := entries[name])]


def _pipe(address: str, base: Path) -> ShardLocation:
    named = _SHARD_IN_COMMAND.findall(address.removeprefix(PIPE))
    return ShardLocation(address, named[-1] if named else f"pipe-{_short_hash(address)}", str(base))


def _short_hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))
