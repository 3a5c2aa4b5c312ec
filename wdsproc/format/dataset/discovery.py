"""From what a user names (a folder, file, glob, brace pattern, URL or pipe) to a list of shards."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import braceexpand
import xxhash

from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.info import is_ours, read_info
from wdsproc.format.dataset.names import is_archive, is_shard, stem, stem_in_command, zstd_copies
from wdsproc.format.samples.sample import numeric_order
from wdsproc.format.storage import addresses, remote
from wdsproc.format.storage.addresses import PIPE, is_http, is_remote, local_path, public
from wdsproc.format.storage.atomic import Stamp
from wdsproc.format.storage.filesystem import Folder
from wdsproc.terminal import warn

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
        return cls(addresses.join(folder, name), stem(name), folder, stamp)

    @property
    def size(self) -> int:
        return self.stamp.size

    @property
    def is_pipe(self) -> bool:
        return self.address.startswith(PIPE)

    @property
    def is_read_remotely(self) -> bool:
        """Whether the shard is remote, and its address does not ask for a local copy."""
        return is_remote(self.address) and not self.address.startswith(addresses.CACHED)

    @property
    def place(self) -> str:
        """Where the shard comes from. A command is hashed, because it may hold a secret."""
        return PIPE + _short_hash(self.address) if self.is_pipe else public(self.folder)

    def require_version(self, purpose: str) -> None:
        if self.stamp.version == "":
            raise UsageError(
                f"the server gives no ETag or date for {self}, and {purpose} needs one to notice a change. "
                "Download the shards, and name the local folder"
            )

    def __str__(self) -> str:
        return f"{self.stem} (from a pipe)" if self.is_pipe else public(self.address)


@dataclass
class _PassedOver:
    """The archives that a search came across and did not take, by address."""

    unreadable: set[str] = field(default_factory=set)
    copies: set[str] = field(default_factory=set)

    def sift(self, files: Iterable[str]) -> list[str]:
        """Return those of the files that are shards, and remember any other archives for the warning."""
        archives = [file for file in files if is_archive(os.path.basename(file)) or is_shard(file)]
        copies = zstd_copies(archives)
        self.copies |= copies
        self.unreadable.update(file for file in archives if not is_shard(file))
        return [file for file in archives if is_shard(file) and file not in copies]

    def warn(self) -> None:
        for files, reason in (
            (self.unreadable, "A shard is one whole tar: plain, or compressed with gzip, bzip2, xz or zstd"),
            (self.copies, "A zstd file counts as a copy of the shard with the same stem beside it"),
        ):
            if files:
                warn(f"warning: passed over {name_some(sorted(map(public, files), key=numeric_order))}. {reason}")


def find_shards(address: str, base: Path = Path(), may_be_empty: bool = False) -> list[ShardLocation]:
    """Return the shards at one address. Those of a folder or a glob are in numeric order.

    Paths are relative to `base`. Finding no shard is an error, unless the folder `may_be_empty`.
    """
    if address.startswith(PIPE):
        return [_pipe(command, base.absolute()) for command in expand_braces(address)]
    passed_over = _PassedOver()
    try:
        if is_remote(address):
            return _find_remote(address, may_be_empty, passed_over)
        return _find_local(local_path(address, base), may_be_empty, passed_over)
    finally:  # Also before an error, since it may explain why there are no shards.
        passed_over.warn()


def shard_names(folder: Path) -> list[str]:
    """The visible files in a folder that are named like shards."""
    return shard_filenames(os.listdir(folder))


def shard_filenames(names: Iterable[str]) -> list[str]:
    return _visible(filter(is_shard, names))


def split_names(folder: Path) -> list[str]:
    """Return the names of the subfolders that hold shards."""
    return sorted(inner.name for inner in folder.glob("[!.]*/") if os.access(inner, os.R_OK) and shard_names(inner))


def expand_braces(pattern: str) -> list[str]:
    try:
        return list(braceexpand.braceexpand(pattern, escape=False))
    except ValueError:  # Unbalanced, and so meant literally.
        return [pattern]


def _find_local(path: Path, may_be_empty: bool, passed_over: _PassedOver) -> list[ShardLocation]:
    # What exists is taken literally, so a folder's name may hold brackets and braces.
    root = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    if root == path:
        return _in_local_folder(path, passed_over) if may_be_empty else _shards_at(path, passed_over)
    shards: list[ShardLocation] = []
    missing = []
    for pattern in expand_braces(str(path.relative_to(root))):
        if os.path.exists(root / pattern):
            shards += _shards_at(root / pattern, passed_over)
        elif found := dict.fromkeys(_glob(pattern, root, passed_over)):  # `**` gives a folder and its files.
            shards += found
        else:
            missing.append(str(root / pattern))
    if missing:
        raise UsageError(f"no shard matches {name_some(missing)}")
    return shards


def _glob(pattern: str, root: Path, passed_over: _PassedOver) -> Iterator[ShardLocation]:
    paths = [root / name for name in sorted(glob.glob(pattern, root_dir=root, recursive=True), key=numeric_order)]
    if not pattern.endswith("*"):
        yield from (shard for path in paths for shard in _shards_at(path, passed_over))
        return
    # A final `*` also catches notes, dataset_info.json and folders without shards.
    files = set(passed_over.sift(str(path) for path in paths if not path.is_dir()))
    for path in paths:
        if str(path) in files:
            yield from _shards_at(path, passed_over)
        elif path.is_dir():
            yield from _in_local_folder(path, passed_over)


def _in_local_folder(path: Path, passed_over: _PassedOver) -> list[ShardLocation]:
    folder = os.path.realpath(path)
    files = passed_over.sift(os.path.join(folder, name) for name in _visible(os.listdir(path)))
    return [_local_shard(*os.path.split(file)) for file in files]


def _shards_at(path: Path, passed_over: _PassedOver) -> list[ShardLocation]:
    """Return the one shard at a path that exists, or the shards of a folder, which must have some."""
    if not path.is_dir():
        return [_local_shard(os.path.realpath(path.parent), path.name)]
    if shards := _in_local_folder(path, passed_over):
        return shards
    if splits := split_names(path):
        advice = f"These folders in it have some: {name_some(splits)}. {_advice_on_splits(str(path), splits)}"
    else:
        advice = "Check the path, or make shards from other files with `wdsproc pack`"
    raise UsageError(f"no shards (*.tar, *.tar.gz, ...) in {path}. {advice}")


def _advice_on_splits(folder: str, splits: list[str]) -> str:
    """Say how to read a folder whose shards lie in subfolders, such as `train/` and `val/`."""
    return (
        f"Name one of them, such as {addresses.join(public(folder), splits[0])}. "
        f"To process each of them with a recipe, add `splits: [{name_some(splits, 20)}]` to it"
    )


def _local_shard(folder: str, name: str) -> ShardLocation:
    address = os.path.join(folder, name)
    try:
        status = os.stat(address)
    except OSError as error:
        raise UsageError(f"cannot read {address}: {error.strerror}") from None
    return ShardLocation.of(folder, name, Stamp.of(status))


def _find_remote(address: str, may_be_empty: bool, passed_over: _PassedOver) -> list[ShardLocation]:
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
    found.update(zip(others, remote.together(lambda it: _remote_shards_at(it, passed_over), others), strict=True))
    if (missing := [pattern for pattern in patterns if not found[pattern]]) and not may_be_empty:
        problem = f"no shard matches {name_some(missing)}"
        if is_http(address):
            raise UsageError(f"{problem}. A web server lists nothing, so name the shards, as in shard-{{000..099}}.tar")
        inside = Folder.at(missing[0]).entries()
        if splits := sorted(name for name, stamp in inside.items() if stamp is None and not name.startswith(".")):
            problem += f". It has these folders: {name_some(splits)}. {_advice_on_splits(missing[0], splits)}"
        raise UsageError(problem)
    return [shard for pattern in patterns for shard in found[pattern]]


def _remote_shards_at(pattern: str, passed_over: _PassedOver) -> list[ShardLocation]:
    """Return the shards that a URL without braces names: one file, a folder's, or a glob's."""
    folder, name = addresses.split(pattern)
    if is_shard(name) and (stamp := remote.stat(pattern)):
        return [ShardLocation(pattern, stem(name), folder, stamp)]
    if is_http(pattern):
        # A web server has no listing, but a folder that wdsproc wrote lists its shards in dataset_info.json.
        info = {} if is_shard(name) else read_info(pattern)
        names = [entry["url"] for entry in info.get("shardlist", [])] if is_ours(info) else []
        stamps = remote.together(Folder.at(pattern).stat, names)
        return [ShardLocation.of(pattern, name, stamp) for name, stamp in zip(names, stamps, strict=True) if stamp]
    # What exists is taken literally, as on a local disk.
    if (shards := _in_remote_folder(pattern, passed_over)) or not _MAGIC.search(pattern):
        return shards
    # As in a shell, a wildcard does not match hidden files and folders.
    matches = {
        match: stamp
        for match, stamp in sorted(remote.glob(pattern).items(), key=lambda pair: numeric_order(pair[0]))
        if not any(part.startswith(".") for part in set(match.split("/")) - set(pattern.split("/")))
    }
    files = set(passed_over.sift(match for match, stamp in matches.items() if stamp))
    for match, stamp in matches.items():
        if stamp is None:
            shards += _in_remote_folder(match, passed_over)
        elif match in files:
            shards.append(ShardLocation.of(*addresses.split(match), stamp))
    return list(dict.fromkeys(shards))


def _in_remote_folder(folder: str, passed_over: _PassedOver) -> list[ShardLocation]:
    entries = remote.list_folder(folder)
    stamps = {addresses.join(folder, name): stamp for name in _visible(entries) if (stamp := entries[name])}
    return [ShardLocation.of(folder, os.path.basename(file), stamps[file]) for file in passed_over.sift(stamps)]


def _visible(names: Iterable[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".")), key=numeric_order)


def _pipe(address: str, base: Path) -> ShardLocation:
    return ShardLocation(
        address, stem_in_command(address.removeprefix(PIPE)) or f"pipe-{_short_hash(address)}", str(base)
    )


def _short_hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))
