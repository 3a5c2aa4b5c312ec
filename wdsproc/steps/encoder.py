"""An encoder is a step that is loaded on a device. It works in three phases, which run on different threads.

1. Prepare. The decoding threads call `prepare`, several at once, and one thread calls `collate` for each batch.
2. Forward. The device's thread calls `forward`, which must never wait for the device.
3. Finish. The writing side calls `collect` for each batch, and `finish` for each sample.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from wdsproc.errors import SampleError, as_rejection
from wdsproc.format.samples.pending import Pending
from wdsproc.steps.batching import BatchSize, Gatherer, Padding, Row


@dataclass(slots=True)
class Result:
    """One sample's values by output, where "" is the main one, and anything worth counting about it."""

    outputs: dict[str, Any]
    counts: dict[str, float] = field(default_factory=dict)


@dataclass(slots=True)
class Filtered:
    """The step `filter` leaves the sample out, because of these values."""

    counts: dict[str, float]
    values: Sequence[Any]


@dataclass(slots=True)
class Clips:
    """The sample becomes one sample for each of these results. If there is none, it was too short.

    A decoding thread takes them one at a time. If that raises `SampleError`, the sample is rejected and gives no clip.
    """

    results: Iterable[Result]


Outcome = Result | Clips | SampleError | Filtered | None  # None filters the sample out too.


@dataclass(slots=True)
class Prepared:
    """A sample's rows for the device. An iterator is read a few rows at a time, and may raise `SampleError`."""

    rows: Iterable[Row]
    context: Any = None  # What `finish` needs to know about the sample.


class StepCodeError(Exception):
    """A user's code raised; the exception that it raised is the cause."""


class Encoder:
    """The base class of encoders. One that needs no device returns outcomes from `prepare`, and skips the rest."""

    takes_pending: ClassVar[tuple[type[Pending], ...]] = ()  # It gets such values undecoded, and decodes them itself.
    changes_inputs: ClassVar[bool] = False  # After a `forward` that failed, its rows must be prepared afresh.
    padding: Padding | None = None

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self.large_constants: dict[str, np.ndarray] = {}  # Each is recorded as a file.

    def prepare(self, samples: Sequence[Sequence[Any]]) -> Sequence[Prepared | Outcome]:
        """Turn each sample, which has a value for each selector, into rows or straight into an outcome.

        Override this where the work is cheaper for many samples at once, and otherwise `prepare_sample`.
        """
        prepared: list[Prepared | Outcome] = []
        for values in samples:
            try:
                prepared.append(self.prepare_sample(values))
            except (SampleError, OSError) as error:
                prepared.append(as_rejection(error))
        return prepared

    def prepare_sample(self, values: Sequence[Any]) -> Prepared | Outcome:
        raise NotImplementedError

    def collate(self, rows: list[Row]) -> Any:
        """Put rows together as one batch, in a buffer from `Device.host_buffer`."""
        raise NotImplementedError

    def forward(self, batch: Any) -> Any:
        """Upload the batch, run the model, and begin to download what it gives."""
        raise NotImplementedError

    def collect(self, rows: list[Row], launched: Any) -> Iterable[Any]:
        """Wait for what `forward` returned, and give each row's output."""
        raise NotImplementedError

    def finish(self, outputs: list[Any], context: Any) -> Outcome:
        """Make one sample's outcome from the outputs of its rows. Several threads may call this at once."""
        raise NotImplementedError

    def __call__(self, columns: Sequence[list[Any]], batch_size: int) -> list[Outcome]:
        """Run all three phases on this thread, outside a run. `columns` has a list of values for each selector."""
        gatherer = Gatherer(BatchSize(batch_size, batch_size, padding=self.padding))
        samples = list(self.prepare(list(zip(*columns, strict=True))))
        for position, sample in enumerate(samples):
            if isinstance(sample, Prepared):
                try:
                    sample.rows = [self._gather(row, gatherer) for row in sample.rows]
                except SampleError as error:
                    samples[position] = error
        for rows in gatherer.take_all():
            self.compute(rows)
        return [
            self.finish([row.output for row in sample.rows], sample.context) if isinstance(sample, Prepared) else sample
            for sample in samples
        ]

    def compute(self, rows: list[Row]) -> None:
        """Give one batch of rows their outputs, on this thread."""
        for row, output in zip(rows, self.collect(rows, self.forward(self.collate(rows))), strict=True):
            row.input, row.output, row.is_taken, row.is_waiting = None, output, True, False

    def _gather(self, row: Row, gatherer: Gatherer) -> Row:
        if not row.is_taken:
            for rows in gatherer.add(row):
                self.compute(rows)
        return row
