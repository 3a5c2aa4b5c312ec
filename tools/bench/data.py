"""The benchmarks' samples. All are drawn from fixed seeds."""

import io
import shutil
import tarfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

WORDS = [f"w{number}" for number in range(1000)]
SEQUENCE_FRAMES = 32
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
    """One 500 x 375 JPEG, and a caption."""
    return _photo_samples([(500, 375)] * _DISTINCT_SEQUENCES)


@cache
def mixed_photos() -> list[dict[str, bytes]]:
    """JPEGs of 300 to 900 px a side."""
    return _photo_samples(np.random.default_rng(0).integers(300, 901, (100, 2)).tolist())


@cache
def large_photos() -> list[dict[str, bytes]]:
    """JPEGs of 10 megapixels, in a camera's proportions."""
    return _photo_samples([(3648, 2736), (2736, 3648), (3872, 2592), (4224, 2376)])


@cache
def short_videos() -> list[dict[str, bytes]]:
    """H.264 of 8 to 24 frames, at 360p and 480p, in which the camera pans over a photo."""
    import av

    random, samples = np.random.default_rng(0), []
    for n_frames in range(8, 25):
        width, height = (640, 360) if n_frames % 2 else (854, 480)
        scene = _draw_photo(width + 4 * n_frames, height, random)
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            stream = container.add_stream("libx264", 8, {"preset": "veryfast"}, width=width, height=height)
            for left in range(0, 4 * n_frames, 4):
                pixels = np.ascontiguousarray(scene[:, left : left + width])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
        samples.append({"mp4": file.getvalue()})
    return samples


def captions(count: int) -> list[str]:
    random = np.random.default_rng(0)
    return [
        " ".join(WORDS[at] for at in random.integers(len(WORDS), size=random.integers(6, 30))) for _ in range(count)
    ]


def _photo_samples(sizes: Iterable[tuple[int, int]]) -> list[dict[str, bytes]]:
    from PIL import Image

    random, samples = np.random.default_rng(0), []
    for number, (width, height) in enumerate(sizes):
        Image.fromarray(_draw_photo(width, height, random)).save(jpeg := io.BytesIO(), "JPEG", quality=90)
        samples.append({"jpg": jpeg.getvalue(), "txt": f"a picture of coloured noise, number {number}".encode()})
    return samples


def _draw_photo(width: int, height: int, random: np.random.Generator) -> np.ndarray:
    """Noise at four scales. As a JPEG it takes about 2 bits a pixel, as a photograph does."""
    from PIL import Image

    pixels = np.zeros((height, width, 3), np.float32)
    for scale, share in ((128, 0.4), (32, 0.3), (8, 0.2), (2, 0.1)):
        noise = random.integers(0, 256, (height // scale + 1, width // scale + 1, 3), np.uint8)
        pixels += np.asarray(Image.fromarray(noise).resize((width, height))) * np.float32(share)
    return pixels.astype(np.uint8)


@cache
def sequences() -> list[dict[str, bytes]]:
    """As in TLT12: 32 JPEGs of 128 px and four small members."""
    from demo.sequences import draw_sequence  # With SciPy, which would swell the processes that we measure.

    random = np.random.default_rng(0)
    drawn = (draw_sequence(number, random) for number in range(_DISTINCT_SEQUENCES))
    return [{field: data for field, data in members.items() if field != "caption.txt"} for members in drawn]
