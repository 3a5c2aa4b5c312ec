"""From one episode's columns to its samples."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsproc.errors import UsageError
from wdsproc.format.samples.arrays import encode_npy

_IN_META = ("index", "episode_index", "timestamp", "frame_index", "task_index")
_OFFSET_TOLERANCE = 1e-4


@dataclass
class Pictures:
    """A column of encoded pictures. A frame that has no picture is None."""

    extension: str
    rows: Sequence[bytes | None]


Members = dict[str, bytes]
Columns = Mapping[str, Any]  # Each an array, `Pictures`, or a list of plain values.


def frame_offsets(feature: str, seconds: Sequence[float], fps: float) -> np.ndarray:
    """Convert offsets from seconds to frames. Each must be a whole number of frames."""
    frames = np.array(seconds, np.float64) * fps
    is_whole = np.abs(frames - frames.round()) / fps <= _OFFSET_TOLERANCE
    if not is_whole.all():
        wrong = seconds[int(is_whole.argmin())]
        raise UsageError(f"--delta-timestamps: {wrong:g} s for {feature} is not a multiple of 1/{fps:g} s")
    return frames.round().astype(np.int64)


def frame_samples(
    columns: Columns, length: int, windows: Mapping[str, np.ndarray]
) -> Iterator[tuple[Members, dict[str, Any]]]:
    """Yield the members and the `meta.json` of each frame.

    Where a window reaches outside the episode, it repeats the first or last frame, and `_is_pad` marks those rows.
    """
    for row in range(length):
        members: Members = {}
        for name, column in columns.items():
            if name in windows:
                wanted = row + windows[name]
                rows = wanted.clip(0, length - 1)
                members |= _members(name, column, rows)
                members[f"{_field(name)}_is_pad.npy"] = encode_npy(rows != wanted)
            elif name not in _IN_META:
                members |= _members(name, column, row)
        yield members, _meta(columns, row)


def episode_sample(columns: Columns, length: int) -> tuple[Members, dict[str, Any]]:
    """Return the members and the `meta.json` of a whole episode."""
    members: Members = {}
    meta = _meta(columns, 0) | {"length": length}
    for name, column in columns.items():
        if name == "task":
            members |= _members(name, column, 0)
            meta["tasks"] = list(dict.fromkeys(column))
        elif name not in ("index", "episode_index", "frame_index"):
            members |= _members(name, column, np.arange(length))
    return members, meta


def require_distinct_fields(names: Sequence[str]) -> None:
    owners = {"meta": "meta.json"}
    for name in names:
        if (other := owners.setdefault(_field(name).lower(), name)) != name:
            raise UsageError(f"the feature {name} and {other} would share a field. Rename one in the dataset")


def _members(name: str, column: Any, rows: int | np.ndarray) -> Members:
    """Encode one row of a column, or several, as members. The column's type decides the extension."""
    field = _field(name)
    if isinstance(column, np.ndarray):
        return {f"{field}.npy": encode_npy(np.asarray(column[rows]))}
    if isinstance(column, Pictures):
        places = {"": rows} if isinstance(rows, int) else {f".{place:04d}": row for place, row in enumerate(rows)}
        found = {f"{field}{place}.{column.extension}": column.rows[row] for place, row in places.items()}
        # Store all of the pictures or none, because after a gap the later ones would be read as earlier ones.
        return {} if None in found.values() else {name: data for name, data in found.items() if data}
    value = column[rows] if isinstance(rows, int) else [column[row] for row in rows]
    if isinstance(value, bytes):
        return {f"{field}.bin": value}
    if isinstance(value, str):
        return {f"{field}.txt": value.encode(errors="replace")}
    return {} if value is None else {f"{field}.json": json.dumps(value, default=str).encode()}


def _meta(columns: Columns, row: int) -> dict[str, Any]:
    return {name: np.asarray(columns[name][row]).item() for name in _IN_META if name in columns}


def _field(feature: str) -> str:
    """Name a feature's field. Slashes become dots, or readers would take the name's beginning for a part of the key."""
    return feature.replace("/", ".")
