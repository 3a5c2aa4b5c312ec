"""The forward phase. One thread loads every encoder and launches every batch, and waits for none of them.

It also decides how much an error takes down: one sample, one shard or the whole worker.
"""

import json
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from wdsproc.engine.messages import Loading, Notice, Report
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.worker import faults
from wdsproc.engine.worker.decoding import prepare_afresh
from wdsproc.engine.worker.shard_work import ShardWork
from wdsproc.engine.worker.values import to_json
from wdsproc.errors import UsageError, WdsprocError, explain
from wdsproc.format.samples.arrays import encode_npy
from wdsproc.models.transfer import Device
from wdsproc.steps.batching import BatchSize, Row
from wdsproc.steps.encoder import Encoder, StepCodeError

_Value = TypeVar("_Value")


class DeviceThread:
    """Runs calls in order on the thread that calls `serve`. That is the main thread, as users' code may expect."""

    def __init__(self, device: Device) -> None:
        self.device, self.is_gpu = device, device.is_gpu
        self._calls: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()

    def submit(self, function: Callable[..., _Value], *arguments: Any) -> Future[_Value]:
        future: Future[_Value] = Future()
        self._calls.put((future, function, arguments))
        return future

    def serve(self) -> None:
        while call := self._calls.get():
            future, function, arguments = call
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)
            del call, future, arguments  # They hold a batch, and the next call may be long in coming.

    def stop(self) -> None:
        self._calls.put(None)


@dataclass(frozen=True)
class RowFailure:
    """What a row has instead of an output. It rejects the row's sample, or else fails that sample's shard."""

    reason: str
    traceback: str = ""
    fails_shard: bool = False


Launch = tuple[list[Row], Any]  # Rows, with what `Encoder.forward` returned for them or with a `RowFailure`.


@dataclass
class LoadedStep:
    """A step's encoder on the device, with the batch size that fits there."""

    step: ResolvedStep
    encoder: Encoder
    constants: dict[str, Any]
    batch_size: BatchSize
    report: Report
    row_output_bytes: int = 0  # The size of the latest row's output, as an estimate for the next.
    _notices: set[object] = field(default_factory=set)

    @classmethod
    def load(cls, work: ShardWork, step: ResolvedStep, device: Device, report: Report) -> "LoadedStep":
        report(Loading(step.name, is_done=False))
        try:
            with work.tally.timed("load models"):
                step.check_files_unchanged()
                encoder = step.step.load(device)
            constants = json.loads(to_json(encoder.constants))
            constants |= {name: encode_npy(array) for name, array in encoder.large_constants.items()}
        except Exception as error:
            reason = faults.describe_failure(error) if isinstance(error, StepCodeError) else explain(error)
            message = f"step {step.name} cannot load {step.step.title}: {reason}"
            if faults.is_device_error(faults.root_cause(error)):
                raise faults.DeviceError(work.task.number, message) from None
            raise (UsageError if isinstance(error, UsageError) else WdsprocError)(message) from None
        report(Loading(step.name, is_done=True))
        default = step.step.default_batch_size(device.is_gpu)
        batch_size = BatchSize(step.step.batch_size, default, device.is_gpu, encoder.padding)
        return cls(step, encoder, constants, batch_size, report)

    def launch(self, work: ShardWork, rows: list[Row], batch: Any) -> list[Launch]:
        """Start a batch on the device. If that fails, its rows may be started again as several smaller batches."""
        with work.tally.timed(f"encode {self.step.name}"):
            return self._launch(work, rows, batch)

    def collect(self, work: ShardWork, launches: list[Launch]) -> None:
        """Wait for one batch, and give each row its output. This runs on the finishing thread."""
        for rows, launched in launches:
            self._collect(work, rows, launched)
            self.row_output_bytes = getattr(rows[0].output, "nbytes", 0)

    def _collect(self, work: ShardWork, rows: list[Row], launched: Any) -> None:
        if not isinstance(launched, RowFailure):
            try:
                with work.tally.timed(f"encode {self.step.name}"):
                    outputs = list(self.encoder.collect(rows, launched))
                for row, output in zip(rows, outputs, strict=True):
                    row.input, row.owner, row.output = None, None, output
                return
            except Exception as error:  # A device reports its errors late, to whoever waits for it.
                launched = self._shard_failure(work, rows, error)
        for row in rows:  # A later sample that shares one of these rows will have it computed again.
            row.output, row.owner, row.is_taken = launched, None, False

    def _launch(self, work: ShardWork, rows: list[Row], batch: Any = None) -> list[Launch]:
        smaller = self.batch_size.cut(rows) if self.batch_size.current < self.batch_size.full else [rows]
        if len(smaller) == 1:
            try:
                launched = self.encoder.forward(self.encoder.collate(rows) if batch is None else batch)
                self.batch_size.note_fitted()
                return [(rows, launched)]
            except Exception as error:
                recovery = self._recover(work, rows, error)
            # The retry must be outside `except`, because the exception holds on to the failed batch's device memory.
            if isinstance(recovery, RowFailure):
                return [(rows, recovery)]
            if self.encoder.changes_inputs:
                for row in rows:
                    row.input = prepare_afresh(self.encoder, self.step, row.owner).input
            smaller = recovery
        return [launch for fewer in smaller for launch in self._launch(work, fewer)]

    def _recover(self, work: ShardWork, rows: list[Row], error: Exception) -> list[list[Row]] | RowFailure:
        """After an error, give the smaller batches to try instead, or the failure if none can help."""
        cause = faults.root_cause(error)
        if faults.is_device_out_of_memory(cause) and len(rows) > 1:
            self.batch_size.lower(rows)
            size = self.batch_size.current
            self._notify_once(size, f"out of memory; going on with batch_size {size} for a while")
            return self.batch_size.cut(rows)
        if faults.is_machine_fault(cause) or not isinstance(error, StepCodeError):
            return self._shard_failure(work, rows, error)
        if len(rows) == 1:
            return RowFailure(explain(cause), faults.user_traceback(cause))
        self._notify_once("raised", f"a batch raised {explain(cause)}. Trying its samples one by one")
        return [[row] for row in rows]

    def _shard_failure(self, work: ShardWork, rows: list[Row], error: Exception) -> RowFailure:
        """An error that fails the shard. One that every other shard would meet in this process is raised."""
        if isinstance(error, WdsprocError):
            raise type(error)(f"{work.task.location}: step {self.step.name}: {error}") from None
        first, *others = dict.fromkeys(row.owner.sample.key for row in rows)
        where = f"key {first} and the {len(others)} after it" if others else f"key {first}"
        message = f"{where}, step {self.step.name}: {faults.describe_failure(error)}"
        if faults.is_device_error(faults.root_cause(error)):
            raise faults.DeviceError(work.task.number, message) from None
        return RowFailure(message, fails_shard=True)

    def _notify_once(self, topic: object, text: str) -> None:
        if topic not in self._notices:
            self._notices.add(topic)
            self.report(Notice(f"{self.step.name}: {text}"))
