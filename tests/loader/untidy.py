"""Random datasets with uneven shards and JSON as people have it, and what plain Python knows about them."""

import json
import math
from itertools import islice

import numpy as np

from helpers import npy, write_tar
from wdsproc import ShardDataset, make_loader

SHAPES = [(2, 3), (3, 2), (4, 4)]


def write_untidy(folder, random, sizes=None, prefix="k"):
    """The dataset, and each key's facts. A score may be missing, null, NaN, an integer or a float."""
    if sizes is None:
        sizes = [*random.choice([0, 1, 2, 7, 23, 40], random.integers(1, 6)), 12]
    facts = {}
    for shard, size in enumerate(sizes):
        members = {}
        for _ in range(size):
            key = f"{prefix}{len(facts):04d}"
            score = [None, math.nan, int(random.integers(10)), 10 * random.random()][
                random.choice(4, p=[0.1, 0.1, 0.4, 0.4])
            ]
            meta = {} if random.random() < 0.1 else {"score": score}
            shape, length = SHAPES[random.choice(3, p=[0.6, 0.35, 0.05])], int(random.integers(1, 30))
            tag = str(random.choice(["cat", "dog", "it's"]))
            score = meta.get("score")
            facts[key] = {"score": None if score != score else score, "tag": tag, "shape": shape, "length": length}
            facts[key]["shard"] = f"s{shard}"
            members[f"{key}.json"] = json.dumps(meta | {"about": {"tag": tag}}).encode()
            members[f"{key}.z.npy"] = npy(np.ones(shape, np.float32))
            members[f"{key}.codes.npy"] = npy(np.ones((length, 2), np.int16))
        write_tar(folder / f"s{shard}.tar", members)
    return ShardDataset(folder, {"z": "z.npy", "codes": "codes.npy"}), facts


def keys_of(dataset):
    return [dataset[number]["__key__"] for number in range(len(dataset))]


def keys_in_batch(samples):
    return [sample["__key__"] for sample in samples]


def loaders(dataset, world_size, state=None, num_workers=0, **options):
    """One for each rank. A batch is the list of its keys."""
    options = {"collate_fn": keys_in_batch, "world_size": world_size, "num_workers": num_workers, **options}
    made = [make_loader(dataset, rank=rank, **options) for rank in range(world_size)]
    for loader in made if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return made


def one_pass(ranks, n_steps=None):
    return [list(islice(loader, n_steps)) for loader in ranks]


def flat(by_rank):
    return [key for batches in by_rank for batch in batches for key in batch]
