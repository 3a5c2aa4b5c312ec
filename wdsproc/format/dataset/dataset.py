"""Shards together with what their folders' `dataset_info.json` say about them."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.discovery import ShardLocation, expand_braces, find_shards, shard_filenames
from wdsproc.format.dataset.info import (
    Info,
    declared,
    is_ours,
    read_info,
    require_finished,
    rival_fields,
    step_of_field,
)
from wdsproc.format.storage.addresses import PIPE, Addresses, as_list, is_remote, join, public, resolved, split
from wdsproc.terminal import warn


@dataclass
class Dataset:
    shards: list[ShardLocation]
    infos: dict[str, Info]  # By folder.
    missing: list[str]  # Shards that a folder's file lists and the folder lacks.

    @cached_property
    def info(self) -> Info:
        """The entries of `dataset_info.json` on which all the folders agree."""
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
        return self._listings.get((shard.place, split(shard.address)[1]))

    def unlisted(self) -> list[str]:
        """Return the shards in a folder that wdsproc wrote which its `dataset_info.json` does not list."""
        ours = {folder for folder, info in self.infos.items() if is_ours(info)}
        inside = (shard for shard in self.shards if shard.folder in ours and not shard.is_pipe)
        return [str(shard) for shard in inside if self.listing(shard) is None]

    @cached_property
    def _listings(self) -> dict[tuple[str, str], dict[str, Any]]:
        places = ((public(folder), info) for folder, info in self.infos.items())
        return {(place, entry["url"]): entry for place, info in places for entry in _listed(info)}


def open_dataset(addresses: Addresses, base: Path = Path()) -> Dataset:
    """Find a dataset's shards, and refuse it if it is unfinished or lacks some."""
    dataset = find_dataset(addresses, base)
    for folder, info in dataset.infos.items():
        require_finished(info, folder)
    if dataset.missing:
        raise UsageError(
            f"dataset_info.json lists shards that are missing: {name_some(dataset.missing)}. "
            "Restore them, or name the remaining ones with a glob"
        )
    if strays := dataset.unlisted():
        warn(
            f"warning: reading shards that their folder's dataset_info.json does not list: {name_some(strays)}. "
            "If they are stray copies, move them out of the folder"
        )
    if fields := rival_fields(declared(info, "steps") for info in dataset.infos.values()):
        makers = filter(None, (step_of_field(info, fields[0]) for info in dataset.infos.values()))
        has_both_rules = len({"pictures" in step for step in makers}) > 1
        advice = "Their values may not be comparable. Run one recipe on all of them"
        if has_both_rules:
            advice = "Only some turned pictures upright. --force updates an older output"
        names, folders = name_some(fields, 20), name_some(dataset.infos)
        warn(f"warning: these folders made {names} with different models or options: {folders}. {advice}")
    return dataset


def find_dataset(addresses: Addresses, base: Path = Path()) -> Dataset:
    """Find a dataset's shards, even if it is unfinished or lacks some."""
    dataset = Dataset([], {}, [])
    # Each shard's URL may have a signature of its own, so a folder goes by the first URL seen for its public address.
    folders: dict[str, str] = {}
    for address in as_list(addresses):
        named = [] if address.startswith(PIPE) else _named_folders(address, base)
        infos = {folder: info for folder in named if (info := read_info(folder))}
        shards = find_shards(address, base, may_be_empty=len(named) == 1 and any(map(is_ours, infos.values())))
        found = {(shard.place, split(shard.address)[1]) for shard in shards} if infos else set()
        for folder, info in infos.items():
            place = public(folder)
            folders.setdefault(place, folder)
            dataset.infos[folders[place]] = info
            dataset.missing += (join(place, it["url"]) for it in _listed(info) if (place, it["url"]) not in found)
        for shard in shards:
            if not shard.is_pipe:
                folder = folders.setdefault(shard.place, shard.folder)
                if folder not in dataset.infos:
                    dataset.infos[folder] = read_info(folder)
                if folder != shard.folder:
                    shard = replace(shard, folder=folder)
            dataset.shards.append(shard)
    return dataset


def _named_folders(address: str, base: Path) -> list[str]:
    """Return the folders that an address names as a whole. Only in those does an absent shard count as missing."""
    if not is_remote(address) and os.path.isdir(whole := resolved(address, base)):
        return [whole]
    candidates = (it for it in expand_braces(address) if not shard_filenames([split(it)[1]]) and "*" not in public(it))
    return [it for it in (resolved(candidate, base) for candidate in candidates) if is_remote(it) or os.path.isdir(it)]


def _listed(info: Info) -> list[dict[str, Any]]:
    return list(info.get("shardlist", [])) if is_ours(info) else []
