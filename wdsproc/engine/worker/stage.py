"""One step as a stage: while its encoder works on one window of samples, threads decode the next ones."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import lru_cache

from wdsproc.engine.worker.decoding import Batch, decode_batch
from wdsproc.engine.worker.encoding import Encoders
from wdsproc.engine.worker.shard_work import Chunk, Item, ShardWork
from wdsproc.format.samples import codecs, images
from wdsproc.format.samples.selectors import Selector

# None in a stream of chunks means that the next shard is not open yet, so nothing should be held back.
Chunks = Iterator[Chunk | None]

_ESTIMATE_SLACK = 4  # What decodes to more than this many times a call's bytes waits for the next call.
_WINDOWS_AHEAD, _AHEAD_BYTES = 2, 256 << 20
_WINDOW_SAMPLES = 8192  # With those that need nothing from this step.
_IMAGE_EXPANSION = 20


@dataclass
class _Window:
    chunk: Chunk
    todo: list[Item] = field(default_factory=list)
    nbytes: int = 0
    batch: Future[Batch] | None = None


class Stage:
    """Where a window ends depends on the shard alone, so the number of workers changes no batch."""

    def __init__(self, position: int, encoders: Encoders, reader: Executor, decoders: Executor | None) -> None:
        self._position, self._encoders, self._reader, self._decoders = position, encoders, reader, decoders

    def run(self, chunks: Chunks) -> Chunks:
        ahead: deque[_Window] = deque()
        for window in self._windows(chunks):
            if window:
                window.batch = self._decode(window.chunk.work, window.todo)
                ahead.append(window)
            # A later stage could look into the next shard only by making the earlier ones encode it first.
            drain = window is None or (window.chunk.is_last and self._position > 0)
            while ahead and (drain or not ahead[0].todo or self._is_far_enough(ahead)):
                yield self._encode(ahead.popleft())
            if window is None:
                yield None
        while ahead:
            yield self._encode(ahead.popleft())

    def _is_far_enough(self, ahead: deque[_Window]) -> bool:
        return len(ahead) > _WINDOWS_AHEAD or (len(ahead) > 1 and sum(window.nbytes for window in ahead) > _AHEAD_BYTES)

    def _windows(self, chunks: Chunks) -> Iterator[_Window | None]:
        window = None
        for chunk in chunks:
            if chunk is None:
                yield None
                continue
            work = chunk.work
            step = work.task.steps[self._position]
            selectors, most_samples = step.step.selectors, self._encoders.samples_per_call(step)
            most_bytes = self._encoders.bytes_per_call(step)
            window = window or _Window(Chunk(work, [], False))
            for item in chunk.items if not work.error else ():
                if len(window.todo) >= most_samples or window.nbytes >= most_bytes:
                    yield window
                    window = _Window(Chunk(work, [], False))
                window.chunk.items.append(item)
                if item.awaited and item.awaited.step == step.name and not item.verdict:
                    work.drop(item, item.awaited)
                if item.needs(step):
                    window.todo.append(item)
                    window.nbytes += _estimate_bytes(item, selectors)
            is_full = len(window.todo) >= most_samples or len(window.chunk.items) >= _WINDOW_SAMPLES
            if chunk.is_last or is_full or not window.todo:
                window.chunk.is_last = chunk.is_last
                yield window
                window = None

    def _decode(self, work: ShardWork, items: Sequence[Item]) -> Future[Batch] | None:
        if work.error or not items:
            return None
        step = work.task.steps[self._position]
        most_bytes = _ESTIMATE_SLACK * self._encoders.bytes_per_call(step)
        return self._reader.submit(decode_batch, work, step, items, most_bytes, self._decoders)

    def _encode(self, window: _Window) -> Chunk:
        work = window.chunk.work
        while window.batch:
            with work.timed("wait for input"):
                batch = window.batch.result()
            window.batch = self._decode(work, batch.rest)
            self._encoders.encode(work, work.task.steps[self._position], batch)
        return window.chunk


def _estimate_bytes(item: Item, selectors: Sequence[Selector]) -> int:
    """What the sample will hold in memory: its decoded fields, and the earlier steps' results."""
    nbytes = sum(result.size for result in item.results.values())
    sample = item.sample
    for selector in selectors:
        if positions := selector.positions(sample.fields):
            stored = sample.sizes[positions[0]] * len(positions)
            nbytes += stored * _expansion(sample.fields[positions[0]])
    return nbytes


@lru_cache(maxsize=256)
def _expansion(field: str) -> int:
    return _IMAGE_EXPANSION if codecs.extension(field) in images.EXTENSIONS else 1
