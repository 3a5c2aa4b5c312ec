"""Curation, on two cores. A time is of the whole command, and memory is its peak resident size."""

import io
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.data import captions, mixed_photos, write_samples
from bench.harness import compare, on_cores, rate, report
from bench.run import copy_rate
from bench.steps import peak_megabytes

N_SAMPLES, WIDTH, PER_SHARD = 1_000_000, 384, 10_000
PLANTED_COSINE, THRESHOLD = 0.97, 0.95
N_PHOTOS, N_THUMBNAILS = 5_000, 50_000


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s ({self.cpu_seconds:.0f} s of CPU), {self.megabytes:.0f} MB"


def main(folder: Path) -> None:
    for part in (packing, exact_dedup, near_dedup):
        (own := folder / part.__name__).mkdir()
        part(own)
        shutil.rmtree(own)


def exact_dedup(folder: Path) -> None:
    """A tenth of the samples repeat an earlier one. Members have 100 to 2,000 bytes, and come with a caption."""
    random = np.random.default_rng(0)
    origins = np.arange(N_SAMPLES)
    copies = random.choice(np.arange(1, N_SAMPLES), N_SAMPLES // 10, replace=False)
    origins[copies] = random.integers(copies)
    noise = random.bytes(2000)
    samples = ({"jpg": b"%d " % it + noise[: 100 + it * 7919 % 1900], "txt": b"a caption"} for it in origins.tolist())
    write_samples(folder / "raw", samples, PER_SHARD)
    shutil.rmtree(folder / "raw/.wdsproc")  # Like other people's shards, these have no index and no checksum.
    (folder / "raw/dataset_info.json").unlink()
    spent = on_cores(2, partial(cost, "dedup", folder / "raw", folder / "out", "--from", "jpg"))
    assert json.loads((folder / "out/dataset_info.json").read_text())["n_samples"] == len(np.unique(origins))
    is_met = spent.seconds < 60 and spent.megabytes < 1000
    report(f"exact dedup, {N_SAMPLES:,} samples", str(spent), "60 s, 1 GB", is_met)


def near_dedup(folder: Path) -> None:
    find_planted_pairs(folder, "without structure", _without_structure)
    find_planted_pairs(folder, "in uneven topics", _in_topics)


def find_planted_pairs(folder: Path, title: str, draw: Callable[[np.random.Generator], Iterator[np.ndarray]]) -> None:
    from wdsproc.format.samples.arrays import encode_npy
    from wdsproc.viewer.overview import overview

    random = np.random.default_rng(0)
    vectors = np.concatenate(list(draw(random)))
    pairs = np.sort(random.choice(N_SAMPLES, (N_SAMPLES // 50, 2), replace=False))
    vectors[pairs[:, 1]] = _at_cosine(vectors[pairs[:, 0]].astype(np.float32), random)
    write_samples(folder / "raw", ({"e.npy": encode_npy(vector)} for vector in vectors), PER_SHARD)
    del vectors
    arguments = "dedup", folder / "raw", folder / "out", "--from", "e.npy", "--threshold", THRESHOLD
    spent = on_cores(2, partial(cost, *arguments, "--scratch", folder))
    removed = {(int(it["repeats_key"]), int(it["key"])) for it in overview(folder / "out", 0, None)["removed"]}
    n_found = len(removed & set(map(tuple, pairs.tolist())))
    figures = f"{spent}, {n_found / len(pairs):.2%} of pairs, {len(removed) - n_found} others"
    is_met = spent.seconds < 600 and spent.megabytes < 4000 and n_found >= 0.98 * len(pairs)
    report(f"near dedup, {N_SAMPLES:,} {title}", figures, "600 s, 4 GB, 98%", is_met)
    for name in ("raw", "out"):
        shutil.rmtree(folder / name)


def _without_structure(random: np.random.Generator) -> Iterator[np.ndarray]:
    """The hardest case for clusters, since their borders run through the thick of the data."""
    for _ in range(N_SAMPLES // PER_SHARD):
        yield random.standard_normal((PER_SHARD, WIDTH), np.float32).astype(np.float16)


def _in_topics(random: np.random.Generator) -> Iterator[np.ndarray]:
    """As real embeddings are: in a cone, with directions of unequal weight, and a tenth in the largest topic."""
    common, topics = random.standard_normal(WIDTH), random.standard_normal((5000, WIDTH))
    shares, weights = 1 / np.arange(1, len(topics) + 1), np.arange(1, WIDTH + 1) ** -0.25
    for noise in _without_structure(random):
        chosen = random.choice(len(topics), len(noise), p=shares / shares.sum())
        yield ((0.7 * common + topics[chosen] + noise) * weights).astype(np.float16)


def _at_cosine(vectors: np.ndarray, random: np.random.Generator) -> np.ndarray:
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    aside = random.standard_normal(unit.shape)
    aside -= (aside * unit).sum(axis=1, keepdims=True) * unit
    aside /= np.linalg.norm(aside, axis=1, keepdims=True)
    return PLANTED_COSINE * unit + np.sqrt(1 - PLANTED_COSINE**2) * aside


def packing(folder: Path) -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    table, output = folder / "table.parquet", folder / "out"
    for title, pictures, n_rows in (("thumbnails", _thumbnails, N_THUMBNAILS), ("photos", _photos, N_PHOTOS)):
        on_cores(2, partial(write_parquet, table, pictures, n_rows))
        ours = partial(our_rate, table, output)
        compare(f"pack Parquet, {title}", 2, ours, partial(loop_rate, table, output), 3)
    # The photos' shards are as large as their table, so a copy shows what the disk allows.
    copy = partial(copy_rate, [str(table)], N_PHOTOS, output, syncs=True)
    compare("the photos, against cp and fsync", 2, ours, copy, None)
    peaks, sizes = [], []
    for n_rows in (N_PHOTOS // 2, N_PHOTOS * 2):
        on_cores(2, partial(write_parquet, table, _photos, n_rows, rows_in_group=n_rows))
        shutil.rmtree(output)
        peaks.append(on_cores(2, partial(cost, "pack", "table", table, output)).megabytes)
        sizes.append(table.stat().st_size / 1e6)
    figures = f"{peaks[0]:.0f} MB to {peaks[1]:.0f} MB = {peaks[1] / peaks[0] - 1:+.0%}"
    title = f"one row group of {sizes[0]:.0f} MB to {sizes[1]:.0f} MB"
    report(title, figures, "under +25%", peaks[1] / peaks[0] < 1.25)


def _photos() -> list[bytes]:
    return [sample["jpg"] for sample in mixed_photos()]


def _thumbnails() -> list[bytes]:
    """PNGs of 32 px, as in CIFAR."""
    from PIL import Image

    files = []
    for photo in _photos():
        Image.open(io.BytesIO(photo)).resize((32, 32)).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    return files


def write_parquet(path: Path, pictures: Callable[[], list[bytes]], n_rows: int, rows_in_group: int = 100) -> None:
    """The Hub has 100 pictures in a row group. A number follows each, or Parquet would store equal ones once."""
    import datasets

    files = pictures()
    columns = {
        "image": [{"bytes": files[number % len(files)] + b"%d" % number, "path": None} for number in range(n_rows)],
        "caption": captions(n_rows),
        "label": [number % 10 for number in range(n_rows)],
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset.to_parquet(path, batch_size=rows_in_group)


def our_rate(table: Path, output: Path) -> float:
    import wdsproc.convert.table.parquet  # noqa: F401  Importing is timed on neither side.
    from wdsproc.convert.table.pack import TableOptions, pack_table
    from wdsproc.convert.writer import ShardLimits

    shutil.rmtree(output, ignore_errors=True)
    return rate(lambda: next(pack_table([table], output, ShardLimits(), TableOptions())).info["n_samples"])


def loop_rate(table: Path, output: Path) -> float:
    """The loop at its best: it streams, and does not decode the pictures."""
    import datasets
    import webdataset

    def loop() -> int:
        with webdataset.TarWriter(str(output / "all.tar")) as writer:
            for number, row in enumerate(rows):
                writer.write({"__key__": f"{number:09d}", "image.jpg": row.pop("image")["bytes"], "json": row})
        return number + 1

    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    rows = datasets.IterableDataset.from_parquet(str(table)).cast_column("image", datasets.Image(decode=False))
    return rate(loop)


def cost(*arguments: object) -> Cost:
    """Of a command, with its imports. Call this in a fresh process."""
    started, cpu_started = time.perf_counter(), time.process_time()
    from wdsproc.cli.main import app

    with redirect_stdout(io.StringIO()):
        app(list(map(str, arguments)), standalone_mode=False)
    return Cost(time.perf_counter() - started, time.process_time() - cpu_started, peak_megabytes())
