"""Seeded properties of the order, over shard sizes, ranks and resume points."""

import random
import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from wdsproc.loader.epochs.order import RankShares, share_size
from wdsproc.loader.epochs.plain import EpochOrder


def share(order, rank, deal, earlier=()):
    return [tuple(row) for block in order.addresses(rank, deal, earlier) for row in block.tolist()]


def random_order(rng):
    counts = np.array([rng.choice([0, 1, 2, 3, 7, 20]) for _ in range(rng.randrange(1, 12))])
    order = EpochOrder(counts, rng.randrange(99), rng.randrange(9), rng.random() < 0.8, rng.choice([1, 2, 16]))
    return order, {(shard, position) for shard, count in enumerate(counts) for position in range(count)}


def check_deal(shares, samples, remainder):
    seen, lengths = Counter(address for one in shares for address in one), set(map(len, shares))
    spare = len(samples) % len(shares)
    assert seen.keys() <= samples
    assert len(samples) - len(seen) == (spare if remainder == "drop" else 0)
    assert seen.total() - len(seen) == (-spare % len(shares) if remainder == "pad" else 0)
    assert max(lengths) - min(lengths) == (remainder == "exact" and spare > 0)


@pytest.mark.parametrize("remainder", ["pad", "drop", "exact"])
def test_each_sample_comes_once_and_any_point_resumes(remainder):
    rng = random.Random(remainder)
    for _ in range(120):
        (order, samples), world = random_order(rng), rng.randrange(1, 9)
        shares = [share(order, rank, RankShares(world, remainder, 0)) for rank in range(world)]
        check_deal(shares, samples, remainder)
        assert list(map(len, shares)) == [share_size(len(samples), rank, world, remainder) for rank in range(world)]
        rank = rng.randrange(world)
        for taken in range(len(shares[rank]) + 2):
            assert share(order, rank, RankShares(world, remainder, taken)) == shares[rank][taken:]


def test_the_rest_of_an_epoch_can_be_dealt_again_and_again():
    rng = random.Random(0)
    for _ in range(300):
        (order, left), earlier = random_order(rng), []
        for _ in range(4):
            world, remainder = rng.randrange(1, 7), rng.choice(["pad", "drop", "exact"])
            shares = [share(order, rank, RankShares(world, remainder, 0), earlier) for rank in range(world)]
            check_deal(shares, left, remainder)
            earlier.append(RankShares(world, remainder, rng.randrange(len(shares[0]) // 2 + 2)))
            left = left - {address for one in shares for address in one[: earlier[-1].taken]}


def test_the_order_mixes_and_stays_local():
    counts = np.full(64, 50)
    orders = [share(EpochOrder(counts, *at, True, 8), 1, RankShares(4, "pad", 0)) for at in ((0, 0), (0, 1), (1, 0))]
    assert len({tuple(order) for order in orders}) == 3 and {s for s, _ in orders[0]} != {s for s, _ in orders[1]}
    for order in orders:
        assert len({shard for shard, _ in order}) == 16
        assert len({shard for shard, _ in order[:400]}) == 8 and len({shard for shard, _ in order[:16]}) > 3
        within = [position for shard, position in order if shard == order[0][0]]
        assert 15 < sum(before < after for before, after in pairwise(within)) < 35


def test_without_shuffling_the_order_is_the_stored_one():
    order = EpochOrder(np.array([2, 0, 3]), 0, 5, False, 2)
    assert share(order, 0, RankShares(1, "pad", 0)) == [(0, 0), (0, 1), (2, 0), (2, 1), (2, 2)]


def test_a_billion_samples_are_ordered_in_little_memory():
    tracemalloc.start()
    order = EpochOrder(np.full(100_000, 10_000), 0, 0, True, 16)
    block = next(order.addresses(3, RankShares(4, "pad", 50_000_000), [RankShares(8, "pad", 60_000_001)]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and len(np.unique(block, axis=0)) == len(block) > 0
