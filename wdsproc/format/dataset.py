"""Shards together with what their folders' `dataset_info.json` say about them."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from wdsproc.errors import UsageError, name_some
from wdsproc.format.info import Info, is_ours, read_info, require_finished, rival_field
from wdsproc.format.locations import Addresses, ShardLocation, as_list, find_shards
from wdsproc.terminal import warn


@dataclass
class Dataset:
    shards: list[ShardLocation]
    infos: dict[str, Info]  # By folder.
    missing: list[str]  # Shards that a folder's file lists and the folder lacks.

    @cached_property
    def info(self) -> Info:
        """What all the folders agree on."""
        first, *others = list(self.infos.values()) or [{}]
        common = {
            key: value
            for key, value in first.items()
            if all(key in other and (other[key] == value or key == "n_sequences") for other in others)
        }
        if is_ours(common):  # Splits of one recipe share their steps, though not those steps' counts.
            common["steps"] = {
                name: step
                for name, step in first.get("steps", {}).items()
                if all(other["steps"].get(name, {}).get("key") == step["key"] for other in others)
            }
        return common

    def listing(self, shard: ShardLocation) -> dict[str, Any] | None:
        """The shard's entry in `shardlist`, if wdsproc wrote it."""
        return self._listings.get(shard.address)

    @cached_property
    def _listings(self) -> dict[str, dict[str, Any]]:
        return {address: entry for folder, info in self.infos.items() for address, entry in _listed(folder, info)}


def open_dataset(addresses: Addresses, base: Path = Path()) -> Dataset:
    """A dataset that is finished and has all its shards."""
    dataset = find_dataset(addresses, base)
    for folder, info in dataset.infos.items():
        require_finished(info, folder)
    if dataset.missing:
        raise UsageError(
            f"dataset_info.json lists shards that are missing: {name_some(dataset.missing)}. "
            "Restore them, or name the remaining ones with a glob"
        )
    if field := rival_field(dataset.infos.values()):
        warn(f"warning: these folders made {field} with different models or options: {name_some(dataset.infos)}")
    return dataset


def find_dataset(addresses: Addresses, base: Path = Path()) -> Dataset:
    """A dataset in whatever state it is."""
    dataset = Dataset([], {}, [])
    for address in as_list(addresses):
        folder = os.path.realpath(base / os.path.expanduser(address))
        info = read_info(Path(folder)) if os.path.isdir(folder) else {}
        shards = find_shards(address, base, may_be_empty=is_ours(info))
        if info:
            dataset.infos[folder] = info
            found = {shard.address for shard in shards}
            dataset.missing += (listed for listed, _ in _listed(folder, info) if listed not in found)
        for folder in dict.fromkeys(shard.folder for shard in shards if not shard.is_pipe):
            if folder not in dataset.infos:
                dataset.infos[folder] = read_info(Path(folder))
        dataset.shards += shards
    return dataset


def _listed(folder: str, info: Info) -> list[tuple[str, dict[str, Any]]]:
    return [(os.path.join(folder, entry["url"]), entry) for entry in info.get("shardlist", [])] if is_ours(info) else []
