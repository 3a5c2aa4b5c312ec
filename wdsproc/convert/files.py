"""What the commands that pack files share: listing a folder, and reading extensions and splits from names."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import PathSource

SPLIT_NAMES = frozenset(["train", "valid", "val", "validation", "test", "eval", "dev"])


def sample_of_files(key: str, members: Sequence[tuple[str, str]]) -> Sample:
    """Make a sample from pairs of field and path. The files are read only when the sample is written."""
    fields, paths = zip(*members, strict=True)
    return Sample.of_sources(key, fields, map(PathSource, paths), list(map(os.path.getsize, paths)))


def file_names(source: Path, output: Path) -> Iterator[str]:
    """Yield the relative path of every file under `source`, except in hidden folders and in the output folder."""

    def raise_error(error: OSError) -> None:
        raise error

    own_output = os.path.realpath(output)
    for parent, folders, names in os.walk(source, onerror=raise_error, followlinks=True):
        real = Path(os.path.realpath(parent))
        targets = {name: Path(os.path.realpath(real / name)) for name in folders if not name.startswith(".")}
        # A link back to a folder above would pack everything many times over.
        folders[:] = [name for name, to in targets.items() if str(to) != own_output and not real.is_relative_to(to)]
        prefix = os.path.relpath(parent, source) + "/"
        yield from (prefix.removeprefix("./") + name for name in names)


def extension_of(path: str) -> str:
    """Return what follows the last dot of a file's name. For a name such as `a.npy.gz`, that is `npy.gz`."""
    _, *parts = path.rpartition("/")[2].split(".")
    return ".".join(parts[-2:] if path.lower().endswith(".gz") else parts[-1:])


def folder_name(folder: Path) -> str:
    """Return a folder's own name, also when the user gave it as `.` or `..`."""
    return os.path.basename(os.path.abspath(folder))
