"""Real runs of Lightning, Accelerate and Hugging Face's Trainer, with one process and with two.

The scripts in jobs/ go through every case once, since starting them is slow. What they saw is compared with what
a bare loader gives to each rank.
"""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from filelock import FileLock
from jobs.chosen import chosen_loader

from helpers import ROOT, write_numbered
from wdsproc import ShardDataset, make_loader

pytestmark = pytest.mark.slow

JOBS = Path(__file__).with_name("jobs")
EVERY_SAMPLE = list(range(25))
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def launch(script, folder, world_size, launcher=()):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "PYTHONPATH": str(ROOT)}
    environment |= {"WDSPROC_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [sys.executable, *launcher, JOBS / script, folder, str(world_size)]
    with subprocess.Popen(command, env=environment, cwd=folder, start_new_session=True) as process:
        try:
            assert process.wait(timeout=550) == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise


class Runs:
    """What each rank saw under a framework. A script is run when its results are first needed."""

    def __init__(self, folder):
        self.folder = folder
        with FileLock(folder / "data.lock"):
            if not (folder / "data").exists():
                write_numbered(folder / "data", [10, 3, 7, 5])
        self.dataset = ShardDataset(folder / "data", ["x.npy"], transform=with_noise)

    def of(self, framework, world_size):
        script = "under_lightning.py" if framework == "lightning" else "under_accelerate.py"
        if (framework, world_size) == ("lightning", 2):
            self.of(framework, 1)  # It resumes one of these checkpoints.
        launched = self.folder / f"{script}-{world_size}.launched"
        with FileLock(launched.with_suffix(".lock")):
            if not launched.exists():
                launched.touch()
                launch(script, self.folder, world_size, TORCHRUN if framework != "lightning" and world_size > 1 else ())
        paths = [self.folder / f"{framework}-{world_size}-{rank}.json" for rank in range(world_size)]
        return [json.loads(path.read_text()) for path in paths]

    def bare(self, rank, world_size, epochs=(0, 1, 2), limit=None, is_chosen=False, **options):
        """Each epoch's batches from a loader that no framework has touched."""
        options |= {"rank": rank, "world_size": world_size}
        loader = (
            chosen_loader(self.dataset, **options) if is_chosen else make_loader(self.dataset, 3, 0, seed=7, **options)
        )
        passes = []
        for epoch in epochs:
            loader.set_epoch(epoch)
            pairs = (zip(batch["__key__"], batch["noise"].tolist(), strict=True) for batch in islice(loader, limit))
            passes.append([[[int(key), noise] for key, noise in batch] for batch in pairs])
        return passes


def with_noise(sample, rng):
    return sample | {"noise": int(rng.integers(1 << 30))}


def joined(lists):
    return [item for items in lists for item in items]


def numbers(batches):
    return [number for batch in batches for number, _ in batch]


def without_counters(steps):
    return [batch for _, _, batch in steps]


def assert_each_once(seen, n_repeated):
    assert sorted(set(seen)) == EVERY_SAMPLE and len(seen) - len(EVERY_SAMPLE) <= n_repeated, Counter(seen)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """pytest-xdist's workers share the folder, so that no script runs twice."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "frameworks"
    folder.mkdir(exist_ok=True)
    return Runs(folder)


@pytest.fixture(params=[1, 2], ids=["one process", "two processes"])
def world(request):
    return request.param


def test_lightning_trains_on_each_epochs_own_order(runs, world):
    for rank, results in enumerate(runs.of("lightning", world)):
        for name, setup in results["setups"].items():
            epochs = runs.bare(rank, world, limit=3 if name == "limit" else None)
            expected = [[epoch, *step] for epoch, batches in enumerate(epochs) for step in enumerate(batches)]
            if name == "two loaders":  # The second loader's samples follow the first's in each step.
                seen = [batch[: len(it[2])] for (_, _, batch), it in zip(setup["unbroken"], expected, strict=True)]
                assert seen == joined(epochs)
            else:
                assert setup["unbroken"] == expected, name
        assert results["after lr_find"] == results["setups"]["plain"]["unbroken"]


def test_lightning_resumes_from_a_checkpoint_of_any_hook(runs, world):
    for results in runs.of("lightning", world):
        for name, setup in results["setups"].items():
            assert len(setup["resumed"]) >= 4
            assert [it for it, seen in setup["resumed"].items() if seen != setup["unbroken"]] == [], name


def test_lightning_goes_on_after_each_way_of_stopping(runs, world):
    for results in runs.of("lightning", world):
        unbroken = results["setups"]["plain"]["unbroken"]
        assert len(results["stops"]) == 4
        for n_batches, stops in results["stops"].items():
            assert [name for name, seen in stops.items() if seen != unbroken] == [], n_batches


def test_lightning_finishes_the_epoch_under_other_ranks_or_batches(runs, world):
    ranks = runs.of("lightning", world)
    for name in ranks[0]["changed"]:
        steps = joined(results["changed"][name]["before"] for results in ranks)
        steps += joined(results["changed"][name]["after"] for results in ranks[: 1 if "one process" in name else 2])
        for epoch in range(3):
            assert_each_once(numbers(batch for at, _, batch in steps if at == epoch), n_repeated=world - 1)


def test_lightning_finishes_the_epoch_on_more_processes(runs):
    before = runs.bare(0, 1, epochs=[1], limit=2)[0]
    after = [results["from one process"] for results in runs.of("lightning", 2)]
    assert len(after[0]) == len(after[1])
    assert_each_once(numbers(before + [batch for epoch, _, batch in joined(after) if epoch == 1]), n_repeated=1)


def test_lightning_and_fabric_keep_a_state_that_the_user_loaded(runs, world):
    for rank, results in enumerate(runs.of("lightning", world)):
        assert without_counters(results["own state"]) == results["fabric"]
        assert results["fabric"] == joined(runs.bare(rank, world, epochs=(1, 2)))[1:]
        assert without_counters(results["after a short epoch"]) == joined(runs.bare(rank, world, epochs=(1, 2)))


def test_lightning_overfits_on_the_same_batches(runs, world):
    for rank, results in enumerate(runs.of("lightning", world)):
        first = numbers(runs.bare(rank, world, epochs=[0], limit=2, shuffle=False)[0])
        assert numbers(without_counters(results["overfit"])) == 3 * first


def test_lightning_validates_tests_and_predicts_each_sample(runs, world):
    ranks = runs.of("lightning", world)
    for rank, results in enumerate(ranks):
        sanity_check, *validations = results["setups"]["validation"]["validated"]
        assert validations == runs.bare(rank, world) and sanity_check == validations[0][:2]
        assert results["evaluations"]["validate"] == validations[0]
    found = [results["evaluations"] for results in ranks]
    assert sorted(numbers(joined(it["test"] for it in found))) == EVERY_SAMPLE
    assert sorted(numbers(found[0]["test on one device"])) == EVERY_SAMPLE
    for name in ("made before", "made in a hook"):
        assert numbers(joined(it["predictions"][name] for it in found)) == EVERY_SAMPLE
    assert joined(joined(it["indices"] for it in found)) == EVERY_SAMPLE


def test_accelerate_trains_on_each_epochs_own_order_and_steps_at_its_end(runs, world):
    for rank, results in enumerate(runs.of("accelerate", world)):
        epochs = runs.bare(rank, world)
        assert results["unbroken"] == joined(epochs) and results["length"] == len(epochs[0])
        assert results["synced"] == 3 * ([False, True] * (len(epochs[0]) // 2) + [True])
        assert results["uneven"] == runs.bare(rank, world, remainder="exact")[0]
        assert results["devices"] == ["meta", "meta", "cpu"]


def test_accelerate_resumes_under_each_usual_loop(runs, world):
    for results in runs.of("accelerate", world):
        assert len(results["resumed"]) == 11
        assert [name for name, seen in results["resumed"].items() if seen != results["unbroken"]] == []


def test_accelerate_finishes_the_epoch_on_more_processes(runs, world):
    for legs in zip(*(results["from one process"] for results in runs.of("accelerate", world)), strict=True):
        assert_each_once(numbers(legs[0]["before"] + joined(leg["after"] for leg in legs)), n_repeated=world - 1)


def test_accelerate_gathers_each_sample_once(runs, world):
    for results in runs.of("accelerate", world):
        gathered = results["gathered"]
        assert sorted(gathered["shuffled"]) == gathered["in order"] == EVERY_SAMPLE
        assert gathered["skipped"] == EVERY_SAMPLE[3 * world :]


def test_accelerate_refuses_what_would_lose_samples(runs, world):
    for results in runs.of("accelerate", world):
        assert "loader = accelerator.prepare(loader)" in results["unprepared"]
        assert "loader = accelerator.prepare(loader)" in results["wrapped"]
        assert ("3 cannot be divided" in results["indivisible"]) == (world == 2)


def test_accelerate_divides_a_stream_once_or_refuses(runs, world):
    for results in runs.of("accelerate", world):
        streams = results["streams"]
        assert streams["whole"] == [EVERY_SAMPLE] * 3
        assert ["stream(world_size=1, seed=0)" in message for message in streams["refusals"]] == [world == 2] * 3


def test_trainer_resumes_with_the_very_next_batch(runs, world):
    for rank, results in enumerate(runs.of("trainer", world)):
        expected = joined(runs.bare(rank, world))
        assert len(results["setups"]) == 6
        for name, setup in results["setups"].items():
            assert setup == dict.fromkeys(("unbroken", "in legs", "between epochs"), expected), name


def test_trainer_predicts_in_the_datasets_order_and_weighs_every_sample(runs, world):
    for results in runs.of("trainer", world):
        assert results["predictions"] == [EVERY_SAMPLE] * 3
        assert results["losses"] == pytest.approx([sum(EVERY_SAMPLE) / 25] * 3)


def test_a_finished_trainer_lets_go_of_its_loaders(runs):
    assert runs.of("trainer", 1)[0]["freed"] == [True, True]


def test_trainer_refuses_what_would_be_wrong_and_names_the_line(runs, world):
    ranks = runs.of("trainer", world)
    for results in ranks:
        assert "wdsproc.accept_loaders(trainer)" in results["no line"]
        assert "collate_fn=collator" in results["collator"]
        assert "(seed from 7 to 8)" in results["as many batches"]
        assert "(batch_size from 7 to 8)" in results["as many batches"]
        assert ["ignore_data_skip=True" in message for message in results["changed"]] == [True, True]
    assert_each_once(numbers(joined(results["epoch again"] for results in ranks)), n_repeated=world - 1)


def test_chosen_blended_and_grouped_samples_resume_under_each_framework(runs, world):
    for rank in range(world):
        expected = joined(runs.bare(rank, world, is_chosen=True))
        lightning = runs.of("lightning", world)[rank]["chosen"]
        assert without_counters(lightning["unbroken"]) == expected and len(lightning["resumed"]) >= 4
        assert [name for name, seen in lightning["resumed"].items() if seen != lightning["unbroken"]] == []
        assert runs.of("accelerate", world)[rank]["chosen"] == [expected, expected]
        assert runs.of("trainer", world)[rank]["chosen"] == expected
