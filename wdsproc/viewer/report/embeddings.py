"""Each embedding field as a map, and what is suspect about it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wdsproc.terminal import count
from wdsproc.viewer.report.summary import SampleSummary

_ENOUGH_TO_JUDGE, _NARROWEST_TO_JUDGE = 8, 4  # Distinct vectors, and their width.
_SAME_DIRECTION, _ON_A_LINE = 0.9995, 0.98
_TINY = 1e-300  # It stands in for a divisor of zero.


def maps_and_warnings(summaries: Sequence[SampleSummary]) -> tuple[list[dict[str, Any]], list[str]]:
    """A map holds the first two principal components of those samples that have the field's commonest width."""
    maps = []
    warnings: list[str] = []
    for name in dict.fromkeys(name for summary in summaries for name in summary.embeddings):
        found = {number: it.embeddings[name] for number, it in enumerate(summaries) if name in it.embeddings}
        width = Counter(map(len, found.values())).most_common(1)[0][0]
        numbers = [number for number, vector in found.items() if len(vector) == width]
        vectors = np.stack([found[number] for number in numbers])
        points, shares = _principal_components(vectors)
        warnings += (f"{name}: {problem}" for problem in _problems(vectors, shares[0]))
        if n_still := sum(name in summary.still for summary in summaries):
            warnings.append(f"{name}: constant over time in {n_still:,} of the {len(found):,} sampled sequences.")
        notes = []
        if n_other := len(found) - len(numbers):
            notes.append(f"It leaves out {count(n_other, 'sample')} in which the field is not {width:,} wide.")
        if n_lacking := len(summaries) - len(found):
            notes.append(f"It leaves out {count(n_lacking, 'sample')} in which the field is missing or unreadable.")
        x, y = points.T.tolist()
        explained = shares.tolist()
        maps.append(
            {"field": name, "width": width, "samples": numbers, "x": x, "y": y, "explained": explained, "notes": notes}
        )
    return maps, warnings


def _principal_components(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points (N, 2), and each axis's share of the variance. An axis that the data does not have is all zeros."""
    directions, sizes, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    n_axes = min(2, len(sizes))
    points, shares = np.zeros((len(vectors), 2)), np.zeros(2)
    points[:, :n_axes] = directions[:, :n_axes] * sizes[:n_axes]
    shares[:n_axes] = sizes[:n_axes] ** 2 / max(np.square(sizes).sum(), _TINY)
    return points, shares


def _problems(vectors: np.ndarray, first_share: float) -> Iterator[str]:
    n_vectors, width = vectors.shape
    if n_vectors < 2:
        return
    if np.ptp(vectors, axis=0).max() <= 1e-5 * np.abs(vectors).max():
        yield f"constant. All {n_vectors:,} sampled embeddings are the same."
        return
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if n_zero := int((lengths == 0).sum()):
        yield f"all zeros in {n_zero:,} of {n_vectors:,} samples."
    if width < _NARROWEST_TO_JUDGE or len(np.unique(vectors, axis=0)) < _ENOUGH_TO_JUDGE:
        return
    # The squared length of the unit vectors' sum is the sum of all their cosines, including each one's with itself.
    total = (vectors / lengths.clip(_TINY)).sum(axis=0)
    mean_cosine = (total @ total - (n_vectors - n_zero)) / (n_vectors * (n_vectors - 1))
    if mean_cosine > _SAME_DIRECTION:
        yield f"collapsed. Two samples have a cosine of {mean_cosine:.5f} on average."
    elif first_share > _ON_A_LINE:
        yield f"collapsed. One direction of its {width:,} holds {first_share:.1%} of the variance."
