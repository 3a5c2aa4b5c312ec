"""Conditions, blends and groups, on a million samples and one core. Memory is the process's peak resident size."""

import io
import json
import os
import statistics
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from bench import steps
from bench.data import captions, write_samples
from bench.harness import ROUNDS, on_cores, report, report_ratio

N_SAMPLES, PER_SHARD, BATCH_SIZE = 1_000_000, 10_000, 64
_TIMED_BATCHES, _BATCHES_IN_A_TURN = 3000, 50
_GROUPINGS = {"same_shape": {"same_shape": "z"}, "similar_length": {"similar_length": "codes"}}
_KINDS = ["plain", "filtered", "blended", *_GROUPINGS]


def main(folder: Path) -> None:
    os.environ["WDSPROC_CACHE"] = str(folder / "cache")
    try:
        _measure(write_samples(folder / "data", _samples(), PER_SHARD))
    finally:
        del os.environ["WDSPROC_CACHE"]


def _measure(shards: Path) -> None:
    seconds = on_cores(1, partial(where_seconds, shards, "json.aesthetic > 5"))
    report("first where on a JSON value", f"{seconds:.1f} s", "under 20 s", seconds < 20)
    seconds = statistics.median(
        on_cores(1, partial(where_seconds, shards, "json.aesthetic > 6")) for _ in range(ROUNDS)
    )
    report("a later where, in a new process", f"{seconds:.2f} s", "under 1 s", seconds < 1)
    for kind in _KINDS[1:]:
        unread, _ = on_cores(1, partial(first_batch, shards, kind))
        seconds, megabytes = sorted(on_cores(1, partial(first_batch, shards, kind)) for _ in range(ROUNDS))[ROUNDS // 2]
        figures = f"{seconds:.2f} s and {megabytes:.0f} MB; {unread:.1f} s the first time"
        report(f"first batch, {kind}", figures, "2 s, 500 MB", seconds < 2 and megabytes < 500)
    for kind in _KINDS:
        held, peak = on_cores(1, partial(bytes_for_each_sample, shards, kind))
        report(f"bytes for each sample, {kind}", f"{held:.1f} held, {peak:.1f} while an epoch is planned")
    plain, *others = zip(*(on_cores(1, partial(epoch_rates, shards)) for _ in range(ROUNDS)), strict=True)
    for kind, rates in zip(_KINDS[1:], others, strict=True):
        report_ratio(f"{kind}, against the plain loader", rates, plain, 0.8)
    ungrouped, grouped = (on_cores(1, partial(padding, shards, kind)) for kind in ("plain", "similar_length"))
    report("padding, lengths 5 to 400", f"{grouped:.1%}, against {ungrouped:.0%} ungrouped", "under 10%", grouped < 0.1)


def where_seconds(shards: Path, condition: str) -> float:
    """With the import of DuckDB and Arrow."""
    dataset = _dataset(shards)
    started = time.perf_counter()
    dataset.where(condition)
    return time.perf_counter() - started


def first_batch(shards: Path, kind: str) -> tuple[float, float]:
    """From `make_loader` on."""
    dataset = _chosen(shards, kind)
    started = time.perf_counter()
    next(iter(_loader(dataset, kind)))
    return time.perf_counter() - started, steps.peak_megabytes()


def bytes_for_each_sample(shards: Path, kind: str) -> tuple[float, float]:
    """What Python and NumPy allocate for the choice and for an epoch's order, without reading a sample."""
    next(iter(_loader(_chosen(shards, kind), kind).batch_sampler))  # Imports are not to count.
    tracemalloc.start()
    dataset = _chosen(shards, kind)
    tracemalloc.reset_peak()
    batches = iter(_loader(dataset, kind).batch_sampler)
    next(batches)
    held, peak = tracemalloc.get_traced_memory()
    return held / len(dataset), peak / len(dataset)


def epoch_rates(shards: Path) -> list[float]:
    """Of each kind's first batches, with the planning of its whole epoch.

    The kinds take short turns, since a shared machine's speed drifts by more than they differ.
    """
    passes = {kind: chain(_loader(_chosen(shards, kind), kind)) for kind in _KINDS}  # A pass begins when it is read.
    n_samples, seconds = dict.fromkeys(_KINDS, 0), dict.fromkeys(_KINDS, 0.0)
    for _ in range(_TIMED_BATCHES // _BATCHES_IN_A_TURN):
        for kind, batches in passes.items():
            started = time.perf_counter()
            n_samples[kind] += sum(len(batch["__key__"]) for batch in islice(batches, _BATCHES_IN_A_TURN))
            seconds[kind] += time.perf_counter() - started
    return [n_samples[kind] / seconds[kind] for kind in _KINDS]


def padding(shards: Path, kind: str) -> float:
    n_real = n_all = 0
    for batch in islice(_loader(_dataset(shards), kind), _TIMED_BATCHES):
        n_real, n_all = n_real + int(batch["codes_length"].sum()), n_all + batch["codes"].numel()
    return 1 - n_real / n_all


def _dataset(shards: Path):
    from wdsproc import ShardDataset

    return ShardDataset(shards, {"z": "z.npy", "codes": "codes.npy"})


def _chosen(shards: Path, kind: str):
    from wdsproc import Blend

    dataset = _dataset(shards)
    if kind == "blended":
        return Blend([dataset.where("json.aesthetic > 5"), dataset.where("json.aesthetic <= 5")], [7, 3])
    return dataset.where("json.aesthetic > 5") if kind == "filtered" else dataset


def _loader(dataset, kind: str):
    from wdsproc import make_loader

    return make_loader(dataset, BATCH_SIZE, num_workers=0, **_GROUPINGS.get(kind, {}))


def _samples() -> Iterator[dict[str, bytes]]:
    """JSON as a crawler writes it, in which one score in twenty is missing or null, and arrays of mixed shapes."""
    random, texts = np.random.default_rng(0), captions(1000)
    codes = [_npy(np.ones(length, np.uint8)) for length in range(5, 401)]
    latents = [_npy(np.ones((4, height, 12 - height), np.float16)) for height in range(4, 9)]
    for number, (score, luck, chance) in enumerate(random.random((N_SAMPLES, 3)).tolist()):
        meta = {"url": f"https://example.com/{number}.jpg", "caption": texts[number % 1000], "status": "success"}
        meta |= {"width": 512, "height": 384, "exif": "{}", "sha256": f"{number:064x}"}
        if number % 40:
            meta["aesthetic"] = 10 * score if number % 20 else None
        arrays = {"codes.npy": codes[int(luck * len(codes))], "z.npy": latents[int(chance * len(latents))]}
        yield {"json": json.dumps(meta).encode(), **arrays}


def _npy(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()
