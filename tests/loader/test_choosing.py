"""`where`, `split` and `Blend` as datasets. Expected samples come from plain Python."""

import math
import pickle
from collections import Counter

import numpy as np
import pytest
from untidy import flat, keys_of, loaders, one_pass, write_untidy

from helpers import write_numbered
from wdsproc import Blend, ShardDataset, UsageError

CONDITIONS = {
    "json.score > 5": lambda it: it["score"] is not None and it["score"] > 5,
    "NOT json.score > 5": lambda it: it["score"] is not None and it["score"] <= 5,
    "json.score IS NULL OR codes.length < 9": lambda it: it["score"] is None or it["length"] < 9,
    "json.about.tag IN ('cat', 'it''s') -- no dogs": lambda it: it["tag"] != "dog",
    "z.shape = [2, 3] AND __shard__ != 's1'": lambda it: it["shape"] == (2, 3) and it["shard"] != "s1",
    "z.shape[1] * z.shape[2] < 16 AND coalesce(json.score, 9) >= 2": lambda it: (
        it["shape"] != (4, 4) and (it["score"] is None or it["score"] >= 2)
    ),
}


@pytest.fixture
def untidy(tmp_path):
    return write_untidy(tmp_path / "data", np.random.default_rng(0), [40, 0, 1, 23, 60])


@pytest.mark.parametrize("seed", range(2))
def test_conditions_choose_what_plain_python_does(tmp_path, seed):
    dataset, facts = write_untidy(tmp_path, np.random.default_rng(seed))
    for condition, is_met in CONDITIONS.items():
        assert keys_of(dataset.where(condition)) == [key for key, it in facts.items() if is_met(it)], condition
    first, second = list(CONDITIONS)[2:4]
    both = [key for key, it in facts.items() if CONDITIONS[first](it) and CONDITIONS[second](it)]
    assert keys_of(dataset.where(first).where(second)) == both


def test_a_condition_can_ask_for_the_top_share_of_all_shards(untidy, monkeypatch):
    dataset, facts = untidy
    monkeypatch.setattr("wdsproc.loader.access.table._ROWS_AT_A_TIME", 30)
    scores = {key: it["score"] for key, it in facts.items() if it["score"] is not None}
    top = dataset.where("json.score > (SELECT quantile_cont(json.score, 0.7) FROM samples)")
    assert keys_of(top) == [key for key, score in scores.items() if score > np.quantile(list(scores.values()), 0.7)]
    assert keys_of(dataset.where("json.score > 5")) == [key for key, score in scores.items() if score > 5]


def test_a_part_is_indexed_like_its_dataset_and_can_be_pickled(untidy):
    dataset, facts = untidy
    part = pickle.loads(pickle.dumps(dataset.where("json.about.tag = 'cat'")))
    cats = [key for key, it in facts.items() if it["tag"] == "cat"]
    assert (len(part), part[-1]["__key__"], part[cats[3]]["__key__"]) == (len(cats), cats[-1], cats[3])
    with pytest.raises(KeyError):
        part[next(key for key in facts if key not in cats)]
    with pytest.raises(IndexError):
        part[len(cats)]


def test_a_split_is_whole_and_new_shards_move_no_sample(tmp_path):
    before = ShardDataset(write_numbered(tmp_path / "before", [300, 300]), ["txt"])
    after = ShardDataset(write_numbered(tmp_path / "after", [100, 450, 350]), ["txt"])
    parts = [set(keys_of(part)) for part in before.split(0.7, 0.2, 0.1)]
    assert sorted(key for part in parts for key in part) == keys_of(before)
    assert [len(part) / 600 for part in parts] == pytest.approx([0.7, 0.2, 0.1], abs=0.05)
    assert all(part < set(keys_of(grown)) for part, grown in zip(parts, after.split(0.7, 0.2, 0.1), strict=True))
    assert set(keys_of(before.split(0.7, 0.3, seed=1)[0])) != parts[0]
    halves = before.split(0.7, 0.3)[1].split(0.5, 0.5)
    assert [len(half) / 180 for half in halves] == pytest.approx([0.5, 0.5], abs=0.15)
    even = "CAST(__key__ AS INT) % 2 = 0"
    assert keys_of(before.where(even).split(0.7, 0.3)[1]) == keys_of(before.split(0.7, 0.3)[1].where(even))


def test_a_split_is_the_same_in_every_release(tmp_path):
    _, held_out = ShardDataset(write_numbered(tmp_path, [40]), ["txt"]).split(0.8, 0.2)
    assert list(map(int, keys_of(held_out))) == [0, 10, 11, 20, 27, 30, 31, 33, 35, 39]


@pytest.fixture
def sources(tmp_path):
    random = np.random.default_rng(0)
    large, _ = write_untidy(tmp_path / "a", random, [30, 5, 0, 45, 20], prefix="a")
    small, _ = write_untidy(tmp_path / "b", random, [4, 3], prefix="b")
    return large, small


@pytest.mark.parametrize(("world_size", "mix"), [(1, 16), (1, 2), (2, 1), (5, 2)])
def test_a_blends_shares_are_exact_and_even_and_sources_go_in_laps(sources, world_size, mix):
    ranks = loaders(Blend(sources, [0.7, 0.3], epoch_size=100), world_size, batch_size=1, mix=mix)
    seen = Counter(dict.fromkeys(keys_of(sources[0]) + keys_of(sources[1]), 0))
    for _ in range(4):
        by_rank = one_pass(ranks)
        assert Counter(key[0] for key in flat(by_rank)) == {"a": 70, "b": 30}
        for batches in by_rank:
            n_small = np.cumsum([key[0] == "b" for (key,) in batches])
            assert np.abs(n_small - 0.3 * np.arange(1, len(batches) + 1)).max() <= 1
        for step in zip(*by_rank, strict=True):
            seen.update(key for (key,) in step)
            for source in "ab":
                times = [n for key, n in seen.items() if key[0] == source]
                assert max(times) - min(times) <= 1


def test_blends_compose(sources):
    large, small = sources
    assert sorted(keys_of(Blend(sources))) == keys_of(large) + keys_of(small)
    held_out, rest = large.split(0.3, 0.7)
    nested = Blend([Blend([held_out, small], [1, 1]), rest], [2, 3], epoch_size=50)
    for keys in (keys_of(nested), flat(one_pass(loaders(nested, 1)))):
        found = [sum(key in set(keys_of(part)) for key in keys) for part in (held_out, small, rest)]
        assert found == [10, 10, 30]
    condition = "codes.length > 10"
    chosen = Blend(sources, [1, 1]).where(condition)
    assert keys_of(chosen) == keys_of(Blend([large.where(condition), small.where(condition)], [1, 1]))
    train, validation = Blend(sources, [1, 1]).split(0.5, 0.5)
    assert set(flat(one_pass(loaders(train, 1)))).isdisjoint(flat(one_pass(loaders(validation, 1))))


def test_each_repeat_of_a_sample_is_transformed_in_its_own_way(tmp_path):
    dataset = ShardDataset(write_numbered(tmp_path, [3]), ["txt"], transform=lambda it, rng: rng.random())
    (loader,) = loaders(Blend([dataset], epoch_size=12), 1, collate_fn=list)
    assert len(set(flat([loader]))) == 12


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda it: it.where("json.scor > 5"), r"no sample has json\.scor\. Did you mean json\.score\?"),
        (lambda it: it.where("tag = 'cat'"), r"Did you mean json\.about\.tag\?"),
        (lambda it: it.where("json.score >"), "syntax error"),
        (lambda it: it.where('json.about.tag = "cat"'), "Text goes in single quotes"),
        (lambda it: it.where("json.about > 1"), "has parts to name"),
        (lambda it: it.where("json.tags[0] = 'a' OR true"), "from 1"),
        (lambda it: it.where("json.score > 50"), "selects none of the 124 samples"),
        (lambda it: it.where("random() < 0.5"), "other samples on each rank"),
        (lambda it: it.where("true); SELECT (1"), "one SELECT statement"),
        (lambda it: it.where(lambda sample: True), "expected SQL as text"),
        (lambda it: it.split(99, 1), "fractions that add up to 1"),
        (lambda it: Blend([it, it], [1]), "2 datasets and 1 weights"),
        (lambda it: Blend([it, it], [1, math.nan]), "weights must be numbers"),
        (lambda it: Blend([it], epoch_size=0), "epoch_size"),
        (lambda it: Blend(it), "takes a list"),
    ],
)
def test_mistakes_get_a_short_error(untidy, action, message):
    with pytest.raises(UsageError, match=message) as error:
        action(untidy[0])
    assert len(str(error.value)) < 300 and "\n" not in str(error.value)
