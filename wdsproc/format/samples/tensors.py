"""Kind `tensor`: what `torch.save` or safetensors wrote, as long as it is only tensors and plain values."""

import io
import pickle
import zipfile
from typing import Any

from wdsproc.errors import SampleError
from wdsproc.format.storage import limits


def decode_tensors(data: bytes) -> Any:
    """Load the tensors onto the CPU, whichever device they were saved from."""
    import safetensors.torch
    import torch

    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            inflated = sum(member.file_size for member in archive.infolist())
        limits.INFLATED_BYTES.check(inflated - len(data), "the unpacked member")
    elif data[8:9] == b"{":  # The length of a JSON header, and then that header.
        return safetensors.torch.load(data)
    elif not data.startswith(b"\x80"):  # Older torch files are pickles.
        raise SampleError(f"neither a torch nor a safetensors file: it starts with {data[:16]!r}")
    try:
        value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise SampleError("not only tensors and plain values, and wdsproc never unpickles anything else") from None
    return value.detach() if isinstance(value, torch.Tensor) else value


def as_array(value: Any) -> Any:
    """A tensor's values as an array. NumPy has no bfloat16, which becomes float32."""
    import torch

    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
