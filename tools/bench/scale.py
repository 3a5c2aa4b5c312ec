"""Cost at scale. Memory is the sum of the peak resident sizes of the main process and its worker."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bench import steps
from bench.data import write_shards
from bench.harness import ROUNDS, on_cores, report


def main(folder: Path) -> None:
    many = write_shards(folder / "many", 1000, 10)
    small, large = write_shards(folder / "small", 3, 1000), write_shards(folder / "large", 3, 10_000)
    for title, before, after in (
        ("shards of 1,000 to 10,000 samples", small, large),
        ("100 to 1,000 shards", many[:100], many),
    ):
        low, high = (on_cores(2, partial(peak_megabytes, shards, folder / "out")) for shards in (before, after))
        report(title, f"{low:.0f} MB to {high:.0f} MB = {high / low - 1:+.0%}", "under +25%", high / low < 1.25)

    recipe = folder / "recipe.yaml"
    recipe.write_text(json.dumps(steps.recipe("small_array", str(folder / "many"), str(folder / "out"))))
    seconds = statistics.median(_idle_run_seconds(recipe) for _ in range(ROUNDS))
    report("nothing to do, 1,000 shards", f"{seconds:.2f} s for the whole command", "under 2 s", seconds < 2)

    on_cores(2, partial(pretend_finished, folder / "huge", folder / "many/shard-00000.tar"))
    seconds, megabytes = on_cores(2, partial(plan_cost, folder / "huge"))
    figures = f"{seconds:.1f} s and {megabytes:.0f} MB, to add a step"
    report("plan 100,000 shards", figures, "30 s, 1 GB", seconds < 30 and megabytes < 1000)

    seconds, megabytes = on_cores(1, order_a_billion)
    figures = f"{seconds:.1f} s and {megabytes:.0f} MB, resumed on other ranks"
    report("order 100,000 shards of 10,000", figures, "seconds, 200 MB", seconds < 10 and megabytes < 200)


def peak_megabytes(shards: list[str], output: Path) -> float:
    from wdsproc import run

    shutil.rmtree(output, ignore_errors=True)
    # A child's rusage would count what this process held when it forked, so the worker reports for itself.
    recipe = steps.recipe("small_array", shards, output)
    peak_file = output.with_suffix(".peak")
    recipe["steps"]["new"] |= {"use": f"{steps.__file__}:WithPeakMemory", "path": str(peak_file)}
    run(recipe, device="cpu")
    return steps.peak_megabytes() + float(peak_file.read_text())


def pretend_finished(folder: Path, shard: Path) -> None:
    """One real shard's files and record, under 100,000 names."""
    from wdsproc import run
    from wdsproc.format.dataset.output_folder import OutputFolder

    (folder / "raw").mkdir(parents=True)
    shutil.copy(shard, folder / "raw")
    run(steps.recipe("small_array", folder / "raw", folder / "out"), device="cpu")
    ledger, (table,) = OutputFolder(folder / "out").ledger, folder.glob("out/.wdsproc/results/*")
    stems = [f"shard-{number:05d}" for number in range(100_000)]
    for stem in stems[1:]:
        for place in ("raw", "out"):
            (folder / place / f"{stem}.tar").symlink_to(shard.name)
        table.with_stem(stem).symlink_to(table.name)
    record = ledger.read().by_stem[shard.stem]
    ledger.fold(replace(record, stem=stem) for stem in stems)


def plan_cost(folder: Path) -> tuple[float, float]:
    from wdsproc import run

    recipe = steps.recipe("small_array", folder / "raw", folder / "out")
    recipe["steps"]["more"] = steps.recipe("corner_pixels", "", "")["steps"]["new"]
    started = time.perf_counter()
    assert list(run(recipe, dry_run=True).reasons.values()) == [{"more: new step": 100_000}]
    return time.perf_counter() - started, steps.peak_megabytes()


def order_a_billion() -> tuple[float, float]:
    from wdsproc.loader.epochs.order import RankShares
    from wdsproc.loader.epochs.plain import EpochOrder

    started = time.perf_counter()
    order = EpochOrder(np.full(100_000, 10_000), seed=0, epoch=0, shuffle=True, mix=16)
    next(order.addresses(5, RankShares(64, "pad", 1_000_000), earlier=[RankShares(256, "pad", 2_000_000)]))
    return time.perf_counter() - started, steps.peak_megabytes()


def _idle_run_seconds(recipe: Path) -> float:
    command = [sys.executable, "-m", "wdsproc", "run", str(recipe)]
    subprocess.run(command, check=True, capture_output=True)
    started = time.perf_counter()
    assert "Nothing to do" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - started
