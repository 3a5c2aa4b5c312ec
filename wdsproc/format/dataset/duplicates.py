"""What is particular to an output of `wdsproc dedup`: its one field, and the list of samples that it removed."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import TypedDict

import xxhash

from wdsproc.format.dataset.info import DEDUP_KEY, Info, declared
from wdsproc.format.dataset.output_folder import HIDDEN, OutputFolder
from wdsproc.terminal import warn

MARKER = "dedup.kept"  # A tar can list a sample only through a member, so each survivor gets this empty one.
_NAME = f"{HIDDEN}/duplicates.jsonl"


class Duplicate(TypedDict):
    shard: str  # A stem.
    key: str
    repeats_shard: str  # A stem, or the address of a shard of `--against`.
    repeats_key: str
    cosine: float | None  # It is None where bytes were compared.


def write_duplicates(store: OutputFolder, duplicates: Iterable[Duplicate]) -> str:
    """Write the list of removed samples, and return its checksum, which belongs in `dataset_info.json`."""
    digest = xxhash.xxh3_128()
    with store.folder.new_file() as file:
        for duplicate in duplicates:
            line = json.dumps(duplicate).encode() + b"\n"
            digest.update(line)
            file.write(line)
        store.folder.publish(file, _NAME)
    return digest.hexdigest()


def read_duplicates(store: OutputFolder, info: Info) -> Iterator[Duplicate]:
    """Yield the samples that were removed. There are none unless the folder is a finished output of `dedup`."""
    checksum = declared(info, DEDUP_KEY).get("list_xxh3_128")
    if checksum is None or not info["n_filtered"]:
        return
    data = store.folder.read(_NAME) or b""
    if xxhash.xxh3_128_hexdigest(data) == checksum:
        yield from map(json.loads, io.BytesIO(data))
    else:
        warn(f"warning: the list of removed samples in {store.path} is missing or damaged. Run `wdsproc dedup` again")
