"""`AudioCodec` decodes a dataset's audio codes back to sound."""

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
    """Decodes the codes that a dataset's step `audio` stored."""

    def __init__(self, step: AudioStep, device: str = "cpu") -> None:
        codec = step.load_model(device)
        assert isinstance(codec, Codec)
        self._codec = codec
        self.sample_rate, self.frame_rate = codec.sample_rate, codec.sample_rate / codec.windowing.hop

    @classmethod
    def from_dataset(
        cls, shards: Addresses, step: str = "codes", model: Address | None = None, device: str = "cpu"
    ) -> "AudioCodec":
        """Load the codec that the step of this name used. Give `model` if the codec's folder has moved."""
        entry = step_named(open_dataset(shards).info, step, AUDIO_CODES)
        found = recorded_step(entry, device, model)
        assert isinstance(found, AudioStep)
        return cls(found, device)

    def decode(self, codes: np.ndarray | torch.Tensor) -> np.ndarray:
        """Decode codes (T, Q), or a batch of them, to float32 sound (N,) at `sample_rate`.

        The codes may be those of the first few codebooks only.
        """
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
        with exact_inference():  # Clips are decoded one at a time, because each second takes many megabytes.
            sounds = np.stack([to_numpy(codec.decode(one.T).float()) for one in batch])
        return sounds if array.ndim == 3 else sounds[0]
