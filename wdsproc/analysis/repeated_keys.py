"""Find keys that are in more than one shard, with 8 bytes of memory for each sample."""

from collections.abc import Iterable, Mapping

import numpy as np
import xxhash

from wdsproc.errors import name_some
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.reading import open_indexed
from wdsproc.terminal import count


def key_hashes(keys: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(key.encode(errors="surrogateescape")) for key in keys), np.uint64)


def describe_repeated_keys(dataset: Dataset, hashes: Mapping[ShardLocation, np.ndarray]) -> str:
    """A sentence with an example, for which one shard's keys are read again. Empty if no key is repeated."""
    everything = np.concatenate([np.empty(0, np.uint64), *hashes.values()])
    everything.sort()
    repeated = np.unique(everything[1:][everything[1:] == everything[:-1]])
    if not len(repeated):
        return ""
    holders = [shard for shard, own in hashes.items() if repeated[0] in own]
    position = int(np.argmax(hashes[holders[0]] == repeated[0]))
    key = open_indexed(dataset, holders[0])[1].keys[position]
    return (
        f"{count(len(repeated), 'key')} {'is' if len(repeated) == 1 else 'are'} in more than one shard, "
        f"such as '{key}' in {name_some(map(str, holders), 3)}. Each occurrence is a sample of its own."
    )
