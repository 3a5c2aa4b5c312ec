"""Embeddings as directions, for `normalize`, `similarity` and `search`."""

from typing import Any

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.steps.base import Contents


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors to length 1 along the last axis. A vector of zeros stays as it is."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    unit: np.ndarray = vectors / np.where(lengths == 0, 1, lengths)
    return unit


def embedding_rows(value: Any, contents: Contents) -> np.ndarray:
    """Return embeddings as rows (K, D): one for each caption in a list, and otherwise a single row.

    Frames, patches and tokens count as their mean.
    """
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.ndim and value.size):
        raise SampleError("it has no array of numbers there")
    if not np.isfinite(value).all():
        raise SampleError("it holds NaN or infinity")
    is_list = contents.of == "text" and value.ndim > (1 if contents.is_pooled else 2)
    grouped = value.reshape(len(value) if is_list else 1, -1, value.shape[-1])
    rows: np.ndarray = grouped[:, 0] if grouped.shape[1] == 1 else grouped.mean(axis=1, dtype=np.float64)
    return rows
