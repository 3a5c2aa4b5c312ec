"""`make_loader`: batches, epochs, ranks and resuming, with real workers and a real two-process job."""

import gc
import json
import os
import pickle
import random
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import ROOT, encoded, npy, numbered, picture, pillow_rgb, write_numbered, write_tar
from wdsproc import SampleError, ShardDataset, UsageError, make_loader
from wdsproc.loader.batches.collate import Collate
from wdsproc.loader.batches.fields import Fields


def keys(batches):
    return [[int(key) for key in batch["__key__"]] for batch in batches]


def flat(batches):
    return [number for batch in keys(batches) for number in batch]


@pytest.fixture
def dataset(tmp_path):
    return ShardDataset(write_numbered(tmp_path / "data", [10, 3, 7]), {"x": "x.npy"})


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_tensors_and_lists_with_padding(tmp_path, workers):
    members = {}
    for n in (1, 2, 3):
        members |= {f"{n}.f_{t}.jpg": encoded(picture(t, 300, 300)) for t in range(n)}
        members |= {f"{n}.rows.npy": npy(np.full((n, 2), n, np.float16)), f"{n}.grid.npy": npy(np.ones((1, n), bool))}
        members |= {f"{n}.big.npy": npy(np.full(100_000, n)), f"{n}.json": b'{"n": %d, "tags": ["a"]}' % n}
    fields = {name: f"{name}.npy" for name in ("rows", "grid", "big")} | {
        "f": "f_*.jpg",
        "n": "json:n",
        "tags": "json:tags",
    }
    dataset = ShardDataset(write_tar(tmp_path / "s.tar", members), fields)
    first, last = make_loader(dataset, 2, workers, shuffle=False)
    assert (first["__key__"], first["tags"], first["n"].tolist()) == (["1", "2"], [["a"], ["a"]], [1, 2])
    assert first["rows"].tolist() == [[[1, 1], [0, 0]], [[2, 2], [2, 2]]] and first["rows"].dtype == torch.float16
    assert first["rows_length"].tolist() == first["f_length"].tolist() == [1, 2]
    assert first["grid_shape"].tolist() == [[1, 1], [1, 2]]
    assert first["f"].shape == (2, 2, 3, 300, 300) and not first["f"][0, 1].any()
    assert torch.equal(first["f"][1], dataset[1]["f"]) and first["big"][:, -1].tolist() == [1, 2]
    assert last["rows_length"].tolist() == last["f_length"].tolist() == [3] and "big_length" not in last


@pytest.mark.parametrize("workers", [0, 2])
def test_frames_of_one_shape_are_batched_in_order(tmp_path, workers):
    members = {f"{n}.f_{t}.jpg": encoded(picture(3 * n + t, 300, 301)) for n in range(38) for t in range(2)}
    dataset = ShardDataset(write_tar(tmp_path / "s.tar", members), {"f": "f_*.jpg"})
    for collate_fn in (None, Collate(), lambda samples: Collate()(samples[::-1])):
        for batch in list(make_loader(dataset, 3, workers, collate_fn=collate_fn)):
            expected = [[pillow_rgb(members[f"{key}.f_{t}.jpg"]) for t in range(2)] for key in batch["__key__"]]
            np.testing.assert_array_equal(batch["f"].permute(0, 1, 3, 4, 2), expected)
            assert batch["f"].is_contiguous()


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_collate_fn_and_pin_memory_pass_through(dataset):
    loader = make_loader(dataset, 8, 1, collate_fn=len, pin_memory=True)
    assert isinstance(loader, torch.utils.data.DataLoader) and loader.pin_memory and loader.dataset is dataset
    assert list(loader) == [8, 8, 4] and len(loader) == 3
    assert list(make_loader(dataset, 8, 0, collate_fn=len, drop_last=True)) == [8, 8]


def test_the_order_follows_seed_and_epoch_not_workers(dataset):
    def epochs(workers, **options):
        loader = make_loader(dataset, 3, workers, **options)
        return [flat(loader) for _ in range(3)]

    expected = epochs(0)
    assert epochs(2) == epochs(1, persistent_workers=False) == expected != epochs(0, seed=1)
    assert len(set(map(tuple, expected))) == 3 and all(sorted(epoch) == list(range(20)) for epoch in expected)
    loader = make_loader(dataset, 3, 2)
    next(iter(loader))
    assert flat(loader) == expected[1]
    for epoch in (0, 2, 2):
        loader.set_epoch(epoch)
        assert flat(loader) == expected[epoch]


def test_collating_changes_no_value_of_the_users():
    samples = [{"x_length": 100 + n, "x": np.ones((n, 2))[::-1], "id": id} for n, id in ((1, 2**63 + 1), (2, 5))]
    batch = Collate()(samples)
    assert (batch["x_length"].tolist(), batch["id"], batch["x"].shape) == ([101, 102], [2**63 + 1, 5], (2, 2, 2))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pass_survives_a_bad_sample_and_is_never_mixed_with_another(tmp_path, workers):
    dataset = ShardDataset(write_tar(tmp_path / "s.tar", numbered(range(5)) | {"0001.x.npy": b"junk"}))
    loader = make_loader(dataset, np.int64(1), workers, shuffle=False)
    batches = iter(loader)
    next(batches)
    with pytest.raises(SampleError, match="key 0001"):
        next(batches)
    assert loader.state_dict()["deals"][0]["taken"] == 1
    assert flat([next(batches)]) == [2]
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    with pytest.raises(UsageError, match="this pass over the loader is over"):
        next(batches)
    assert flat(loader) == [3, 4]


def noisy(sample, rng):
    return sample | {"noise": torch.tensor([random.random(), np.random.rand(), torch.rand(()), rng.random()])}


def test_a_transforms_randomness_follows_seed_epoch_and_sample(tmp_path):
    dataset = ShardDataset(write_numbered(tmp_path, [4, 4]), transform=noisy)

    def noise(batches):
        return {
            key: row for batch in batches for key, row in zip(batch["__key__"], batch["noise"].tolist(), strict=True)
        }

    trainers = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, second = map(noise, [make_loader(dataset, 3, 0)] * 2)
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == trainers
    assert noise(make_loader(dataset, 2, 2, shuffle=False)) == first
    assert noise(make_loader(dataset, 2, 1, rank=1, world_size=2)).items() < first.items()
    draws = [
        value
        for run in (first, second, noise(make_loader(dataset, 3, 0, seed=1)))
        for row in run.values()
        for value in row
    ]
    assert len(set(draws)) == len(draws) == 96


def test_resuming_over_shard_sizes_ranks_workers_and_positions(tmp_path):
    rng = random.Random(0)
    for case in range(25):
        sizes = [rng.choice([1, 2, 5, 11]) for _ in range(rng.randrange(1, 5))]
        dataset = ShardDataset(write_numbered(tmp_path / str(case), sizes), ["x.npy"])
        world, batch_size = rng.randrange(1, 5), rng.randrange(1, 5)

        def loaders(world, workers=0, dataset=dataset, batch_size=batch_size):
            return [make_loader(dataset, batch_size, workers, rank=rank, world_size=world) for rank in range(world)]

        unbroken = [(keys(loader), keys(loader)) for loader in loaders(world)]
        assert {len(first) for first, _ in unbroken} == {len(loaders(world)[0])}
        stop, stopped = rng.randrange(len(unbroken[0][0]) + 1), loaders(world, rng.randrange(3))[-1]
        assert keys(islice(stopped, stop)) == unbroken[-1][0][:stop]
        state = json.loads(text := json.dumps(stopped.state_dict()))
        assert len(text) < 250

        for loader, (first, second) in zip(loaders(world, rng.randrange(2)), unbroken, strict=True):
            loader.load_state_dict(state)
            loader.set_epoch(0)
            assert (keys(loader), keys(loader)) == (first[stop:], second)

        done, rest = {number for first, _ in unbroken for batch in first[:stop] for number in batch}, []
        for loader in (others := loaders(world % 4 + 1)):
            loader.load_state_dict(state)
            rest.append(flat(loader))
        delivered = [number for share in rest for number in share]
        assert set(delivered) == set(range(sum(sizes))) - done
        assert len(delivered) - len(set(delivered)) < len(others) and len(set(map(len, rest))) == 1


def test_resuming_reads_no_earlier_sample(dataset, monkeypatch):
    loader = make_loader(dataset, 4, 0, seed=5)
    earlier = flat(islice(loader, 3))
    read, decode = [], Fields.decode

    def spy(self, stored, **options):
        read.extend(int(sample.key) for sample, _ in stored)
        return decode(self, stored, **options)

    monkeypatch.setattr(Fields, "decode", spy)
    resumed = make_loader(dataset, 3, 0)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == read and sorted(read + earlier) == list(range(20))
    assert resumed.state_dict()["epoch"] == resumed.epoch == 1


def test_another_datasets_state_and_bad_arguments_are_refused(dataset, tmp_path):
    state = make_loader(dataset, num_workers=0).state_dict()
    write_numbered(tmp_path / "copy", [10, 3, 7])
    make_loader(ShardDataset(tmp_path / "copy"), num_workers=0).load_state_dict(state)
    write_tar(tmp_path / "copy/s1.tar", numbered([40, 41, 42]))
    with pytest.raises(UsageError, match=f"another dataset: its fingerprint is {state['dataset']}"):
        make_loader(ShardDataset(tmp_path / "copy"), num_workers=0).load_state_dict(state)
    for options in ({"remainder": "keep"}, {"rank": 2, "world_size": 2}, {"world_size": 2}, {"batch_size": 0}):
        with pytest.raises(UsageError):
            make_loader(dataset, **options)


def test_arguments_that_cannot_be_passed_on_are_refused_by_name(dataset):
    for name, value in {"batch_sampler": [[0, 1]], "sampler": range(3), "pin_memroy": True, "in_order": False}.items():
        with pytest.raises(UsageError, match=name):
            make_loader(dataset, num_workers=0, **{name: value})
    assert len(make_loader(dataset, num_workers=0, sampler=None)) == 2


def test_the_rank_is_settled_when_a_pass_begins(dataset, monkeypatch):
    early, resumed = pickle.loads(pickle.dumps(make_loader(dataset, 3, 0))), make_loader(dataset, 3, 0)
    second = make_loader(dataset, 3, 0, rank=1, world_size=2)
    next(iter(second))
    resumed.load_state_dict(second.state_dict())
    second.set_epoch(0)
    expected = keys(second)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(early) == 4 and list(early.sampler) == [number for batch in expected for number in batch]
    assert keys(early) == expected and keys(resumed) == expected[1:]


def assert_batches(loader, expected):
    assert keys(loader) == expected


@pytest.mark.slow
def test_a_loader_reaches_a_spawned_process_as_under_ddp_spawn(dataset):
    loader, twin = make_loader(dataset, 3, 1), make_loader(dataset, 3, 0)
    assert keys(loader) == keys(twin)
    process = torch.multiprocessing.get_context("spawn").Process(target=assert_batches, args=(loader, keys(twin)))
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_released_state_goes_on_with_the_same_batches(tmp_path):
    """The state and the batches are those of the first release, after a change from three ranks to two."""
    dataset = ShardDataset(write_numbered(tmp_path, [10, 3, 7, 5]), ["x.npy"])
    deals = [{"world_size": 3, "remainder": "pad", "taken": 4}, {"world_size": 2, "remainder": "pad", "taken": 2}]
    state = {"version": 1, "dataset": "ceaaa9f7cb29712f", "seed": 3, "shuffle": True, "mix": 16, "epoch": 2}
    loader = make_loader(dataset, 2, 0, rank=1, world_size=2)
    loader.load_state_dict(state | {"deals": deals})
    assert loader.state_dict() == state | {"deals": deals} and keys(loader) == [[19, 22], [10, 21], [18]]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it reads /proc")
@pytest.mark.parametrize("workers", [0, 2])
def test_open_files_and_memory_stay_flat_over_short_epochs(tmp_path, workers):
    def usage(_):
        gc.collect(0)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return len(os.listdir("/proc/self/fd")), pages * os.sysconf("SC_PAGE_SIZE")

    loader = make_loader(ShardDataset(write_numbered(tmp_path, [3] * 300)), 32, workers, collate_fn=usage)
    seen = [(list(islice(loader, 3))[-1], usage(None)) for _ in range(60)]
    for (files_before, bytes_before), (files, nbytes) in zip(seen[9], seen[-1], strict=True):
        assert files <= files_before + 2 and nbytes < bytes_before + 10e6


def torchrun(script, *arguments):
    """Two processes that meet through loopback, with the environment that torchrun gives them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1]), "WORLD_SIZE": "2"}
    meeting |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [sys.executable, script, *map(str, arguments)]
    ranks = [
        subprocess.Popen(command, env=os.environ | meeting | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return outputs


def test_a_real_two_process_job(job):
    job.code(
        """
        import json, os, sys, torch, wdsproc
        torch.distributed.init_process_group("gloo")
        del os.environ["RANK"]
        seen = []
        for folder in sys.argv[1:]:
            loader = wdsproc.make_loader(wdsproc.ShardDataset(folder), batch_size=3, num_workers=1)
            for epoch in range(2):
                seen.append([])
                for batch in loader:
                    torch.distributed.all_reduce(batch["x.npy"].sum())  # It would hang if the ranks were uneven.
                    seen[-1] += map(int, batch["__key__"])
        assert not {"lightning", "pytorch_lightning", "accelerate", "transformers"} & set(sys.modules)
        print(json.dumps(seen))
        """
    )
    folders = write_numbered(job.folder / "three", [10, 3, 7]), write_numbered(job.folder / "one", [7])
    first, second = map(json.loads, torchrun(job.folder / "steps.py", *folders))
    for ours, theirs, size in zip(first, second, (20, 20, 7, 7), strict=True):
        assert set(ours + theirs) == set(range(size)) and len(ours) == len(theirs) == -(-size // 2)


@pytest.mark.slow
def test_the_training_example_learns_and_resumes_exactly(tmp_path):
    random = np.random.default_rng(0)
    members, mixing = {}, random.normal(size=(8, 2)) / 30
    for n in range(22):
        embeddings = random.normal(size=(6, 8)) * 10
        members |= {f"{n}.dino.npy": npy(embeddings), f"{n}.latents.npy": npy(np.float32(embeddings @ mixing))}
    data = write_tar(tmp_path / "data/s.tar", members).parent
    (data / "dataset_info.json").write_text('{"latent_names": ["p", "q"]}')
    script, common = ROOT / "tools/train_probe.py", ["--train", data, "--val", data, "--epochs", "120", "--checkpoint"]
    shown = torchrun(script, *common, tmp_path / "unbroken.pt")[0]
    assert float(shown.split()[-1]) > 0.8
    torchrun(script, *common, tmp_path / "resumed.pt", "--steps", 7)
    torchrun(script, *common, tmp_path / "resumed.pt")
    unbroken, resumed = (torch.load(tmp_path / name)["probe"]["weight"] for name in ("unbroken.pt", "resumed.pt"))
    assert torch.equal(unbroken, resumed)
