"""`wdsproc fit actions`: statistics in one pass over the chunks, and a FAST tokenizer in a second."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.analysis.reservoir import Reservoir
from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.dataset import Dataset, open_dataset
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.reading import read_samples
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.addresses import Addresses
from wdsproc.format.storage.atomic import new_folder
from wdsproc.models.actions import Normalizer
from wdsproc.models.bpe import Bpe
from wdsproc.models.fast import FastTokenizer, as_text, quantise
from wdsproc.models.moments import Moments
from wdsproc.steps.builtin.actions.options import FIT_KEY, STATS_NAME, ActionOptions, feature_name
from wdsproc.terminal import PassedOver, count, warn

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_BYTES = 64 << 20
_ROOM_FOR_MERGES = 100


@dataclass(frozen=True)
class FitLimits:
    scale: float = 10
    vocab_size: int = 1024
    max_chunks: int = 20_000
    seed: int = 0


def fit_actions(
    shards: Addresses, output: Path, source: str, options: ActionOptions, limits: FitLimits, stats_only: bool = False
) -> str:
    """Write the statistics and, unless `stats_only`, a tokenizer to `output`. Return a summary to print."""
    OutputFolder(output).require_empty()
    chunks = _Chunks(open_dataset(shards), source, options)
    statistics, n_chunks, n_sampled = _statistics(chunks, limits)
    lines = [f"{output}: statistics of {count(n_chunks, 'chunk')}"]
    if n_sampled < n_chunks:
        lines.append(f"  the quantiles are of a seeded sample of {n_sampled:,}")
    if chunks.unusable.count:
        lines.append(f"  {chunks.unusable}")
    if constant := np.flatnonzero(np.equal(statistics["q01"], statistics["q99"])).tolist():
        dimensions = [options.dims[position] for position in constant] if options.dims else constant
        lines.append(f"  q01 equals q99 in dimensions {dimensions}")
    fit = options.settings | {"feature": feature_name(source), "width": chunks.width, "has_tokenizer": not stats_only}
    files: dict[str, Any] = {STATS_NAME: {feature_name(source): statistics, FIT_KEY: fit}}
    if not stats_only:
        tokenizer, sample = _fit_tokenizer(chunks, Normalizer(options.normalize, statistics), limits)
        files |= _tokenizer_files(tokenizer, {codes.shape for codes in sample}, limits.vocab_size)
        lengths = list(map(len, tokenizer.bpe.encode(list(map(as_text, sample)))))
        median, p99 = np.quantile(lengths, [0.5, 0.99], method="inverted_cdf")
        lines.append(
            f"  a tokenizer of {len(tokenizer.bpe.bytes_of):,} tokens, fitted on {count(len(sample), 'chunk')}"
        )
        lines.append(f"  tokens in those: median {median}, p99 {p99}, max {max(lengths)}")
    with new_folder(output) as staged:
        for name, content in files.items():
            (staged / name).write_text(json.dumps(content, indent=2) + "\n")
    return "\n".join(lines)


class _Chunks:
    """Reads a dataset's chunks of actions, as often as needed."""

    def __init__(self, dataset: Dataset, source: str, options: ActionOptions) -> None:
        self._dataset, self._selection = dataset, options.selection()
        self._selectors = [Selector(text) for text in (source, options.relative_to) if text]
        self._is_pad = Selector.of_field(f"{feature_name(source)}_is_pad.npy")
        self.width: int | None = None
        self.unusable = PassedOver()

    def read(self, title: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the chosen dimensions of each usable chunk, once whole and once without its rows of padding."""
        self.unusable = PassedOver()
        for sample, location in read_samples(self._dataset, title):
            try:
                values = [selector.read(sample) for selector in self._selectors]
                chunk = self._selection.apply(*values)
                if not np.isfinite(chunk).all():
                    raise SampleError("the chunk holds NaN or infinity")
                is_pad = self._is_pad.read(sample) if self._is_pad.positions(sample.fields) else None
            except SampleError as error:
                self.unusable.add(f"{location}: key {sample.key}: {error}")
                continue
            if self.width is None:
                self.width = values[0].shape[1]
                self._selection = replace(self._selection, width=self.width)
            is_marked = is_pad is not None and is_pad.shape == chunk.shape[:1]
            yield chunk, chunk[is_pad == 0] if is_marked else chunk


def _statistics(chunks: _Chunks, limits: FitLimits) -> tuple[dict[str, list[float]], int, int]:
    """Return the statistics, the number of chunks, and how many of those the quantiles were computed from."""
    sample = Reservoir[np.ndarray](limits.max_chunks, _SAMPLE_BYTES, limits.seed)
    total: Moments | None = None
    for _, rows in chunks.read("statistics"):
        if len(rows):
            sample.add(rows, rows.nbytes)
            total = total + Moments.of(rows) if total else Moments.of(rows)
    if total is None:
        reason = chunks.unusable.first or "The dataset has no samples, or only padding"
        raise UsageError(f"there is no usable chunk. {reason}. Give --from an array of actions (H, D)")
    quantiles = np.quantile(np.concatenate(sample.items, dtype=np.float64), list(_QUANTILES.values()), axis=0)
    return total.as_json() | dict(zip(_QUANTILES, quantiles.tolist(), strict=True)), sample.n_seen, len(sample.items)


def _fit_tokenizer(
    chunks: _Chunks, normalizer: Normalizer, limits: FitLimits
) -> tuple[FastTokenizer, list[np.ndarray]]:
    """Fit a tokenizer, and return it with the codes of the chunks that its merges were learnt from.

    Those chunks are a random sample. The range of the coefficients comes from all chunks, so that none is clamped.
    """
    sample = Reservoir[np.ndarray](limits.max_chunks, _SAMPLE_BYTES, limits.seed)
    low, high = np.inf, -np.inf
    for chunk, _ in chunks.read("tokenizer"):
        rounded = quantise(normalizer.apply(chunk[None]), limits.scale)[0]
        low, high = min(low, rounded.min()), max(high, rounded.max())
        sample.add(rounded, rounded.nbytes)
    if not high - low <= limits.vocab_size:
        raise UsageError(
            f"the coefficients span {high - low:.6g} values, more than --vocab-size ({limits.vocab_size}). "
            "Raise that, or lower --scale. If a dimension hardly moves, its outliers are enormous once normalised: "
            "leave it out with --dims, or use --normalize quantile_clipped"
        )
    if high - low + _ROOM_FOR_MERGES > limits.vocab_size:
        warn(
            f"warning: the coefficients span {high - low:.0f} values, which leaves little of --vocab-size for merges. "
            "For fewer tokens in a chunk, raise that or lower --scale"
        )
    codes = [(rounded - low).astype(np.uint32) for rounded in sample.items]
    return FastTokenizer(Bpe.train(map(as_text, codes), limits.vocab_size), limits.scale, int(low)), codes


def _tokenizer_files(tokenizer: FastTokenizer, shapes: set[tuple[int, ...]], vocab_size: int) -> dict[str, Any]:
    """Return the JSON files of the published FAST tokenizer's layout, by name. Its Python file is left out."""
    horizon, width = (axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
    processor = {"processor_class": "UniversalActionProcessor"}
    sizes = {"vocab_size": vocab_size, "time_horizon": horizon, "action_dim": width}
    return {
        "processor_config.json": processor | {"scale": tokenizer.scale, "min_token": tokenizer.min_token} | sizes,
        "tokenizer.json": json.loads(tokenizer.bpe.description),
        "tokenizer_config.json": processor
        | {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False},
        "special_tokens_map.json": {},
    }
