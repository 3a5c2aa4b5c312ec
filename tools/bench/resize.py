"""`resize` on untidy photos of mixed sizes, against a script of webdataset and Pillow. Start-up is timed too."""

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

from bench.data import _draw_photo, write_samples
from bench.harness import core_counts, rate, report, report_ratio, take_turns

_SHORT_SIDE, _QUALITY = 256, 95
_N_SAMPLES, _N_DISTINCT, _N_SHARDS = 2800, 100, 4


def main(folder: Path) -> None:
    photos = list(untidy_photos())
    shards = write_samples(folder / "raw", islice(cycle(photos), _N_SAMPLES), _N_SAMPLES // _N_SHARDS)
    sides = {
        "resize": partial(our_rate, shards, folder / "resize", False),
        "Pillow": partial(script_rate, shards, folder / "Pillow", False),
        "fast": partial(our_rate, shards, folder / "fast", True),
        "draft": partial(script_rate, shards, folder / "draft", True),
    }
    n_cores = core_counts()[-1]
    rates = dict(zip(sides, take_turns([(n_cores, side) for side in sides.values()]), strict=True))
    cores = f"{n_cores} core{'s' * (n_cores > 1)}"
    report_ratio(f"against Pillow, {cores}", rates["resize"], rates["Pillow"], 2)
    report_ratio(f"`fast` against Pillow's draft mode, {cores}", rates["fast"], rates["draft"], None)

    ideals = [np.asarray(_shrunk(_open(photo), takes_short_cuts=False)) for photo in photos]
    psnr = {name: _psnr(folder / name, ideals) for name in sides}
    for ours, theirs in (("resize", "Pillow"), ("fast", "draft")):
        figures = f"{psnr[ours]:.2f} dB against {psnr[theirs]:.2f} dB"
        report(f"PSNR of {ours} against {theirs}", figures, "at most 0.1 dB less", psnr[ours] >= psnr[theirs] - 0.1)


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

    def run() -> int:
        import wdsproc

        recipe = {"input": shards, "output": output, "keep": ["txt"], "steps": {"small": step}}
        return wdsproc.run(recipe, device="cpu").n_out

    return rate(run)


def script_rate(shards: Path, output: Path, takes_short_cuts: bool) -> float:
    """One process for each core. It copies small JPEGs, and does not check that they are whole."""
    output.mkdir(exist_ok=True)

    def run() -> int:
        import webdataset  # noqa: F401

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
