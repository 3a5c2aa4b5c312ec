"""Find keys that are in more than one shard, with 8 bytes of memory for each sample."""

from collections.abc import Mapping

import numpy as np

from wdsproc.errors import name_some
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.reading import open_indexed
from wdsproc.format.samples.key_hashes import repeated_hashes
from wdsproc.terminal import count


def describe_repeated_keys(dataset: Dataset, hashes: Mapping[ShardLocation, np.ndarray]) -> str:
    """Say how many keys are in several shards, or return "" if none is.

    `hashes` holds the hashes of each shard's keys. One shard's keys are read again, to give an example.
    """
    repeated = repeated_hashes(np.concatenate([np.empty(0, np.uint64), *hashes.values()]))
    if not len(repeated):
        return ""
    holders = [shard for shard, own in hashes.items() if repeated[0] in own]
    position = int(np.argmax(hashes[holders[0]] == repeated[0]))
    key = open_indexed(dataset, holders[0])[1].keys[position]
    return (
        f"{count(len(repeated), 'key')} {'is' if len(repeated) == 1 else 'are'} in more than one shard, "
        f"such as '{key}' in {name_some(map(str, holders), 3)}. Each occurrence is a sample of its own."
    )
