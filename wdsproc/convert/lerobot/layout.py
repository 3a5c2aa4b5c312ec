"""Where a LeRobot dataset (v2.0, v2.1, v3.0) keeps its episodes, tasks and statistics."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.convert.files import folder_name
from wdsproc.convert.lerobot.depth import describe_depth
from wdsproc.convert.lerobot.tables import read_table
from wdsproc.errors import UsageError
from wdsproc.format.storage.atomic import read_json_object, read_text
from wdsproc.models.moments import Moments

_STANDARD_PATHS = {
    "v2": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
    "v3": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}
_MOMENTS = ("min", "max", "mean", "std")

Statistics = dict[str, dict[str, Any]]  # By feature.


@dataclass(frozen=True)
class VideoSpan:
    """The part of a video file that shows one episode, in seconds."""

    path: Path
    start: float = 0.0
    end: float = inf


@dataclass(frozen=True)
class Episode:
    number: int
    length: int | None
    data: Path
    videos: dict[str, VideoSpan]  # By camera.


class LeRobotSource:
    """The metadata of one LeRobot dataset. Opening it reads no frames."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "meta/info.json").is_file():
            raise UsageError(f"{folder} is not a LeRobot dataset: it has no meta/info.json. Name the folder above meta")
        self.folder, self.name = folder, folder_name(folder)
        self.info = read_json_object(folder / "meta/info.json")
        version = str(self.info.get("codebase_version"))
        if version not in ("v2.0", "v2.1", "v3.0"):
            raise UsageError(
                f"{folder} is in LeRobot's format {version}, and wdsproc reads v2.0, v2.1 and v3.0. "
                "Convert it with LeRobot's own scripts"
            )
        self._generation = version[:2]
        with self._reading("meta/info.json"):
            self.fps: float = self.info["fps"]
            if not 0 < self.fps < inf:
                raise ValueError(f"fps is {self.fps}")
            self.kinds: dict[str, str] = {name: feature["dtype"] for name, feature in self.info["features"].items()}
            described = {name: describe_depth(feature) for name, feature in self.info["features"].items()}
            self.depth = {name: entry for name, entry in described.items() if entry}
        self.cameras = [name for name, kind in self.kinds.items() if kind == "video"]
        with self._reading("meta/episodes"):
            self.episodes = sorted(map(self._episode, self._rows("episodes")), key=lambda episode: episode.number)
            if len({episode.number for episode in self.episodes}) < len(self.episodes):
                raise ValueError("an episode is listed twice")
        with self._reading("meta/tasks"):
            rows = self._rows("tasks")
            self.tasks = {row["task_index"]: str(row["task" if "task" in row else "__index_level_0__"]) for row in rows}

    def statistics(self) -> Statistics:
        """Return the dataset's own statistics, which v2.1 keeps for each episode. They are empty if it has none."""
        with self._reading("the statistics in meta"):
            if (self.folder / "meta/stats.json").is_file():
                return {name: dict(it) for name, it in read_json_object(self.folder / "meta/stats.json").items()}
            if not (self.folder / "meta/episodes_stats.jsonl").is_file():
                return {}
            lengths = {episode.number: episode.length or 1 for episode in self.episodes}
            rows = [row for row in self._rows("episodes_stats") if row["episode_index"] in lengths]
            return merge_statistics([row["stats"] for row in rows], [lengths[row["episode_index"]] for row in rows])

    def inside(self, relative: str) -> Path:
        """Resolve a path that the dataset names. Such a path is untrusted, so it must stay inside the folder."""
        if os.path.isabs(relative) or ".." in Path(relative).parts:
            raise UsageError(f"{self.folder} names the file {relative}, which lies outside it. Correct that path")
        return self.folder / relative

    def _episode(self, row: Mapping[str, Any]) -> Episode:
        number = int(row["episode_index"])
        if self._generation == "v2":
            place = {"episode_index": number, "episode_chunk": number // self.info.get("chunks_size", 1000)}
            videos = {key: VideoSpan(self._path("video_path", video_key=key, **place)) for key in self.cameras}
            return Episode(number, row.get("length"), self._path("data_path", **place), videos)
        videos = {}
        for key in self.cameras:
            chunk, file, start, end = (
                row[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
            )
            videos[key] = VideoSpan(
                self._path("video_path", video_key=key, chunk_index=chunk, file_index=file), start, end
            )
        data = self._path("data_path", chunk_index=row["data/chunk_index"], file_index=row["data/file_index"])
        return Episode(number, row.get("length"), data, videos)

    def _path(self, template: str, **place: Any) -> Path:
        """Fill in a path template. Some datasets declare a wrong one, and keep their files at the standard place."""
        standard = self.inside(_STANDARD_PATHS[self._generation][template].format(**place))
        try:
            declared = self.inside(self.info[template].format(**place))
        except (LookupError, ValueError, AttributeError):
            return standard
        return standard if not declared.is_file() and standard.is_file() else declared

    def _rows(self, name: str) -> list[dict[str, Any]]:
        if self._generation == "v2":
            lines = read_text(self.folder / f"meta/{name}.jsonl").split("\n")
            return [json.loads(line) for line in lines if line.strip()]
        paths = sorted(self.folder.glob(f"meta/{name}/*/[!.]*.parquet")) or [self.folder / f"meta/{name}.parquet"]
        return [row for path in paths for row in read_table(path, without="stats/").to_pylist()]

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        """Report malformed metadata as a usage error that names `what`."""
        try:
            yield
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UsageError(
                f"{self.folder}: {what} cannot be read: {problem}. Correct it, or download it again"
            ) from None


def merge_statistics(parts: Sequence[Statistics], lengths: Sequence[int]) -> Statistics:
    """Merge the statistics of the features that all parts have. Quantiles cannot be merged, so they are left out."""
    merged = {}
    for feature in parts[0] if parts else ():
        found = [part.get(feature, {}) for part in parts]
        if all(name in it and np.shape(it[name]) == np.shape(found[0]["min"]) for it in found for name in _MOMENTS):
            each = (
                Moments(int(np.sum(it.get("count", length))), *(np.array(it[name], np.float64) for name in _MOMENTS))
                for it, length in zip(found, lengths, strict=True)
            )
            merged[feature] = reduce(add, each).as_json()
    return merged
