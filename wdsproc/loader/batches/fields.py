"""From a stored sample to the dict of tensors and plain values that a trainer gets."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.samples import codecs
from wdsproc.format.samples.pixels import PendingPixels
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import KEY, Selector, group_fields
from wdsproc.loader.batches.memory import new_batch

FieldChoice = Mapping[str, str] | Sequence[str] | str | None
Values = dict[str, Any]
Stored = tuple[Sample, ShardLocation]


class Fields:
    """Names and their selectors. Without a choice, every field that a sample has."""

    def __init__(self, choice: FieldChoice) -> None:
        if isinstance(choice, str):
            choice = [choice]
        if not (choice is None or isinstance(choice, Mapping)):
            choice = {text: text for text in choice}
        if choice is not None and not all(isinstance(text, str) for text in choice.values()):
            raise UsageError("fields maps names to selectors, as in {'emb': 'dino.npy'}")
        self._chosen = None if choice is None else {name: Selector(text) for name, text in choice.items()}

    def selectors(self, fields: tuple[str, ...]) -> dict[str, Selector]:
        return _every_field(fields) if self._chosen is None else self._chosen

    def needed(self, sample: Sample) -> Sample:
        """Only the members that are selected; all of them if one is missing, so that the error can list them."""
        selected = [one.positions(sample.fields) for one in self.selectors(sample.fields).values() if not one.is_key]
        return sample.pick(sorted(set().union(*selected))) if all(selected) else sample

    def decode(self, stored: Sequence[Stored], as_batch: bool = False) -> list[Values]:
        """With `as_batch`, images of one shape become the rows of one tensor, which collating need not copy."""
        decoded: list[Values] = []
        buffers: dict[str, Sequence[torch.Tensor | None]] = {}
        try:
            for at in stored:
                values = {name: one.fetch(at[0]) for name, one in self.selectors(at[0].fields).items()}
                decoded.append({KEY: at[0].key} | values)
            if as_batch:
                buffers = {name: _batch_rows([values.get(name) for values in decoded]) for name in decoded[0]}
            for row, (at, values) in enumerate(zip(stored, decoded, strict=True)):  # noqa: B007
                for name, value in values.items():
                    values[name] = _to_torch(value, buffers[name][row] if name in buffers else None)
        except SampleError as error:
            raise SampleError(f"{at[1]}: key {at[0].key}: {error}") from None
        return decoded

    def varying(self, samples: Sequence[Sample], declared: Mapping[str, Any]) -> set[str]:
        """Names of arrays whose length varies, by the dataset's declaration or by the sizes of these samples."""
        sizes: dict[str, set[int]] = {}
        varying = set()
        for sample in samples:
            for name, selector in self.selectors(sample.fields).items():
                positions = selector.positions(sample.fields)
                field = sample.fields[positions[0]] if positions else ""
                if len(positions) == 1 and codecs.extension(field) == "npy" and not field.lower().endswith(".gz"):
                    sizes.setdefault(name, set()).add(sample.sizes[positions[0]])
                else:
                    sizes.setdefault(name, set()).add(len(positions))
                if None in (declared.get(field, {}).get("shape") or ()):
                    varying.add(name)
        return varying | {name for name, seen in sizes.items() if len(seen - {0}) > 1}


@lru_cache(maxsize=1024)
def _every_field(fields: tuple[str, ...]) -> dict[str, Selector]:
    return {name: Selector.of_field(name) for name in group_fields(map(str.lower, fields))}


def _batch_rows(values: Sequence[Any]) -> Sequence[torch.Tensor | None]:
    if not all(isinstance(value, PendingPixels) and value.shape == values[0].shape for value in values):
        return [None] * len(values)
    *frames, height, width, channels = values[0].shape
    return new_batch((len(values), *frames, channels, height, width)).unbind()


def _to_torch(value: Any, row: torch.Tensor | None) -> Any:
    if isinstance(value, PendingPixels):
        pixels = value.decode_channels_first(None if row is None else row.numpy())
        return torch.from_numpy(pixels) if row is None else row
    return torch.from_numpy(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value
