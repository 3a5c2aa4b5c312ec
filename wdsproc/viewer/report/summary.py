"""What the charts need to know of one sample: its captions, its small values, its lengths and its embeddings."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from wdsproc import terminal
from wdsproc.errors import SampleError, UsageError
from wdsproc.format.columns.column import column_name
from wdsproc.format.dataset.info import Info, step_of_field
from wdsproc.format.samples import codecs, images
from wdsproc.format.samples.captions import captions_of
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector, group_fields
from wdsproc.steps.contents import PICTURE_LATENTS, PROMPT_STATES, contents_of
from wdsproc.viewer.pictures import is_motion
from wdsproc.viewer.recordings import facts_of, in_words, recordings_in
from wdsproc.viewer.report.curves import Curve, outline

_NARROWEST_EMBEDDING = 16  # For a field that no built-in step wrote.
_MOST_LABELS = 200  # Of one field.
_SMALL_ARRAY = 8  # An array of up to so many numbers is shown in full.
_LARGEST_NUMBER = 1e15  # A larger one is an identifier, and JavaScript would round it.
_GRID = 4  # Picture latents are compared at so many places along each side.

Label = str | int | float


@dataclass
class SampleSummary:
    key: str
    shard: str  # A stem.
    captions: list[str]  # Whole, and each text once, even if several fields hold it.
    labels: dict[str, Label] = field(default_factory=dict)  # The small values, by their names in SQL.
    descriptions: dict[str, str] = field(default_factory=dict)  # Of the fields that are too large to show.
    lengths: dict[str, float] = field(default_factory=dict)  # By what is measured, such as "rows in x.npy".
    embeddings: dict[str, np.ndarray] = field(default_factory=dict)  # By field, each the mean of its rows.
    still: set[str] = field(default_factory=set)  # The embeddings that are the same in every frame.
    rewards: dict[str, Curve] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def add_problem(self, error: Exception) -> None:
        if str(error) not in self.problems:
            self.problems.append(str(error))


def summarise_sample(sample: Sample, stem: str, info: Info, curve_points: int) -> SampleSummary:
    """A field that cannot be read becomes one of its `problems`, and the other fields are still summarised."""
    summary = SampleSummary(sample.key, stem, [text for text in dict.fromkeys(captions_of(sample)) if text])
    recordings = recordings_in(sample)
    for name in group_fields(sample.fields):
        selector, extension = Selector.of_field(name), codecs.extension(name)
        try:
            if name in recordings:
                _add_recording(summary, name, recordings[name])
            elif extension in images.EXTENSIONS:
                _add_pictures(summary, sample, selector)
            elif extension == "npy":
                _add_array(summary, sample, selector, step_of_field(info, name), curve_points)
            elif extension in codecs.DECODERS:
                value = selector.read(sample)
                _add_labels(summary, name, str(value) if extension in ("cls", "cls2") else value)
            else:
                size = sum(sample.sizes[position] for position in selector.positions(sample.fields))
                summary.descriptions[name] = f"{terminal.size(size)}, not decoded" if size else "empty"
        except (SampleError, UsageError) as error:  # A `UsageError` names an extra that is not installed.
            summary.add_problem(error)
    return summary


def _add_recording(summary: SampleSummary, name: str, member: StoredMember) -> None:
    facts = facts_of(name, member)
    summary.descriptions[name] = in_words(facts)
    if "seconds" in facts:
        summary.lengths[f"seconds in {name}"] = round(facts["seconds"], 2)


def _add_pictures(summary: SampleSummary, sample: Sample, selector: Selector) -> None:
    """The size comes from the header. For a sequence, it is that of the first frame."""
    name, positions = selector.text, selector.positions(sample.fields)
    height, width, _ = selector.fetch(sample.pick(positions[:1])).shape[-3:]
    summary.descriptions[name] = f"{width} x {height} pixels"
    summary.lengths |= {f"width of {name}": width, f"height of {name}": height}
    if "*" in name:
        summary.descriptions[name] += f", {terminal.count(len(positions), 'frame')}"
        summary.lengths[f"frames in {name}"] = len(positions)


def _add_array(
    summary: SampleSummary, sample: Sample, selector: Selector, step: dict[str, Any] | None, curve_points: int
) -> None:
    name, array, contents = selector.text, selector.read(sample), contents_of(step)
    if array.size <= _SMALL_ARRAY:
        _add_labels(summary, name, array)
    else:
        summary.descriptions[name] = _described(array)
    if array.dtype.kind not in "biuf" or not array.size:
        return
    if not np.isfinite(array).all():
        raise SampleError(f"{name} holds NaN or infinity")
    if not array.ndim:
        return
    if contents.kind != "unknown" and name.endswith("_mask.npy"):
        if not name.endswith("_code_mask.npy"):  # That one marks the codes before they became tokens.
            summary.lengths[f"tokens in {name.removesuffix('_mask.npy')}"] = int(array.sum(axis=-1).max())
        return
    summary.lengths[f"rows in {name}"] = len(array)
    is_main_output = step is not None and name == step["fields"][0]
    if contents.kind == "reward" and array.ndim == 1:
        summary.rewards[name] = outline(array, curve_points)
    elif contents == PICTURE_LATENTS:
        if is_main_output:
            summary.embeddings[name] = _coarse_grid(array)
    elif contents == PROMPT_STATES and is_main_output:
        return  # They are mostly padding, so their means would all look alike.
    elif array.dtype.kind == "f":
        if contents.kind in ("embedding", "latent"):
            is_embedding = is_main_output
        else:
            is_embedding = array.shape[-1] >= _NARROWEST_EMBEDDING and not is_motion(sample, selector)
        if is_embedding:
            rows = array.reshape(-1, array.shape[-1])
            summary.embeddings[name] = rows.mean(axis=0, dtype=np.float64)
            if contents.of != "text" and len(rows) > 1 and (rows == rows[0]).all():
                summary.still.add(name)


def _coarse_grid(latents: np.ndarray) -> np.ndarray:
    """Each channel at a few places, averaged over time, so that latents of any size can be compared."""
    planes = latents.reshape(len(latents), -1, *latents.shape[-2:]).mean(axis=1, dtype=np.float64)
    centres = (np.arange(_GRID) + 0.5) / _GRID
    rows, columns = ((centres * length).astype(int) for length in planes.shape[1:])
    grid: np.ndarray = planes[:, rows][:, :, columns].ravel()
    return grid


def _add_labels(summary: SampleSummary, field: str, value: Any) -> None:
    """Where two fields would share a column's name, the later one goes by its whole name."""
    name = column_name(field)
    if any(other == name or other.startswith((f"{name}.", f"{name}[")) for other in summary.labels):
        name = field
    leaves = _leaves(name, value)
    summary.labels.update(islice(leaves, _MOST_LABELS))
    if n_more := sum(1 for _ in leaves):
        summary.descriptions[field] = f"{terminal.count(n_more, 'more value')} that the report leaves out"


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Label]]:
    """The single values in a nested one. A list's items count from 1, as in SQL, and a flat list is one text."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}", item)
    elif isinstance(value, list) and any(isinstance(item, dict | np.ndarray) for item in value):
        for number, item in enumerate(value, 1):
            yield from _leaves(f"{name}[{number}]", item)
    else:
        yield name, _as_label(value)


def _as_label(value: Any) -> Label:
    """A number that a histogram can hold stays a number, and all else becomes text."""
    if isinstance(value, np.ndarray):
        if value.size > _SMALL_ARRAY or value.dtype.kind not in "biuf":
            return _described(value)
        if value.dtype.kind == "f":  # By way of its digits, a float32 of 0.7 stays 0.7 and does not become 0.69999.
            value = value.astype(str).astype(float)
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bytes):
        return terminal.count(len(value), "byte")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value if abs(value) < _LARGEST_NUMBER else str(value)  # The test is also false for NaN.
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=repr)


def _described(array: np.ndarray) -> str:
    text = f"{array.dtype.name} {terminal.shape(array.shape)}"
    if array.dtype.kind in "iuf" and array.size:
        digits = ".3g" if array.dtype.kind == "f" else "d"
        text += f", from {array.min():{digits}} to {array.max():{digits}}"
    return text
