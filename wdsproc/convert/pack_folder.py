"""`wdsproc pack folder`: loose files, grouped by stem, to shards."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from wdsproc.convert.writer import ShardLimits, describe_written, new_dataset
from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.info import INFO_NAME, Info, read_info
from wdsproc.format.samples.sample import Sample, numeric_order, repeated_field
from wdsproc.format.samples.selectors import group_fields
from wdsproc.format.storage.byte_sources import PathSource
from wdsproc.format.tar.grouping import skip_reason, split_name
from wdsproc.terminal import Progress, warn


@dataclass
class Packed:
    folder: Path
    info: Info
    fields: list[str]
    skipped: dict[str, int]

    def __str__(self) -> str:
        skipped = (f"  skipped {kind}: {number:,}" for kind, number in self.skipped.items())
        return "\n".join(
            [describe_written(self.folder, self.info), f"  fields: {name_some(self.fields, 20)}", *skipped]
        )


def pack_folder(sources: Sequence[Path], output: Path, limits: ShardLimits) -> Packed:
    """A file's key is its path inside its source, up to the first dot of its name."""
    skipped = Counter[str]()
    members: dict[str, list[tuple[str, str]]] = {}  # By key: field and path.
    inherited: Info = {}
    for source in sources:
        if not source.is_dir():
            raise UsageError(f"{source} is not a folder")
        inherited |= read_info(source)
        for name in file_names(source, output):
            path = os.path.join(source, name)
            if reason := skip_reason(name) or (not os.path.isfile(path) and "broken links and special files"):
                skipped[reason] += 1
            elif name != INFO_NAME:
                key, field = split_name(name)
                members.setdefault(key, []).append((field, path))
    if not members:
        raise UsageError(f"no files to pack in {name_some(map(str, sources))}")
    _check_names(members)

    with new_dataset(output, limits) as writer, Progress("pack") as progress:
        for done, key in enumerate(sorted(members, key=numeric_order), 1):
            writer.add(sample_of_files(key, sorted(members[key], key=lambda member: numeric_order(member[0]))))
            progress.update(done / len(members), done)
        info = writer.finish(inherited)
    fields = dict.fromkeys(field for found in members.values() for field, _ in found)
    return Packed(output, info, group_fields(sorted(fields)), dict(skipped))


def sample_of_files(key: str, members: Sequence[tuple[str, str]]) -> Sample:
    """From pairs of field and path. The files are read when the sample is written."""
    fields, paths = zip(*members, strict=True)
    return Sample.of_sources(key, fields, map(PathSource, paths), list(map(os.path.getsize, paths)))


def file_names(source: Path, output: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    own_output = os.path.realpath(output)
    for parent, folders, names in os.walk(source, onerror=refuse, followlinks=True):
        real = Path(os.path.realpath(parent))
        targets = {name: Path(os.path.realpath(real / name)) for name in folders if not name.startswith(".")}
        # A link back to a folder above would pack everything many times over.
        folders[:] = [name for name, to in targets.items() if str(to) != own_output and not real.is_relative_to(to)]
        prefix = os.path.relpath(parent, source) + "/"
        yield from (prefix.removeprefix("./") + name for name in names)


def _check_names(members: dict[str, list[tuple[str, str]]]) -> None:
    for key, found in members.items():
        if repeated := repeated_field(tuple(field for field, _ in found)):
            paths = " and ".join(path for field, path in found if field.lower() == repeated)
            raise UsageError(f"{paths} would both be {key}.{repeated}. Rename one, or pack the folder above them")
    odd = (
        (key, field, path)
        for key, found in members.items()
        for field, path in found
        if "." in field and (field[0].isdigit() or " " in field)
    )
    if example := next(odd, None):
        key, field, path = example
        warn(
            f"warning: {path} has the key '{key}' and the field '{field}', because a key ends at the first dot. "
            "If the dot belongs to the name, rename such files without it and pack again"
        )
