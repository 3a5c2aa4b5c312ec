"""A bounded, seeded sample of a dataset, cut down to what the page shows."""

import base64
import io
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.info import Info, step_of_field
from wdsproc.format.dataset.reading import open_indexed
from wdsproc.format.samples import codecs
from wdsproc.format.samples.captions import captions_of
from wdsproc.format.samples.fetching import fetch_together
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector, group_fields
from wdsproc.steps.contents import PICTURE_LATENTS, PROMPT_STATES, contents_of
from wdsproc.viewer.pictures import Film, PreviewRenderer, is_motion
from wdsproc.viewer.recordings import facts_of, is_sound_only, recordings_in

_INDEXED_SHARDS, _SCANNED_SHARDS = 64, 8  # A shard without an index must be read whole.
_NARROWEST_EMBEDDING = 16  # In a field that no built-in step wrote.
_MOST_LABELS, _LONGEST_TEXT, _MOST_CAPTIONS, _CURVE_POINTS = 24, 300, 4, 200


@dataclass
class SampleSummary:
    key: str
    shard: str
    captions: list[str]
    picture: str | None = None
    labels: dict[str, str | float] = field(default_factory=dict)  # By selector.
    embeddings: dict[str, np.ndarray] = field(default_factory=dict)  # By field, each the mean of its rows.
    still: set[str] = field(default_factory=set)  # Embeddings that are the same in every frame.
    lengths: dict[str, int] = field(default_factory=dict)  # By what is counted.
    rewards: dict[str, list[float]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def draw_samples(dataset: Dataset, most: int, seed: int) -> tuple[list[tuple[Sample, str]], int]:
    """Samples with their shards' stems, and how many shards they were drawn from."""
    limit = _INDEXED_SHARDS if all(map(dataset.listing, dataset.shards)) else _SCANNED_SHARDS
    numbers = sorted(random.Random(seed).sample(range(len(dataset.shards)), min(limit, len(dataset.shards))))
    drawn, lots = [], random.Random(seed)
    shards = [(dataset.shards[number], *open_indexed(dataset, dataset.shards[number])) for number in numbers]
    ends = np.cumsum([0, *(len(index) for _, _, index in shards)])
    for number in sorted(lots.sample(range(ends[-1]), min(most, ends[-1]))):
        shard = int(np.searchsorted(ends, number, side="right")) - 1
        location, source, index = shards[shard]
        drawn.append((index.sample(number - int(ends[shard]), source), location.stem))
    return drawn, len(shards)


def summarise_sample(sample: Sample, stem: str, info: Info, renderer: PreviewRenderer) -> SampleSummary:
    (sample,) = fetch_together([sample])
    found = SampleSummary(sample.key, stem, [text[:_LONGEST_TEXT] for text in captions_of(sample)[:_MOST_CAPTIONS]])
    for name in group_fields(sample.fields):
        try:
            _look_at(found, sample, name, step_of_field(info, name))
        except SampleError as error:
            found.problems.append(str(error))
    for name, member in recordings_in(sample).items():
        try:
            if is_sound_only(name, member) and (seconds := facts_of(name, member).get("seconds")):
                found.lengths[f"seconds in {name}"] = round(seconds)
        except (SampleError, UsageError) as error:
            found.problems.append(str(error))
    try:
        film = next(renderer.films(sample, most_frames=1, side=160), None)
        found.picture = data_address(film) if film else None
    except (SampleError, UsageError) as error:  # The second is a missing extra.
        found.problems.append(str(error))
    return found


def data_address(film: Film) -> str:
    film.save(buffer := io.BytesIO(), "WEBP", quality=75, method=2)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _look_at(found: SampleSummary, sample: Sample, name: str, step: dict[str, Any] | None) -> None:
    selector, kind = Selector.of_field(name), codecs.extension(name)
    if "*" in name:
        found.lengths[f"frames in {name}"] = len(selector.positions(sample.fields))
    elif kind in ("json", "jsn", "cls", "txt"):
        value = selector.read(sample)
        found.labels.update(list(_leaves(name, str(value) if kind == "cls" else value))[:_MOST_LABELS])
    elif kind == "npy" and (array := selector.read(sample)).dtype.kind in "biuf" and array.ndim and array.size:
        contents = contents_of(step)
        if not np.isfinite(array).all():
            raise SampleError(f"{name} holds NaN or infinity")
        if contents.kind != "unknown" and name.endswith("_mask.npy"):
            if not name.endswith("_code_mask.npy"):
                found.lengths[f"tokens in {name.removesuffix('_mask.npy')}"] = int(array.sum(axis=-1).max())
            return
        found.lengths[f"rows in {name}"] = len(array)
        is_main = step is not None and name == step["fields"][0]
        if contents.kind == "reward":
            found.rewards[name] = array[:: -(-len(array) // _CURVE_POINTS)].astype(float).round(4).tolist()
        elif contents == PICTURE_LATENTS:
            if is_main:
                found.embeddings[name] = _coarse_grid(array)
        elif contents == PROMPT_STATES and is_main:
            return  # They are mostly padding, so their means would all look alike.
        elif array.dtype.kind == "f" and (
            is_main if contents.kind in ("embedding", "latent") else _looks_like_embedding(sample, selector, array)
        ):
            rows = array.reshape(-1, array.shape[-1])
            found.embeddings[name] = rows.mean(axis=0, dtype=np.float64)
            if contents.of != "text" and len(rows) > 1 and not np.ptp(rows, axis=0).any():
                found.still.add(name)


def _coarse_grid(latents: np.ndarray) -> np.ndarray:
    """Each channel at 4 x 4 places, averaged over time, so that latents of any size can be compared."""
    planes = latents.reshape(len(latents), -1, *latents.shape[-2:]).mean(axis=1, dtype=np.float64)
    rows, columns = ((np.arange(4) * 2 + 1) * length // 8 for length in planes.shape[1:])
    grid: np.ndarray = planes[:, rows][:, :, columns].ravel()
    return grid


def _looks_like_embedding(sample: Sample, selector: Selector, array: np.ndarray) -> bool:
    return bool(array.shape[-1] >= _NARROWEST_EMBEDDING and not is_motion(sample, selector))


def _leaves(field: str, value: Any, path: str = "") -> Iterator[tuple[str, str | float]]:
    """Scalars with their selectors. Of a list of entries, the first."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(field, item, f"{path}.{key}".removeprefix("."))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from _leaves(field, value[0], f"{path}[0]")
    elif isinstance(value, str | int | float):
        is_number = not isinstance(value, str | bool) and abs(value) < 1e15
        yield f"{field}:{path}".removesuffix(":"), value if is_number else str(value).strip()[:_LONGEST_TEXT]
