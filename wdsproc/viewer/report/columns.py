"""The drawn samples' labels and lengths, as class counts and histograms. The labels also colour the maps."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wdsproc.terminal import count
from wdsproc.viewer.report.limits import shortened
from wdsproc.viewer.report.summary import Label, SampleSummary

_MOST_CHARTS = 24  # Of each kind.
_MOST_CLASSES, _MOST_BINS = 100, 30
_LONGEST_NAME = 200

Column = dict[int, Label]  # By the sample's place among those drawn.


@dataclass
class Charts:
    classes: list[dict[str, Any]] = field(default_factory=list)
    histograms: list[dict[str, Any]] = field(default_factory=list)
    # The remaining columns are only named.
    constant: list[str] = field(default_factory=list)
    all_different: list[str] = field(default_factory=list)
    too_many: list[str] = field(default_factory=list)


def charts_of(summaries: Sequence[SampleSummary]) -> Charts:
    """Every label gets a chart, or is named in a list that says why it has none."""
    charts = Charts()
    for name, column in _columns(summary.labels for summary in summaries).items():
        name, n_distinct = shortened(name, _LONGEST_NAME), len(set(column.values()))
        numbers = {number: value for number, value in column.items() if not isinstance(value, str)}
        if n_distinct == 1 and len(column) == len(summaries):
            charts.constant.append(f"{name} = {shortened(column[0], 60)}")
        elif 2 * len(numbers) > len(column):
            notes = _notes_on_gaps(len(summaries), len(column), len(numbers))
            values = [numbers.get(number) for number in range(len(summaries))]
            charts.histograms.append(_histogram(name, list(numbers.values()), "samples", notes) | {"values": values})
        elif n_distinct == len(column) > 1:
            charts.all_different.append(name)
        else:
            charts.classes.append(_class_counts(name, column, len(summaries)))
    # A label that most samples have says the most, and among those, one with few classes.
    charts.classes.sort(key=lambda chart: (chart["n_lacking"], chart["n_classes"]))
    charts.histograms.sort(key=lambda chart: -sum(chart["counts"]))
    lengths = _length_histograms(summaries)
    for kind in (charts.classes, charts.histograms, lengths):
        charts.too_many += (chart["name"] for chart in kind[_MOST_CHARTS:])
        del kind[_MOST_CHARTS:]
    charts.histograms += lengths
    return charts


def _columns(rows: Iterable[Mapping[str, Label]]) -> dict[str, Column]:
    columns = defaultdict[str, Column](dict)
    for number, row in enumerate(rows):
        for name, value in row.items():
            columns[name][number] = value
    return columns


def _class_counts(name: str, column: Column, n_samples: int) -> dict[str, Any]:
    """The commonest classes first, each with its samples. The rare ones are pooled."""
    members = defaultdict[str, list[int]](list)
    for number, value in column.items():
        members[str(value)].append(number)
    ranked = sorted(members.items(), key=lambda item: (-len(item[1]), item[0]))
    return {
        "name": name,
        "n_classes": len(ranked),
        "n_lacking": n_samples - len(column),
        "classes": [{"name": shortened(value, _LONGEST_NAME), "samples": its} for value, its in ranked[:_MOST_CLASSES]],
        "rare": sorted(number for _, its in ranked[_MOST_CLASSES:] for number in its),
    }


def _length_histograms(summaries: Sequence[SampleSummary]) -> list[dict[str, Any]]:
    """A length that never varies is in the table of fields. Lengths that always agree share one histogram."""
    names_by_column = defaultdict[tuple[tuple[int, Any], ...], list[str]](list)
    for name, column in _columns(summary.lengths for summary in summaries).items():
        if len(set(column.values())) > 1 or name.startswith("tokens"):
            names_by_column[tuple(column.items())].append(name)
    histograms = []
    for items, names in names_by_column.items():
        notes = _notes_on_gaps(len(summaries), len(items), len(items))
        title = shortened(", ".join(names), _LONGEST_NAME)
        histograms.append(_histogram(title, [value for _, value in items], "samples", notes))
    words = [len(caption.split()) for summary in summaries for caption in summary.captions]
    if len(set(words)) > 1:
        histograms.insert(0, _histogram("words in a caption", words, "captions", []))
    return histograms


def _histogram(name: str, values: Sequence[float], unit: str, notes: list[str]) -> dict[str, Any]:
    """Its note gives the range, since the bar of a lone outlier is too low to see."""
    low, high = min(values), max(values)
    is_whole = all(float(value).is_integer() for value in values)
    if is_whole:  # No edge may fall on a whole number, or else some bins would take in more of them than others.
        width = math.ceil((high - low + 1) / _MOST_BINS)
        edges = low - 0.5 + width * np.arange(math.ceil((high - low + 1) / width) + 1)
    else:
        margin = 0.5 if math.isclose(low, high) else 0
        edges = np.linspace(low - margin * max(1, abs(low)), high + margin * max(1, abs(high)), _MOST_BINS + 1)
    counts, _ = np.histogram(values, edges)
    digits = ",.15g" if is_whole else ".5g"
    spread = f"from {low:{digits}} to {high:{digits}}, with a median of {np.median(values):{digits}}"
    return {
        "name": name,
        "unit": unit,
        "edges": edges.tolist(),
        "counts": counts.tolist(),
        "is_whole": is_whole,
        "note": " ".join([f"{count(len(values), unit.removesuffix('s'))}, {spread}.", *notes]),
    }


def _notes_on_gaps(n_samples: int, n_values: int, n_numbers: int) -> list[str]:
    notes = []
    if n_values > n_numbers:
        notes.append(f"It is not a number in {count(n_values - n_numbers, 'sample')}.")
    if n_samples > n_values:
        notes.append(f"It is missing in {count(n_samples - n_values, 'sample')}.")
    return notes
