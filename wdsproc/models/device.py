"""Precision and compilation settings that all of our models share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import numpy as np
import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def dtype_named(precision: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, precision)
    return dtype


@contextmanager
def exact_inference() -> Iterator[None]:
    """Compute without gradients and without TF32, whose 10-bit mantissas a GPU would use for float32.

    The settings belong to the whole process, which may be a user's, so they are restored afterwards.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as restore, torch.inference_mode():
        # A setting follows those before it unless it has been given a value. Changing only those with a value of
        # their own lets the others go on following afterwards.
        for setting in (backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul):
            if setting.fp32_precision != "ieee":
                restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


def exact_dtype(device: str) -> torch.dtype:
    """Return the most exact float type of a device. Apple's GPU has no float64."""
    return torch.float32 if device == "mps" else torch.float64


def compiled(function: _Function, is_wanted: bool) -> _Function:
    """Apply `torch.compile` if it is wanted. Shapes are dynamic from the start, because batches differ in size."""
    return cast(_Function, torch.compile(function, dynamic=True)) if is_wanted else function


def in_numpy_dtype(tensor: torch.Tensor) -> torch.Tensor:
    """Cast floats that NumPy lacks, such as bfloat16, to float32."""
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        return tensor.float()
    return tensor


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Copy a tensor to the host. This waits for the device, so an encoder uses `Device.download` instead."""
    return in_numpy_dtype(tensor).numpy(force=True)
