"""What a file's name says: whether it is a shard, which stem it has, and whether it is some other archive."""

import re
from collections.abc import Collection

_ZSTD_SUFFIXES = r"\.(?:tar\.zstd?|tzstd?)"
_OTHER_SUFFIXES = r"\.(?:tar(?:\.gz|\.bz2|\.xz)?|tgz|tbz2?|txz)"
_ZSTD_SHARD = re.compile(_ZSTD_SUFFIXES + "$", re.IGNORECASE)
_SHARD = re.compile(f"(?:{_ZSTD_SUFFIXES}|{_OTHER_SUFFIXES})$", re.IGNORECASE)
# This finds `b.tar.zst`, but not `b.tzst`: existing outputs hold such a command's shard under a hashed stem.
_SHARD_IN_COMMAND = re.compile(rf"""([^/\s'"=<>|;]+?){_OTHER_SUFFIXES}\b""", re.IGNORECASE)
_ARCHIVE = re.compile(
    r"""
    \.(tar|tgz|tbz2?|txz|tzstd?|tlz4?|tzo|taz|zip|7z|rar|cpio)(\.|$)  # Also tar.lz4, or a piece such as tar.gz.001.
    | ^[^.]+\.(gz|bz2|xz|zstd?|lz4)$  # A compressed file that does not say what it holds.
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SIDECAR = re.compile(r"\.(idx|index|jsonl?|txt|md5(sum)?|sha\d*(sum)?|sig|asc|lock|log|dvc|bin|npy)$", re.IGNORECASE)


def is_shard(name: str) -> bool:
    return _SHARD.search(name) is not None


def is_archive(name: str) -> bool:
    """A shard, or a file that may hold samples in a form that is not read."""
    return _ARCHIVE.search(name) is not None and not _SIDECAR.search(name)


def stem(name: str) -> str:
    return _SHARD.sub("", name)


def stem_in_command(command: str) -> str | None:
    """The stem of the last shard that a shell command names."""
    named = _SHARD_IN_COMMAND.findall(command)
    return named[-1] if named else None


def zstd_copies(names: Collection[str]) -> set[str]:
    """The zstd files that lie beside another shard of their stem.

    The zstd program keeps its input, so such a pair is one shard, and reading both would repeat its samples.
    """
    compressed = set(filter(_ZSTD_SHARD.search, names))
    if not compressed:
        return set()
    other_stems = {stem(name) for name in names if is_shard(name) and name not in compressed}
    return {name for name in compressed if stem(name) in other_stems}
