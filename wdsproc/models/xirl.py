"""XIRL's ResNet-18 embedders, and the resize that they were trained with."""

import math
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wdsproc.errors import UsageError
from wdsproc.models.device import dtype_named
from wdsproc.models.xirl_config import XirlModelConfig

Weights = Mapping[str, Tensor]

_ADVICE = "Use the config.yaml that it was trained with"
_WIDTHS = (64, 128, 256, 512)
_IN_BACKBONE = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
_BATCH_NORM = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}  # With initial values.


@dataclass(frozen=True)
class Stretch:
    """A resize that equals OpenCV's INTER_LINEAR bit for bit. Any other bilinear one moves embeddings visibly."""

    size: tuple[int, int]

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        return self.size

    output_size = resized_size

    def shrinks_on_host(self, height: int, width: int) -> bool:
        """Shrink on the host only where that saves most of the copy. Otherwise it would take longer than decoding."""
        return height * width > 4 * math.prod(self.size)

    def shrink(self, frame: np.ndarray) -> np.ndarray:
        """From uint8 (H, W, 3) to uint8 (h, w, 3). NumPy keeps to one core, which torch would not."""
        left, right, left_weight, right_weight = _taps(frame.shape[1], self.size[1])
        upper, lower, upper_weight, lower_weight = _taps(frame.shape[0], self.size[0])
        # The shifts and the added 2 are OpenCV's fixed-point rounding.
        total = np.full((*self.size, 3), 2, np.int32)
        for rows, weight in ((frame[upper], upper_weight), (frame[lower], lower_weight)):
            blended = rows.take(left, 1) * left_weight[:, None] + rows.take(right, 1) * right_weight[:, None]
            total += ((blended >> 4) * weight[:, None, None]) >> 16
        return (total >> 2).astype(np.uint8)

    def normalise(self, pixels: Tensor) -> Tensor:
        return pixels / 255

    def resize(self, frames: Tensor) -> Tensor:
        """From uint8 (N, H, W, 3) to uint8 (N, 3, h, w), on any device."""
        count, height, width, _ = frames.shape
        if (height, width) == self.size:
            return frames.permute(0, 3, 1, 2)
        # With time last, every tap copies a long run of bytes.
        pixels = frames.flatten(1).T.contiguous().view(height, width, -1)
        left, right, left_weight, right_weight = _taps_on_device(width, self.size[1], frames.device)
        rows = pixels.index_select(1, left).int().mul_(left_weight[:, None])
        rows.addcmul_(pixels.index_select(1, right).int(), right_weight[:, None]).bitwise_right_shift_(4)
        upper, lower, upper_weight, lower_weight = _taps_on_device(height, self.size[0], frames.device)
        first, second = (
            rows.index_select(0, at).mul_(weight[:, None, None]).bitwise_right_shift_(16)
            for at, weight in ((upper, upper_weight), (lower, lower_weight))
        )
        resized = first.add_(second).add_(2).bitwise_right_shift_(2).to(torch.uint8)
        return resized.view(-1, count).T.contiguous().view(count, *self.size, 3).permute(0, 3, 1, 2)


@lru_cache(maxsize=64)
def _taps(before: int, after: int) -> tuple[np.ndarray, ...]:
    """For each new position, the two old ones that it blends, and their weights out of 2048."""
    position = ((np.arange(after) + 0.5) * (before / after) - 0.5).astype(np.float32)
    first = np.floor(position)
    share = position - first
    columns = (
        first.clip(0, before - 1),
        (first + 1).clip(0, before - 1),
        np.rint((1 - share) * 2048),
        np.rint(share * 2048),
    )
    return tuple(column.astype(np.int32) for column in columns)


@lru_cache(maxsize=1024)
def _taps_on_device(before: int, after: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return `_taps` on a device. They are cached, because even so small a copy would wait for the GPU."""
    return tuple(torch.from_numpy(column).to(device) for column in _taps(before, after))


class XirlModel:
    """An XIRL ResNet-18 for inference. Batch norm is folded into the convolutions, which run channels last."""

    def __init__(self, config: XirlModelConfig, checkpoint: Path | None, device: str, precision: str) -> None:
        weights = _untrained(config) if checkpoint is None else _read_checkpoint(checkpoint, config)
        self._config, self._dtype = config, dtype_named(precision)
        self._convolutions = {}
        for name, norm, shape, stride in _layers():
            scale, bias, mean, variance = (weights[f"{norm}.{part}"].double() for part in _BATCH_NORM)
            scale = scale / (variance + 1e-5).sqrt()
            kernel = weights[f"{name}.weight"] * scale.view(-1, 1, 1, 1)
            kernel = kernel.to(device, self._dtype, memory_format=torch.channels_last)
            self._convolutions[name] = kernel, (bias - mean * scale).to(device, self._dtype), stride, shape[2] // 2
        self._head = {name: weights[name].to(device, torch.float32) for name in _head_shapes(config)}

    def __call__(self, pixels: Tensor, patches: bool = False) -> Tensor:
        """Return float32 embeddings (N, D). `patches` is there only to match `VisionModel`."""
        x = self._convolve("conv1", pixels.to(self._dtype).contiguous(memory_format=torch.channels_last))
        x = functional.max_pool2d(x, 3, 2, 1).relu_()  # Pooling before the ReLU gives the same, with less work.
        for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
            shortcut = (
                self._convolve(f"{block}.downsample.0", x) if f"{block}.downsample.0" in self._convolutions else x
            )
            x = self._convolve(f"{block}.conv2", self._convolve(f"{block}.conv1", x).relu_()).add_(shortcut).relu_()
        x = x.float().mean((2, 3))
        if "fc.weight" in self._head:
            x = functional.linear(x, self._head["fc.weight"], self._head["fc.bias"])
        if self._config.normalize_embeddings:
            x = x / (x.norm(dim=1, keepdim=True) + 1e-7)
        return x * self._head["logit_scale"].exp() if self._config.learnable_temp else x

    def _convolve(self, name: str, x: Tensor) -> Tensor:
        return functional.conv2d(x, *self._convolutions[name])


def _layers() -> Iterator[tuple[str, str, tuple[int, ...], int]]:
    """Yield each convolution's torchvision name, its batch norm's name, its shape and its stride."""
    yield "conv1", "bn1", (64, 3, 7, 7), 2
    for stage, (inputs, width) in enumerate(zip((64, *_WIDTHS), _WIDTHS, strict=False), 1):
        first, second = f"layer{stage}.0", f"layer{stage}.1"
        yield f"{first}.conv1", f"{first}.bn1", (width, inputs, 3, 3), width // inputs
        if stage > 1:
            yield f"{first}.downsample.0", f"{first}.downsample.1", (width, inputs, 1, 1), 2
        for block, number in ((first, 2), (second, 1), (second, 2)):
            yield f"{block}.conv{number}", f"{block}.bn{number}", (width, width, 3, 3), 1


def _head_shapes(config: XirlModelConfig) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"logit_scale": ()} if config.learnable_temp else {}
    if config.model_type == "resnet18_features":
        return shapes
    outputs = 1 if config.model_type == "resnet18_classifier" else config.embedding_size
    return shapes | {"fc.weight": (outputs, 512), "fc.bias": (outputs,)}


def _shapes(config: XirlModelConfig) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, norm, shape, _ in _layers():
        shapes |= {f"{name}.weight": shape} | {f"{norm}.{part}": shape[:1] for part in _BATCH_NORM}
    return shapes | _head_shapes(config)


def _stored_name(name: str, config: XirlModelConfig) -> str:
    """Translate a weight's torchvision name to its name in an XIRL checkpoint."""
    top, dot, rest = name.partition(".")
    if config.model_type == "resnet18_linear_ae" or not dot:
        return name
    return f"encoder.{rest}" if top == "fc" else f"backbone.{_IN_BACKBONE[top]}.{rest}"


def _read_checkpoint(path: Path, config: XirlModelConfig) -> Weights:
    """Read and check a checkpoint's weights, and return them by their torchvision names."""
    try:
        stored = {**torch.load(path, map_location="cpu", weights_only=True)["model"]}
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError, OSError):
        raise UsageError(
            f"{path} is cut, or is not an XIRL checkpoint, which holds tensors under 'model'. "
            "Copy it again, or choose another with `checkpoint`"
        ) from None
    weights = {}
    for name, shape in _shapes(config).items():
        key = _stored_name(name, config)
        tensor = weights[name] = stored.pop(key, None)
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            found = f"has {key} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else f"lacks {key}"
            raise UsageError(f"{path} {found}, and config.yaml's {config.model_type} needs it as {shape}. {_ADVICE}")
        if not tensor.isfinite().all():
            raise UsageError(f"{key} in {path} holds NaN or infinity. Choose an earlier one with `checkpoint`")
    if unexpected := {"logit_scale", "encoder.weight"} & stored.keys():
        raise UsageError(f"{path} has {min(unexpected)}, which the model in config.yaml does not. {_ADVICE}")
    return weights


def _untrained(config: XirlModelConfig) -> Weights:
    """Return seeded random weights, for a baseline."""
    random, weights = np.random.RandomState(0), {}  # The same numbers in every version, unlike torch's.
    for name, shape in _shapes(config).items():
        if len(shape) > 1:
            values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        else:
            values = np.full(shape, _BATCH_NORM.get(name.rpartition(".")[2], 0.0))
        weights[name] = torch.tensor(values, dtype=torch.float32)
    return weights
