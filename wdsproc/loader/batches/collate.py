"""From samples to a batch: tensors stacked or padded, numbers as a tensor, anything else as a list."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from wdsproc.errors import SampleError
from wdsproc.format.samples.integers import exact_dtype
from wdsproc.loader.batches.memory import for_transfer, stack


@dataclass(frozen=True)
class Collate:
    """The default `collate_fn`. Names in `varying` get `<name>_length` in every batch, even if the lengths agree."""

    varying: Collection[str] = ()
    time_last: Collection[str] = ()  # Their length is their last axis.

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not all(isinstance(sample, dict) for sample in samples):  # A transform has made something else of them.
            return default_collate(list(samples))
        batch: dict[str, Any] = {}
        names = dict.fromkeys(name for sample in samples for name in sample)
        for name in names:
            values = [_as_tensor(sample.get(name)) for sample in samples]
            if all(isinstance(value, torch.Tensor) for value in values) and (tensors := _stackable(values)):
                # A field of the user's own that is called `<name>_length` is theirs.
                batch |= {key: it for key, it in self._stack(name, tensors).items() if key == name or key not in names}
            elif all(isinstance(value, Real | np.bool_) for value in values):
                batch[name] = _numbers(values)
            else:
                batch[name] = values
        return batch

    def _stack(self, name: str, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Stack one field's tensors. If they vary, pad them with zeros, and add their lengths and perhaps shapes."""
        distinct = {tensor.shape for tensor in tensors}
        if len(distinct) == 1 and name not in self.varying:
            return {name: stack(tensors)}
        if len({len(shape) for shape in distinct}) > 1:
            raise SampleError(
                f"{name} cannot be batched: its shapes are {sorted(map(tuple, distinct))}. "
                "Give them one number of axes in a transform, or pass a collate_fn"
            )
        if not tensors[0].ndim:
            return {name: stack(tensors)}
        shapes = torch.tensor([tensor.shape for tensor in tensors])
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
        padded = torch.zeros((len(tensors), *shapes.amax(dim=0).tolist()), dtype=dtype)
        for row, tensor in enumerate(tensors):
            padded[row][tuple(slice(size) for size in tensor.shape)] = tensor
        axis, other_axes = (-1, slice(-1)) if name in self.time_last else (0, slice(1, None))
        more = {f"{name}_shape": shapes} if len({shape[other_axes] for shape in distinct}) > 1 else {}
        return {name: padded, f"{name}_length": shapes[:, axis].clone(), **more}


@dataclass(frozen=True)
class ForTransfer:
    """Collates, then readies the batch to leave a worker."""

    collate: Collate

    def __call__(self, samples: Sequence[Any]) -> Any:
        return for_transfer(self.collate(samples))


def _as_tensor(value: Any) -> Any:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return torch.from_numpy(value.copy()) if is_numeric else value


def _stackable(tensors: list[torch.Tensor]) -> list[torch.Tensor] | None:
    """Tensors that torch can stack without rounding a 64-bit integer, or None if no dtype holds them all."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1 or dtypes.isdisjoint({torch.int64, torch.uint64}):
        return tensors
    arrays = [(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True) for tensor in tensors]
    fits_float32 = all(np.all(np.abs(array) <= 1 << 24) for array in arrays if array.dtype == np.int64)
    if fits_float32 and torch.uint64 not in dtypes:
        return tensors
    dtype = exact_dtype(arrays)
    return None if dtype is None else [torch.from_numpy(array.astype(dtype)) for array in arrays]


def _numbers(values: list[Any]) -> Any:
    """Make a tensor of the numbers. Keep the list if that would round an integer, such as a 64-bit hash."""
    array = np.array(values)
    pairs = zip(values, array.tolist(), strict=True)
    is_exact = array.dtype.kind != "O" and all(
        int(value) == stored for value, stored in pairs if isinstance(value, Integral)
    )
    return torch.from_numpy(array) if is_exact else values
