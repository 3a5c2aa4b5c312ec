"""Compare the input's and the output's files with their records.

A file is hashed only if its stamp, which is its size and its time or ETag, has changed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.output_folder import (
    NOTES,
    REJECTS,
    OutputFolder,
    notes_name,
    rejects_name,
    shard_name,
    table_of,
)
from wdsproc.format.dataset.records import UNKNOWN_SIZE, FileIdentity, Record
from wdsproc.format.dataset.shard import digest_of_shard
from wdsproc.format.storage.atomic import Stamp
from wdsproc.terminal import Progress

_HASHING_THREADS = 8


@dataclass(slots=True)
class Checked:
    record: Record  # With the stamps that its files have now.
    damaged: tuple[str, ...] = ()  # Of "output", "notes", "rejects" and "table".


def same_inputs(
    shards: list[ShardLocation], records: Mapping[str, Record | None], orphans: list[Record], may_hash: Collection[str]
) -> dict[str, Record]:
    """By stem, the record that was made from each shard's content, updated to the shard's present place and stamp.

    `orphans` are records whose stem has left the input. A shard that was renamed finds its record among them.
    """
    orphan_sizes = {orphan.source.size for orphan in orphans}
    same, suspects = {}, []
    for shard in shards:
        record = records.get(shard.stem)
        if record and record.place == shard.place and record.source.has(shard.stamp):
            same[shard.stem] = record
        elif shard.is_pipe:
            if record and record.is_rebuilt:  # The worker compares the content before it takes any result.
                same[shard.stem] = record
        elif shard.stem in may_hash:
            old_sizes = {record.source.size} if record else orphan_sizes
            if shard.size in old_sizes or UNKNOWN_SIZE in old_sizes:
                suspects.append(shard)
    orphan_by_digest = {orphan.source.digest: orphan for orphan in reversed(orphans)}
    for shard, digest in digests_of(suspects):
        old = records.get(shard.stem) or orphan_by_digest.get(digest)
        if old and old.source.digest == digest:
            source = old.source if old.is_rebuilt else FileIdentity(*shard.stamp, digest)
            same[shard.stem] = replace(old, place=shard.place, source=source)
    return same


def check_outputs(
    store: OutputFolder, records: Mapping[str, Record], outputs: Mapping[str, Stamp | None], may_hash: Collection[str]
) -> dict[str, Checked]:
    """Whether each record's shard and other files are as it says. The records go by their input's present stem."""
    stamps = dict(outputs)
    if any(record.has_notes or record.n_rejected for record in records.values()):
        for folder in (NOTES, REJECTS):
            stamps |= {f"{folder}/{name}": stamp for name, stamp in store.folder.entries(folder).items()}
    checked = {stem: Checked(record) for stem, record in records.items()}
    suspects = defaultdict[ShardLocation, list[tuple[Checked, str]]](list)
    for stem, result in checked.items():
        record = result.record
        if record.is_rebuilt:
            continue
        if record.output is None and stamps.get(shard_name(record.stem)):
            result.damaged += ("output",)
        for kind, name, identity in _files_of(record):
            stamp = stamps.get(name)
            # A file without a recorded checksum is left to the part that may hash it.
            is_trusted = stamp and (identity.has(stamp) if identity else stem not in may_hash)
            if is_trusted:
                continue
            if stamp and stem in may_hash and (identity is None or identity.size == stamp.size):
                suspects[ShardLocation.of(store.folder.address, name, stamp)].append((result, kind))
            else:
                result.damaged += (kind,)
    for file, digest in digests_of(suspects):
        for result, kind in suspects[file]:
            _check_content(store, result, kind, FileIdentity(*file.stamp, digest))
    return checked


def _files_of(record: Record) -> Iterator[tuple[str, str, FileIdentity | None]]:
    if record.output:
        yield "output", shard_name(record.stem), record.output
    if record.has_notes:
        yield "notes", notes_name(record.stem), record.notes
    if record.n_rejected:
        yield "rejects", rejects_name(record.stem), record.rejects
    if record.table:
        yield "table", table_of(record), record.table


def _check_content(store: OutputFolder, result: Checked, kind: str, found: FileIdentity) -> None:
    """A record of the first release has no checksum for its notes and rejects, and gets them here."""
    if recorded := getattr(result.record, kind):
        is_intact = recorded.digest == found.digest
    else:
        is_intact = kind != "notes" or store.read_notes(result.record) is not None
    if is_intact:
        identity: dict[str, Any] = {kind: found}
        result.record = replace(result.record, **identity)
    else:
        result.damaged += (kind,)


def digests_of(files: Collection[ShardLocation]) -> Iterator[tuple[ShardLocation, str]]:
    """Hash several files at a time. After a copy, all of a dataset's files may need it."""
    if files:
        with Progress("hashing touched files", "file") as progress, ThreadPoolExecutor(_HASHING_THREADS) as pool:
            for done, pair in enumerate(zip(files, pool.map(digest_of_shard, files), strict=True), 1):
                progress.update(done / len(files), done)
                yield pair
