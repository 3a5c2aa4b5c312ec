"""Epochs of chosen, blended and grouped samples, over random shard sizes, world sizes, workers and stops."""

from collections import Counter

import numpy as np
import pytest
from untidy import flat, keys_of, loaders, one_pass, write_untidy

from helpers import encoded, npy, picture, write_tar
from media import with_orientation
from wdsproc import Blend, ShardDataset, UsageError, make_loader

GROUPINGS = [
    {},
    {"same_shape": "z"},
    {"similar_length": "codes"},
    {"same_shape": "z", "similar_length": "codes", "max_batch_length": 64},
]


@pytest.fixture(scope="module", params=[0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def cases(request, tmp_path_factory):
    """Datasets of each kind, with each key's facts."""
    random, folder = np.random.default_rng(request.param), tmp_path_factory.mktemp("untidy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WDSPROC_CACHE", str(folder / "cache"))
        first, facts = write_untidy(folder / "a", random, prefix="a")
        second, more_facts = write_untidy(folder / "b", random, prefix="b")
        chosen = first.where("json.about.tag != 'dog'")
        datasets = [chosen, Blend([chosen, second]), Blend([first.split(0.8, 0.2)[0], second], [1, 3], epoch_size=53)]
    return request.param, datasets, facts | more_facts


def random_settings(random):
    settings = {"batch_size": int(random.integers(1, 7)), "seed": int(random.integers(99))}
    return settings | {"mix": int(random.choice([1, 2, 16])), "shuffle": bool(random.random() < 0.8)}


def samples_of_epoch(dataset, settings, epoch):
    """A blend may have other samples in each epoch. Its shares and laps have tests of their own."""
    (loader,) = loaders(dataset, 1, **settings)
    loader.set_epoch(epoch)
    samples = Counter(flat([loader]))
    assert samples.total() == len(dataset)
    assert isinstance(dataset, Blend) or samples == Counter(keys_of(dataset))
    return samples


def check_batches(by_rank, facts, settings):
    for step in zip(*by_rank, strict=False):
        if "same_shape" in settings:  # On all ranks, so that they have like costs.
            assert len({facts[key]["shape"] for batch in step for key in batch}) == 1
        for batch in step:
            assert 1 <= len(batch) <= settings["batch_size"]
            assert len(batch) * max(facts[key]["length"] for key in batch) <= settings.get("max_batch_length", 999)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_each_sample_comes_once_and_ranks_are_even(cases, grouping):
    seed, datasets, facts = cases
    random, n_groups = np.random.default_rng([seed, len(grouping)]), 3 if "same_shape" in grouping else 1
    for dataset in datasets:
        for remainder, drop_last in (("pad", False), ("drop", False), ("exact", False), ("pad", True)):
            settings, world_size, epoch = random_settings(random), int(random.integers(1, 5)), int(random.integers(3))
            expected = samples_of_epoch(dataset, settings, epoch)
            ranks = loaders(dataset, world_size, remainder=remainder, drop_last=drop_last, **settings, **grouping)
            for loader in ranks:
                loader.set_epoch(epoch)
            by_rank = one_pass(ranks)
            seen = Counter(flat(by_rank))
            n_repeated, n_missing = (seen - expected).total(), (expected - seen).total()
            assert seen.keys() <= expected.keys()
            if remainder == "exact":
                assert seen == expected and np.ptp(list(map(len, by_rank))) <= 1
                for batches in by_rank:
                    check_batches([batches], facts, settings | grouping)
                continue
            check_batches(by_rank, facts, settings | grouping)
            assert len(set(map(len, by_rank))) == 1 and len(by_rank[0]) == len(ranks[0])
            if drop_last:
                assert "max_batch_length" in grouping or {len(it) for it in by_rank[0]} <= {settings["batch_size"]}
            elif remainder == "pad":
                assert n_missing == 0 and n_repeated <= n_groups * (world_size - 1)
            else:
                assert n_repeated == 0 and n_missing <= n_groups * (world_size - 1)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_a_run_resumes_exactly_and_under_other_world_sizes(cases, grouping):
    seed, datasets, facts = cases
    random = np.random.default_rng([seed, len(grouping), 1])
    for dataset in datasets:
        settings, world_size = random_settings(random), int(random.integers(1, 4))
        ranks = loaders(dataset, world_size, **settings, **grouping)
        _, second, third = (one_pass(ranks) for _ in range(3))
        n_steps = int(random.integers(len(second[0])))
        for loader in ranks:
            loader.set_epoch(1)
        before = one_pass(ranks, n_steps)
        resumed = loaders(dataset, world_size, ranks[-1].state_dict(), **settings | {"seed": 99}, **grouping)
        assert [it + rest for it, rest in zip(before, one_pass(resumed), strict=True)] == second
        assert one_pass(resumed) == third

        seen, state = Counter(), None
        for n_steps in (int(random.integers(1, 3)), int(random.integers(3)), None):
            changed = settings | grouping | {"batch_size": int(random.integers(1, 4))}
            ranks = loaders(dataset, int(random.integers(1, 4)), state, remainder="exact", **changed)
            if n_steps and min(loader.batch_sampler.n_left() for loader in ranks) <= n_steps:
                continue
            seen.update(flat(by_rank := one_pass(ranks, n_steps)))
            check_batches(by_rank[:1], facts, changed)
            state = ranks[0].state_dict()
        assert seen == samples_of_epoch(dataset, settings, 0)


def test_workers_change_nothing(cases):
    seed, datasets, _ = cases
    options = {"batch_size": 3, **GROUPINGS[seed + 1]}
    expected = one_pass(loaders(datasets[seed], 1, **options))
    stopped = loaders(datasets[seed], 1, num_workers=2, **options)
    (before,) = one_pass(stopped, 2)
    (after,) = one_pass(loaders(datasets[seed], 1, stopped[0].state_dict(), num_workers=1, **options))
    assert [before + after] == expected


def test_a_state_from_other_choices_is_refused(tmp_path):
    dataset, _ = write_untidy(tmp_path, np.random.default_rng(0), [30, 30])
    parts = dataset.split(0.5, 0.5)
    datasets = [dataset, dataset.where("json.score > 5"), dataset.where("json.score > 2"), *parts]
    datasets += [Blend(parts, [7, 3]), Blend(parts, [6, 4]), Blend(parts, [7, 3], epoch_size=30)]
    made = [make_loader(it, 4, 0) for it in datasets] + [make_loader(dataset, 4, 0, **it) for it in GROUPINGS[1:]]
    for loader, other in zip(made, made[1:] + made[:1], strict=True):
        with pytest.raises(UsageError, match="conditions, splits, a blend's weights and the grouping"):
            loader.load_state_dict(other.state_dict())
    make_loader(dataset.where("5 < json.score"), 4, 0).load_state_dict(made[1].state_dict())


def test_lengths_are_alike_on_all_ranks_and_groups_are_shuffled_together(tmp_path):
    lengths = np.random.default_rng(0).integers(5, 401, 3000)
    members = {f"{n}.codes.npy": npy(np.ones((length, 1), np.int8)) for n, length in enumerate(lengths)}
    dataset = ShardDataset(write_tar(tmp_path / "s.tar", members), {"codes": "codes.npy"})
    options = {"num_workers": 0, "similar_length": "codes", "max_batch_length": 4000, "world_size": 2}
    by_rank = [[batch["codes"] for batch in make_loader(dataset, rank=rank, **options)] for rank in range(2)]
    sizes = np.array([[batch.numel() for batch in batches] for batches in by_rank])
    assert sizes.max() <= 4000 and lengths.sum() / sizes.sum() > 0.9
    assert np.median(sizes.min(axis=0) / sizes.max(axis=0)) > 0.95
    assert max(map(len, by_rank[0])) > 16  # The default batch size is no limit.
    longest = [batch.shape[1] for batch in by_rank[0]]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.3


def test_pictures_are_grouped_as_they_are_shown_or_by_sql(tmp_path):
    wide, tall = picture(0, 24, 32), picture(0, 32, 24)
    files = [encoded(wide), with_orientation(wide, 6), encoded(tall), with_orientation(tall, 6)]
    members = {f"{n}.{field}": data for n in range(4) for field, data in (("jpg", files[n]), ("cls", b"%d" % (n // 2)))}
    dataset = ShardDataset(write_tar(tmp_path / "s.tar", members), {"image": "jpg"})
    for name, expected in (("image", [["0", "3"], ["1", "2"]]), ("cls", [["0", "1"], ["2", "3"]])):
        assert sorted(sorted(batch["__key__"]) for batch in make_loader(dataset, 4, 0, same_shape=name)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"same_shape": "zz"}, r"none of the fields \(z, codes\)"),
        ({"similar_length": "json.score"}, "has no length"),
        ({"max_batch_length": 100}, "needs similar_length"),
        ({"similar_length": "codes", "max_batch_length": 20}, r"the sample k\d+ of .* more than max_batch_length"),
    ],
)
def test_a_grouping_that_cannot_work_names_the_cause(tmp_path, options, message):
    dataset, _ = write_untidy(tmp_path, np.random.default_rng(0), [30])
    with pytest.raises(UsageError, match=message):
        make_loader(dataset, **options)
