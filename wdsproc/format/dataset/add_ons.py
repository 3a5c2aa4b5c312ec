"""Which shard of an add-on dataset belongs to which shard of a dataset. The loader and a run share these rules."""

from collections import Counter
from collections.abc import Sequence

from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.info import DEDUP_KEY, declared, is_ours, rival_fields
from wdsproc.format.storage.addresses import public
from wdsproc.terminal import warn


def check_add_ons(base: Dataset, add_ons: Sequence[Dataset]) -> None:
    """Refuse add-ons whose shards cannot be paired with the dataset's by stem, or do not record their source."""
    if fields := rival_fields(declared(dataset.info, "steps") for dataset in (base, *add_ons)):
        raise UsageError(f"two of the joined datasets have different fields called {fields[0]}. Rename a step")
    for dataset in add_ons:
        name = name_of(dataset)
        if not all((dataset.listing(shard) or {}).get("source_xxh3_128") for shard in dataset.shards):
            raise UsageError(
                f"the add-on {name} was not written by `wdsproc run` or `wdsproc dedup`, "
                "so nothing says what it belongs to. Make it with one of those, from this dataset"
            )
        if (cut_by := _steps_that_cut(dataset)) and cut_by != _steps_that_cut(base):
            raise UsageError(
                f"the add-on {name} cut its samples into clips, and the dataset does not have the same clips. "
                "Make the add-on from the dataset itself, without the step `clips`"
            )
        for shards in (dataset.shards, base.shards):
            if repeated := [stem for stem, times in Counter(shard.stem for shard in shards).items() if times > 1]:
                raise UsageError(
                    f"join pairs shards by stem, and more than one is called {repeated[0]}. Read one folder at a time"
                )
        stems = {shard.stem for shard in dataset.shards} | compared_by_dedup(dataset).keys()
        if stems.isdisjoint(shard.stem for shard in base.shards):
            raise UsageError(
                f"the add-on {name} was made from other data: none of its shards' names is the dataset's. "
                "Make it again from this dataset"
            )
    _check_compared(base, add_ons)


def _steps_that_cut(dataset: Dataset) -> set[str]:
    """Return the fingerprints of the steps that made clips.

    Keys would not do: clips of any length have the same keys.
    """
    infos = (info for info in dataset.infos.values() if is_ours(info) and "n_clips" in info)
    return {step["key"] for info in infos for step in info["steps"].values() if "clips" in step["counts"]}


def compared_by_dedup(add_on: Dataset) -> dict[str, str]:
    """Return the digest of each shard that `dedup` read, by stem. That includes shards of which it kept nothing."""
    inputs = (declared(info, DEDUP_KEY).get("inputs", {}) for info in add_on.infos.values())
    return {stem: digest for of_folder in inputs for stem, digest in of_folder.items()}


def _check_compared(base: Dataset, add_ons: Sequence[Dataset]) -> None:
    """Refuse shards that `dedup` never read, because the join would drop all their samples as duplicates."""
    stems = {shard.stem for shard in base.shards}
    for add_on in add_ons:
        if not compared_by_dedup(add_on):  # `dedup` may have read this add-on, and so only the shards that it has.
            stems &= {shard.stem for shard in add_on.shards}
    for add_on in add_ons:
        if (compared := compared_by_dedup(add_on)) and (new := sorted(stems - compared.keys())):
            raise UsageError(
                f"the add-on {name_of(add_on)} was made without the shards {name_some(new)}. Run `wdsproc dedup` again"
            )
        if absent := sorted(compared.keys() - {shard.stem for shard in base.shards}):
            warn(
                f"warning: the add-on {name_of(add_on)} was made with shards that are not read here: "
                f"{name_some(absent)}. What repeats their samples stays left out, until `wdsproc dedup` runs again"
            )


def name_of(add_on: Dataset) -> str:
    return ", ".join(map(public, add_on.infos)) or "from a pipe"


def other_origin(add_on_shard: object, shard: object) -> str:
    """Return the message for an add-on shard that does not belong to its shard.

    An add-on must be made from the shard itself, from the same input as the shard, or from another of its add-ons.
    """
    return f"the add-on {add_on_shard} was made from other data than {shard}. Make the add-on again from this dataset"
