"""MotionStreamer's causal temporal autoencoder. Its sizes are read from its weights.

Tensors here are (time, clip, channel). A causal convolution is then a sum of matrix products over
contiguous slices, and the zeros to the left of a clip are never multiplied. No row depends on a later
frame, so clips of different lengths can be padded on the right.
"""

import math
import pickle
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path

import torch
from torch import Tensor

from wdsproc.errors import UsageError

Weights = Mapping[str, Tensor]
_LOGVAR_RANGE = (-30.0, 20.0)


class _Checkpoint(dict[str, Tensor]):
    """Weights by name, where a missing one is a usage error."""

    def __missing__(self, name: str) -> Tensor:
        raise UsageError(f"the checkpoint lacks tae.{name}, so it is not a whole causal TAE. Name another `checkpoint`")


def read_checkpoint(path: Path, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Weights:
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)["net"]
        named = [(name.removeprefix("tae."), tensor.to(dtype)) for name, tensor in weights.items()]
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, AttributeError):
        raise UsageError(
            f"{path} is not a causal TAE checkpoint, which holds only tensors under 'net'. "
            "Download it again, or name another `checkpoint`"
        ) from None
    return _Checkpoint((name, tensor.to(device)) for name, tensor in named)


class _Convolution:
    """A causal convolution over time, computed as one matrix product for each tap."""

    def __init__(self, weights: Weights, name: str, dilation: int = 1, stride: int = 1) -> None:
        weight, self._bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        outputs, inputs, *_ = weight.shape
        # With a stride, each `stride` frames become one wide frame. A linear layer is a single tap.
        taps = weight.reshape(outputs, inputs, -1, stride).permute(2, 3, 1, 0).flatten(1, 2)
        self._taps = taps.flip(0).contiguous()  # The first tap is now that of the current frame.
        self._dilation, self.stride, self.inputs, self.outputs = dilation, stride, inputs, outputs

    def __call__(self, x: Tensor) -> Tensor:
        steps, clips = len(x) // self.stride, x.shape[1]
        x = x[: steps * self.stride].unflatten(0, (steps, self.stride)).transpose(1, 2).reshape(steps * clips, -1)
        taps = self._taps.to(x.dtype)
        y = torch.addmm(self._bias.to(x.dtype), x, taps[0])
        for back in range(1, len(taps)):
            if (shift := back * self._dilation * clips) < len(x):
                y[shift:].addmm_(x[:-shift], taps[back])
        return y.view(steps, clips, -1)


class _ResidualStack:
    def __init__(self, weights: Weights, name: str, dilation_growth: int) -> None:
        depth = len(_numbers(weights, "encoder.model.2.1.model.{}.conv2.bias"))  # All stacks are equally deep.
        blocks = [f"{name}.model.{number}" for number in range(max(depth, 1))]
        self._blocks = [
            (_Convolution(weights, f"{block}.conv1", dilation_growth**power), _Convolution(weights, f"{block}.conv2"))
            for block, power in zip(blocks, reversed(range(len(blocks))), strict=True)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        for first, second in self._blocks:
            x = x + second(first(x.relu()).relu())
        return x


class TaeEncoder:
    def __init__(self, weights: Weights, dilation_growth: int) -> None:
        strides = _strides(weights)
        self._first = _Convolution(weights, "encoder.model.0.conv")
        self._stages = [
            (
                _Convolution(weights, f"encoder.model.{stage}.0.conv", stride=stride),
                _ResidualStack(weights, f"encoder.model.{stage}.1", dilation_growth),
            )
            for stage, stride in strides.items()
        ]
        self._last = _Convolution(weights, f"encoder.model.{2 + len(strides)}.conv")
        self._projection = _Convolution(weights, "encoder.proj")
        self.width, self.latent_size = self._first.inputs, self._projection.outputs // 2
        self.frames_per_latent = math.prod(strides.values())

    def __call__(self, motion: Tensor) -> tuple[Tensor, Tensor]:
        """From normalised motion (T, B, 272) to mu and logvar, each (T // 4, B, Z), in the motion's dtype."""
        x = self._first(motion).relu()
        for downsample, stack in self._stages:
            x = stack(downsample(x))
        mu, logvar = self._projection(self._last(x)).chunk(2, dim=-1)
        return mu, logvar.clamp(*_LOGVAR_RANGE)


class TaeDecoder:
    def __init__(self, weights: Weights, dilation_growth: int) -> None:
        strides = _strides(weights)
        self._projection = _Convolution(weights, "decode_proj")
        self._first = _Convolution(weights, "decoder.model.0.conv")
        self._stages = [
            (
                _ResidualStack(weights, f"decoder.model.{stage}.0", dilation_growth),
                stride,
                _Convolution(weights, f"decoder.model.{stage}.2.conv"),
            )
            for stage, stride in strides.items()
        ]
        self._next_to_last = _Convolution(weights, f"decoder.model.{2 + len(strides)}.conv")
        self._last = _Convolution(weights, f"decoder.model.{4 + len(strides)}.conv")
        self.latent_size = self._projection.inputs

    def __call__(self, latents: Tensor) -> Tensor:
        """From latents (L, B, Z) to normalised motion (4 L, B, 272)."""
        x = self._first(self._projection(latents)).relu()
        for stack, stride, smooth in self._stages:
            x = smooth(stack(x).repeat_interleave(stride, dim=0))
        return self._last(self._next_to_last(x).relu())


def _strides(weights: Weights) -> dict[int, int]:
    """Return each stage's stride, by the stage's number. A stage's kernel is twice its stride."""
    key = "encoder.model.{}.0.conv.weight"
    return {stage: weights[key.format(stage)].shape[2] // 2 for stage in _numbers(weights, key, start=2)}


def _numbers(weights: Weights, key: str, start: int = 0) -> list[int]:
    """List the consecutive numbers from `start` that make the template `key` the name of a weight."""
    return list(takewhile(lambda number: key.format(number) in weights, count(start)))
