"""All that differs between devices."""

import numpy as np
import torch


def use_precision(precision: str) -> torch.dtype:
    """The dtype to compute in. A GPU would otherwise run float32 convolutions with 10-bit mantissas."""
    if precision == "float32":
        torch.backends.cudnn.allow_tf32 = False
    dtype: torch.dtype = getattr(torch, precision)
    return dtype


def to_device(array: np.ndarray, device: str) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.startswith("cuda"):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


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
