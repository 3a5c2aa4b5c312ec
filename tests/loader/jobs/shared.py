"""What the training scripts share. Each goes through many cases, and saves what every rank saw for the tests."""

import json
import sys
import warnings
from pathlib import Path

import torch
from chosen import chosen_loader

import wdsproc

FOLDER, WORLD_SIZE = Path(sys.argv[1]), int(sys.argv[2])
BATCH_SIZE, N_EPOCHS = 3, 3

warnings.simplefilter("ignore")
torch.set_num_threads(1)


def with_noise(sample, rng):
    """The noise shows which seed and epoch the batch was requested with."""
    return sample | {"noise": int(rng.integers(1 << 30))}


DATASET = wdsproc.ShardDataset(FOLDER / "data", {"x": "x.npy"}, transform=with_noise)


def loader(batch_size=BATCH_SIZE, num_workers=0, is_chosen=False, **options):
    if is_chosen:
        return chosen_loader(DATASET)
    return wdsproc.make_loader(DATASET, batch_size, num_workers, **{"seed": 7} | options)


def described(batch):
    return [[int(x[0]), int(noise)] for x, noise in zip(batch["x"], batch["noise"], strict=True)]


def refusal(action):
    try:
        action()
    except wdsproc.UsageError as error:
        return str(error)
    return "it was not refused"


def save(framework, rank, results):
    (FOLDER / f"{framework}-{WORLD_SIZE}-{rank}.json").write_text(json.dumps(results))
