"""Samples per second: a whole run, a plain script, and the bare model on tensors that are on the device."""

import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench import bare, plain
from bench.cases import CASES, Case
from bench.data import SEQUENCE_FRAMES, captions, sequences, write_samples
from bench.harness import run_seconds
from gpu_check.material import Material, clips
from wdsproc.format.samples.arrays import encode_npy

_TARGET = 0.9
_SECONDS_OF_WORK = 8
_MOST_SAMPLES, _MOST_LARGE_SAMPLES = 200_000, 20_000  # They must fit on the disk.


def measure(material: Material) -> None:
    device, folder = material.device, material.folder
    has_bfloat16 = device != "cpu" and torch.cuda.get_device_capability(device)[0] >= 8
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    print(f"Samples per second, without start-up. The target is {_TARGET:.0%} of the bare model")
    print(f"DINOv2 and sentence-t5 compute in {dtype}, in the baselines too")
    few = 8 if material.is_tiny else 2048
    motions = clips(few // 2)
    frame_rate = bare.dinov2(folder / "dinov2", device, dtype, 4 * few)
    caption_rate = bare.sentence_model(folder / "t5", device, dtype, captions(2 * few))
    clip_rate = bare.tae(folder / "tae.pth", device, motions)
    torch.cuda.empty_cache()

    for name, case in {"sequences": Case(sequences, "frame_*.jpg", SEQUENCE_FRAMES), **CASES}.items():
        bare_rate = 1 / (case.n_frames / frame_rate + case.has_text_step / caption_rate)
        steps = case.steps(folder / "dinov2", folder / "t5", compile=material.compile)
        script = partial(
            plain.dinov2, location=folder / "dinov2", device=device, dtype=dtype, case=case, text_location=folder / "t5"
        )
        _compare(material, name, steps, case.samples, script, bare_rate, _MOST_LARGE_SAMPLES)
    _compare(
        material,
        "t5",
        {"t5": material.steps["t5"]},
        lambda count: ({"txt": caption.encode()} for caption in captions(count)),
        lambda shards: plain.sentence_model(shards, folder / "t5", device, dtype),
        caption_rate,
        _MOST_SAMPLES,
    )
    _compare(
        material,
        "tae",
        {"tae": material.steps["tae"]},
        lambda count: ({"motion.npy": encode_npy(motions[number % len(motions)])} for number in range(count)),
        lambda shards: plain.tae(shards, folder / "tae.pth", device),
        clip_rate,
        _MOST_LARGE_SAMPLES,
    )
    _measure_the_rest(material)


def _compare(
    material: Material,
    name: str,
    steps: dict,
    samples: Callable[[int], Iterable[dict[str, bytes]]],
    script_rate: Callable[[Path], float],
    bare_rate: float,
    most_samples: int,
) -> None:
    folder = material.folder
    count = 8 if material.is_tiny else int(min(max(bare_rate * _SECONDS_OF_WORK, 16), most_samples))
    shards = write_samples(folder / "timed-raw", samples(count), -(-count // 8))
    summary, _ = material.run(shards, "timed", steps)
    ours = count / run_seconds(summary, folder / "timed")
    shutil.rmtree(shards)
    theirs = script_rate(write_samples(shards, samples(count // 8 + 4), count // 32 + 1))
    shutil.rmtree(shards)
    share = against_bare(material, ours, bare_rate)
    print(f"  {name:<14}{ours:>11,.1f}/s = {ours / theirs:5.2f}x a plain script, and {share}", flush=True)


def against_bare(material: Material, rate: float, bare_rate: float) -> str:
    verdict = "met" if rate >= _TARGET * bare_rate else "MISSED"
    figures = f"{rate / bare_rate:4.0%} of the bare model ({bare_rate:,.1f}/s)"
    return f"{figures}: {'too small to judge' if material.is_tiny else verdict}"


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
        print(f"  {name:<14}{summary.n_out / run_seconds(summary, folder / 'timed'):>11,.1f}/s", flush=True)
