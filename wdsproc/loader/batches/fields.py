"""From a stored sample to the dict of tensors and plain values that a trainer gets."""

import random
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.samples import codecs
from wdsproc.format.samples.images import PendingPixels
from wdsproc.format.samples.long_form import Spec
from wdsproc.format.samples.pending import NOTICES, Pending
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import KEY, Selector, group_fields
from wdsproc.loader.batches.memory import new_batch
from wdsproc.terminal import warn

FieldChoice = Mapping[str, Spec] | Sequence[Spec] | str | None
Values = dict[str, Any]
Stored = tuple[Sample, ShardLocation]
SeedAndEpoch = tuple[int, int]


class Fields:
    """The names that a trainer asked for, with their selectors. Without a choice, a sample gives all its fields."""

    def __init__(self, choice: FieldChoice) -> None:
        if isinstance(choice, str):
            choice = [choice]
        self._chosen: dict[str, Selector] | None = None
        if isinstance(choice, Mapping):
            self._chosen = {name: _selector(spec) for name, spec in choice.items()}
        elif choice is not None:
            self._chosen = {selector.text: selector for selector in map(_selector, choice)}
        self._has_random_start = any(one.options.start == "random" for one in (self._chosen or {}).values())
        self._noticed: set[str] = set()

    @property
    def chosen_names(self) -> frozenset[str] | None:
        return None if self._chosen is None else frozenset(self._chosen) - {KEY}

    @property
    def time_last_names(self) -> set[str]:
        return {name for name, selector in (self._chosen or {}).items() if selector.has_time_last}

    def selectors(self, fields: tuple[str, ...]) -> dict[str, Selector]:
        return _every_field(fields) if self._chosen is None else self._chosen

    def needed(self, sample: Sample) -> Sample:
        """Cut a sample down to the selected members. If one is missing, keep all, so that the error can list them."""
        selected: set[int] = set()
        for selector in self.selectors(sample.fields).values():
            positions = selector.positions(sample.fields)
            if not (positions or selector.is_key or selector.has_default):
                return sample
            selected.update(positions)
        return sample.pick(sorted(selected))

    def decode(
        self, stored: Sequence[Stored], as_batch: bool = False, draw: SeedAndEpoch | None = None
    ) -> list[Values]:
        """Decode the samples' selected fields.

        With `as_batch`, images of one shape become the rows of one tensor, which collating need not copy. Without
        `draw`, a clip with `start: random` is placed by Python's global generator.
        """
        decoded: list[Values] = []
        buffers: dict[str, Sequence[torch.Tensor | None]] = {}
        try:
            for sample, location in stored:  # noqa: B007  # The error below names the location.
                values = {name: selector.fetch(sample) for name, selector in self.selectors(sample.fields).items()}
                decoded.append({KEY: sample.key} | values)
            if as_batch:
                buffers = {name: _batch_rows([values.get(name) for values in decoded]) for name in decoded[0]}
            for row, ((sample, location), values) in enumerate(zip(stored, decoded, strict=True)):
                share = _random_start(sample, location, draw) if self._has_random_start else 0.0
                for name, value in values.items():
                    if isinstance(value, Pending):
                        value.place(share)
                        values[name] = _decode(value, buffers[name][row] if name in buffers else None)
                        self._warn_once(value.notices, sample, location)
                    else:
                        values[name] = _to_torch(value)
        except SampleError as error:  # One `try` for the batch is cheaper than an `error_context` for each sample.
            raise SampleError(f"{location}: key {sample.key}: {error}") from None
        return decoded

    def varying(self, samples: Sequence[Sample], declared: Mapping[str, Any]) -> set[str]:
        """Names of arrays whose length varies, by the dataset's declaration or by the sizes of these samples."""
        sizes: dict[str, set[int]] = {}
        varying = set()
        for sample in samples:
            for name, selector in self.selectors(sample.fields).items():
                positions = selector.positions(sample.fields)
                field = sample.fields[positions[0]] if positions else ""
                if selector.gives_clips:
                    varying.add(name)
                elif len(positions) == 1 and codecs.extension(field) == "npy" and not field.lower().endswith(".gz"):
                    sizes.setdefault(name, set()).add(sample.sizes[positions[0]])
                else:
                    sizes.setdefault(name, set()).add(len(positions))
                if None in (declared.get(field, {}).get("shape") or ()):
                    varying.add(name)
        return varying | {name for name, seen in sizes.items() if len(seen - {0}) > 1}

    def _warn_once(self, notices: set[str], sample: Sample, location: ShardLocation) -> None:
        for name in notices - self._noticed:
            self._noticed.add(name)
            warn(f"warning: {name.replace('_', ' ')}, such as key {sample.key} in {location}: {NOTICES[name]}")


def _selector(spec: Spec) -> Selector:
    if not isinstance(spec, str | Mapping):
        raise UsageError("fields maps names to selectors, as in {'emb': 'dino.npy'}")
    return Selector(spec)


def _random_start(sample: Sample, location: ShardLocation, draw: SeedAndEpoch | None) -> float:
    """Return a number from 0 to 1 for `start: random`.

    A sample's fields share it, so two cameras show the same time.
    """
    if draw is None:
        return random.random()
    bits = xxhash.xxh3_64_intdigest(ascii((*map(int, draw), location.stem, sample.key)).encode())
    return (bits >> 11) / 2**53  # A float holds 53 bits exactly, so this stays below 1.


@lru_cache(maxsize=1024)
def _every_field(fields: tuple[str, ...]) -> dict[str, Selector]:
    return {name: Selector.of_field(name) for name in group_fields(map(str.lower, fields))}


def _batch_rows(values: Sequence[Any]) -> Sequence[torch.Tensor | None]:
    """Allocate one tensor for images of one shape, and return its rows. For any other values, each row is None."""
    if not all(isinstance(value, PendingPixels) and value.shape == values[0].shape for value in values):
        return [None] * len(values)
    *frames, height, width, channels = values[0].shape
    return new_batch((len(values), *frames, channels, height, width)).unbind()


def _decode(value: Pending, row: torch.Tensor | None) -> Any:
    if row is None or not isinstance(value, PendingPixels):
        return _to_torch(value.decode_channels_first())
    value.decode_channels_first(row.numpy())
    return row


def _to_torch(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value
