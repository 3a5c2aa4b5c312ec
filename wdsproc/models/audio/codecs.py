"""Mimi, EnCodec and DAC, as functions from sound to codes and back."""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from wdsproc.models.audio.base import AudioModel, Checkpoint
from wdsproc.models.audio.windows import Window, Windowing
from wdsproc.models.device import compiled
from wdsproc.models.pretrained import masks_unread


class Codec(AudioModel):
    def __init__(self, checkpoint: Checkpoint, n_codebooks: int) -> None:
        network = checkpoint.network()
        _keep_sizes_on_host(network)
        self._network, self._dtype, self.device = network.to(checkpoint.device), checkpoint.dtype, checkpoint.device
        self.sample_rate, self.width = network.config.sampling_rate, n_codebooks
        self.codebook_size: int = network.config.codebook_size

    @abstractmethod
    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """From int64 (Q, T) to sound."""

    def _in_whole_frames(self, samples: np.ndarray) -> np.ndarray:
        return np.pad(samples, (0, -len(samples) % self.windowing.hop))

    def _frames_in(self, seconds: int, hop: int) -> int:
        return seconds * self.sample_rate // hop


class Mimi(Codec):
    """It never looks ahead, so padding after a whole frame changes nothing, and a long sound can be streamed."""

    def __init__(self, checkpoint: Checkpoint, n_codebooks: int) -> None:
        super().__init__(checkpoint, n_codebooks)
        hop = self._network.config.frame_size
        self.windowing = Windowing(hop, self._frames_in(30, hop))
        self._encode = compiled(self._network.encode, checkpoint.compile)

    def prepare(self, samples: np.ndarray) -> np.ndarray:
        return self._in_whole_frames(samples)

    def encode(self, sounds: Sequence[torch.Tensor], windows: Sequence[Window]) -> Sequence[torch.Tensor]:
        pairs = [(sound.to(self._dtype), window) for sound, window in zip(sounds, windows, strict=True)]
        with masks_unread():
            batched = iter(self._encode_together([sound for sound, window in pairs if window.is_whole_sound]))
            return [next(batched) if window.is_whole_sound else self._stream(sound, window) for sound, window in pairs]

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        sound: torch.Tensor = self._network.decode(codes[None]).audio_values[0, 0]
        return sound

    def _encode_together(self, sounds: list[torch.Tensor]) -> list[torch.Tensor]:
        if not sounds:
            return []
        padded = pad_sequence(sounds, batch_first=True)[:, None]
        # Without a cache, transformers waits for the device, to look for packed sequences among the positions.
        cache = DynamicCache(config=self._network.config)
        return list(self._encode(padded, None, self.width, cache, use_streaming=False).audio_codes.mT)

    def _stream(self, sound: torch.Tensor, window: Window) -> torch.Tensor:
        # The caches are changed in place, and a batch that runs out of memory is tried again. So they are copied.
        caches = copy.deepcopy(window.before.state) if window.before else (None, None)
        # The releases of transformers agree on the order of these arguments and results, but not on their names.
        output = self._network.encode(sound[None, None], None, self.width, *caches, use_streaming=True)
        codes, attention_cache, convolution_cache = output[:3]
        if window.after:
            # These are views, which would keep all of the window's activations alive.
            convolution_cache.padding_cache = [tail.clone() for tail in convolution_cache.padding_cache]
            window.after.state = attention_cache, convolution_cache
        frames: torch.Tensor = codes[0].T
        return frames


class Encodec(Codec):
    """Its convolutions pad by reflection, so they take one window at a time. The LSTM and the quantizer take all."""

    def __init__(self, checkpoint: Checkpoint, n_codebooks: int) -> None:
        super().__init__(checkpoint, n_codebooks)
        hop = math.prod(self._network.config.upsampling_ratios)
        self.windowing = Windowing(hop, self._frames_in(60, hop), self._frames_in(10, hop), self._frames_in(1, hop))
        *front, self._lstm, activation, last = self._network.encoder.layers
        self._front = compiled(torch.nn.Sequential(*front), checkpoint.compile)
        self._back = torch.nn.Sequential(activation, last)
        quantizer = self._network.quantizer
        quantizer.layers = quantizer.layers[:n_codebooks]

    def encode(self, sounds: Sequence[torch.Tensor], windows: Sequence[Window]) -> Sequence[torch.Tensor]:
        inputs = [self._front(sound[None, None].to(self._dtype))[0].T for sound in sounds]
        lengths = [len(frames) for frames in inputs]
        states = self._lstm(pad_sequence(inputs, batch_first=True).mT)
        latents = [self._back(row[None, :, :length]) for row, length in zip(states, lengths, strict=True)]
        return list(self._network.quantizer.encode(torch.cat(latents, dim=2))[:, 0].T.split(lengths))

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        sound: torch.Tensor = self._network.decode(codes[None, None], [None]).audio_values[0, 0]
        return sound


class Dac(Codec):
    """Its convolutions look ahead, so they take one window at a time. The context covers all that a frame sees."""

    def __init__(self, checkpoint: Checkpoint, n_codebooks: int) -> None:
        super().__init__(checkpoint, n_codebooks)
        hop, reach = 1, 3  # How many samples the convolutions so far see to each side.
        for stride in self._network.config.downsampling_ratios:
            reach += (3 * (1 + 3 + 9) + 2 * stride) * hop  # Three dilated kernels of 7, and then the strided one.
            hop *= stride
        context = math.ceil(reach / hop) + 1
        self.windowing = Windowing(hop, self._frames_in(30, hop), context, context)
        self._encoder = compiled(self._network.encoder, checkpoint.compile)

    def prepare(self, samples: np.ndarray) -> np.ndarray:
        return self._in_whole_frames(samples)

    def encode(self, sounds: Sequence[torch.Tensor], windows: Sequence[Window]) -> Sequence[torch.Tensor]:
        latents = [self._encoder(sound[None, None].to(self._dtype)) for sound in sounds]
        codes = self._network.quantizer(torch.cat(latents, dim=2), self.width)[1]
        return list(codes[0].T.split([row.shape[2] for row in latents]))

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        sound: torch.Tensor = self._network.decode(audio_codes=codes[None]).audio_values[0]
        # With an odd stride, the decoder ends a few samples before the last frame does.
        return torch.nn.functional.pad(sound, (0, codes.shape[1] * self.windowing.hop - len(sound)))


def _keep_sizes_on_host(network: Any) -> None:
    """Mimi and EnCodec keep their kernel sizes in buffers. On a device, each convolution would wait to read them."""
    for module in network.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if name in ("stride", "kernel_size", "padding_total"):
                delattr(module, name)
                setattr(module, name, buffer.detach().clone())
