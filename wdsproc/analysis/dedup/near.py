"""For each unit vector, find the first one whose cosine with it reaches a threshold.

This is SemDeDup's rule, in the dataset's order: an earlier vector counts even if it is a duplicate itself.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from joblib import cpu_count

from wdsproc.terminal import Progress

_BLOCK = 1024  # Rows on each side of one matrix product.
_DECIMALS = 6  # Cosines are rounded, so that a vector's cosine with its copy is exactly 1.
_CLUSTERS_PER_ROW = 5  # With only one, a third of all close pairs would lie in different clusters.
_TRAINING_ROWS_PER_CLUSTER, _ITERATIONS = 40, 10


def first_matches(vectors: np.ndarray, groups: Sequence[np.ndarray], threshold: float, n_against: int) -> np.ndarray:
    """Find for each row the first row in any of its groups that is close to it, which may be the row itself.

    A group lists its rows in rising order. The first `n_against` rows are never removed, so they match themselves.
    """
    firsts = np.arange(len(vectors))
    total, done = sum(len(rows) ** 2 for rows in groups), 0
    with Progress("compare", "pair") as progress:
        for rows in groups:
            for start in range(int(np.searchsorted(rows, n_against)), len(rows), _BLOCK):
                end = min(start + _BLOCK, len(rows))
                _match_block(vectors, rows[start:end], rows[:end], threshold, firsts)
                done += end**2 - start**2
                progress.update(done / total, done // 2)
    return firsts


def _match_block(
    vectors: np.ndarray, rows: np.ndarray, others: np.ndarray, threshold: float, firsts: np.ndarray
) -> None:
    """Update `firsts` for each of `rows` that is close to an earlier row among `others`.

    The last bits of a matrix product depend on the number of threads. So the product only proposes pairs, with a
    margin that covers its rounding, and `cosines` decides.
    """
    margin = vectors.shape[1] * np.finfo(np.float32).eps + 10**-_DECIMALS
    own = vectors[rows]
    for start in range(0, len(others), _BLOCK):
        block = others[start : start + _BLOCK]
        # A row that has an earlier match is done, which keeps thousands of copies of one picture cheap.
        is_open = firsts[rows] > block[0]
        if not is_open.all():
            rows, own = rows[is_open], own[is_open]
        if not len(rows):
            return
        is_proposed = own @ vectors[block].T >= threshold - margin
        waiting = np.flatnonzero(is_proposed.any(axis=1))
        while len(waiting):
            columns = is_proposed[waiting].argmax(axis=1)
            is_earlier = is_proposed[waiting, columns] & (block[columns] < firsts[rows[waiting]])
            waiting, columns = waiting[is_earlier], columns[is_earlier]
            is_close = cosines(own[waiting], vectors[block[columns]]) >= threshold
            firsts[rows[waiting[is_close]]] = block[columns[is_close]]
            is_proposed[waiting, columns] = False
            waiting = waiting[~is_close]


def cosines(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compute the cosines of unit vectors, pair by pair, in float64."""
    found: np.ndarray = np.multiply(left, right, dtype=np.float64).sum(axis=-1).round(_DECIMALS)
    return found


def clusters_of(vectors: np.ndarray) -> list[np.ndarray]:
    """List the rows in each k-means cluster. A row is in several: those whose centres are nearest to it.

    faiss is given one thread for each call, on blocks of a fixed size, so that the number of cores changes no result.
    """
    import faiss

    n_rows, width = vectors.shape
    n_clusters = min(n_rows, 2 * math.isqrt(n_rows))
    per_row = min(_CLUSTERS_PER_ROW, n_clusters)
    n_training = min(n_rows, n_clusters * _TRAINING_ROWS_PER_CLUSTER)
    training = np.sort(np.random.default_rng(0).choice(n_rows, n_training, replace=False))
    kmeans = faiss.Kmeans(width, n_clusters, niter=_ITERATIONS, spherical=True, seed=0, min_points_per_centroid=1)
    nearest = np.empty((n_rows, per_row), np.int32)

    def assign(start: int) -> int:
        end = min(start + _BLOCK, n_rows)
        nearest[start:end] = kmeans.index.search(vectors[start:end], per_row)[1]
        return end

    pool = ThreadPoolExecutor(cpu_count(), initializer=faiss.omp_set_num_threads, initargs=(1,))
    try:
        with Progress("cluster") as progress:
            pool.submit(kmeans.train, vectors[training]).result()
            for done in pool.map(assign, range(0, n_rows, _BLOCK)):
                progress.update(done / n_rows, done)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    rows = nearest.argsort(axis=None, kind="stable") // per_row
    return np.split(rows, np.bincount(nearest.ravel(), minlength=n_clusters).cumsum()[:-1])
