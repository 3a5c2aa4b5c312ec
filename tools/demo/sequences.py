"""Synthetic sequences in TLT12's layout, each with a caption. The categories are solids, not TLT12's objects."""

import io
import json
from math import pi
from pathlib import Path

import numpy as np

from demo.scene import SOLIDS, draw
from wdsproc.convert.writer import ShardLimits, describe_written, new_dataset
from wdsproc.format.dataset.info import read_info
from wdsproc.format.samples.arrays import encode_npy
from wdsproc.format.samples.sample import Sample

N_FRAMES, IMAGE_SIZE = 32, 128
_N_VARYING = 7  # Enough for a few sequences to cover the factors, so that a probe can learn them.
SPLITS = {"train": 16, "val": 4}
SYNSETS = {f"{number:08d}": solid for number, solid in enumerate(SOLIDS, 1)}

# Name, range, whether it wraps around, and the words for its change.
FACTORS = [
    ("rot_x", (-pi / 8, pi / 8), False, "it nods"),
    ("rot_y", (-pi / 8, pi / 8), False, "it rocks"),
    ("rot_z", (-pi, pi), True, "it spins"),
    ("floor_hue", (0.0, 1.0), True, "the floor changes colour"),
    ("spot_theta", (0.0, pi / 4), False, "the light tilts"),
    ("spot_phi", (0.0, 2 * pi), True, "the light circles"),
    ("spot_hue", (0.0, 1.0), True, "the light changes colour"),
    ("trans_x", (-0.5, 0.5), False, "it slides sideways"),
    ("trans_y", (-0.5, 0.5), False, "it moves to and fro"),
    ("trans_z", (-0.5, 0.5), False, "it bobs up and down"),
]
NAMES, RANGES, WRAPS, CHANGES = map(list, zip(*FACTORS, strict=True))


def draw_sequence(number: int, random: np.random.Generator, n_frames: int = N_FRAMES) -> dict[str, bytes]:
    """One sample's members, by field."""
    synset = list(SYNSETS)[number % len(SYNSETS)]
    low, span = np.array(RANGES)[:, 0], np.ptp(RANGES, axis=1)
    varying = sorted(random.choice(len(FACTORS), _N_VARYING, replace=False).tolist())
    start, speed = random.random(len(FACTORS)), np.zeros(len(FACTORS))  # As shares of each range.
    speed[varying] = random.choice([-1, 1], _N_VARYING) * random.uniform(0.6, 2.5, _N_VARYING) / N_FRAMES
    travelled = start + speed * np.arange(n_frames)[:, None]
    latents = (low + span * np.where(WRAPS, travelled % 1, 1 - abs(travelled % 2 - 1))).astype(np.float32)

    members = {"base_latent.npy": encode_npy(latents[0])}
    first, second, third = (CHANGES[factor] for factor in np.argsort(-abs(speed))[:3])
    members["caption.txt"] = f"A drawn {SYNSETS[synset]}: {first}, {second} and {third}.".encode()
    for time, factors in enumerate(latents):
        jpeg = io.BytesIO()
        draw(SYNSETS[synset], factors, IMAGE_SIZE).save(jpeg, "JPEG", quality=85)
        members[f"frame_{time:04d}.jpg"] = jpeg.getvalue()
    meta = {"synset_id": synset, "obj_id": f"synthetic-{SYNSETS[synset]}", "seq_idx": number}
    return members | {
        "latents.npy": encode_npy(latents),
        "meta.json": json.dumps(meta | {"traversal_factors": varying}).encode(),
        "velocities.npy": encode_npy((speed * span).astype(np.float32)),
    }


def write_split(folder: Path, n_sequences: int, seed: int, n_frames: int = N_FRAMES) -> dict:
    random = np.random.default_rng(seed)
    with new_dataset(folder, ShardLimits(max_samples=5)) as writer:
        for number in range(n_sequences):
            writer.add(Sample.from_bytes(f"{number:08d}", draw_sequence(number, random, n_frames)))
        return writer.finish(
            {
                "description": "Synthetic drawings in TLT12's layout, made by wdsproc's demo. Not TLT12 data.",
                "n_sequences": n_sequences,
                "n_frames": n_frames,
                "image_size": IMAGE_SIZE,
                "latent_names": NAMES,
                "latent_ranges": RANGES,
                "unique_synset_ids": list(SYNSETS),
            }
        )


def write_demo(shards: Path) -> None:
    for seed, (split, n_sequences) in enumerate(SPLITS.items()):
        folder = shards / "raw" / split
        if not read_info(folder).get("complete"):
            print(describe_written(folder, write_split(folder, n_sequences, seed)))
    labels = {synset: {"name": solid, "class_index": index} for index, (synset, solid) in enumerate(SYNSETS.items())}
    path = shards / "synset_labels.json"
    if not path.exists():
        path.write_text(json.dumps({"synsets": labels}, indent=2) + "\n")
