"""The encoder of a user's step. It makes one plain call for each batch, in which each sample is one row."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from wdsproc.errors import WdsprocError
from wdsproc.models.transfer import Device, Download
from wdsproc.steps.batching import Row
from wdsproc.steps.encoder import Encoder, Outcome, Prepared, Result
from wdsproc.steps.user.code import running_user_code

_OUTPUT_NAME = re.compile(r"[A-Za-z0-9_-]*")


class UserEncoder(Encoder):
    changes_inputs = True

    def __init__(self, call: Callable[..., Any], use: str, precision: str, device: Device) -> None:
        super().__init__()
        self._call, self._use, self._precision, self._device = call, use, precision, device
        self.constants = _downloaded(self._copy(dict(getattr(call, "constants", {}))))

    def prepare_sample(self, values: Sequence[Any]) -> Prepared:
        return Prepared([Row(values, _size_of(values))])

    def collate(self, rows: list[Row]) -> list[list[Any]]:
        return [list(column) for column in zip(*(row.input for row in rows), strict=True)]

    def forward(self, batch: list[list[Any]]) -> dict[Any, Any]:
        with self._autocast(), running_user_code():
            returned = self._call(*batch)
        named = returned if isinstance(returned, Mapping) else {"": returned}
        return {name: self._copy(results) for name, results in named.items()}

    def collect(self, rows: list[Row], launched: dict[Any, Any]) -> list[Outcome]:
        if not launched:
            raise WdsprocError(
                f"{self._use} returned an empty dict, and so nothing to store. Return at least one output"
            )
        columns = [self._checked(name, _downloaded(results), len(rows)) for name, results in launched.items()]
        return [
            None if any(value is None for value in values) else Result(dict(zip(launched, values, strict=True)))
            for values in zip(*columns, strict=True)
        ]

    def finish(self, outputs: list[Outcome], context: None) -> Outcome:
        return outputs[0]

    def _copy(self, value: Any) -> Any:
        """Copy what the step returned, because it may reuse its buffers while these results are still being stored."""
        is_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
        if isinstance(value, list | tuple) or is_objects:
            return [self._copy(item) for item in value]
        if isinstance(value, dict):
            return {name: self._copy(item) for name, item in value.items()}
        if isinstance(value, np.ndarray):
            return value.copy()
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return self._device.download(value.detach().clone())
        if hasattr(value, "__array__") and not isinstance(value, np.generic):
            return np.asarray(value).copy()
        return value

    def _checked(self, name: Any, results: Any, count: int) -> Any:
        if not (isinstance(name, str) and _OUTPUT_NAME.fullmatch(name)):
            raise WdsprocError(f"{self._use} returned the output {name!r}. Use letters, digits, _ and - in its name")
        is_rows = isinstance(results, list) or np.ndim(results) > 0
        if not is_rows or len(results) != count:
            found = f"{len(results)} results" if is_rows else f"one {type(results).__name__}"
            where = f" in the output {name!r}" if name else ""
            raise WdsprocError(
                f"{self._use} returned {found}{where} for a batch of {count}. "
                "It must return one result for each sample, with None to filter a sample out"
            )
        return results

    def _autocast(self) -> AbstractContextManager[Any]:
        if self._precision == "float32":
            return nullcontext()
        import torch

        return torch.autocast(self._device.name.partition(":")[0], getattr(torch, self._precision))


def _downloaded(value: Any) -> Any:
    """Wait for every download in a value, and return the value with arrays in their place."""
    if isinstance(value, list):
        return [_downloaded(item) for item in value]
    if isinstance(value, dict):
        return {name: _downloaded(item) for name, item in value.items()}
    return value.wait() if isinstance(value, Download) else value


def _size_of(value: Any) -> int:
    """About how many bytes a decoded value holds. A long list is judged by its first item."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size_of, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size_of, value)) if len(value) <= 16 else len(value) * _size_of(value[0])
    return int(getattr(value, "nbytes", 32))
