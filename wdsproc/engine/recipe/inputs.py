"""What a split reads: its shards, and those of the add-ons that `join` names."""

from dataclasses import dataclass, field, replace

from wdsproc.engine.recipe.recipe import Recipe, Split
from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.add_ons import check_add_ons, compared_by_dedup, name_of, other_origin
from wdsproc.format.dataset.dataset import Dataset, open_dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.info import Info
from wdsproc.format.samples.sample import numeric_order
from wdsproc.format.storage.addresses import public
from wdsproc.terminal import count, warn


@dataclass(frozen=True, slots=True)
class AddOnShard:
    """What one add-on has for one input shard."""

    location: ShardLocation | None  # None if it has no such shard, and so none of the samples.
    digest: str = ""
    input_digest: str = ""  # That of the input shard which it fits, if that is known.


@dataclass
class Input(Dataset):
    add_ons: dict[str, tuple[AddOnShard, ...]] = field(default_factory=dict)  # By stem. It is empty without `join`.
    add_on_infos: list[Info] = field(default_factory=list)

    def add_ons_of(self, shard: ShardLocation) -> tuple[AddOnShard, ...]:
        return self.add_ons.get(shard.stem, ())


def open_input(split: Split, recipe: Recipe) -> Input:
    """The input shards, sorted by stem."""
    dataset = open_dataset(split.inputs, recipe.folder)
    dataset.shards.sort(key=lambda shard: numeric_order(shard.stem))
    if public(split.output) in map(public, dataset.infos):
        raise UsageError(f"the output folder {split.output} is the input folder. Name another")
    by_stem: dict[str, ShardLocation] = {}
    for shard in dataset.shards:
        # Lower case, because some file systems would take two such names for one.
        if (other := by_stem.setdefault(shard.stem.lower(), shard)) is not shard:
            raise UsageError(
                f"{other} and {shard} would both become {shard.stem}.tar. "
                "Rename one, or give each folder its own output with `splits`"
            )
    try:
        add_ons = [open_dataset(address, recipe.folder) for address in split.add_ons]
    except UsageError as error:
        raise UsageError(f"join: {error}") from None
    if any(public(split.output) in map(public, add_on.infos) for add_on in add_ons):
        raise UsageError(f"the output folder {split.output} is an add-on that `join` names. Name another")
    check_add_ons(dataset, add_ons)
    offers = [_offers(dataset, add_on) for add_on in add_ons]
    paired = {
        shard.stem: _paired(dataset, shard, [it[shard.stem] for it in offers]) for shard in dataset.shards if offers
    }
    add_on_infos = [info for add_on in add_ons for info in add_on.infos.values()]
    return Input(dataset.shards, dataset.infos, dataset.missing, paired, add_on_infos)


def _offers(dataset: Dataset, add_on: Dataset) -> dict[str, AddOnShard]:
    """What one add-on has for each stem. `input_digest` is what the add-on says that it was made from."""
    offers = {stem: AddOnShard(None, "", digest) for stem, digest in compared_by_dedup(add_on).items()}
    for shard in add_on.shards:
        listing = add_on.listing(shard)
        assert listing is not None
        offers[shard.stem] = AddOnShard(shard, listing["xxh3_128"], listing["source_xxh3_128"])
    if lacking := [shard.stem for shard in dataset.shards if shard.stem not in offers]:
        warn(
            f"warning: the add-on {name_of(add_on)} lacks {count(len(lacking), 'shard')}, whose samples are all "
            f"filtered: {name_some(lacking)}. If it is older than they are, make it again"
        )
    return offers | dict.fromkeys(lacking, AddOnShard(None))


def _paired(dataset: Dataset, shard: ShardLocation, offers: list[AddOnShard]) -> tuple[AddOnShard, ...]:
    """Check that each add-on shard was made from this shard, from the same input as it, or from another add-on.

    If no `dataset_info.json` lists this shard, its digest is not known yet, and the worker does the check.
    """
    made_from = {offer.digest: offer.input_digest for offer in offers if offer.location}
    listing, paired = dataset.listing(shard), []
    for offer in offers:
        origin = made_from.get(offer.input_digest, offer.input_digest)
        if origin and listing:
            if {offer.input_digest, origin}.isdisjoint([listing["xxh3_128"], listing["source_xxh3_128"]]):
                raise UsageError(other_origin(offer.location or "in `join`", shard))
            origin = listing["xxh3_128"]
        paired.append(replace(offer, input_digest=origin))
    return tuple(paired)
