"""The samples that `wdsproc dedup` removed, each beside the sample that it repeats."""

import heapq
import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.add_ons import compared_by_dedup, name_of
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.duplicates import Duplicate
from wdsproc.format.dataset.info import require_finished
from wdsproc.format.dataset.shard import digest_of_shard
from wdsproc.viewer.left_out import how_it_matched, removed_samples
from wdsproc.viewer.report.sampling import Located, OpenedShards

MOST_PAIRS = 120
_CANDIDATES = 20_000  # The pairs are chosen from a random sample of this size, which bounds the memory.

SampleId = tuple[str, str]  # A shard's stem and a key.


@dataclass
class Duplicates:
    compared: Collection[str]  # The stems of the shards that `dedup` read.
    n_removed: int = 0
    pairs: list[dict[str, Any]] = field(default_factory=list)
    of_drawn: dict[SampleId, Duplicate] = field(default_factory=dict)  # The drawn samples that were removed.
    warnings: list[str] = field(default_factory=list)


class DuplicateFinder:
    """An output of `dedup` holds only keys. The samples come from the shards that it read, where those are given."""

    def __init__(self, output: Dataset, samples: OpenedShards | None, against: Dataset | None) -> None:
        for folder, info in output.infos.items():
            require_finished(info, folder)
        self._output, self._digests = output, compared_by_dedup(output)
        if not self._digests:
            raise UsageError(f"{name_of(output)} is not an output of `wdsproc dedup`. Give --dedup that command's OUT")
        self._samples = samples
        # By the name that the list of duplicates has for it: a stem, or the address of a shard of `--against`.
        self._shards: dict[str, tuple[OpenedShards, ShardLocation]] = {}
        if samples:
            for shard in samples.dataset.shards:
                if shard.stem in self._shards:
                    raise UsageError(f"more than one shard is called {shard.stem}. Name only those that dedup read")
                self._shards[shard.stem] = samples, shard
            if self._digests.keys().isdisjoint(self._shards):
                raise UsageError(f"{name_of(output)} was made from other shards. Name those that dedup read")
        if against:
            opener = OpenedShards(against)
            self._shards |= {str(shard): (opener, shard) for shard in against.shards}

    def find(
        self, drawn: Collection[SampleId], key: str | None, seed: int, card_of: Callable[[Located], Any]
    ) -> Duplicates:
        """The pairs of the sample `key` come first, and then the weakest matches, which are likeliest to be wrong."""
        found, lots = Duplicates(self._digests.keys()), random.Random(seed)

        def is_unrelated(duplicate: Duplicate) -> bool:
            return key not in (duplicate["key"], duplicate["repeats_key"])

        def counted() -> Iterable[Duplicate]:
            for duplicate in removed_samples(self._output):
                if self._samples is None or duplicate["shard"] in self._shards:
                    found.n_removed += 1
                    if (duplicate["shard"], duplicate["key"]) in drawn:
                        found.of_drawn[duplicate["shard"], duplicate["key"]] = duplicate
                    yield duplicate

        candidates = heapq.nsmallest(_CANDIDATES, counted(), key=lambda it: (is_unrelated(it), lots.random()))
        chosen = self._from_few_shards(candidates)
        chosen.sort(key=lambda it: (is_unrelated(it), it["cosine"] or 1.0, it["shard"], it["key"]))
        for duplicate in chosen:
            removed = self._side(duplicate["shard"], duplicate["key"], card_of)
            original = self._side(duplicate["repeats_shard"], duplicate["repeats_key"], card_of)
            found.pairs.append({"removed": removed, "original": original, "match": how_it_matched(duplicate)})
        found.warnings = self._warnings({it[side] for it in chosen for side in ("shard", "repeats_shard")})
        return found

    def _from_few_shards(self, candidates: Iterable[Duplicate]) -> list[Duplicate]:
        """A pair is passed over if it would take too many shards to be opened."""
        most_shards = 2 * self._samples.most_shards if self._samples else 0
        chosen, needed = [], set[str]()
        for duplicate in candidates:
            with_this_pair = needed | ({duplicate["shard"], duplicate["repeats_shard"]} & self._shards.keys())
            if len(with_this_pair) <= most_shards:
                needed = with_this_pair
                chosen.append(duplicate)
            if len(chosen) == MOST_PAIRS:
                break
        return chosen

    def _side(self, shard_name: str, key: str, card_of: Callable[[Located], Any]) -> dict[str, Any]:
        """Its `card` is None if the sample is not at hand."""
        card = None
        if shard_name in self._shards:
            opener, shard = self._shards[shard_name]
            if sample := opener.find(shard, key):
                card = card_of(Located(sample, shard))
        return {"shard": shard_name, "key": key, "card": card}

    def _warnings(self, shown: set[str]) -> list[str]:
        """Many datasets number their shards and keys alike, so the wrong one would give plausible, wrong pairs."""
        if self._samples is None:
            return []
        warnings = []
        stems = sorted(shown & self._digests.keys() & self._shards.keys())
        if others := [stem for stem in stems if not self._is_as_compared(*self._shards[stem])]:
            warnings.append(
                f"dedup did not read these very shards: {name_some(others)}. The duplicates are looked up by the "
                "shard's name and the key, so they are right only if the shards hold the same samples."
            )
        if unread := [shard.stem for shard in self._samples.dataset.shards if shard.stem not in self._digests]:
            warnings.append(f"dedup ran without the shards {name_some(unread)}. Run it again to compare those too.")
        return warnings

    def _is_as_compared(self, opener: OpenedShards, shard: ShardLocation) -> bool:
        """Whether `dedup` read this shard, or the input from which a run made it. A pipe cannot be checked."""
        if listing := opener.dataset.listing(shard):
            return self._digests[shard.stem] in (listing["xxh3_128"], listing["source_xxh3_128"])
        return shard.is_pipe or digest_of_shard(shard) == self._digests[shard.stem]
