"""Whisper's encoder, wav2vec2 and HuBERT, as functions from sound to features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from wdsproc.models.audio.base import AudioModel, Checkpoint
from wdsproc.models.audio.windows import Window, Windowing
from wdsproc.models.device import compiled
from wdsproc.models.pretrained import masks_unread


class Whisper(AudioModel):
    """Each window is padded with silence to the 30 seconds that the encoder demands."""

    has_fixed_cost = True

    def __init__(self, checkpoint: Checkpoint, layer: int | None) -> None:
        encoder, extractor = checkpoint.network().encoder, checkpoint.feature_extractor()
        if layer is not None and _remove_layers_after(layer, encoder):
            encoder.layer_norm = torch.nn.Identity()  # Only the last of Whisper's `hidden_states` is normalised.
        self._encoder, self._dtype = compiled(encoder.to(checkpoint.device), checkpoint.compile), checkpoint.dtype
        self._mel_hop = extractor.hop_length
        self._hann = torch.hann_window(extractor.n_fft).to(checkpoint.device)
        self._mel_filters = torch.from_numpy(extractor.mel_filters).T.float().to(checkpoint.device)
        self.sample_rate, self.width = extractor.sampling_rate, encoder.config.d_model
        self.windowing = Windowing(2 * self._mel_hop, encoder.config.max_source_positions)

    def encode(self, sounds: Sequence[torch.Tensor], windows: Sequence[Window]) -> Sequence[torch.Tensor]:
        # The spectrum of the silence after this is known, so it is not computed.
        n_samples = min(max(map(len, sounds)) + 2 * len(self._hann), self.windowing.n_frames * self.windowing.hop)
        padded = sounds[0].new_zeros(len(sounds), n_samples)
        for row, sound in zip(padded, sounds, strict=True):
            row[: len(sound)] = sound
        return list(self._encoder(self._log_mel(padded).to(self._dtype)).last_hidden_state)

    def _log_mel(self, sounds: torch.Tensor) -> torch.Tensor:
        """transformers' extractor does the same, but it waits for the device to hand back a NumPy array."""
        spectrum = torch.stft(sounds, len(self._hann), self._mel_hop, window=self._hann, return_complex=True)[..., :-1]
        power = spectrum.real.square() + spectrum.imag.square()
        n_silent = 2 * self.windowing.n_frames - power.shape[2]
        levels = torch.nn.functional.pad(self._mel_filters @ power, (0, n_silent)).clamp(min=1e-10).log10()
        return (levels.maximum(levels.amax(dim=(1, 2), keepdim=True) - 8) + 4) / 4


class Wav2Vec2(AudioModel):
    """HuBERT too. Padding would change a group norm, so the convolutions take one window at a time."""

    _WINDOW_SECONDS, _CONTEXT_SECONDS = 60, 5

    def __init__(self, checkpoint: Checkpoint, layer: int | None) -> None:
        network, extractor = checkpoint.network(), checkpoint.feature_extractor()
        config = network.config
        if layer is not None:
            _remove_layers_after(layer, network.encoder)
            if config.do_stable_layer_norm:  # Then the norm follows the layers, and is in none of `hidden_states`.
                network.encoder.layer_norm = torch.nn.Identity()
        self._network, self._dtype = network.to(checkpoint.device), checkpoint.dtype
        self._transformer = compiled(network.encoder, checkpoint.compile)
        self._normalizes = extractor.do_normalize
        # A batch norm before the position embedding would turn the padding's zeros into something else.
        self._can_pad = not getattr(config, "conv_pos_batch_norm", False)
        self.sample_rate, self.width = extractor.sampling_rate, config.hidden_size
        hop = 1
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            self.fewest_samples += (kernel - 1) * hop
            hop *= stride
        context = self._CONTEXT_SECONDS * self.sample_rate // hop
        self.windowing = Windowing(hop, self._WINDOW_SECONDS * self.sample_rate // hop, context, context)

    def count_frames(self, n_samples: int) -> int:
        return (n_samples - self.fewest_samples) // self.windowing.hop + 1

    def prepare(self, samples: np.ndarray) -> np.ndarray:
        return (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7) if self._normalizes else samples

    def encode(self, sounds: Sequence[torch.Tensor], windows: Sequence[Window]) -> Sequence[torch.Tensor]:
        inputs = [self._convolve(sound) for sound in sounds]
        if len({len(frames) for frames in inputs}) == 1:
            return self._transform(torch.stack(inputs))
        if not self._can_pad:
            return [self._transform(frames[None])[0] for frames in inputs]
        mask = pad_sequence([frames.new_ones(len(frames), dtype=torch.bool) for frames in inputs], batch_first=True)
        with masks_unread():
            return self._transform(pad_sequence(inputs, batch_first=True), mask)

    def _convolve(self, sound: torch.Tensor) -> torch.Tensor:
        features = self._network.feature_extractor(sound[None].to(self._dtype))[0].T
        projected = self._network.feature_projection(features)
        frames: torch.Tensor = projected if self._network.config.model_type == "hubert" else projected[0]
        return frames

    def _transform(self, inputs: torch.Tensor, mask: torch.Tensor | None = None) -> list[torch.Tensor]:
        return list(self._transformer(inputs, attention_mask=mask).last_hidden_state)


def _remove_layers_after(layer: int, encoder: Any) -> int:
    """`layer` is an index into transformers' `hidden_states`. Gives the number of layers removed."""
    n_layers = len(encoder.layers)
    encoder.layers = encoder.layers[: layer % (n_layers + 1)]
    return n_layers - len(encoder.layers)
