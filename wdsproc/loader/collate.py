"""From samples to a batch: tensors stacked or padded, numbers as a tensor, anything else as a list."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from wdsproc.errors import SampleError

_PICKLED_BELOW = 1 << 20


@dataclass(frozen=True)
class Collate:
    """The names in `varying` get `<name>_length` in every batch, also where the lengths happen to agree."""

    varying: Collection[str] = ()

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not all(isinstance(sample, dict) for sample in samples):  # A transform has made something else of them.
            return default_collate(list(samples))
        batch: dict[str, Any] = {}
        for name in dict.fromkeys(name for sample in samples for name in sample):
            values = [_as_tensor(sample.get(name)) for sample in samples]
            if all(isinstance(value, torch.Tensor) for value in values):
                batch = batch | self._stack(name, values)
            elif all(isinstance(value, Real | np.bool_) for value in values):
                batch[name] = _as_tensor(np.array(values), otherwise=values)
            else:
                batch[name] = values
        return batch

    def _stack(self, name: str, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        distinct = {tensor.shape for tensor in tensors}
        if len(distinct) == 1 and name not in self.varying:
            return {name: _stacked(tensors)}
        if len({len(shape) for shape in distinct}) > 1:
            raise SampleError(f"{name} cannot be batched: its shapes are {sorted(map(tuple, distinct))}")
        if not tensors[0].ndim:
            return {name: _stacked(tensors)}
        shapes = torch.tensor([tensor.shape for tensor in tensors])
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
        padded = torch.zeros((len(tensors), *shapes.amax(dim=0).tolist()), dtype=dtype)
        for row, tensor in enumerate(tensors):
            padded[row][tuple(slice(size) for size in tensor.shape)] = tensor
        more = {f"{name}_shape": shapes} if len({shape[1:] for shape in distinct}) > 1 else {}
        return {name: padded, f"{name}_length": shapes[:, 0].clone(), **more}


@dataclass(frozen=True)
class ForTransfer:
    """Collates, then readies the batch to leave a worker. Shared memory costs more than copying a small tensor."""

    collate: Collate

    def __call__(self, samples: Sequence[Any]) -> Any:
        batch = self.collate(samples)
        if get_worker_info() is None or not isinstance(batch, dict):
            return batch
        return {name: _Pickled(value) if _is_small(value) else value for name, value in batch.items()}


class _Pickled:
    """Crosses to another process as an array, and arrives as a tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _is_small(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16 and not value.requires_grad
    return is_plain and value.is_cpu and value.nbytes < _PICKLED_BELOW


def _stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].nbytes * len(tensors) < _PICKLED_BELOW or len({tensor.dtype for tensor in tensors}) > 1:
        return torch.stack(tensors)
    stacked: torch.Tensor = default_collate(tensors)  # In a worker it stacks straight into shared memory.
    return stacked


def _as_tensor(value: Any, otherwise: Any = None) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, order="C", copy=None))
    return value if otherwise is None else otherwise
