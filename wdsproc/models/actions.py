"""Selecting and normalising a chunk of actions before FAST, and wrapping its tokens afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from wdsproc.errors import SampleError

Normalize = Literal["quantile", "quantile_clipped", "openpi", "mean_std", "min_max", "none"]
Vocabulary = Literal["plain", "paligemma"]

STATISTICS_OF: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("quantile", "quantile_clipped", "openpi"), ("q01", "q99")),
    "mean_std": ("mean", "std"),
    "min_max": ("min", "max"),
    "none": (),
}

_PALIGEMMA_LAST = 257_023  # Its vocabulary's last id, less the 128 that are reserved.
_BOS, _ACTION, _END = [2], [4022, 235292, 235248], [235371, 1]  # "<bos>", "Action: " and "|<eos>".


@dataclass(frozen=True)
class Selection:
    """Which dimensions of a chunk are kept, and from which the state is subtracted.

    All dimensions are numbered as in the stored chunk.
    """

    dims: Sequence[int] | None = None
    is_relative: bool = False
    relative_dims: Sequence[int] | None = None
    width: int | None = None  # The stored chunk's width, if the statistics give it.

    def apply(self, chunk: Any, state: Any = None) -> np.ndarray:
        """Return the chosen dimensions of a chunk (H, D), minus the state if the actions are relative."""
        if not (isinstance(chunk, np.ndarray) and chunk.ndim == 2 and chunk.size and chunk.dtype.kind in "iuf"):
            found = f"{chunk.dtype} {chunk.shape}" if isinstance(chunk, np.ndarray) else f"{chunk!r:.60}"
            raise SampleError(f"a chunk is an array of numbers (H, D), not {found}")
        width = chunk.shape[1]
        if self.width not in (None, width):
            raise SampleError(f"the chunk is {width} wide, and the statistics are of {self.width} dimensions")
        if (last := max(self.dims or self.relative_dims or [0])) >= width:
            raise SampleError(f"the chunk is {width} wide, so it has no dimension {last}")
        if chunk.dtype.kind != "f" or chunk.dtype == np.float16:
            chunk = chunk.astype(np.float32 if chunk.dtype == np.float16 else np.float64)
        chosen: np.ndarray = chunk if self.dims is None else chunk[:, self.dims]
        return chosen - self.offset(state, chosen.shape[1]).astype(chosen.dtype) if self.is_relative else chosen

    def offset(self, state: Any, n_chosen: int) -> np.ndarray:
        """Return what is subtracted from each chosen dimension."""
        if not (isinstance(state, np.ndarray) and state.ndim and state.size == state.shape[-1]):
            raise SampleError(f"the state must be one array (D,), not {getattr(state, 'shape', None) or state!r:.60}")
        dims = list(self.dims or range(n_chosen))
        moved = self.relative_dims or dims
        if state.size <= max(moved) or not (self.dims or self.relative_dims or state.size == n_chosen):
            raise SampleError(f"the state is {state.size} wide. Name the dimensions that it shares in `relative_dims`")
        offset = np.zeros(n_chosen)
        offset[[dims.index(dim) for dim in moved]] = state.reshape(-1)[moved]
        return offset


@dataclass(frozen=True)
class Normalizer:
    """Normalises actions.

    Its formulas have LeRobot's and openpi's order and precision, as one bit can change a token.
    """

    method: Normalize
    statistics: Mapping[str, Sequence[float]]  # Of the chosen dimensions.

    def apply(self, chunks: np.ndarray) -> np.ndarray:
        if self.method == "none":
            return chunks
        low, high, span = self._range(np.dtype(np.float64) if self.method == "openpi" else chunks.dtype)
        normalised: np.ndarray
        with np.errstate(all="ignore"):
            if self.method == "mean_std":
                normalised = (chunks - low) / span
            elif self.method == "quantile_clipped":
                normalised = np.where(np.isfinite(chunks), 2 * (chunks.clip(low, high) - low) / span - 1, chunks)
            else:
                normalised = 2 * (chunks - low) / span - 1
        return normalised

    def undo(self, chunks: np.ndarray) -> np.ndarray:
        if self.method == "none":
            return chunks
        low, _, span = self._range(chunks.dtype)
        actions: np.ndarray = (chunks if self.method == "mean_std" else (chunks + 1) / 2) * span + low
        return actions

    def _range(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        first, second = (np.array(self.statistics[name], dtype) for name in STATISTICS_OF[self.method])
        if self.method == "mean_std":
            return first, second, second + 1e-8
        span = second - first
        if self.method == "openpi":
            return first, second, span + 1e-6
        return first, second, span.clip(1e-8) if self.method == "quantile_clipped" else np.where(span, span, 1e-8)


def wrap(ids: list[int], vocabulary: Vocabulary) -> tuple[list[int], slice]:
    """Return the sequence to store, and the slice of it that holds the chunk's own tokens."""
    if vocabulary == "plain":
        return ids, slice(0, len(ids))
    start = len(_BOS + _ACTION)
    return [*_BOS, *_ACTION, *(_PALIGEMMA_LAST - id for id in ids), *_END], slice(start, start + len(ids))


def unwrap(tokens: list[int], vocabulary: Vocabulary) -> list[int]:
    """Undo `wrap`. The wrapper may be absent, as in a model's own output or in the tokens under `code_mask`."""
    if vocabulary == "plain":
        return tokens
    for prefix in (_BOS, _ACTION):
        tokens = tokens[len(prefix) :] if tokens[: len(prefix)] == prefix else tokens
    if _END[0] in tokens:
        tokens = tokens[: tokens.index(_END[0])]
    return [_PALIGEMMA_LAST - token for token in tokens]
