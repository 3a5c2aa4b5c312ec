"""The noise of a sampled latent."""

import numpy as np
import xxhash


def noise_source(seed: int, key: str | None) -> np.random.RandomState:
    """Make a generator from only the seed and the key, so that batches, workers and interruptions change no noise."""
    owner = () if key is None else (xxhash.xxh3_64_intdigest(key.encode(errors="surrogateescape")),)
    # RandomState gives the same numbers in every NumPy, which Generator does not promise.
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=owner)))
