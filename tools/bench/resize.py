"""`resize` on untidy photos of mixed sizes, against a script of webdataset and Pillow."""

import io
import multiprocessing
import os
import shutil
import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import wdsproc
from bench.data import _draw_photo, write_samples
from bench.harness import compare, core_counts, rate, report, run_seconds

_SHORT_SIDE, _QUALITY = 256, 95
_N_DISTINCT, _N_SHARDS = 100, 4


def main(folder: Path) -> None:
    """Both sides decode PNG with Pillow, and a few large PNGs take as long as all the JPEGs. So they get a row."""
    photos = list(untidy_photos())
    jpegs = [photo for photo in photos if "jpg" in photo]
    _compare(folder / "jpegs", "JPEGs", jpegs, n_samples=1920, takes_short_cuts=False, target=2)
    _compare(folder / "mixed", "with 4% PNGs", photos, n_samples=600, takes_short_cuts=False, target=2)
    _compare(folder / "fast", "JPEGs, `fast` against draft mode", jpegs, 960, takes_short_cuts=True, target=None)


def _compare(
    folder: Path, title: str, photos: list[dict], n_samples: int, takes_short_cuts: bool, target: float | None
) -> None:
    shards = write_samples(folder / "raw", islice(cycle(photos), n_samples), n_samples // _N_SHARDS)
    ours = partial(our_rate, shards, folder / "ours", takes_short_cuts)
    compare(title, core_counts()[-1], ours, partial(script_rate, shards, folder / "script", takes_short_cuts), target)
    ideals = [np.asarray(_shrunk(_open(photo), takes_short_cuts=False)) for photo in photos]
    our_psnr, their_psnr = (_psnr(folder / side, ideals) for side in ("ours", "script"))
    figures = f"{our_psnr:.2f} dB against {their_psnr:.2f} dB"
    report(f"{title}, PSNR", figures, "at most 0.1 dB less", our_psnr >= their_psnr - 0.1)
    shutil.rmtree(folder)


def untidy_photos() -> Iterator[dict[str, bytes]]:
    """From 200 to 3,000 px on the long side. Some are turned, progressive, grey, CMYK, or transparent PNGs."""
    random = np.random.default_rng(0)
    for number, long_side in enumerate(random.permutation(np.geomspace(200, 3000, _N_DISTINCT)).astype(int)):
        width, height = random.permutation([long_side, int(long_side / random.uniform(1, 1.8))])
        image, exif = Image.fromarray(_draw_photo(width, height, random)), Image.Exif()
        file, extension = io.BytesIO(), "jpg"
        if number % 25 == 0:
            image.putalpha(Image.radial_gradient("L").resize(image.size))
            image.save(file, extension := "png")
        else:
            exif[274] = 6 if number % 10 == 1 else 1
            image = image.convert({2: "L", 3: "L", 4: "CMYK"}.get(number % 50, "RGB"))
            image.save(file, "JPEG", quality=int(random.integers(70, 96)), exif=exif, progressive=number % 10 == 7)
        yield {extension: file.getvalue(), "txt": f"photo {number}".encode()}


def our_rate(shards: Path, output: Path, is_fast: bool) -> float:
    shutil.rmtree(output, ignore_errors=True)
    step = {"use": "resize", "from": {"field": "jpg;png", "fast": is_fast}, "size": _SHORT_SIDE, "quality": _QUALITY}

    recipe = {"input": shards, "output": output, "keep": ["txt"], "steps": {"small": step}}
    summary = wdsproc.run(recipe, device="cpu")
    return summary.n_out / run_seconds(summary, output)


def script_rate(shards: Path, output: Path, takes_short_cuts: bool) -> float:
    """One process for each core. It copies small JPEGs, and does not check that they are whole."""
    import webdataset  # noqa: F401

    output.mkdir(exist_ok=True)

    def run() -> int:
        with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
            work = partial(_resize_shard, output, takes_short_cuts)
            return sum(pool.imap_unordered(work, sorted(shards.glob("*.tar"))))

    return rate(run)


def _resize_shard(output: Path, takes_short_cuts: bool, shard: Path) -> int:
    import webdataset

    done = 0
    with webdataset.TarWriter(str(output / shard.name)) as writer:
        for sample in webdataset.WebDataset([str(shard)], shardshuffle=False):
            image = _open(sample)
            if image.format == "JPEG" and image.mode != "CMYK" and min(image.size) <= _SHORT_SIDE:
                small = sample["jpg"]
            else:
                _shrunk(image, takes_short_cuts).save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
                small = file.getvalue()
            writer.write({"__key__": sample["__key__"], "txt": sample["txt"], "small.jpg": small})
            done += 1
    return done


def _open(sample: dict[str, bytes]) -> Image.Image:
    return Image.open(io.BytesIO(sample.get("jpg") or sample["png"]))


def _shrunk(image: Image.Image, takes_short_cuts: bool) -> Image.Image:
    """It is turned only once it is small. The short cuts are those of Pillow's own `thumbnail`."""
    short_side = min(image.size)
    size = tuple(side * min(_SHORT_SIDE, short_side) // short_side for side in image.size)
    if image.mode == "RGBA":
        flat = Image.new("RGB", image.size, "white")
        flat.paste(image, mask=image)
        image = flat
    drafted = image.draft(None, (2 * size[0], 2 * size[1])) if takes_short_cuts else None
    small = image.resize(size, Image.Resampling.BICUBIC, drafted and drafted[1], 2.0 if takes_short_cuts else None)
    return ImageOps.exif_transpose(small).convert("RGB")


def _psnr(output: Path, ideals: list[np.ndarray]) -> float:
    """Of the stored files, against Pillow's resizing of each whole picture before any compression."""
    with tarfile.open(min(output.glob("*.tar"))) as tar:
        files = (tar.extractfile(member) for member in tar if member.name.endswith(".small.jpg"))
        pictures = [ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in islice(files, len(ideals))]
    errors = [np.square(np.asarray(it, float) - ideal).mean() for it, ideal in zip(pictures, ideals, strict=True)]
    return float(10 * np.log10(255**2 / np.mean(errors)))
