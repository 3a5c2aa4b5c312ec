"""Processing, against a webdataset read + TarWriter loop. Ours includes fsync. Start-up is timed on neither side."""

import io
import multiprocessing
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from bench import steps
from bench.data import sequences, write_shards
from bench.harness import compare, core_counts, on_cores, rate, report, run_seconds

_MEMORY = "/dev/shm"


def main(folder: Path) -> None:
    shards, out = write_shards(folder / "raw", 16, 1000), folder / "out"
    short = write_shards(folder / "short", 2, 300)  # The baselines are too slow for the long ones.
    tiny = write_shards(folder / "tiny", 1, 1)
    report("start-up: a whole run of one sample", f"{on_cores(1, partial(startup_seconds, tiny, out)):.2f} s")
    decode = partial(wdsproc_rate, "corner_pixels", shards[:4], out, 1)
    attach = partial(wdsproc_rate, "small_array", shards, out, 1)
    copy = partial(copy_rate, shards, len(shards) * 1000, out)
    compare("attach, against cp", 1, attach, partial(copy, syncs=False), None)
    compare("attach, against cp and fsync", 1, attach, partial(copy, syncs=True), None)
    jobs = ("attach", "small_array", shards, None), ("decode", "corner_pixels", shards[:4], 5)
    for title, job, many, target in jobs:
        ours = partial(wdsproc_rate, job, many, out)
        compare(title, 1, partial(ours, 1), partial(baseline_rate, job, short[:1], out), target)
        if len(core_counts()) > 1:
            compare(
                f"{title}, two workers against one", 2, partial(ours, 2), partial(on_cores, 1, partial(ours, 1)), 1.8
            )
            compare(
                f"{title}, against Ray Data", 2, partial(ours, 2), partial(ray_rate, job, tiny + short, 600, out), 10, 1
            )
    compare("decode, against a bare simplejpeg loop", 1, decode, simplejpeg_rate, 0.85)
    if len(core_counts()) > 1 and os.path.isdir(_MEMORY) and shutil.disk_usage(_MEMORY).free > 3e9:
        with tempfile.TemporaryDirectory(dir=_MEMORY) as memory:
            ours = partial(wdsproc_rate, "small_array", shards, Path(memory, "out"))
            compare(
                "attach into memory, two workers against one",
                2,
                partial(ours, 2),
                partial(on_cores, 1, partial(ours, 1)),
                None,
            )
    large = write_shards(folder / "large", 2, 10_000)
    compare(
        "attach, shards ten times the size", 1, partial(wdsproc_rate, "small_array", large, out, 1), attach, None, 1
    )
    shutil.rmtree(folder / "large")

    photos = write_shards(folder / "photos", 4, 2500, "photos")
    for title, job in (("photos: attach", "caption_length"), ("photos: decode", "corner_pixel")):
        compare(
            title, 1, partial(wdsproc_rate, job, photos, out, 1), partial(baseline_rate, job, photos[:1], out), None, 1
        )


def startup_seconds(shards: list[str], output: Path) -> float:
    from wdsproc import run

    _clear(output)
    return run(steps.recipe("small_array", shards, output), device="cpu").seconds


def wdsproc_rate(job: str, shards: list[str], output: Path, workers: int) -> float:
    from wdsproc import run

    _clear(output)
    summary = run(steps.recipe(job, shards, output), device="cpu", workers=workers)
    return summary.n_out / run_seconds(summary, output)


def copy_rate(files: list[str], n_samples: int, output: Path, syncs: bool) -> float:
    def copy() -> int:
        subprocess.run(["cp", "--reflink=never", *files, output], check=True)
        subprocess.run(["sync", *output.iterdir()] if syncs else ["true"], check=True)
        return n_samples

    _clear(output)
    return rate(copy)


def simplejpeg_rate() -> float:
    """From memory into one buffer, with no reading, hashing or writing."""
    frames = [data for members in sequences() for field, data in members.items() if field.endswith(".jpg")] * 125
    buffer = np.empty((128, 128, 3), np.uint8)
    return rate(lambda: sum(1 for data in frames if simplejpeg.decode_jpeg(data, buffer=buffer) is not None) // 32)


def ray_rate(job: str, shards: list[str], n_samples: int, output: Path) -> float:
    """Ray asks outside addresses unbidden, so it gets a network with nothing but loopback."""
    closed = [
        "unshare",
        "--net",
        *["--map-root-user"] * bool(os.getuid()),
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [*closed, sys.executable, "-m", "bench.ray_data", job, output, *shards]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if not (found := re.search(r"passes per second: (\S+)", result.stdout)):
        raise RuntimeError(result.stderr[-3000:])
    return n_samples * float(found[1])


def baseline_rate(job: str, shards: list[str], output: Path) -> float:
    """A process for each shard. Imports and start-up are not timed."""
    import webdataset  # noqa: F401

    _clear(output)
    with multiprocessing.get_context("fork").Pool(len(shards)) as pool:
        return rate(lambda: sum(pool.map(partial(_baseline_loop, job, output), shards, 1)))


def _baseline_loop(job: str, output: Path, shard: str) -> int:
    import webdataset

    done = 0
    with webdataset.TarWriter(str(output / Path(shard).name)) as writer:
        for sample in webdataset.WebDataset([shard], shardshuffle=False):
            value = decode_for(job, sample)
            writer.write(sample | {"new.npy": getattr(steps, job)([value])[0]})
            done += 1
    return done


def decode_for(job: str, sample: dict):
    if job == "small_array":
        return np.load(io.BytesIO(sample["latents.npy"]))
    if job == "caption_length":
        return sample["txt"].decode()
    frames = [
        np.asarray(Image.open(io.BytesIO(sample[field])).convert("RGB"))
        for field in sorted(sample)
        if field.endswith("jpg")
    ]
    return frames[0] if job == "corner_pixel" else np.stack(frames)


def _clear(output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    os.sync()  # Or one side would pay for what the other left unwritten.
