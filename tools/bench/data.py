"""Shards shaped like TLT12's: 32 JPEGs of 128 px and four small members a sample, each with a PAX header."""

import io
import shutil
import tarfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

_DISTINCT_SEQUENCES = 16


def write_shards(folder: Path, n_shards: int, n_samples: int, kind: str = "sequences") -> list[str]:
    folder.mkdir(parents=True)
    paths = [folder / f"shard-{number:05d}.tar" for number in range(n_shards)]
    with tarfile.open(paths[0], "w") as tar:
        for number in range(n_samples):
            for field, data in {"sequences": sequences, "photos": photos}[kind]()[number % _DISTINCT_SEQUENCES].items():
                member = tarfile.TarInfo(f"{number:08d}.{field}")
                member.size, member.mtime = len(data), 1_700_000_000.25  # The fraction forces a PAX header.
                tar.addfile(member, io.BytesIO(data))
            tar.members.clear()
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    return list(map(str, paths))


def write_samples(folder: Path, samples: Iterable[dict[str, bytes]], per_shard: int) -> Path:
    from wdsproc.convert.writer import ShardLimits, new_dataset
    from wdsproc.format.samples.sample import Sample

    with new_dataset(folder, ShardLimits(max_samples=per_shard)) as writer:
        for number, members in enumerate(samples):
            writer.add(Sample.from_bytes(f"{number:08d}", members))
        writer.finish({})
    return folder


@cache
def photos() -> list[dict[str, bytes]]:
    """One 500 x 375 JPEG with about a photograph's detail and size, and a caption."""
    from PIL import Image

    random, samples = np.random.default_rng(0), []
    for number in range(_DISTINCT_SEQUENCES):
        layers = (Image.fromarray(random.integers(0, 256, (3 * n, 4 * n, 3), np.uint8)) for n in (1, 4, 16, 64))
        pixels = sum(
            np.asarray(layer.resize((500, 375))) * share
            for layer, share in zip(layers, (0.4, 0.3, 0.2, 0.1), strict=True)
        )
        Image.fromarray(pixels.astype(np.uint8)).save(jpeg := io.BytesIO(), "JPEG", quality=90)
        samples.append({"jpg": jpeg.getvalue(), "txt": f"a picture of coloured noise, number {number}".encode()})
    return samples


@cache
def sequences() -> list[dict[str, bytes]]:
    from demo.sequences import draw_sequence  # With SciPy, which would swell the processes that we measure.

    random = np.random.default_rng(0)
    drawn = (draw_sequence(number, random) for number in range(_DISTINCT_SEQUENCES))
    return [{field: data for field, data in members.items() if field != "caption.txt"} for members in drawn]
