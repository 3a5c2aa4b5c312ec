"""Run both sides of a comparison in fresh processes on the same cores, and report their ratio."""

import multiprocessing
import os
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

ROUNDS = 3
ALL_CORES = sorted(os.sched_getaffinity(0))


def on_cores(n_cores: int, function: Callable):
    """The function's result, from a fresh process that may use only so many cores."""
    os.sched_setaffinity(0, ALL_CORES[:n_cores])
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_quietly, function).result()
    finally:
        os.sched_setaffinity(0, ALL_CORES)


def rate(work: Callable[[], int]) -> float:
    """Samples per second, for work that returns how many samples it did."""
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def run_seconds(summary, output: Path) -> float:
    """From when the worker had loaded its models to when the dataset was finished."""
    loading = summary.stage_seconds["load models"] / len(summary.workers)
    return (output / "dataset_info.json").stat().st_mtime - summary.work_began_at - loading


def step_rate(shards: Path, step: dict, n_items: int) -> float:
    """Of a run with this one step, without start-up."""
    from wdsproc import run

    shutil.rmtree(output := shards.with_name("out"), ignore_errors=True)
    return n_items / run_seconds(run({"input": shards, "output": output, "steps": {"new": step}}, device="cpu"), output)


def compare(
    title: str,
    n_cores: int,
    ours: Callable[[], float],
    baseline: Callable[[], float],
    target: float | None,
    n_rounds: int = ROUNDS,
) -> None:
    our_rates, their_rates = take_turns([(n_cores, ours), (n_cores, baseline)], n_rounds)
    report_ratio(f"{title}, {n_cores} core{'s' * (n_cores > 1)}", our_rates, their_rates, target)


def take_turns(sides: list[tuple[int, Callable[[], float]]], n_rounds: int = ROUNDS) -> list[tuple[float, ...]]:
    """Each side's rates, on its number of cores. The sides take turns, so that a busy spell slows all of them."""
    rounds = [[on_cores(n_cores, side) for n_cores, side in sides] for _ in range(n_rounds)]
    return list(zip(*rounds, strict=True))


def report_ratio(title: str, our_rates: Sequence[float], their_rates: Sequence[float], target: float | None) -> None:
    """The round with the median ratio is shown."""
    ratios = [our_rate / their_rate for our_rate, their_rate in zip(our_rates, their_rates, strict=True)]
    ratio = statistics.median_low(ratios)
    our_rate, their_rate = our_rates[ratios.index(ratio)], their_rates[ratios.index(ratio)]
    figures = f"{our_rate:,.1f}/s against {their_rate:,.1f}/s = {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    report(title, figures, target and f"{target:g}x", ratio >= (target or 0))


def report(title: str, figures: str, target: str | None = None, is_met: bool = True) -> None:
    verdict = f"target {target}: {'met' if is_met else 'MISSED'}" if target else ""
    print(f"  {title:<52} {figures:<58} {verdict}", flush=True)


def core_counts() -> list[int]:
    return [1, 2][: len(ALL_CORES)]


def _quietly(function: Callable):
    multiprocessing.set_start_method("fork", force=True)  # As in a script of the user's, which was not spawned.
    with redirect_stderr(StringIO()):
        return function()
