"""Interpolation, rewards and Kendall's tau for a video's embeddings (T, D). This needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from wdsproc.errors import SampleError


def as_trajectory(value: Any, width: int | None = None) -> np.ndarray:
    if not (isinstance(value, np.ndarray) and value.ndim == 2 and value.size and value.dtype.kind in "iuf"):
        found = f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else f"{value!r:.60}"
        raise SampleError(f"embeddings are an array of numbers (T, D), not {found}")
    if width not in (None, value.shape[1]):
        raise SampleError(f"the embeddings are {value.shape[1]} wide, not {width}")
    if not np.isfinite(value).all():
        raise SampleError("the embeddings hold NaN or infinity")
    return value


def at_progress(rows: np.ndarray, progress: np.ndarray) -> np.ndarray:
    """Interpolate linearly between the rows, where the progress 0 is the first row and 1 is the last."""
    position = progress * (len(rows) - 1)
    before = np.floor(position).astype(int)
    share = (position - before)[..., None]
    between: np.ndarray = (1 - share) * rows[before] + share * rows[np.minimum(before + 1, len(rows) - 1)]
    return between


@dataclass(frozen=True)
class Reward:
    """XIRL's reward: the negative distance from the goal, times a scale."""

    goal_emb: np.ndarray  # (1, D)
    distance_scale: float
    is_classifier: bool = False

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return the float64 rewards (T,) of embeddings (T, D). A classifier's reward is its probability."""
        rows = as_trajectory(rows, self.goal_emb.shape[1]).astype(np.float64)
        if self.is_classifier:
            return np.asarray(np.exp(-np.logaddexp(0, -rows[:, 0])))
        return np.asarray(-self.distance_scale * np.linalg.norm(rows - self.goal_emb, axis=1))


def kendalls_tau(videos: Sequence[np.ndarray], distance: str) -> float:
    """Measure how well nearest neighbours keep the order of time.

    This is the mean tau-b over the pairs of videos for which it is defined, or 0 if there is no such pair.
    """
    from scipy.spatial.distance import cdist
    from scipy.stats import kendalltau

    nearest = (cdist(first, second, distance).argmin(axis=1) for first, second in permutations(videos, 2))
    taus = [kendalltau(np.arange(len(found)), found).statistic for found in nearest if np.ptp(found)]
    return float(np.mean(taus)) if taus else 0.0
