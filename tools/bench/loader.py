"""Loading shuffled batches, against webdataset. Each side uses the number of workers that suits it best."""

import io
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from bench import steps
from bench.data import write_shards
from bench.harness import compare, core_counts, on_cores, rate


def main(folder: Path) -> None:
    for name, n_shards, n_samples in (("long", 16, 1000), ("medium", 2, 1000), ("short", 2, 240)):
        raw = write_shards(folder / f"{name}-raw", n_shards, n_samples)
        on_cores(2, partial(_attach, raw, folder / name))
    for title, job, dataset, target in (
        ("one array per sample", "array", "long", 50),
        ("frames, uint8", "uint8", "medium", 4),
        ("frames, wdsproc.tlt12's floats", "float", "medium", 3.5),
    ):
        for cores in core_counts():
            ours = partial(best_rate, wdsproc_loader, job, folder / dataset, cores)
            compare(title, cores, ours, partial(best_rate, webdataset_loader, job, folder / "short", cores), target)
    ours, theirs = (partial(best_rate, make, "array", folder / "medium", 1) for make in (wdsproc_loader, wids_loader))
    compare("one array per sample, against wids", 1, ours, theirs, None, n_rounds=1)


def best_rate(make, job: str, folder: Path, cores: int) -> float:
    """A whole epoch, with opening the dataset and starting the workers. Imports are not timed."""
    import webdataset  # noqa: F401
    import wids  # noqa: F401

    from wdsproc import make_loader, tlt12  # noqa: F401

    def epoch(workers: int) -> int:
        done = 0
        for batch in make(job, folder, 64 if job == "array" else 16, workers):
            done += len(batch["frames" if "frames" in batch else "array"])
            batch.get("frames", batch.get("array")).reshape(-1)[::1024].sum()  # Touch every page, as a trainer would.
        return done

    warnings.simplefilter("ignore")
    return max(rate(partial(epoch, workers)) for workers in (0, cores))


def wdsproc_loader(job: str, folder: Path, batch_size: int, workers: int):
    import wdsproc

    if job == "float":
        return wdsproc.tlt12.make_loader(folder, batch_size, workers)
    fields = {"array": "new.npy"} if job == "array" else {"frames": "frame_*.jpg"}
    return wdsproc.make_loader(wdsproc.ShardDataset(folder, fields), batch_size, workers, persistent_workers=False)


def webdataset_loader(job: str, folder: Path, batch_size: int, workers: int):
    import torch
    import webdataset

    def decode(sample: dict) -> dict:
        if job == "array":
            return {"array": torch.from_numpy(np.load(io.BytesIO(sample["new.npy"])))}
        members = (sample[field] for field in sorted(sample) if field.endswith(".jpg"))
        frames = np.stack([np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for data in members])
        frames = torch.from_numpy(frames).permute(0, 3, 1, 2)
        if job == "uint8":
            return {"frames": frames}
        arrays = {field: np.load(io.BytesIO(sample[field])) for field in sample if field.endswith(".npy")}
        return {"frames": frames.float().div_(255), **arrays}

    suffix = {"array": ".new.npy", "uint8": ".jpg", "float": ""}[job]
    shards = sorted(map(str, folder.glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=10, select_files=lambda name: name.endswith(suffix))
    return torch.utils.data.DataLoader(samples.shuffle(1000).map(decode), batch_size, num_workers=workers)


def wids_loader(job: str, folder: Path, batch_size: int, workers: int):
    import torch
    import wids

    def decode(sample: dict) -> dict:
        return {"array": torch.from_numpy(np.load(sample[".new.npy"]))}

    dataset = wids.ShardListDataset(
        str(folder / "dataset_info.json"), localname=lambda url: url, transformations=[decode]
    )
    return torch.utils.data.DataLoader(dataset, batch_size, sampler=wids.ShardedSampler(dataset), num_workers=workers)


def _attach(shards: list[str], output: Path) -> None:
    from wdsproc import run

    run(steps.recipe("small_array", shards, output), device="cpu")
