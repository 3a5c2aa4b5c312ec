"""Loading from a web server that adds 50 ms to each request, with a cache a quarter of the dataset's size."""

import io
import json
import os
import shutil
import threading
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from urllib.request import urlopen

import numpy as np

from bench.data import write_samples
from bench.harness import compare, on_cores, rate, report
from bench.web_server import serving

N_SHARDS, N_EACH, BATCH_SIZE, N_WORKERS = 128, 256, 16, 4
RANGED_BATCHES = 200  # A whole epoch of ranged reads would take minutes, at the same rate.


def main(folder: Path) -> None:
    os.environ["no_proxy"] = "127.0.0.1"
    on_cores(2, partial(write_latents, folder / "latents", N_SHARDS, N_EACH, (4, 64, 64)))
    sizes = {f"latents/{path.name}": path.stat().st_size for path in (folder / "latents").glob("*.tar")}
    cache_size = sum(sizes.values()) // 4
    with serving(folder) as url:
        ours = partial(cached_rate, f"{url}/latents", folder / "cache", cache_size)
        compare("first epoch, against webdataset", 2, ours, partial(webdataset_rate, url, sorted(sizes)), 1)
        compare("first epoch, against our ranged reads", 2, ours, partial(ranged_rate, f"{url}/latents"), 5)

        ranges_sent(url)
        peak = peak_size(folder / "cache", partial(on_cores, 2, ours))
        sent = ranges_sent(url)
    # A shard that finds no room as one group of shards gives way to the next has a few samples read by range.
    downloads = [sum(start == 0 and stop > 1 << 20 for start, stop in sent[name]) for name in sizes]
    share = sum(stop - start for name in sizes for start, stop in sent[name]) / sum(sizes.values())
    figures = f"{min(downloads)} to {max(downloads)}, and {share:.4f} times the shards' bytes in all"
    report("downloads of each shard", figures, "1", set(downloads) == {1} and share < 1.01)
    report("cache at its largest", f"{peak / 1e6:.1f} MB of {cache_size / 1e6:.1f} MB", "within", peak <= cache_size)

    on_cores(2, partial(write_latents, folder / "local", 256, 1000, (384,)))
    wide, narrow = (partial(local_rate, folder / "local", mix) for mix in (128, 16))
    compare("local shards, mix 128 against mix 16", 1, wide, narrow, 0.9, n_rounds=5)


def write_latents(folder: Path, n_shards: int, n_each: int, shape: tuple[int, ...]) -> None:
    np.save(array := io.BytesIO(), np.random.default_rng(0).standard_normal(shape).astype(np.float16))
    write_samples(folder, ({"z.npy": array.getvalue()} for _ in range(n_shards * n_each)), n_each)


def cached_rate(url: str, cache: Path, cache_size: int) -> float:
    """From an empty cache, with opening the dataset and starting the workers."""
    from wdsproc import ShardDataset, make_loader

    shutil.rmtree(cache, ignore_errors=True)
    os.environ["WDSPROC_CACHE"] = str(cache)
    dataset = partial(ShardDataset, url, {"z": "z.npy"}, cache_size=cache_size)
    return rate(lambda: consume(make_loader(dataset(), BATCH_SIZE, N_WORKERS), N_SHARDS * N_EACH))


def ranged_rate(url: str) -> float:
    """Start-up is left out, since it would weigh more here than in a whole epoch."""
    from wdsproc import ShardDataset, make_loader

    batches = iter(make_loader(ShardDataset(url, {"z": "z.npy"}), BATCH_SIZE, N_WORKERS))
    list(islice(batches, 2 * N_WORKERS))
    return rate(lambda: consume(islice(batches, RANGED_BATCHES), RANGED_BATCHES * BATCH_SIZE))


def webdataset_rate(url: str, names: list[str]) -> float:
    import torch
    import webdataset

    def decode(sample: dict) -> dict:
        return {"z": torch.from_numpy(np.load(io.BytesIO(sample["z.npy"])))}

    def epoch() -> int:
        samples = webdataset.WebDataset([f"{url}/{name}" for name in names], shardshuffle=len(names))
        loader = torch.utils.data.DataLoader(samples.shuffle(1000).map(decode), BATCH_SIZE, num_workers=N_WORKERS)
        return consume(loader, N_SHARDS * N_EACH)

    warnings.simplefilter("ignore")
    return rate(epoch)


def local_rate(folder: Path, mix: int) -> float:
    from wdsproc import ShardDataset, make_loader

    dataset = ShardDataset(folder, {"z": "z.npy"})
    return rate(lambda: consume(make_loader(dataset, 64, 0, mix=mix), len(dataset)))


def consume(batches: Iterable[dict], expected: int) -> int:
    done = sum(len(batch["z"]) for batch in batches)
    assert done == expected
    return done


def ranges_sent(url: str) -> dict[str, list[list[int]]]:
    with urlopen(f"{url}/sent") as response:
        return json.load(response)


def peak_size(cache: Path, work) -> int:
    """The most that the cache's shards, indexes and downloads took together, looked at 200 times a second."""
    from wdsproc.format.storage.cache_plans import lock_folder

    shutil.rmtree(cache, ignore_errors=True)
    peak, folder = 0, cache / "limited"
    worker = threading.Thread(target=work)
    worker.start()
    while worker.is_alive():
        worker.join(0.005)
        if folder.exists():
            with suppress(FileNotFoundError), lock_folder(folder):  # Otherwise a file could be counted twice.
                peak = max(peak, sum(path.stat().st_size for path in (*folder.glob("*.*"), *folder.glob("*/*.part"))))
    return peak
