"""Shards shaped like TLT12's: 32 JPEGs of 128 px and four small members a sample, each with a PAX header."""

import io
import shutil
import tarfile
from functools import cache
from pathlib import Path

import numpy as np

_DISTINCT_SEQUENCES = 16


def write_shards(folder: Path, n_shards: int, n_samples: int) -> list[str]:
    folder.mkdir(parents=True)
    paths = [folder / f"shard-{number:05d}.tar" for number in range(n_shards)]
    with tarfile.open(paths[0], "w") as tar:
        for number in range(n_samples):
            for field, data in _sequences()[number % _DISTINCT_SEQUENCES].items():
                member = tarfile.TarInfo(f"{number:08d}.{field}")
                member.size, member.mtime = len(data), 1_700_000_000.25  # The fraction forces a PAX header.
                tar.addfile(member, io.BytesIO(data))
            tar.members.clear()
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    return list(map(str, paths))


@cache
def _sequences() -> list[dict[str, bytes]]:
    from demo.sequences import draw_sequence  # With SciPy, which would swell the processes that we measure.

    random = np.random.default_rng(0)
    drawn = (draw_sequence(number, random) for number in range(_DISTINCT_SEQUENCES))
    return [{field: data for field, data in members.items() if field != "caption.txt"} for members in drawn]
