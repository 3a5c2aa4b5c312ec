"""Write a new dataset from a stream of samples."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wdsproc import terminal
from wdsproc.convert.early_sync import EarlySync
from wdsproc.errors import name_some
from wdsproc.format.dataset.info import (
    DEDUP_KEY,
    Info,
    finished_info,
    is_unfinished,
    read_info,
    shard_entry,
    unfinished_info,
)
from wdsproc.format.dataset.output_folder import OutputFolder, shard_name
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import group_fields
from wdsproc.format.storage.atomic import PendingFile
from wdsproc.format.tar.write import END_MARKER, TarWriter, stored_size


@dataclass(frozen=True)
class ShardLimits:
    """A shard ends at whichever limit it reaches first. A sample above `max_size` gets a shard of its own."""

    max_samples: int = 10_000
    max_size: int = 10**9


class DatasetWriter:
    """Writes samples into numbered shards, each of which appears whole or not at all. `new_dataset` makes one."""

    def __init__(self, store: OutputFolder, limits: ShardLimits, files: ExitStack) -> None:
        self._store, self._limits, self._files = store, limits, files
        self._shards: list[dict[str, Any]] = []
        self._open: tuple[PendingFile, TarWriter] | None = None
        self._early_sync: EarlySync  # It belongs to the open shard.

    @property
    def temporary_folder(self) -> Path:
        return Path(self._store.path, self._store.folder.staging)

    def has_key(self, key: str) -> bool:
        """Whether the shard that is being written has this key."""
        return self._open is not None and key in self._open[1]

    def has_room(self, sample: Sample) -> bool:
        if self._open is None:
            return True
        tar = self._open[1]
        size = tar.size + stored_size(sample) + len(END_MARKER)
        return len(tar) < self._limits.max_samples and size <= self._limits.max_size

    def add(self, sample: Sample) -> None:
        # Two samples with one key in one shard would be read as one.
        if self.has_key(sample.key) or not self.has_room(sample):
            self.end_shard()
        if not self._open:
            file = self._files.enter_context(self._store.folder.new_file())
            self._open = file, TarWriter(file.write)
            self._early_sync = self._files.enter_context(EarlySync(file.path))
        self._open[1].add(sample)
        self._early_sync.note_size(self._open[1].size)

    def end_shard(self) -> None:
        if self._open:
            (file, tar), self._open = self._open, None
            stem = f"shard-{len(self._shards):05d}"
            digest, index = tar.finish()
            self._early_sync.wait()
            self._store.folder.publish(file, shard_name(stem))
            self._files.close()
            self._store.write_index(stem, index, digest)
            self._shards.append(shard_entry(stem, len(tar), tar.size, digest, None))

    def finish(
        self, inherited: Info, fields: Mapping[str, Any] | None = None, steps: Mapping[str, Any] | None = None
    ) -> Info:
        self.end_shard()
        info = finished_info(inherited, self._shards, fields or {}, steps or {})
        self._store.write_info(info)
        return info


@dataclass
class PackReport:
    """What a `pack` command wrote to one folder, and the problems that it found in its sources."""

    folder: Path
    problems: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # By kind.
    info: Info = field(default_factory=dict)
    fields: list[str] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)  # Files that are no part of a sample, by kind.

    def count_fields(self, layouts: Counter[tuple[str, ...]]) -> None:
        """List the fields, given how many samples have each set of them. One that some samples lack gets its count."""
        counts = Counter[str]()
        for fields, n_samples in layouts.items():
            counts.update(dict.fromkeys(group_fields(fields), n_samples))
        self.fields = [name if n == layouts.total() else f"{name} (in {n:,})" for name, n in sorted(counts.items())]

    def finish(self, writer: DatasetWriter, info: Info) -> None:
        self.info = writer.finish(info | {"pack_report": dict(self.problems)})

    def __str__(self) -> str:
        lines = [describe_written(self.folder, self.info)]
        if self.fields:
            lines.append(f"  fields: {name_some(self.fields, 20)}")
        if isinstance(classes := self.info.get("classes"), list):
            lines.append(f"  classes: {len(classes):,} ({name_some(map(str, classes))})")
        lines += (f"  skipped {kind}: {number:,}" for kind, number in self.skipped.items())
        lines += (f"  {kind}: {len(found):,} ({name_some(found, 3)})" for kind, found in self.problems.items())
        if self.problems:
            lines.append("  All are listed under pack_report in dataset_info.json.")
        return "\n".join(lines)


def require_writable(folder: Path) -> None:
    """Refuse a folder unless it is new, empty, or what an interrupted `pack` or `reshard` left."""
    info = read_info(folder) if folder.is_dir() else {}
    is_interrupted_writer = is_unfinished(info) and DEDUP_KEY not in info and OutputFolder(folder).read_state() is None
    if not is_interrupted_writer:
        OutputFolder(folder).require_empty()


@contextmanager
def new_dataset(folder: Path, limits: ShardLimits) -> Iterator[DatasetWriter]:
    """Lock a folder and give a writer for it. The dataset is marked unfinished until the writer's `finish`."""
    store = OutputFolder(folder)
    require_writable(folder)
    with store.lock(), ExitStack() as files:
        require_writable(folder)  # Another writer may have finished meanwhile.
        store.remove_temporary_files()
        store.write_info(unfinished_info())
        for path in folder.glob("shard-[0-9]*.tar"):
            store.remove_shard(path.stem)
        yield DatasetWriter(store, limits, files)


def describe_written(folder: Path, info: Info) -> str:
    shards, size = info["shardlist"], sum(shard["filesize"] for shard in info["shardlist"])
    counts = f"{terminal.count(info['n_samples'], 'sample')} in {terminal.count(len(shards), 'shard')}"
    return f"{folder}: {counts}, {terminal.size(size)}"
