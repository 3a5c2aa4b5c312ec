"""Which shard of an add-on dataset belongs to which shard of a dataset. The loader and a run share these rules."""

from collections import Counter
from collections.abc import Sequence

from wdsproc.errors import UsageError
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.info import rival_field
from wdsproc.format.storage.addresses import public


def check_add_ons(base: Dataset, add_ons: Sequence[Dataset]) -> None:
    """After this, the shards can be paired by stem, and each of an add-on's says what it was made from."""
    if field := rival_field([dataset.info for dataset in (base, *add_ons)]):
        raise UsageError(f"two of the joined datasets have different fields called {field}. Rename a step")
    for dataset in add_ons:
        name = name_of(dataset)
        if not all((dataset.listing(shard) or {}).get("source_xxh3_128") for shard in dataset.shards):
            raise UsageError(
                f"the add-on {name} was not written by `wdsproc run` or `wdsproc dedup`, "
                "so nothing says what it belongs to"
            )
        for shards in (dataset.shards, base.shards):
            if repeated := [stem for stem, times in Counter(shard.stem for shard in shards).items() if times > 1]:
                raise UsageError(f"join pairs shards by stem, and more than one is called {repeated[0]}")
        if {shard.stem for shard in base.shards}.isdisjoint(shard.stem for shard in dataset.shards):
            raise UsageError(f"the add-on {name} was made from other data: none of its shards' names is the dataset's")


def name_of(add_on: Dataset) -> str:
    return ", ".join(map(public, add_on.infos)) or "from a pipe"


def other_origin(add_on_shard: object, shard: object) -> str:
    """An add-on is made from the shard itself, or from the same input as the shard."""
    return f"the add-on {add_on_shard} was made from other data than {shard}. Make the add-on again from this dataset"
