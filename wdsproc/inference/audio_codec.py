"""`AudioCodec`: a dataset's codes back to sound."""

import os

import numpy as np
import torch

from wdsproc.errors import UsageError
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.storage.addresses import Address, Addresses
from wdsproc.models.audio.codecs import Codec
from wdsproc.models.device import exact_inference, to_numpy
from wdsproc.steps.builtin.audio.step import AudioStep
from wdsproc.steps.contents import AUDIO_CODES, step_named
from wdsproc.steps.recorded import recorded_step


class AudioCodec:
    def __init__(self, step: AudioStep, device: str = "cpu") -> None:
        codec = step.load_model(device)
        assert isinstance(codec, Codec)
        self._codec = codec
        self.sample_rate, self.frame_rate = codec.sample_rate, codec.sample_rate / codec.windowing.hop

    @classmethod
    def from_dataset(
        cls, shards: Addresses, step: str = "codes", model: Address | None = None, device: str = "cpu"
    ) -> "AudioCodec":
        """With the very codec that the step used. Give `model` if its folder has moved."""
        entry = step_named(open_dataset(shards).info, step, AUDIO_CODES)
        found = recorded_step(entry, device, **({} if model is None else {"model": os.fspath(model)}))
        assert isinstance(found, AudioStep)
        return cls(found, device)

    def decode(self, codes: np.ndarray | torch.Tensor) -> np.ndarray:
        """From (T, Q) to float32 (N,) at `sample_rate`. The first few codebooks will do. A batch gives a batch."""
        codec = self._codec
        array = to_numpy(codes) if isinstance(codes, torch.Tensor) else np.asarray(codes)
        if array.ndim not in (2, 3) or array.shape[-1] > codec.width or not array.size or array.dtype.kind not in "iu":
            raise UsageError(
                f"decode takes integer codes (T, Q) with Q up to {codec.width}, or a batch of them, "
                f"not {array.dtype} {array.shape}"
            )
        if array.min() < 0 or array.max() >= codec.codebook_size:
            raise UsageError(
                f"codes are from 0 to {codec.codebook_size - 1}, and these are from {array.min()} to {array.max()}"
            )
        batch = torch.from_numpy(array.astype(np.int64)).reshape(-1, *array.shape[-2:]).to(codec.device)
        with exact_inference():  # One at a time, since a decoder takes many megabytes for each second.
            sounds = np.stack([to_numpy(codec.decode(one.T).float()) for one in batch])
        return sounds if array.ndim == 3 else sounds[0]
