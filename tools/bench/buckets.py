"""Photos in the 17 aspect buckets that sd-scripts makes by default, and that rule as a script would write it."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from bench.data import _photo_samples, captions

SIDE = 512  # Of the square bucket.
_WIDE = [(576, 448), (640, 384), (704, 320), (768, 320), (832, 256), (896, 256), (960, 256), (1024, 256)]
BUCKETS = [(SIDE, SIDE), *_WIDE, *(size[::-1] for size in _WIDE)]  # Width and height.


def buckets_around(side: int) -> list[tuple[int, int]]:
    """The same buckets for another square, where `bucket_step` is an eighth of its side."""
    return [(width * side // SIDE, height * side // SIDE) for width, height in BUCKETS]


def nearest_bucket(width: int, height: int) -> tuple[int, int]:
    return min(BUCKETS, key=lambda bucket: abs(bucket[0] / bucket[1] - width / height))


@cache
def bucketed_photos() -> list[dict[str, bytes]]:
    """Three JPEGs for each bucket in turn, with 1.1 to 2.5 times its sides: 0.3 to 1.6 megapixels."""
    random = np.random.default_rng(0)
    sizes = [np.array(bucket) * random.uniform(1.1, 2.5) * (1, random.uniform(0.98, 1.02)) for bucket in BUCKETS * 3]
    return _photo_samples(np.round(sizes).astype(int).tolist())


def shuffled_photos(count: int) -> Iterator[dict[str, bytes]]:
    """Every bucket is equally likely, which leaves the most batches unfilled. No caption repeats."""
    photos, random = bucketed_photos(), np.random.default_rng(0)
    for caption in captions(count):
        yield photos[random.integers(len(photos))] | {"txt": caption.encode()}
