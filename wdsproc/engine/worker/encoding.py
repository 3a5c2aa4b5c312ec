"""Call a step's encoder, and keep each kind of failure as small as it really is."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from wdsproc.engine.messages import Loading, Notice, Report
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.worker import faults
from wdsproc.engine.worker.decoding import Batch, decode_batch
from wdsproc.engine.worker.shard_work import Item, ShardWork
from wdsproc.engine.worker.values import to_json, to_members
from wdsproc.errors import SampleError, UsageError, WdsprocError, explain
from wdsproc.format.dataset.records import Note
from wdsproc.format.samples.sample import Sample
from wdsproc.steps.base import Encoder, Outcome, Result, StepCodeError

_GPU_CALL_BYTES = 384 << 20


@dataclass
class _Loaded:
    encoder: Encoder
    constants: dict[str, Any]


class Encoders:
    """A worker's encoders. Each is loaded once, when the first sample needs it."""

    def __init__(self, device: str, report: Report) -> None:
        self._device, self._report = device, report
        self._loaded: dict[tuple[str, str], _Loaded] = {}  # By name and key.
        self._halved: dict[str, int] = {}
        self._warned: set[str] = set()

    def batch_size(self, step: ResolvedStep) -> int:
        return self._halved.get(step.fingerprint) or step.step.batch_size or step.step.default_batch_size(self._device)

    def samples_per_call(self, step: ResolvedStep) -> int:
        return step.step.samples_per_call(self.batch_size(step))

    def bytes_per_call(self, step: ResolvedStep) -> float:
        """A GPU stands idle between calls, so it gets longer ones."""
        return step.step.bytes_per_call if self._device == "cpu" else max(step.step.bytes_per_call, _GPU_CALL_BYTES)

    def encode(self, work: ShardWork, step: ResolvedStep, batch: Batch) -> None:
        """Give each item of the batch a result or a verdict, unless the shard fails."""
        for item, error in batch.unreadable:
            work.reject(item, step, error)
        start = 0
        while start < len(batch.items) and not work.error:
            call = slice(start, start + self.samples_per_call(step))
            for again in self._call(work, step, batch.items[call], [column[call] for column in batch.columns]):
                if not work.error:  # Decoded afresh, because the failed call may have changed its arguments.
                    self.encode(work, step, decode_batch(work, step, again, inf))
            start = call.stop

    def _call(
        self, work: ShardWork, step: ResolvedStep, items: list[Item], columns: Sequence[list[Any]]
    ) -> list[list[Item]]:
        """The groups of items to try again. That happens once the exception, and the memory it holds, is gone."""
        loaded = self._load(work, step)
        work.constants[step.fingerprint] = loaded.constants
        with work.timed(f"encode {step.name}"):
            try:
                outcomes = loaded.encoder(columns, self.batch_size(step))
            except WdsprocError as error:
                raise type(error)(f"{work.task.location}: step {step.name}: {error}") from None
            except Exception as error:
                return self._recover(work, step, items, error)
            work.encoded[step.name] += len(items)
            for item, outcome in zip(items, outcomes, strict=True):
                _apply(work, step, item, outcome)
        return []

    def _recover(self, work: ShardWork, step: ResolvedStep, items: list[Item], error: Exception) -> list[list[Item]]:
        cause = faults.root_cause(error)
        if faults.is_device_out_of_memory(cause) and self.batch_size(step) > 1:
            self._halved[step.fingerprint] = self.batch_size(step) // 2
            self._report(Notice(f"{step.name}: out of memory; going on with batch_size {self.batch_size(step)}"))
            return [items]
        if faults.is_machine_fault(cause) or not isinstance(error, StepCodeError):
            where = f"key {items[0].sample.key}" + (f" and the {len(items) - 1} after it" if items[1:] else "")
            work.fail(f"{where}, step {step.name}: {faults.describe_failure(error)}")
        elif len(items) > 1:
            if step.fingerprint not in self._warned:
                self._warned.add(step.fingerprint)
                self._report(Notice(f"{step.name}: a batch raised {explain(cause)}. Trying its samples one by one"))
            return [[item] for item in items]
        else:
            work.reject(items[0], step, explain(cause), faults.user_traceback(cause))
        return []

    def _load(self, work: ShardWork, step: ResolvedStep) -> _Loaded:
        if (step.name, step.fingerprint) not in self._loaded:
            self._report(Loading(step.name, is_done=False))
            try:
                with work.timed("load models"):
                    step.check_files_unchanged()
                    encoder = step.step.load(self._device)
                self._loaded[step.name, step.fingerprint] = _Loaded(encoder, json.loads(to_json(encoder.constants)))
            except Exception as error:
                kind = UsageError if isinstance(error, UsageError) else WdsprocError
                reason = faults.describe_failure(error) if isinstance(error, StepCodeError) else explain(error)
                raise kind(f"step {step.name} cannot load {step.step.title}: {reason}") from None
            self._report(Loading(step.name, is_done=True))
        return self._loaded[step.name, step.fingerprint]


def _apply(work: ShardWork, step: ResolvedStep, item: Item, outcome: Outcome) -> None:
    if outcome is None:
        work.drop(item, Note(item.sample.key, "filtered", step.name, step.fingerprint))
    elif not isinstance(outcome, Result):
        work.reject(item, step, outcome)
    else:
        try:
            members = to_members(step.name, outcome.outputs, step.step.dtype)
        except SampleError as error:
            work.reject(item, step, error)
            return
        item.results[step.name] = Sample.from_bytes(item.sample.key, members)
        if outcome.counts:
            item.counts[step.name] = outcome.counts
