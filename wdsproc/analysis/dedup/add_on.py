"""Write the kept samples as an add-on dataset. A shard's bytes depend only on the keys that it keeps."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.analysis.dedup.catalog import ReadShard, SampleCatalog
from wdsproc.format.dataset.duplicates import MARKER, Duplicate, write_duplicates
from wdsproc.format.dataset.info import (
    DEDUP_KEY,
    INFO_NAME,
    Info,
    declared,
    finished_info,
    read_info,
    shard_entry,
    unfinished_info,
)
from wdsproc.format.dataset.output_folder import OutputFolder, shard_name
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import digest_of_file
from wdsproc.format.tar.write import TarWriter
from wdsproc.terminal import Progress


def replaceable_stems(folder: Path) -> set[str]:
    """Return the stems of the shards that an earlier `dedup` may have written here. Refuse any other content."""
    store = OutputFolder(folder)
    earlier = declared(read_info(folder), DEDUP_KEY)
    if not earlier:
        store.require_empty()
        return set()
    stems = set(earlier["inputs"])
    store.require_empty(store.folder.entries().keys() - {INFO_NAME, *map(shard_name, stems)})
    return stems


def write_add_on(
    folder: Path,
    catalog: SampleCatalog,
    shards: Sequence[ReadShard],
    is_kept: np.ndarray,
    duplicates: Iterable[Duplicate],
    about: dict[str, Any],
) -> Info:
    """Write a shard for each input shard that keeps a sample, and return the new `dataset_info.json`.

    `is_kept` has an entry for each sample of the catalog. `about` describes the comparison, and is recorded.
    """
    store = OutputFolder(folder)
    inputs = {shard.location.stem: shard.digest for shard in shards}
    with store.lock(), Progress("write") as progress:
        stale = replaceable_stems(folder)
        store.remove_temporary_files()
        # The stems are noted first, so that the next attempt knows every file that this one may leave behind.
        store.write_info(unfinished_info() | {DEDUP_KEY: {"inputs": sorted(stale | inputs.keys())}})
        entries, n_samples = [], 0
        for done, shard in enumerate(shards, 1):
            if keys := [catalog.key(number) for number in shard.numbers if is_kept[number]]:
                entries.append(_write_shard(store, shard, keys))
                stale.discard(shard.location.stem)
            n_samples += len(shard.numbers)
            progress.update(done / len(shards), n_samples)
        for stem in stale:
            store.remove_shard(stem)
        about = about | {"list_xxh3_128": write_duplicates(store, duplicates), "inputs": inputs}
        n_removed = n_samples - sum(entry["nsamples"] for entry in entries)
        info = finished_info({}, entries, {}, {}, n_filtered=n_removed) | {DEDUP_KEY: about}
        store.write_info(info)
    return info


def _write_shard(store: OutputFolder, shard: ReadShard, keys: list[str]) -> dict[str, Any]:
    stem = shard.location.stem
    name = shard_name(stem)
    with store.folder.new_file() as file:
        tar = TarWriter(file.write)
        for key in keys:
            tar.add(Sample.from_bytes(key, {MARKER: b""}))
        digest, index = tar.finish()
        # An unchanged file also keeps its time, so that nobody who reads it sees a change.
        if store.folder.stat(name) is None or digest_of_file(store.folder.address_of(name)) != digest:
            store.folder.publish(file, name)
    store.write_index(stem, index, digest)
    return shard_entry(stem, len(keys), tar.size, digest, shard.digest)
