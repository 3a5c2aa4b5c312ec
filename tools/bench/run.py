"""Processing, against a webdataset read + TarWriter loop. Our side includes planning, worker start-up and fsync."""

import io
import multiprocessing
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from bench import steps
from bench.data import write_shards
from bench.harness import compare, core_counts, rate

_MEMORY = "/dev/shm"


def main(folder: Path) -> None:
    shards = write_shards(folder / "raw", 16, 1000)
    short_shards = write_shards(folder / "short", 2, 400)  # The baseline is too slow for the long ones.
    for title, job, n_shards, target in (
        ("attach one small array", "small_array", 16, 15),
        ("decode every frame", "corner_pixels", 6, 4),
    ):
        for cores in core_counts():
            ours = partial(wdsproc_rate, job, shards[:n_shards], folder / "out", cores)
            compare(title, cores, ours, partial(baseline_rate, job, short_shards[:cores], folder / "out"), target)

    # We wait for every shard to reach the disk, and the baseline does not. So a slow disk caps only our side.
    print(f"  a plain copy with fsync, on this disk: {copy_rate(shards, 1000, folder / 'out'):,.1f}/s", flush=True)
    if os.path.isdir(_MEMORY) and shutil.disk_usage(_MEMORY).free > 3e9:
        with tempfile.TemporaryDirectory(dir=_MEMORY) as memory:
            output, cores = Path(memory, "out"), core_counts()[-1]
            ours = partial(wdsproc_rate, "small_array", shards, output, cores)
            compare(
                "attach, output in memory",
                cores,
                ours,
                partial(baseline_rate, "small_array", short_shards[:cores], output),
                15,
            )


def copy_rate(shards: list[str], samples_each: int, output: Path) -> float:
    def copy() -> int:
        for shard in shards:
            with open(shutil.copy(shard, output), "rb") as file:
                os.fsync(file.fileno())
        return len(shards) * samples_each

    _clear(output)
    return rate(copy)


def wdsproc_rate(job: str, shards: list[str], output: Path, workers: int) -> float:
    from wdsproc import run

    _clear(output)
    return rate(lambda: run(steps.recipe(job, shards, output), device="cpu", workers=workers).n_out)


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
            if job == "small_array":
                value = np.load(io.BytesIO(sample["latents.npy"]))
            else:
                frames = (sample[field] for field in sorted(sample) if field.endswith(".jpg"))
                value = np.stack([np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for data in frames])
            writer.write(sample | {"new.npy": getattr(steps, job)([value])[0]})
            done += 1
    return done


def _clear(output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    os.sync()  # Or one side would pay for what the other left unwritten.
