"""`wdsproc pack lerobot`: robot episodes to shards, a sample for each frame or each episode."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from wdsproc.convert.keys import key_in_source, require_unique_keys
from wdsproc.convert.lerobot.camera import Camera
from wdsproc.convert.lerobot.layout import Episode, LeRobotSource, merge_statistics
from wdsproc.convert.lerobot.samples import (
    Pictures,
    episode_sample,
    frame_offsets,
    frame_samples,
    require_distinct_fields,
)
from wdsproc.convert.lerobot.tables import episode_columns, read_table
from wdsproc.convert.writer import PackReport, ShardLimits, new_dataset
from wdsproc.errors import UsageError, name_some, suggestion
from wdsproc.format.dataset.info import Info
from wdsproc.format.samples.sample import Sample
from wdsproc.terminal import Progress, warn

_ACTION_NAMES = ("action", "actions")
_LEAVE_OUT = "Download the file again, or leave the episode out with --episodes"


@dataclass(frozen=True)
class LeRobotOptions:
    whole_episodes: bool = False
    horizon: int | None = None
    delta_timestamps: Mapping[str, Sequence[float]] = field(default_factory=dict)
    episodes: Sequence[int] | None = None
    video: bool = True
    tolerance: float = 1e-4
    quality: int = 95


def pack_lerobot(folders: Sequence[Path], output: Path, limits: ShardLimits, options: LeRobotOptions) -> PackReport:
    sources = list(map(LeRobotSource, folders))
    if len({source.fps for source in sources}) > 1:
        raise UsageError("the sources differ in fps, so their chunks would differ in meaning. Pack them apart")
    depth = _depth_features(sources) if options.video else {}
    prefixes = [""]
    if len(sources) > 1:  # Every source numbers its episodes from 0, so the keys begin with the source's name.
        require_unique_keys(
            lambda: ((key_in_source(source.name, "<episode>"), source.folder) for source in sources),
            "Two sources have the same name, so rename one folder",
        )
        prefixes = [key_in_source(source.name, "") for source in sources]
    report = PackReport(output)
    packers = [_Packer(source, prefix, options, report) for source, prefix in zip(sources, prefixes, strict=True)]
    info = _describe(sources, packers[0].windows) | ({"depth": depth} if depth else {})
    n_episodes, n_samples = sum(len(packer.episodes) for packer in packers), 0
    episodes = (samples for packer in packers for samples in packer.by_episode())
    with new_dataset(output, limits) as writer, Progress("pack") as progress:
        for n_done, samples in enumerate(episodes, 1):
            for sample in samples:
                writer.add(sample)
                n_samples += 1
            progress.update(n_done / n_episodes, n_samples)
        report.finish(writer, info)
    if depth:
        warn(f"{name_some(depth)}: depth is kept exactly. Read it with `as: raw`; dataset_info.json gives its units")
    return report


class _Packer:
    """Turns one source into samples.

    Whatever can be checked without reading the data is checked on construction, before anything is written.
    """

    def __init__(self, source: LeRobotSource, prefix: str, options: LeRobotOptions, report: PackReport) -> None:
        self._source, self._prefix, self._options, self._problems = source, prefix, options, report.problems
        self.windows = _windows(source, options)
        self.episodes = _chosen_episodes(source, options.episodes)
        self._table = lru_cache(maxsize=1)(read_table)  # In v3.0, consecutive episodes share a file.
        self._n_frames = 0

    def by_episode(self) -> Iterator[Iterator[Sample]]:
        source, options = self._source, self._options
        with ExitStack() as stack:
            cameras = {
                name: stack.enter_context(closing(Camera(options.tolerance, options.quality, name in source.depth)))
                for name in (source.cameras if options.video else [])
            }
            yield from (self._samples(episode, cameras) for episode in self.episodes)
        declared = source.info.get("total_frames", self._n_frames)
        if options.episodes is None and declared != self._n_frames:
            note = f"{source.name}: info.json says {declared} frames, and the listed episodes have {self._n_frames}"
            self._problems["wrong totals"].append(note)

    def _samples(self, episode: Episode, cameras: Mapping[str, Camera]) -> Iterator[Sample]:
        name = f"{self._source.name}, episode {episode.number}"
        columns, length = self._columns(episode, name)
        for camera, reader in cameras.items():
            pictures, problem = reader.pictures(episode.videos[camera], columns["timestamp"])
            columns[camera] = pictures
            if problem:
                lacking = f"{name}, {camera}: {pictures.rows.count(None)} of {length} frames: {problem}"
                self._problems["videos that are missing or short (packed without those pictures)"].append(lacking)
        require_distinct_fields(list(columns))
        key = f"{self._prefix}{episode.number:06d}"
        whole = self._options.whole_episodes
        found = [episode_sample(columns, length)] if whole else frame_samples(columns, length, self.windows)
        for row, (members, meta) in enumerate(found):
            members["meta.json"] = json.dumps(meta | ({"source": self._source.name} if self._prefix else {})).encode()
            yield Sample.from_bytes(key if whole else f"{key}-{row:06d}", dict(sorted(members.items())))

    def _columns(self, episode: Episode, name: str) -> tuple[dict[str, Any], int]:
        """Read an episode's columns, without its videos. Return them with the number of frames."""
        source, table = self._source, self._table(episode.data)
        is_shared = source.info["codebase_version"] == "v3.0" and "episode_index" in table.column_names
        columns = episode_columns(table, episode.number if is_shared else None)
        if not (length := len(next(iter(columns.values()), []))):
            raise UsageError(f"{episode.data} has no rows of episode {episode.number}. {_LEAVE_OUT}")
        if episode.length not in (None, length):
            self._problems["episodes of another length than listed"].append(f"{name}: {length}, not {episode.length}")
        if missing := {"timestamp", *self.windows} - {*columns, *source.cameras}:
            raise UsageError(f"{episode.data} has no column {min(missing)}. {_LEAVE_OUT}")
        if not (isinstance(columns["timestamp"], np.ndarray) and columns["timestamp"].size == length):
            raise UsageError(f"{episode.data}: the column timestamp must hold one number for each frame. {_LEAVE_OUT}")
        columns["timestamp"] = columns["timestamp"].reshape(-1)
        columns.setdefault("index", np.arange(self._n_frames, self._n_frames + length))
        columns.setdefault("episode_index", np.full(length, episode.number))
        self._n_frames += length
        for feature in list(columns):
            if source.kinds.get(feature) in ("image", "video"):
                cells = columns.pop(feature)
                if source.kinds[feature] == "image" and self._options.video:
                    columns[feature] = self._stored_pictures(cells, f"{name}, {feature}")
            elif feature in _ACTION_NAMES and np.ndim(columns[feature][0]) == 0:
                columns[feature] = np.reshape(columns[feature], (length, 1))
        if "task" not in columns and "task_index" in columns:
            columns["task"] = [source.tasks.get(number) for number in np.ravel(columns["task_index"]).tolist()]
            if None in columns["task"]:
                self._problems["episodes with a task that is not listed"].append(name)
        return columns, length

    def _stored_pictures(self, cells: list[Any], name: str) -> Pictures:
        """Collect the files of an `image` feature, without decoding them."""
        rows = []
        for cell in cells:
            data, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (None, None)
            file = self._source.inside(path) if path and not data else None
            rows.append(file.read_bytes() if file and file.is_file() else data or None)
        if None in rows:
            self._problems["missing images"].append(f"{name}: {rows.count(None)} of {len(rows)} frames")
        try:
            kind = Image.open(io.BytesIO(next(filter(None, rows), b"")), formats=("PNG", "JPEG")).format
        except UnidentifiedImageError:
            kind = None
        return Pictures({"PNG": "png", "JPEG": "jpg", None: "img"}.get(kind, "jpg"), rows)


def _windows(source: LeRobotSource, options: LeRobotOptions) -> dict[str, np.ndarray]:
    """Return the offsets in frames for each feature that is stored as a window. Actions get one by default."""
    if options.whole_episodes:
        if options.horizon or options.delta_timestamps:
            raise UsageError("--horizon and --delta-timestamps make windows around a frame, so not with --unit episode")
        return {}
    windows = {}
    for feature, seconds in options.delta_timestamps.items():
        if feature not in source.kinds:
            known = suggestion(feature, source.kinds) or f" It has {name_some(source.kinds, 20)}"
            raise UsageError(f"--delta-timestamps: {source.folder} has no feature '{feature}'.{known}")
        windows[feature] = frame_offsets(feature, seconds, source.fps)
    action = next((name for name in _ACTION_NAMES if name in source.kinds), None)
    if options.horizon and (action is None or action in windows):
        raise UsageError("--horizon is for a feature called `action` that --delta-timestamps does not name")
    if action:
        windows.setdefault(action, np.arange(options.horizon or max(1, round(source.fps))))
    return windows


def _chosen_episodes(source: LeRobotSource, wanted: Sequence[int] | None) -> list[Episode]:
    listed = {episode.number: episode for episode in source.episodes}
    if unknown := [str(number) for number in wanted or () if number not in listed]:
        raise UsageError(f"{source.folder} has no episode {name_some(unknown)}. Leave that out of --episodes")
    episodes = [listed[number] for number in sorted(wanted or listed)]
    if not episodes:
        raise UsageError(f"{source.folder} lists no episodes. Check that its folder meta was downloaded whole")
    if missing := dict.fromkeys(str(episode.data) for episode in episodes if not episode.data.is_file()):
        raise UsageError(f"data files are missing: {name_some(missing, 3)}. Download them, or choose --episodes")
    return episodes


def _depth_features(sources: Sequence[LeRobotSource]) -> dict[str, Any]:
    depth: dict[str, Any] = {}
    for source in sources:
        for name, entry in source.depth.items():
            if depth.setdefault(name, entry) != entry:
                raise UsageError(f"the sources store {name} differently ({depth[name]} and {entry}). Pack them apart")
    return depth


def _describe(sources: Sequence[LeRobotSource], windows: Mapping[str, np.ndarray]) -> Info:
    """Return what `dataset_info.json` records about the sources."""
    first, each = sources[0], [source.statistics() for source in sources]
    lengths = [sum(episode.length or 1 for episode in source.episodes) for source in sources]
    statistics = merge_statistics(each, lengths) if len(each) > 1 else each[0]
    return {
        "fps": first.fps,
        "robot_type": first.info.get("robot_type"),
        "feature_names": {name: it["names"] for name, it in first.info["features"].items() if it.get("names")},
        "delta_timestamps": {feature: (offsets / first.fps).tolist() for feature, offsets in windows.items()},
        "stats": json.loads(json.dumps(statistics), parse_constant=lambda _: None),  # JSON has no NaN.
    }
