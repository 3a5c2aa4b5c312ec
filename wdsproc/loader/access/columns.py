"""Read columns from the shards once, and keep them as Parquet in the user's cache folder, by the shards' content."""

import json
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from pyarrow import parquet

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.columns.arrays import Values
from wdsproc.format.columns.column import Column
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.samples.fetching import fetch_together
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.addresses import is_remote
from wdsproc.format.storage.atomic import cache_folder, write_whole
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.storage.disk_cache import DiskCache
from wdsproc.format.storage.limits import sample_limits
from wdsproc.loader.access.join import JoinedShard, ShardReader
from wdsproc.terminal import Progress

_VERSION = 1  # Raise it when a column comes to have other values.
_THREADS, _MOST_PROCESSES = 8, 16
_SAMPLES_WORTH_PROCESSES = 200_000  # Fewer are read before the processes would have started.
_FETCHED_SAMPLES, _FETCHED_BYTES = 4096, 64 << 20


@dataclass(frozen=True)
class StoredColumn:
    """One column of one shard, with the samples whose value could not be read. Those are NULL."""

    values: Values
    n_unreadable: int
    first_unreadable: str


def cache_columns(shards: Sequence[JoinedShard], columns: Sequence[Column]) -> None:
    """Read whatever the cache lacks. The ranks of a machine share this work."""
    folder = _folder()
    lacking = [shard for shard in shards if not all(_path(folder, shard, column).exists() for column in columns)]
    if not lacking:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot keep columns in {folder}: {error.strerror}. Set WDSPROC_CACHE elsewhere") from None
    with Progress("reading columns", "shard") as progress:
        pool = _pool(lacking)
        try:
            for done, _ in enumerate(pool.map(partial(_fill, folder, columns), lacking), 1):
                progress.update(done / len(lacking), done)
        finally:  # After an error, leaving the loop has cancelled the shards that were waiting.
            pool.shutdown()


def load_column(shard: JoinedShard, column: Column) -> StoredColumn:
    path = _path(_folder(), shard, column)
    with suppress(OSError, pa.ArrowException, ValueError):
        return _parse(path)
    path.unlink(missing_ok=True)  # It is damaged, or the cache was cleared meanwhile.
    _fill(_folder(), [column], shard)
    return _parse(path)


def _folder() -> Path:
    return cache_folder() / "columns"


def _path(folder: Path, shard: JoinedShard, column: Column) -> Path:
    identity = [_VERSION, [part.digest for part in shard.parts], column.identity, sample_limits()]
    name = xxhash.xxh3_128_hexdigest(ascii(identity).encode())
    return folder / name[:2] / f"{name}.parquet"


def _pool(shards: Sequence[JoinedShard]) -> Executor:
    """Choose a pool for reading columns. Parsing JSON needs processes because of the GIL, and remote shards threads."""
    from joblib import cpu_count
    from joblib.externals.loky import ProcessPoolExecutor

    if any(is_remote(part.location.address) for shard in shards for part in shard.parts):
        return ThreadPoolExecutor(_THREADS)
    n_processes = min(cpu_count(), len(shards), _MOST_PROCESSES)
    is_large = sum(shard.base.n_samples for shard in shards) >= _SAMPLES_WORTH_PROCESSES
    if n_processes > 1 and is_large and not multiprocessing.current_process().daemon:
        pool: Executor = ProcessPoolExecutor(n_processes)  # Unlike Python's own, it does not run the user's script.
        return pool
    return ThreadPoolExecutor(n_processes)


def _fill(folder: Path, columns: Sequence[Column], shard: JoinedShard) -> None:
    """Read and cache those of the columns that the cache lacks for this shard."""
    with DiskCache(folder).lock(shard.base.digest):
        lacking = [column for column in columns if not _path(folder, shard, column).exists()]
        if not lacking:
            return
        reader = shard.open().by_range_where_not_cached()
        for column in lacking:
            try:
                with error_context(shard.base.location):
                    stored = _read(reader, column)
            finally:
                for part in shard.parts:
                    part.check_unchanged()
            write_whole(_path(folder, shard, column), _serialised(stored), folder)


def _read(reader: ShardReader, column: Column) -> StoredColumn:
    samples: Iterator[Sample] = map(reader.sample, range(len(reader)))
    values: list[Any] = []
    failures = []
    for sample in _fetched_ahead(samples, column) if reader.reads_by_range else samples:
        try:
            values.append(column.read(sample))
        except SampleError as error:
            values.append(None)
            failures.append(f"key {sample.key}: {error}")
    return StoredColumn(Values.of(values, reader.keys), len(failures), failures[0] if failures else "")


def _fetched_ahead(samples: Iterator[Sample], column: Column) -> Iterator[Sample]:
    """Yield remote samples with the bytes that the column needs in memory, fetching many samples at once."""
    while chunk := _next_chunk(samples, column):
        for (sample, needed), fetched in zip(chunk, fetch_together([needed for _, needed in chunk]), strict=True):
            sources = list(sample.sources)
            for at, field in enumerate(needed.fields):
                position = sample.fields.index(field)
                beginning = fetched.sources[at].read(fetched.offsets[at], fetched.sizes[at])
                sources[position] = _PartlyFetched(sources[position], sample.offsets[position], beginning)
            yield replace(sample, sources=tuple(sources))


def _next_chunk(samples: Iterator[Sample], column: Column) -> list[tuple[Sample, Sample]]:
    """Take the samples for one round of requests, each paired with the part of it that the column needs."""
    chunk, nbytes = [], 0
    for sample in samples:
        chunk.append((sample, needed := column.needed(sample)))
        nbytes += needed.size
        if nbytes >= _FETCHED_BYTES or len(chunk) == _FETCHED_SAMPLES:
            break
    return chunk


@dataclass(frozen=True)
class _PartlyFetched:
    """A source of which one range is in memory."""

    source: Source
    start: int
    data: bytes

    def read(self, offset: int, size: int) -> bytes:
        if self.start <= offset and offset + size <= self.start + len(self.data):
            return self.data[offset - self.start : offset - self.start + size]
        return self.source.read(offset, size)


def _serialised(stored: StoredColumn) -> bytes:
    values = stored.values
    facts = json.dumps([values.is_present, values.examples, stored.n_unreadable, stored.first_unreadable])
    buffer = pa.BufferOutputStream()
    parquet.write_table(pa.table({"value": values.array}, metadata={"facts": facts}), buffer, write_page_checksum=True)
    return bytes(buffer.getvalue())


def _parse(path: Path) -> StoredColumn:
    with parquet.ParquetFile(pa.py_buffer(path.read_bytes()), page_checksum_verification=True) as file:
        table = file.read(use_threads=False)
    is_present, examples, n_unreadable, first_unreadable = json.loads(table.schema.metadata[b"facts"])
    return StoredColumn(Values(table.column(0).combine_chunks(), is_present, examples), n_unreadable, first_unreadable)
