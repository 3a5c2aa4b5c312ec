"""The batches for Accelerate, with more ranks than the real runs have: padding must follow a step's real samples."""

from itertools import product

import pytest

from helpers import write_numbered
from wdsproc import ShardDataset
from wdsproc.loader.epochs.plain import EpochOrder
from wdsproc.loader.epochs.sampler import Batches, EpochSampler
from wdsproc.loader.frameworks.gathering import InTurn, PaddedLast

WORLD_AND_BATCH_SIZES = list(product([1, 2, 3, 4, 5, 8], [1, 2, 3, 5]))


@pytest.fixture(params=[[2], [10, 3, 7, 5], [6, 6]])
def dataset(tmp_path, request):
    return ShardDataset(write_numbered(tmp_path, request.param))


def sampler(dataset, shuffle, place, remainder="pad"):
    return EpochSampler(dataset, EpochOrder(dataset.counts, 0, 0, shuffle, 2), remainder, place)


def numbers(batches):
    found = [batches.sampler.dataset.numbers(request.addresses) for request in batches]
    assert len(found) == len(batches) == batches.n_left()
    return found


def gathered(ranks):
    """What Accelerate would gather, step by step. It needs the batches of a step to be of one size."""
    steps = list(zip(*map(numbers, ranks), strict=True))
    assert all(len(set(map(len, step))) == 1 for step in steps)
    return [[number for batch in step for number in batch] for step in steps]


def test_padding_comes_last_and_each_step_keeps_its_samples(dataset):
    for world, size in WORLD_AND_BATCH_SIZES:
        ours, bare = (
            gathered(kind(sampler(dataset, True, (rank, world)), size, False) for rank in range(world))
            for kind in (PaddedLast, Batches)
        )
        assert ours[:-1] == bare[:-1] and sorted(ours[-1]) == sorted(bare[-1])
        assert sorted([number for step in ours for number in step][: len(dataset)]) == list(range(len(dataset)))


@pytest.mark.parametrize("fill", [False, True])
def test_ranks_that_take_turns_keep_the_datasets_order(dataset, fill):
    for world, size in WORLD_AND_BATCH_SIZES:
        ranks = (InTurn(sampler(dataset, False, (0, 1)), size, False, (rank, world), fill) for rank in range(world))
        seen = [number for step in gathered(ranks) for number in step]
        assert seen[: len(dataset)] == list(range(len(dataset)))
        assert len(seen) - len(dataset) == -len(dataset) % (world * size if fill and world > 1 else world)


def test_ranks_that_take_turns_follow_remainder_and_drop_last(dataset):
    for (world, size), drop_last, remainder in product(WORLD_AND_BATCH_SIZES, [False, True], ["drop", "exact"]):
        ranks = [InTurn(sampler(dataset, False, (0, 1), remainder), size, drop_last, (n, world)) for n in range(world)]
        seen = sorted(number for rank in ranks for batch in numbers(rank) for number in batch)
        unit = world * size if drop_last else world if remainder == "drop" else 1
        assert seen == list(range(len(dataset) // unit * unit))
