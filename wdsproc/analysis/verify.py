"""`wdsproc verify`: read every shard, and check it against `dataset_info.json`."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from wdsproc import terminal
from wdsproc.analysis.bookkeeping import damaged_bookkeeping
from wdsproc.analysis.repeated_keys import describe_repeated_keys
from wdsproc.errors import SampleError, ShardError, UsageError, explain
from wdsproc.format.dataset.dataset import Dataset, find_dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.info import declared, is_ours, require_finished, unfinished_info
from wdsproc.format.dataset.ledger import MANIFEST
from wdsproc.format.dataset.output_folder import STATE, OutputFolder
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.samples.key_hashes import key_hashes
from wdsproc.format.samples.sample import Sample, repeated_field
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.addresses import Addresses, join, public, split
from wdsproc.terminal import Progress, count

_THREADS = 4
_PROBLEMS_PER_SHARD = 5


@dataclass
class Verdict:
    """What `verify` found. As a string, it is the report that the command prints."""

    n_shards: int = 0
    n_samples: int = 0
    n_unlisted: int = 0  # Shards with no checksum to check.
    problems: dict[str, list[str]] = field(default_factory=dict)  # By shard.
    repairable: list[tuple[str, str]] = field(default_factory=list)  # Folder and stem.
    bookkeeping: dict[tuple[str, str], str] = field(default_factory=dict)  # What is wrong, by folder and file.
    repeated_keys: str = ""

    @property
    def is_ok(self) -> bool:
        return not (self.problems or self.bookkeeping)

    def __str__(self) -> str:
        lines = [f"{shard}: {problem}" for shard, problems in self.problems.items() for problem in problems]
        lines += (f"{public(join(*file))}: {problem}" for file, problem in self.bookkeeping.items())
        shards = count(self.n_shards, "shard")
        if self.problems:
            lines.append(f"Bad: {len(self.problems):,} of {shards}.")
        if self.bookkeeping:
            files = count(len(self.bookkeeping), "file")
            lines.append(f"Bad: {files} of bookkeeping. A run of the recipe mends that, after `verify --repair`.")
        if self.is_ok:
            lines.append(f"OK: {shards}, {count(self.n_samples, 'sample')}.")
        if self.repeated_keys:
            lines.append(self.repeated_keys)
        if self.n_unlisted:
            lines.append(f"Only the structure was checked for {count(self.n_unlisted, 'shard')} without a checksum.")
        return "\n".join(lines)


def verify(addresses: Addresses) -> Verdict:
    dataset = find_dataset(addresses)
    verdict = Verdict(len(dataset.shards) + len(dataset.missing))
    for folder, info in dataset.infos.items():
        require_finished(info, folder)
        if is_ours(info) and info["n_samples"] != (listed := sum(entry["nsamples"] for entry in info["shardlist"])):
            verdict.problems[public(folder)] = [
                f"dataset_info.json says {info['n_samples']:,} samples, and lists {listed:,}"
            ]
        for name, problem in damaged_bookkeeping(OutputFolder(folder), info).items():
            verdict.bookkeeping[folder, name] = problem
    folders = {public(folder): folder for folder in dataset.infos}
    for address in dataset.missing:
        verdict.problems[address] = ["the file is missing"]
        folder, name = split(address)
        verdict.repairable.append((folders[folder], name.removesuffix(".tar")))
    hashes = {}
    pool = ThreadPoolExecutor(_THREADS)
    try:
        with Progress("verify") as progress:
            checks = pool.map(lambda shard: _check_shard(shard, dataset), dataset.shards)
            for done, (shard, (keys, problems)) in enumerate(zip(dataset.shards, checks, strict=True), 1):
                hashes[shard] = keys
                verdict.n_samples += len(keys)
                verdict.n_unlisted += dataset.listing(shard) is None
                if problems:
                    verdict.problems[str(shard)] = problems
                    if dataset.listing(shard):
                        verdict.repairable.append((shard.folder, shard.stem))
                progress.update(done / len(dataset.shards), verdict.n_samples)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    verdict.repeated_keys = describe_repeated_keys(dataset, hashes)
    return verdict


def mark_for_repair(verdict: Verdict) -> str:
    """Mark the damaged shards for the next run, which would otherwise trust their unchanged size and time."""
    for folder in dict.fromkeys(folder for folder, _ in [*verdict.repairable, *verdict.bookkeeping]):
        store = OutputFolder(folder)
        state = store.read_state()
        if state is None:
            raise UsageError(f"{folder} has no records of a run, so no run can repair it. Copy or pack it again")
        names = [name for place, name in verdict.bookkeeping if place == folder]
        lacks_records = MANIFEST in names or not store.has_bookkeeping()
        with store.lock():
            state.pending = [stem for place, stem in verdict.repairable if place == folder]
            state.started_at = time.time()
            store.write_state(state)
            store.folder.remove(name for name in names if name not in (MANIFEST, STATE))
            if state.pending:
                if lacks_records:
                    store.keep_last_info()
                store.write_info(unfinished_info())
            for stem in state.pending:
                store.ledger.forget(stem)
    marked = []
    if verdict.repairable:
        marked.append(count(len(verdict.repairable), "shard"))
    if verdict.bookkeeping:
        marked.append(f"{count(len(verdict.bookkeeping), 'file')} of bookkeeping")
    return f"Marked {' and '.join(marked)} for repair. Run the recipe again."


def _check_shard(location: ShardLocation, dataset: Dataset) -> tuple[np.ndarray, list[str]]:
    """Read a whole shard, and return the hashes of its keys and its problems."""
    info, listing = dataset.infos.get(location.folder, {}), dataset.listing(location)
    problems = []
    try:
        with OpenShard(location) as shard:
            index = shard.scan()  # The stored index is not used, because the tar's own headers are being checked.
            if listing is None:
                if is_ours(info):
                    problems.append("dataset_info.json does not list it")
            else:
                found = {"filesize": location.size, "nsamples": len(index), "xxh3_128": shard.digest()}
                problems += (
                    f"its {'checksum' if name == 'xxh3_128' else name} is {value}, not {listing[name]}"
                    for name, value in found.items()
                    if value != listing[name]
                )
            fields = [(Selector.of_field(name), spec) for name, spec in declared(info, "fields").items()]
            faults = (
                f"key {sample.key}: {fault}" for sample in shard.samples(index) for fault in _faults(sample, fields)
            )
            problems += islice(faults, _PROBLEMS_PER_SHARD)
    except (ShardError, OSError) as error:
        return key_hashes([]), [*problems, explain(error)]
    return key_hashes(index.keys), problems


def _faults(sample: Sample, fields: list[tuple[Selector, dict[str, Any]]]) -> Iterator[str]:
    """Yield each way in which a sample differs from the fields that the dataset declares."""
    if repeated := repeated_field(sample.fields):
        yield f"the field {repeated} occurs twice"
        return
    positions = {field.lower(): position for position, field in enumerate(sample.fields)}  # There may be thousands.
    for selector, spec in fields:
        position = positions.get(selector.text.lower())
        member = sample if position is None else sample.pick([position])
        if position is None and not ("*" in selector.text and selector.positions(sample.fields)):
            if not spec.get("optional"):
                yield f"{selector.text} is missing"
            continue
        try:
            value = selector.read(member)
        except SampleError as error:
            yield str(error)
            continue
        if isinstance(value, np.ndarray):
            # A file that a step wrote, such as a picture, is declared as bytes whatever it decodes to.
            if spec["dtype"] not in (None, "bytes", value.dtype.name) or not _fits(value.shape, spec["shape"]):
                wanted = f"{spec['dtype']} {terminal.shape(spec['shape'])}"
                yield f"{selector.text} is {value.dtype} {terminal.shape(value.shape)}, not {wanted}"
            if value.dtype.kind in "fc" and not np.isfinite(value).all():
                yield f"{selector.text} holds NaN or infinity"


def _fits(shape: tuple[int, ...], wanted: list[int | None] | None) -> bool:
    if wanted is None:
        return True
    return len(shape) == len(wanted) and all(axis in (None, size) for size, axis in zip(shape, wanted, strict=True))
