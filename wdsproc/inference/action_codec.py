"""`ActionCodec` converts between chunks of actions and a dataset's tokens, using only what the dataset records."""

from typing import Any

import numpy as np

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.storage.addresses import Addresses
from wdsproc.models.actions import unwrap
from wdsproc.steps.builtin.actions.encoder import ActionsEncoder
from wdsproc.steps.contents import ACTION_TOKENS, step_named
from wdsproc.steps.encoder import Result


class ActionCodec:
    """Encodes and decodes actions exactly as a dataset's step `actions` did.

    Each method takes one chunk or a batch, as arrays or tensors, and returns arrays.
    """

    def __init__(self, entry: dict[str, Any]) -> None:
        self._encoder = ActionsEncoder(entry["options"], entry["constants"])
        self._cuts, self._max_tokens = entry["counts"].get("cut_chunks"), entry["options"]["max_tokens"]
        self.horizon: int | None = entry["counts"].get("horizon")  # None where it varies.
        self.action_dim: int | None = entry["counts"].get("action_dim")

    @classmethod
    def from_dataset(cls, shards: Addresses, step: str = "fast") -> "ActionCodec":
        """Load the tokenizer and the statistics that the step of this name used."""
        return cls(step_named(open_dataset(shards).info, step, ACTION_TOKENS))

    def encode(self, chunks: Any, state: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens and the mask that the step would store for a chunk (H, D) or a batch (B, H, D)."""
        batch, is_single = _as_batch(chunks, 2, "chunks (H, D) or (B, H, D)")
        columns = [list(batch)]
        if self._is_relative(state):
            columns.append(self._states(state, len(batch)))
        results = []
        for number, outcome in enumerate(self._encoder(columns, len(batch))):
            if not isinstance(outcome, Result):
                raise SampleError(f"chunk {number}: {outcome}")
            results.append(outcome.outputs)
        tokens, mask = (np.stack([outputs[name] for outputs in results]) for name in ("", "mask"))
        return (tokens[0], mask[0]) if is_single else (tokens, mask)

    def decode(
        self, tokens: Any, mask: Any = None, state: Any = None, relaxed: bool = False, horizon: int | None = None
    ) -> np.ndarray:
        """Return float64 actions in their own units, with the dimensions that the step chose.

        Tokens that do not make one whole chunk raise `SampleError`. With `relaxed`, which suits tokens that were
        truncated, missing high frequencies count as zero and extra values are dropped. If the dataset's chunks differ
        in length, such tokens also need `horizon`.
        """
        rows, is_single = _as_batch(tokens, 1, "tokens (L,) or (B, L)")
        masks = np.ones(rows.shape, bool) if mask is None else _as_batch(mask, 1, "a mask like the tokens")[0]
        if rows.dtype.kind not in "iu" or masks.shape != rows.shape:
            raise UsageError(
                f"decode takes whole numbers and a mask of their shape, not {rows.dtype} and {masks.shape}"
            )
        if self.action_dim is None:
            raise UsageError(
                "the dataset's chunks differ in width, or it has none, so tokens do not tell a shape. "
                "Make the codec from shards whose chunks have one width"
            )
        encoder, chunks, horizon = self._encoder, [], horizon or self.horizon
        # The caller may have removed PaliGemma's six wrapper tokens, so even a shorter row may have been truncated.
        may_be_cut = self._cuts and masks.sum(axis=1).max() >= self._max_tokens - 6
        if horizon is None and (relaxed or may_be_cut):
            raise UsageError("this dataset's chunks differ in length, and tokens that were cut hide it. Give `horizon`")
        states = self._states(state, len(rows)) if self._is_relative(state) else None
        for number, (row, is_real) in enumerate(zip(rows, masks.astype(bool), strict=True)):
            with error_context(f"chunk {number}"):
                ids = unwrap(row[is_real].tolist(), encoder.vocabulary)
                coefficients = encoder.tokenizer.coefficients(ids, horizon, self.action_dim, relaxed)
                offset = encoder.selection.offset(states[number], self.action_dim) if states else 0
            chunks.append(encoder.normalizer.undo(encoder.tokenizer.restore(coefficients)) + offset)
        if len({len(chunk) for chunk in chunks}) > 1:
            raise UsageError("these chunks differ in length, so decode them one at a time")
        return chunks[0] if is_single else np.stack(chunks)

    def _is_relative(self, state: Any) -> bool:
        if self._encoder.selection.is_relative and state is None:
            raise UsageError("these tokens are of actions less the state, so give `state`")
        return self._encoder.selection.is_relative

    @staticmethod
    def _states(state: Any, count: int) -> list[np.ndarray]:
        states = _as_array(state)
        states = states.reshape(-1, states.shape[-1])
        if len(states) != count:
            raise UsageError(f"there are {count} chunks and {len(states)} states. Give one state for each chunk")
        return list(states)


def _as_array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _as_batch(values: Any, n_axes: int, wanted: str) -> tuple[np.ndarray, bool]:
    """Return the values with a batch axis, and whether they were a single item of `n_axes` axes."""
    array = _as_array(values)
    if array.ndim not in (n_axes, n_axes + 1) or not array.size:
        raise UsageError(f"expected {wanted}, not {array.shape}")
    return (array[None], True) if array.ndim == n_axes else (array, False)
