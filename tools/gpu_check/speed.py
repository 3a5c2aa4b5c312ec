"""Samples per second: a whole run, a plain script, and the bare model on tensors that are on the device."""

import numpy as np
import torch

from bench import bare, plain
from bench.data import sequences, write_samples
from bench.harness import run_seconds
from gpu_check.material import Material, captions, clips
from wdsproc.format.samples.arrays import encode_npy

_TARGET = 0.9
_SECONDS_OF_WORK = 12


def measure(material: Material) -> None:
    print(f"Samples per second, without start-up. The target is {_TARGET:.0%} of the bare model")
    device, folder = material.device, material.folder
    dtype = torch.bfloat16 if device != "cpu" and torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32
    few = 8 if material.is_tiny else 2048
    texts, motions = captions(few * 2), clips(few // 2)
    jobs = {
        "dinov2": (
            bare.dinov2(folder / "dinov2", device, max(2, few // 32)),
            lambda count: (sequences()[number % len(sequences())] for number in range(count)),
            lambda shards: plain.dinov2(shards, folder / "dinov2", device),
        ),
        "t5": (
            bare.sentence_model(folder / "t5", device, dtype, texts),
            lambda count: ({"txt": caption.encode()} for caption in captions(count)),
            lambda shards: plain.sentence_model(shards, folder / "t5", device, dtype),
        ),
        "tae": (
            bare.tae(folder / "tae.pth", device, motions),
            lambda count: ({"motion.npy": encode_npy(motions[number % len(motions)])} for number in range(count)),
            lambda shards: plain.tae(shards, folder / "tae.pth", device),
        ),
    }
    torch.cuda.empty_cache()
    for name, (bare_rate, samples, plain_rate) in jobs.items():
        count = (
            few
            if material.is_tiny
            else int(min(max(bare_rate * _SECONDS_OF_WORK, 16), 30_000 if name == "tae" else 200_000))
        )
        shards = write_samples(folder / f"{name}-raw", samples(count), -(-count // 8))
        summary, _ = material.run(shards, "timed", {name: material.steps[name]})
        ours = count / run_seconds(summary, folder / "timed")
        short = write_samples(folder / f"{name}-short", samples(count // 8 + 4), count // 32 + 1)
        theirs = plain_rate(short)
        verdict = "met" if ours >= _TARGET * bare_rate else "MISSED"
        print(
            f"  {name:<8}{ours:>11,.1f}/s = {ours / theirs:5.2f}x a plain script, and {ours / bare_rate:4.0%} "
            f"of the bare model ({bare_rate:,.1f}/s): {'too small to judge' if material.is_tiny else verdict}",
            flush=True,
        )
    _measure_the_rest(material)


def _measure_the_rest(material: Material) -> None:
    """These have no target."""
    folder, random, count = material.folder, np.random.default_rng(0), 8 if material.is_tiny else 4000
    arrays = ({"emb.npy": random.random((64, 32)), "action.npy": random.random((8, 4))} for _ in range(count))
    light = write_samples(
        folder / "light", ({name: encode_npy(it) for name, it in found.items()} for found in arrays), 1000
    )
    frames = write_samples(folder / "frames", (sequences()[number % 16] for number in range(count // 4)), 250)
    rest = {
        "xirl": (frames, material.steps["xirl"]),
        "fast": (light, material.steps["fast"]),
        "reward": (light, {"use": "reward", "from": "emb.npy", "goal": folder / "goal"}),
        "nearest": (light, {"use": "neighbors", "from": "emb.npy", "reference": light, "max_per_class": 200}),
    }
    for name, (shards, step) in rest.items():
        summary, _ = material.run(shards, "timed", {name: step})
        print(f"  {name:<8}{summary.n_out / run_seconds(summary, folder / 'timed'):>11,.1f}/s", flush=True)
