"""Each embedding field as a map, and what is suspect about it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wdsproc.viewer.report.sampling import SampleSummary

_MOST_MAPS = 8
_ENOUGH_TO_JUDGE = 8
_SAME_DIRECTION, _ON_A_LINE = 0.9995, 0.98


def maps_and_warnings(summaries: Sequence[SampleSummary]) -> tuple[list[dict[str, Any]], list[str]]:
    maps = []
    warnings: list[str] = []
    for name in dict.fromkeys(name for summary in summaries for name in summary.embeddings):
        rows = {at: summary.embeddings[name] for at, summary in enumerate(summaries) if name in summary.embeddings}
        ((width, _),) = Counter(map(len, rows.values())).most_common(1)
        rows = {at: row for at, row in rows.items() if len(row) == width}
        vectors = np.stack(list(rows.values()))
        left, sizes, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
        shares = sizes**2 / max(np.square(sizes).sum(), 1e-300)
        warnings += (f"{name}: {problem}" for problem in _problems(vectors, shares))
        if n_still := sum(name in summary.still for summary in summaries):
            warnings.append(f"{name}: constant over time in {n_still:,} of the {len(rows):,} sampled sequences.")
        x, y = np.pad(left[:, :2] * sizes[:2], ((0, 0), (0, 2))).T[:2].tolist()
        explained = np.pad(shares, (0, 2))[:2].tolist()
        maps.append({"field": name, "width": width, "samples": list(rows), "x": x, "y": y, "explained": explained})
    return maps[:_MOST_MAPS], warnings


def _problems(vectors: np.ndarray, shares: np.ndarray) -> Iterator[str]:
    count, width = vectors.shape
    if count < 2:
        return
    if np.ptp(vectors, axis=0).max() <= 1e-5 * np.abs(vectors).max():
        yield f"constant. All {count:,} sampled embeddings are the same."
        return
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if n_zero := int((lengths == 0).sum()):
        yield f"all zeros in {n_zero:,} of {count:,} samples."
    if width < 4 or len(np.unique(vectors, axis=0)) < _ENOUGH_TO_JUDGE:
        return
    total = (vectors / lengths.clip(1e-300)).sum(axis=0)
    if (cosine := (total @ total - count + n_zero) / (count * (count - 1))) > _SAME_DIRECTION:
        yield f"collapsed. Two samples have a cosine of {cosine:.5f} on average."
    elif shares[0] > _ON_A_LINE:
        yield f"collapsed. One direction of its {width:,} holds {shares[0]:.1%} of the variance."
