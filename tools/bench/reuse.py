"""Reuse by sample: what its bookkeeping costs a first run, and what a shuffled reshard costs."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from bench import steps
from bench.data import write_shards
from bench.harness import on_cores, report, report_ratio, take_turns
from wdsproc.format.samples.arrays import encode_npy
from wdsproc.format.samples.sample import Sample
from wdsproc.format.tar.write import TarWriter

BEFORE = "b2b7d57"  # The last commit whose results were valid only for a whole shard.
N_SAMPLES, N_SHARDS = 1_000_000, 100
_RUN = """
import json, sys, wdsproc
from bench.harness import run_seconds
from pathlib import Path
recipe = json.loads(sys.argv[1])
summary = wdsproc.run(recipe, device="cpu")
print(summary.n_in / run_seconds(summary, Path(recipe["output"])))
"""


def main(folder: Path) -> None:
    compare_first_runs(folder)
    write_small_samples(folder / "raw", np.arange(N_SAMPLES), N_SHARDS)
    first, _ = on_cores(2, partial(timed_run, folder, expected="computed"))
    table_bytes = sum(path.stat().st_size for path in folder.glob("out/.wdsproc/results/*")) / N_SAMPLES
    report("bookkeeping for each sample and step", f"{table_bytes:.1f} bytes", "under 40", table_bytes < 40)
    shutil.rmtree(folder / "raw")
    write_small_samples(folder / "raw", np.random.default_rng(0).permutation(N_SAMPLES), N_SHARDS * 3 // 4)
    seconds, megabytes = on_cores(2, partial(timed_run, folder, expected="reused"))
    figures = f"{seconds:.0f} s against {first:.0f} s for the first run = {seconds / first:.2f}x"
    report("a million results after a shuffled reshard", figures, "at most 2x", seconds <= 2 * first)
    report("its peak memory", f"{megabytes:.0f} MB", "under 1 GB", megabytes < 1000)


def compare_first_runs(folder: Path) -> None:
    archive = subprocess.run(["git", "archive", BEFORE, "wdsproc"], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        report("a first run against the code before", f"not run: git does not have the commit {BEFORE}")
        return
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder / "before", filter="data")
    write_small_samples(folder / "small", np.arange(60_000), 6)
    write_shards(folder / "frames", 3, 500)
    write_shards(folder / "few", 1, 3)
    model = {"new": {"use": "frames", "from": "frame_*.jpg", "model": "facebook/dinov2-small"}}
    for title, recipe in (
        ("a first run of DINOv2", {"input": str(folder / "few"), "steps": model}),
        ("a first run that only decodes frames", steps.recipe("corner_pixels", str(folder / "frames"), "")),
        ("a first run of a trivial step on tiny samples", steps.recipe("small_array", str(folder / "small"), "")),
    ):
        recipe["output"] = str(folder / "first")
        sides = [(2, partial(first_run_rate, recipe, code)) for code in (Path(__file__).parents[2], folder / "before")]
        report_ratio(title, *take_turns(sides), target=0.95)
    for name in ("small", "frames", "few", "first"):
        shutil.rmtree(folder / name)


def first_run_rate(recipe: dict, code: Path) -> float:
    shutil.rmtree(recipe["output"], ignore_errors=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(code), str(Path(__file__).parents[1])])}
    command = [sys.executable, "-c", _RUN, json.dumps(recipe)]
    return float(subprocess.run(command, cwd=code, env=environment, check=True, capture_output=True).stdout)


def write_small_samples(folder: Path, numbers: np.ndarray, n_shards: int) -> None:
    folder.mkdir()
    for shard, group in enumerate(np.array_split(numbers, n_shards)):
        with (folder / f"shard-{shard:05d}.tar").open("wb") as file:
            writer = TarWriter(file.write)
            for number in group.tolist():
                latents = encode_npy(np.full((2, 16), number, np.float32))
                writer.add(Sample.from_bytes(f"{number:08d}", {"latents.npy": latents}))
            writer.finish()


def timed_run(folder: Path, expected: str) -> tuple[float, float]:
    """The seconds of the whole call, and the peak memory of the main process and its worker together."""
    from wdsproc import run

    started = time.perf_counter()
    summary = run(steps.recipe("small_array", folder / "raw", folder / "out") | {"keep": []}, device="cpu", prune=True)
    seconds = time.perf_counter() - started
    assert getattr(summary, expected) == {"new": N_SAMPLES} and len(summary.workers) == 1
    return seconds, steps.peak_megabytes() + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
