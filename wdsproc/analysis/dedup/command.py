"""Check what `wdsproc dedup` was asked for, compare the samples, and say what came of it."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from wdsproc.analysis.dedup import near
from wdsproc.analysis.dedup.add_on import replaceable_stems, write_add_on
from wdsproc.analysis.dedup.catalog import SampleCatalog
from wdsproc.analysis.dedup.values import Embeddings, Hashes
from wdsproc.errors import UsageError, require_extra
from wdsproc.format.dataset.dataset import Dataset, open_dataset
from wdsproc.format.dataset.duplicates import Duplicate
from wdsproc.format.dataset.info import DEDUP_KEY, Info, steps_selected
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.addresses import Addresses
from wdsproc.steps.contents import contents_of
from wdsproc.steps.origins import require_same_model
from wdsproc.terminal import count, warn

Method = Literal["auto", "exact", "clusters"]
MOST_EXACT_PAIRS = 5 * 10**9  # This is about the number of pairs among 100,000 samples.


@dataclass(frozen=True)
class DedupOptions:
    threshold: float | None = None  # Without one, bytes are compared.
    against: Sequence[str] = ()
    method: Method = "auto"
    scratch: Path | None = None


@dataclass
class Deduplicated:
    """The outcome of `dedup`. As a string, it is the summary that the command prints."""

    folder: Path
    info: Info

    def __str__(self) -> str:
        about, n_kept, n_removed = self.info[DEDUP_KEY], self.info["n_samples"], self.info["n_filtered"]
        cosine = f"by cosine, at {about['threshold']} or more"
        how = {
            "bytes": "by its bytes",
            "exact": f"{cosine}, exactly: every pair",
            "clusters": f"{cosine}, within k-means clusters. That may miss a few pairs; --method exact misses none",
        }[about["method"]]
        lines = [
            f"{self.folder}: {n_kept + n_removed:,} in = {n_kept:,} kept + {n_removed:,} removed",
            f"  Compared {about['from']} {how}.",
        ]
        if about["against"]:
            lines.append(f"  Of the removed, {about['n_against']:,} repeat a sample of --against.")
        if about["n_not_compared"]:
            lines.append(f"  Of the kept, {about['n_not_compared']:,} could not be compared.")
        if n_removed:
            lines.append("  `wdsproc inspect` on this folder lists the removed samples.")
        return "\n".join(lines)


def dedup(shards: Addresses, output: Path, selector: Selector, options: DedupOptions) -> Deduplicated:
    """Compare the samples, and write those that repeat no earlier one to `output`.

    The samples of `against` are read first. They thus count as earlier than all others, and need no rule of their own.
    """
    _check_options(selector, options)
    dataset = open_dataset(shards)
    against = open_dataset(list(options.against)) if options.against else None
    datasets = [against, dataset] if against else [dataset]
    _check_shards(dataset, against, output)
    replaceable_stems(output)  # A wrong folder is refused before the long work.
    if options.scratch:
        options.scratch.mkdir(parents=True, exist_ok=True)
    catalog = SampleCatalog(options.scratch)
    with tempfile.TemporaryFile(dir=options.scratch) as file:
        values: Hashes | Embeddings = Hashes(selector)
        if options.threshold is not None:
            values = Embeddings(selector, _is_recorded_embedding(datasets, selector), file)
            # If faiss is needed and missing, say so before the long read.
            _choose_method(options.method, 0, dataset.info.get("n_samples", 0))
        if against and (unusable := catalog.read(against, "--against", values.add)).count:
            warn(f"warning: of --against, {unusable}")
        n_against, n_against_shards = len(catalog.number_of_row), len(catalog.shards)
        if (unusable := catalog.read(dataset, "the dataset", values.add)).count:
            warn(f"warning: kept {count(unusable.count, 'sample')} without comparing. The first: {unusable.first}")
        vectors = values.matrix() if isinstance(values, Embeddings) else None

    if isinstance(values, Hashes):
        method, firsts = "bytes", values.first_rows()
    else:
        assert vectors is not None and options.threshold is not None
        method = _choose_method(options.method, n_against, len(vectors) - n_against)
        groups = near.clusters_of(vectors) if method == "clusters" else [np.arange(len(vectors))]
        firsts = near.first_matches(vectors, groups, options.threshold, n_against)
    removed = np.flatnonzero(firsts != np.arange(len(firsts)))
    removed = removed[removed >= n_against]
    is_kept = np.ones(len(catalog), bool)
    is_kept[np.asarray(catalog.number_of_row)[removed]] = False
    about = {
        "from": selector.text,
        "threshold": options.threshold,
        "method": method,
        "against": sorted({shard.place for shard in against.shards}) if against else [],
        "n_against": int((firsts[removed] < n_against).sum()),
        "n_not_compared": unusable.count,
    }
    duplicates = _duplicates(catalog, removed, firsts, n_against, vectors)
    return Deduplicated(
        output, write_add_on(output, catalog, catalog.shards[n_against_shards:], is_kept, duplicates, about)
    )


def _duplicates(
    catalog: SampleCatalog, removed: np.ndarray, firsts: np.ndarray, n_against: int, vectors: np.ndarray | None
) -> Iterator[Duplicate]:
    """Describe each removed row, together with the first row that it repeats."""
    for row, first in zip(removed, firsts[removed], strict=True):
        number, original = catalog.number_of_row[row], catalog.number_of_row[first]
        location = catalog.location(original)
        yield Duplicate(
            shard=catalog.location(number).stem,
            key=catalog.key(number),
            repeats_shard=str(location) if first < n_against else location.stem,
            repeats_key=catalog.key(original),
            cosine=None if vectors is None else float(near.cosines(vectors[row], vectors[first])),
        )


def _choose_method(asked: Method, n_against: int, n_rows: int) -> str:
    """Decide between "exact" and "clusters", and check that faiss is there for the latter."""
    is_small = n_rows * n_against + n_rows * (n_rows - 1) // 2 <= MOST_EXACT_PAIRS
    if asked == "exact" or (asked == "auto" and is_small):
        return "exact"
    try:
        require_extra("dedup", "faiss")
    except UsageError as error:
        raise UsageError(f"large datasets are compared in clusters, unless you give --method exact; {error}") from None
    return "clusters"


def _check_options(selector: Selector, options: DedupOptions) -> None:
    if options.threshold is None and options.method != "auto":
        raise UsageError("--method says how embeddings are compared, so it needs --threshold")
    if options.threshold is not None and not 0 < options.threshold <= 1:
        raise UsageError(f"--threshold is a cosine above 0 and at most 1, such as 0.95, not {options.threshold:g}")
    if selector.has_default:
        raise UsageError("with `default:`, all samples that lack the field would repeat each other. Leave it out")


def _check_shards(dataset: Dataset, against: Dataset | None, output: Path) -> None:
    stems = Counter(shard.stem for shard in dataset.shards)
    if repeated := [stem for stem, times in stems.items() if times > 1]:
        raise UsageError(
            f"an add-on pairs shards by stem, and more than one is called {repeated[0]}. Give each folder or split "
            "an OUT of its own, and name the others with --against to compare with them"
        )
    others = against.shards if against else []
    if shared := {shard.address for shard in dataset.shards}.intersection(shard.address for shard in others):
        raise UsageError(
            f"{min(shared)} is also in --against, so each of its samples would repeat itself. Leave it out there"
        )
    if any(shard.folder == os.path.realpath(output) for shard in [*dataset.shards, *others] if not shard.is_pipe):
        raise UsageError(f"the output {output} is also an input. Name another folder")


def _is_recorded_embedding(datasets: Sequence[Dataset], selector: Selector) -> bool:
    """Tell whether the datasets record the field as an embedding. Refuse fields that different models wrote."""
    makers = {
        folder: next(iter(steps_selected(info, selector)), None)
        for dataset in datasets
        for folder, info in dataset.infos.items()
    }
    (first_folder, first), *others = makers.items() or [("", None)]
    for folder, other in others:
        try:
            require_same_model(other, [first] if first else [], selector.text)
        except UsageError:
            raise UsageError(
                f"{first_folder} and {folder} do not record the same model and options for {selector.text}, "
                "so its cosines would mean nothing. Make the field in both with one step"
            ) from None
    kind = contents_of(first).kind
    if kind not in ("embedding", "unknown"):
        raise UsageError(
            f"--threshold compares embeddings, and {selector.text} holds another kind of value: {kind}. "
            "Leave out --threshold to compare its bytes"
        )
    return kind == "embedding"
