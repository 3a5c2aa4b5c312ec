"""All that differs between devices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def use_precision(precision: str) -> torch.dtype:
    """The dtype to compute in. A GPU would otherwise run float32 convolutions with 10-bit mantissas."""
    if precision == "float32":
        torch.backends.cudnn.allow_tf32 = False
    dtype: torch.dtype = getattr(torch, precision)
    return dtype


@contextmanager
def own_precision() -> Iterator[None]:
    """For our models in a user's process, whose own setting comes back afterwards."""
    theirs, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = theirs


def to_device(array: np.ndarray, device: str) -> torch.Tensor:
    """On CUDA this returns at once: the copy goes from a pinned buffer, beside whatever the GPU is computing."""
    tensor = torch.from_numpy(array)
    if not device.startswith("cuda"):
        return tensor.to(device)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        # torch reuses pinned buffers, each once its copy has ended.
        moved = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)  # Or the next copy could get this memory while it is still being read.
    return moved


@cache
def _copy_stream(device: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def exact_dtype(device: str) -> torch.dtype:
    return torch.float32 if device == "mps" else torch.float64


def compiled(function: _Function, is_wanted: bool) -> _Function:
    """Shapes are dynamic from the start, since batches differ in size and length."""
    return cast(_Function, torch.compile(function, dynamic=True)) if is_wanted else function


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor on the host, in a dtype that NumPy has."""
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()
    return tensor.numpy(force=True)


def gpu_count() -> int:
    return torch.cuda.device_count()


def has_mps() -> bool:
    return torch.backends.mps.is_available()


def has_bfloat16(gpu: int) -> bool:
    """In hardware; older cards only emulate it."""
    return torch.cuda.get_device_capability(gpu)[0] >= 8
