"""The minimum, maximum, mean and standard deviation of each dimension. Those of two parts can be added."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Moments:
    count: int
    min: np.ndarray
    max: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        rows = rows.astype(np.float64)
        return cls(len(rows), rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0), rows.std(axis=0))

    def __add__(self, other: "Moments") -> "Moments":
        count, step = self.count + other.count, other.mean - self.mean
        share = other.count / count
        variance = (1 - share) * self.std**2 + share * other.std**2 + share * (1 - share) * step**2
        low, high = np.minimum(self.min, other.min), np.maximum(self.max, other.max)
        return Moments(count, low, high, self.mean + share * step, np.sqrt(variance))

    def as_json(self) -> dict[str, list[float]]:
        """Return them in the layout of LeRobot's stats.json."""
        return {name: getattr(self, name).tolist() for name in ("min", "max", "mean", "std")} | {"count": [self.count]}
