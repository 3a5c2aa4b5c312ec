"""Get a batch from a worker to the trainer with as little copying as possible."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

_SHARED_FROM = 1 << 20  # Setting up shared memory costs more than pickling fewer bytes than this.


class _SharedBuffer:
    """Shared memory that carries one batch after another: fresh pages would cost half as much as decoding.

    The trainer's process copies the batch out as it arrives, so no tensor of the user's ever points here.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.shared = torch.empty(nbytes + 1, dtype=torch.uint8).share_memory_()
        self.shared[-1] = 0  # The last byte is a flag, which is 1 until the trainer has copied the batch out.
        # A weak reference to the array that was lent. It dies with the worker's last tensor in this buffer.
        self._lent: Callable[[], np.ndarray | None] = lambda: None

    @property
    def is_free(self) -> bool:
        return self._lent() is None and not self.shared[-1]

    def lend(self, shape: tuple[int, ...]) -> torch.Tensor:
        array = self.shared.numpy()[: math.prod(shape)].reshape(shape)
        self._lent = weakref.ref(array)
        return torch.from_numpy(array)

    def carries(self, tensor: torch.Tensor) -> bool:
        starts_here = tensor.data_ptr() == self.shared.data_ptr()
        return starts_here and tensor.dtype == torch.uint8 and tensor.is_contiguous() and not self.shared[-1]


_buffers: list[_SharedBuffer] = []  # A worker has one for each of its batches that is under way.


def new_batch(shape: tuple[int, ...]) -> torch.Tensor:
    """Allocate an uninitialised uint8 tensor. In a worker, a large one lies in memory that the trainer shares."""
    nbytes = math.prod(shape)
    if get_worker_info() is None or nbytes < _SHARED_FROM:
        return torch.from_numpy(np.empty(shape, np.uint8))  # NumPy asks for huge pages, and torch does not.
    buffer = next((buffer for buffer in _buffers if buffer.is_free and buffer.nbytes >= nbytes), None)
    if buffer is None:
        buffer = _SharedBuffer(nbytes)
        _buffers[:] = [buffer, *(other for other in _buffers if not other.is_free)]
    return buffer.lend(shape)


def stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.stack`, without the copy when the tensors are the rows of one."""
    base = tensors[0]._base
    if base is not None and base.shape == (len(tensors), *tensors[0].shape):
        rows = zip(tensors, base.unbind(), strict=True)
        if all(tensor.dtype == row.dtype and tensor.is_set_to(row) for tensor, row in rows):
            return base
    if tensors[0].nbytes * len(tensors) < _SHARED_FROM or len({tensor.dtype for tensor in tensors}) > 1:
        return torch.stack(list(tensors))
    stacked: torch.Tensor = default_collate(list(tensors))  # In a worker it stacks into shared memory.
    return stacked


def for_transfer(batch: Any) -> Any:
    """In a worker, replace a batch's tensors with objects that are cheaper to send and that arrive as tensors."""
    if get_worker_info() is None or not isinstance(batch, dict):
        return batch
    return {name: _packed(value) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


class _PickledAsCall:
    """An object that is pickled as a call of `unpack`, so the receiving process gets that call's tensor instead."""

    def __init__(self, unpack: Callable[..., torch.Tensor], *arguments: Any) -> None:
        self._call = unpack, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _packed(tensor: torch.Tensor) -> Any:
    if buffer := next((buffer for buffer in _buffers if buffer.carries(tensor)), None):
        buffer.shared[-1] = 1
        return _PickledAsCall(_take_from_buffer, buffer.shared, tuple(tensor.shape))
    is_plain = tensor.is_cpu and tensor.dtype != torch.bfloat16 and not tensor.requires_grad
    if is_plain and tensor.nbytes < _SHARED_FROM:
        return _PickledAsCall(torch.from_numpy, tensor.numpy().copy())
    return tensor


def _take_from_buffer(shared: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    batch = shared.numpy()[: math.prod(shape)].reshape(shape).copy()
    shared[-1] = 0
    return torch.from_numpy(batch)
