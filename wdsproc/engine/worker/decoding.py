"""The prepare phase: read the fields that a step selects, and turn them into rows on the decoding threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.worker.clips import Cut, cut
from wdsproc.engine.worker.item import Item
from wdsproc.engine.worker.shard_work import ShardWork
from wdsproc.errors import SampleError, as_rejection
from wdsproc.format.samples.pending import Pending, decoded
from wdsproc.steps.batching import Row
from wdsproc.steps.encoder import Clips, Encoder, Outcome, Prepared, Result

# One task for a decoding thread takes a few milliseconds, so that handing it over costs little.
_TASK_BYTES, _TASK_SAMPLES = 4 << 20, 256
_TASKS_PER_THREAD, _BYTES_PER_THREAD = 2, 32 << 20  # How far decoding runs ahead.
# A step that needs no device holds no decoded pictures, and so can run further ahead. One slow sample then leaves
# the other threads enough to do.
_FURTHER_WITHOUT_DEVICE = 8
_PIECE_BYTES = 8 << 20  # A long video is decoded so much at a time.


@dataclass(slots=True)
class StagedSample:
    """A sample on its way through one step."""

    item: Item
    is_needed: bool
    values: list[Any] | None = None  # Its fields, between being read and being prepared.
    outcome: Outcome | Cut = None  # Set if no device is needed to know it.
    context: Any = None  # What the encoder's `finish` needs to know about it.
    notices: Sequence[set[str]] = ()  # What decoding finds in each of its fields, for the summary.
    unread: Iterable[Row] | None = None  # The rows that have yet to be decoded.
    is_prepared: bool = False  # It has rows, and its outcome will come from them.
    is_decoded: bool = False  # `rows` is complete.
    rows: list[Row] = field(default_factory=list)
    n_own_rows: int = 0  # The rows that it does not share with an earlier sample.


Piece = tuple[StagedSample, list[Row]]  # A sample with its next rows.


class Decoder:
    """Decodes one shard's samples for one step, a bounded distance ahead of their use.

    Rows come in the samples' order, except that long videos take turns, so that each keeps a thread busy.
    """

    def __init__(
        self, work: ShardWork, step: ResolvedStep, load: Callable[[], Encoder], pool: Executor, n_threads: int
    ) -> None:
        self._work, self._step, self._load, self._pool, self._n_threads = work, step, load, pool, n_threads
        self._selectors = step.selectors
        self._task: list[StagedSample] = []
        self._task_bytes = 0
        self._needs_device = True  # As far as the latest task has shown.
        self._under_way: deque[tuple[Future[list[Piece]], int]] = deque()  # Each with its size in bytes.

    @property
    def is_idle(self) -> bool:
        return not (self._under_way or self._task)

    @property
    def is_far_enough(self) -> bool:
        """Whether enough is under way that the caller should take some before it adds more."""
        count, scale = len(self._under_way), self._n_threads * (1 if self._needs_device else _FURTHER_WITHOUT_DEVICE)
        if count > _TASKS_PER_THREAD * scale:
            return True
        return count > 1 and sum(nbytes for _, nbytes in self._under_way) > _BYTES_PER_THREAD * scale

    def add(self, items: Iterator[Item]) -> list[StagedSample]:
        """Read samples until they make a task or run out. Their headers tell how large they will be once decoded."""
        samples = []
        with self._work.tally.working("decode"):
            for item in items:
                samples.append(sample := StagedSample(item, item.needs(self._step)))
                self._task_bytes += item.nbytes + self._read(sample)
                if sample.values is None:
                    sample.is_decoded = True
                else:
                    self._task.append(sample)
                if self._is_task_full:
                    break
        if self._is_task_full:
            self._submit_task()
        return samples

    def next_pieces(self) -> Iterator[Piece]:
        """Wait for the oldest task, and give what it decoded."""
        if not self._under_way:
            self._submit_task()
        future, _ = self._under_way.popleft()
        pieces = future.result()
        self._needs_device = not any(isinstance(sample.outcome, Result) for sample, _ in pieces)
        for sample, rows in pieces:
            sample.rows += rows
            sample.is_decoded = sample.unread is None or self._work.tally.error is not None
            if not sample.is_decoded:
                self._under_way.append((self._pool.submit(self._decode_more, sample), _PIECE_BYTES))
            yield sample, rows
            rows.clear()  # The task's list outlives its first samples, and must not keep their outputs in memory.

    @property
    def _is_task_full(self) -> bool:
        return self._task_bytes >= _TASK_BYTES or len(self._task) == _TASK_SAMPLES

    def _read(self, sample: StagedSample) -> int:
        if not sample.is_needed:
            return 0
        seen = sample.item.seen_by(self._step)
        try:
            sample.values = [selector.fetch(seen) for selector in self._selectors]
        except (SampleError, OSError) as error:
            sample.outcome = as_rejection(error)
            return 0
        nbytes = 0
        for selector, value in zip(self._selectors, sample.values, strict=True):
            if hasattr(value, "nbytes"):
                nbytes += value.nbytes
            else:
                nbytes += sum(seen.sizes[position] for position in selector.positions(seen.fields))
        return nbytes

    def _submit_task(self) -> None:
        if self._task:
            self._under_way.append((self._pool.submit(self._decode, self._load(), self._task), self._task_bytes))
        self._task, self._task_bytes = [], 0

    def _decode(self, encoder: Encoder, samples: list[StagedSample]) -> list[Piece]:
        with self._work.tally.working("decode"):
            _prepare(encoder, samples)
            for sample in samples:
                if isinstance(sample.outcome, Clips):
                    sample.outcome = self._cut(sample.item, sample.outcome)
            return [(sample, _next_piece(sample)) for sample in samples]
        return [(sample, []) for sample in samples]  # The shard has failed.

    def _cut(self, item: Item, clips: Clips) -> Cut | SampleError:
        try:
            return cut(item, self._step, clips, self._work.input.spool)
        except (SampleError, OSError) as error:
            return as_rejection(error)

    def _decode_more(self, sample: StagedSample) -> list[Piece]:
        with self._work.tally.working("decode"):
            return [(sample, _next_piece(sample))]
        return [(sample, [])]


def prepare_afresh(encoder: Encoder, step: ResolvedStep, item: Item) -> Row:
    """Decode a sample again for a user's step, whose failed call may have changed its arguments in place."""
    (prepared,) = encoder.prepare([[selector.read(item.seen_by(step)) for selector in step.step.selectors]])
    assert isinstance(prepared, Prepared)
    (row,) = prepared.rows
    return row


def _prepare(encoder: Encoder, samples: Sequence[StagedSample]) -> None:
    readable, values = [], []
    for sample in samples:
        fetched, sample.values = sample.values or [], None
        sample.notices = [value.notices for value in fetched if isinstance(value, Pending)]
        try:
            values.append([_for_encoder(encoder, value) for value in fetched])
            readable.append(sample)
        except (SampleError, OSError) as error:
            sample.outcome = as_rejection(error)
    for sample, prepared in zip(readable, encoder.prepare(values), strict=True):
        if isinstance(prepared, Prepared):
            sample.is_prepared, sample.unread, sample.context = True, prepared.rows, prepared.context
        else:
            sample.outcome = prepared


def _for_encoder(encoder: Encoder, value: Any) -> Any:
    return value if isinstance(value, encoder.takes_pending) else decoded(value)


def _next_piece(sample: StagedSample) -> list[Row]:
    rows: list[Row] = []
    nbytes = 0
    try:
        for row in sample.unread or ():
            rows.append(row)
            nbytes += row.nbytes
            if nbytes >= _PIECE_BYTES and isinstance(sample.unread, Iterator):
                return rows
    except (SampleError, OSError) as error:
        sample.is_prepared, sample.outcome, rows = False, as_rejection(error), []
    sample.unread = None
    return rows
