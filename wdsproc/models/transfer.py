"""Move batches to a device and results back, without making the thread that launches kernels wait.

torch is imported on first use, because a step that does not need it should not pay for it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Download:
    """A result on its way to the host."""

    array: np.ndarray
    arrival: Any = None  # An event that the device sets once the array is filled.

    def wait(self) -> np.ndarray:
        """Wait for this result alone, whatever has been queued on the device since."""
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.array


class Device:
    """The CPU, or Apple's GPU. Their copies are plain, blocking calls."""

    def __init__(self, name: str) -> None:
        self.name, self.is_gpu = name, name != "cpu"

    @staticmethod
    def named(name: str) -> "Device":
        return CudaDevice(name) if name.startswith("cuda") else Device(name)

    def host_buffer(self, shape: tuple[int, ...], dtype: "torch.dtype") -> "torch.Tensor":
        """Uninitialised host memory, of the kind that `upload` copies fastest."""
        import torch

        return torch.empty(shape, dtype=dtype)

    def upload(self, buffer: "torch.Tensor") -> "torch.Tensor":
        return buffer.to(self.name)

    def download(self, tensor: "torch.Tensor") -> Download:
        """Begin to copy a tensor to the host. Nothing may write to the tensor afterwards."""
        from wdsproc.models.device import to_numpy

        return Download(to_numpy(tensor))


class CudaDevice(Device):
    """Copies use pinned memory and a stream for each direction, so they overlap with the computation."""

    def host_buffer(self, shape: tuple[int, ...], dtype: "torch.dtype") -> "torch.Tensor":
        import torch

        # torch caches pinned buffers, and reuses each one only after the copies that involve it have ended.
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def upload(self, buffer: "torch.Tensor") -> "torch.Tensor":
        import torch

        computing = torch.cuda.current_stream(self.name)
        with torch.cuda.stream(self._upload_stream):
            uploaded = buffer.to(self.name, non_blocking=True)
        computing.wait_stream(self._upload_stream)
        uploaded.record_stream(computing)  # Or the next upload could get this memory while it is still being read.
        return uploaded

    def download(self, tensor: "torch.Tensor") -> Download:
        import torch

        from wdsproc.models.device import in_numpy_dtype

        if not tensor.is_cuda:
            return super().download(tensor)
        tensor = in_numpy_dtype(tensor).contiguous()
        buffer = self.host_buffer(tuple(tensor.shape), tensor.dtype)
        arrival = torch.cuda.Event(blocking=True)  # A thread that waits for it sleeps, and leaves its core to others.
        self._download_stream.wait_stream(torch.cuda.current_stream(self.name))
        with torch.cuda.stream(self._download_stream):
            buffer.copy_(tensor, non_blocking=True)
            arrival.record(self._download_stream)
        tensor.record_stream(self._download_stream)  # Or the next batch could overwrite it before it has been copied.
        return Download(buffer.numpy(), arrival)

    @cached_property
    def _upload_stream(self) -> "torch.cuda.Stream":
        import torch

        return torch.cuda.Stream(self.name)

    @cached_property
    def _download_stream(self) -> "torch.cuda.Stream":
        import torch

        return torch.cuda.Stream(self.name)
