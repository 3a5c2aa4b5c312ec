"""A diffusers pipeline with nothing but its text encoders. Its own `encode_prompt` keeps every convention exact."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import diffusers
import torch
import transformers
from torch.overrides import TorchFunctionMode

from wdsproc.errors import UsageError
from wdsproc.models.device import dtype_named, exact_inference
from wdsproc.models.diffusion.families import PIPELINES
from wdsproc.models.pretrained import load_quietly, masks_unread, noting_missing_weights, refuse_missing_weights
from wdsproc.models.transfer import Device


class PromptModel:
    """Encodes captions with a pipeline of which only the tokenizers and text encoders are loaded."""

    def __init__(
        self,
        index: Mapping[str, Any],
        location: str,
        revision: str | None,
        device: Device,
        precision: str,
        max_tokens: int | None,
    ) -> None:
        """`index` is the pipeline's `model_index.json`."""
        load_quietly()
        diffusers.logging.set_verbosity_error()
        self._family, self._device = PIPELINES[index["_class_name"]], device
        components = {
            name: _load_component(name, index[name][1], location, revision, device.name, precision)
            for name in self._family.components
        }
        pipeline_class = getattr(diffusers, index["_class_name"])
        parameters = inspect.signature(pipeline_class).parameters.values()
        absent = {it.name: None for it in parameters if it.default is it.empty}
        self._pipeline = pipeline_class(**(absent | components))
        # Only SDXL has this setting. Its absent negative prompt is then zeros, and not the empty caption's states.
        zeros = "force_zeros_for_empty_prompt"
        self.has_zeros_as_negative = zeros in self._pipeline.config and bool(index.get(zeros, True))
        options = {
            "prompt_2": None,
            "prompt_3": None,
            "device": torch.device(device.name),
            "num_images_per_prompt": 1,
            "do_classifier_free_guidance": False,
            "max_sequence_length": max_tokens,
        }
        taken = inspect.signature(self._pipeline.encode_prompt).parameters
        self._options = {name: value for name, value in options.items() if name in taken}
        # A tokenizer is not safe to use from two threads, and the pipeline's belongs to the device's thread.
        self._tokenizer = deepcopy(components[self._family.components[-2]])
        self._max_tokens = max_tokens or self._tokenizer.model_max_length

    def are_cut(self, captions: list[str]) -> list[bool]:
        """Tell for each caption whether even the longest encoder truncates it.

        Only one thread at a time may call this.
        """
        tokenised = self._tokenizer(captions, truncation=False, verbose=False)["input_ids"]
        return [len(ids) > self._max_tokens for ids in tokenised]

    @exact_inference()
    def __call__(self, captions: list[str]) -> list[torch.Tensor]:
        """Encode the captions, and return a tensor for each of the family's outputs."""
        with ExitStack() as modes:
            if self._device.is_gpu:
                modes.enter_context(masks_unread())
                modes.enter_context(_UploadingWithoutWaiting(self._device))
            returned = self._pipeline.encode_prompt(captions, **self._options)
        return [tensor for name, tensor in zip(self._family.returns, returned, strict=True) if name is not None]


def _load_component(
    name: str, class_name: str, location: str, revision: str | None, device: str, precision: str
) -> Any:
    """Load a tokenizer or a text encoder. Its class is named by an untrusted file, so it must be transformers' own."""
    is_tokenizer = name.startswith("tokenizer")
    base = transformers.PreTrainedTokenizerBase if is_tokenizer else transformers.PreTrainedModel
    found = getattr(transformers, class_name, None)
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise UsageError(
            f"its {name} is a {class_name}, which transformers does not have. Remote code is never run, "
            "but the model can run in a step of your own"
        )
    place = {"subfolder": name, "revision": revision}
    loader: Any = found
    if is_tokenizer:
        return loader.from_pretrained(location, **place)
    with noting_missing_weights() as missing:
        encoder = loader.from_pretrained(location, **place, dtype=dtype_named(precision))
    refuse_missing_weights(f"{name}.{weight}" for weight in missing)
    return encoder.to(device).eval()


class _UploadingWithoutWaiting(TorchFunctionMode):
    """Turns `.to(device)` into an upload that does not block.

    `encode_prompt` moves its tokens with that call, which would wait for all of the earlier batches.
    """

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.to and args[0].is_cpu and any(map(_is_accelerator, args[1:])):
            tensor, *rest = args
            args = self._device.upload(self._device.host_buffer(tensor.shape, tensor.dtype).copy_(tensor)), *rest
        return func(*args, **(kwargs or {}))


def _is_accelerator(argument: object) -> bool:
    return isinstance(argument, torch.device) and argument.type != "cpu"
