"""Find repeated keys with 8 bytes of memory for each sample, by comparing the keys' hashes."""

from collections.abc import Iterable

import numpy as np
import xxhash


def key_hash(key: str) -> int:
    """Hash a key to 64 bits. A key that comes from a file name or from JSON may hold lone surrogates."""
    return xxhash.xxh3_64_intdigest(key.encode(errors="surrogatepass"))


def key_hashes(keys: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(key_hash, keys), np.uint64)


def repeated_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return the hashes that occur more than once. To save memory, this sorts `hashes` in place."""
    hashes.sort()
    return np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
