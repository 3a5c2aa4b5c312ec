"""`wdsproc goal`: the mean final embedding, the mean trajectory and Kendall's tau, in one pass over the shards."""

import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from wdsproc import terminal
from wdsproc.analysis.reservoir import Reservoir
from wdsproc.errors import UsageError
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.discovery import shard_names
from wdsproc.format.dataset.embedded_videos import CLASS, embedded_videos
from wdsproc.format.dataset.info import steps_selected
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.goal_files import StoredGoal
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.addresses import Addresses
from wdsproc.format.storage.byte_sources import digest_of_file
from wdsproc.models.trajectories import as_trajectory, at_progress, kendalls_tau
from wdsproc.models.xirl_config import XirlConfig, checkpoints, is_experiment, read_config
from wdsproc.steps.origins import require_same_model
from wdsproc.terminal import count, warn

# Kendall's tau compares every pair of a class's videos, so it takes at most so many videos and classes.
_TAU_VIDEOS, _TAU_CLASSES = 20, 50
_ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class GoalOptions:
    """The command's options. One that is None takes the XIRL experiment's setting, or else XIRL's default."""

    classes: Sequence[str] | None = None
    max_per_class: int | None = None
    length: int | None = None
    tau_stride: int | None = None
    distance: str | None = None
    class_from: str = CLASS
    seed: int = 0


def make_goal(shards: Addresses, output: Path, selector: Selector, options: GoalOptions) -> str:
    """Compute the goal of a dataset's videos, write it to `output`, and return a summary to print."""
    if output.exists() and (not output.is_dir() or shard_names(output)):
        raise UsageError(f"{output} is a file or holds shards. Name a folder for the goal")
    dataset = open_dataset(shards)
    makers = [next(iter(steps_selected(info, selector)), None) for info in dataset.infos.values()] or [None]
    step = makers[0]
    require_same_model(step, [maker for maker in makers if maker], "the first folder's field")
    config = _experiment_config(output, step)
    classes = [name for name in (config.classes if options.classes is None else options.classes) if name]
    most = max(0, config.max_per_class if options.max_per_class is None else options.max_per_class)
    tau = _Tau(options.tau_stride or config.tau_stride, options.distance or config.distance, options.seed)
    per_class = Counter[str]()
    with tempfile.TemporaryFile() as sums, tempfile.TemporaryFile() as first_rows:
        means = _Means(sums, first_rows)
        for where, _, name, value in embedded_videos(dataset, selector, classes, most, options.class_from):
            with error_context(where):
                rows = as_trajectory(value, means.width)
            means.add(rows)
            tau.add(name, rows)
            per_class[name] += 1
        trajectory = means.trajectory(options.length).astype(np.float32)
        distance = means.first_distance(trajectory[-1])
    if distance <= 1e-6 * np.linalg.norm(trajectory[-1]):
        raise UsageError("the videos begin where the goal is, so distance has no scale. Are the embeddings constant?")
    about: dict[str, Any] = {
        "from": selector.text,
        "videos": dict(per_class),
        "kendalls_tau": tau.result(),
        "step": step,
    }
    StoredGoal(trajectory[-1:], 1 / distance, trajectory, about).write(output)
    return "\n".join(
        [
            f"{output}: the goal of {count(per_class.total(), 'video')}, {means.width} wide",
            f"  distance scale {1 / distance:.6g}; a mean trajectory of {len(trajectory)} rows",
            *_tau_lines(about["kendalls_tau"], per_class.total()),
        ]
    )


class _Means:
    """Accumulates the mean trajectory and the videos' first rows, in temporary files.

    The trajectory's length is known only at the end. Resampling is linear, so videos of the same length can be summed
    now and resampled then.
    """

    def __init__(self, sums: IO[bytes], first_rows: IO[bytes]) -> None:
        self._sums, self._first_rows = sums, first_rows
        self._offsets: dict[int, int] = {}  # Where in `sums` the videos of each length are summed.
        self._lengths: list[int] = []
        self.width: int | None = None

    def add(self, rows: np.ndarray) -> None:
        rows, self.width = rows.astype(np.float64), rows.shape[1]
        self._first_rows.write(rows[0].tobytes())
        self._lengths.append(len(rows))
        if len(rows) in self._offsets:
            rows += self._sum(len(rows))
        else:
            self._offsets[len(rows)] = self._sums.seek(0, os.SEEK_END)
        self._sums.seek(self._offsets[len(rows)])
        self._sums.write(rows.tobytes())

    def trajectory(self, length: int | None) -> np.ndarray:
        progress = np.linspace(0, 1, length or max(2, round(float(np.median(self._lengths)))))
        return np.asarray(sum(at_progress(self._sum(each), progress) for each in self._offsets) / len(self._lengths))

    def first_distance(self, goal: np.ndarray) -> float:
        """Return the mean distance from a video's first row to the goal."""
        self._first_rows.seek(0)
        blocks = iter(lambda: self._read(self._first_rows, _ROWS_AT_A_TIME), b"")
        distances = (np.linalg.norm(np.frombuffer(block).reshape(-1, len(goal)) - goal, axis=1) for block in blocks)
        return float(sum(map(np.sum, distances))) / len(self._lengths)

    def _sum(self, length: int) -> np.ndarray:
        self._sums.seek(self._offsets[length])
        return np.frombuffer(self._read(self._sums, length)).reshape(length, -1)

    def _read(self, file: IO[bytes], n_rows: int) -> bytes:
        return file.read(n_rows * (self.width or 0) * 8)


class _Tau:
    """Keeps a bounded random sample of videos and classes, and computes Kendall's tau on it."""

    def __init__(self, stride: int, distance: str, seed: int) -> None:
        self._stride, self._distance, self._seed = stride, distance, seed
        self._classes: dict[str, Reservoir[np.ndarray]] = {}

    def add(self, name: str, rows: np.ndarray) -> None:
        if name not in self._classes:
            self._classes[name] = Reservoir(_TAU_VIDEOS, seed=self._seed)
        self._classes[name].add(rows[:: self._stride].copy())
        if len(self._classes) > _TAU_CLASSES:
            del self._classes[max(self._classes, key=self._rank)]

    def _rank(self, name: str) -> int:
        """Rank a class by a seeded hash of its name, so that a class that was dropped is dropped again."""
        return xxhash.xxh32_intdigest(ascii(name).encode(), self._seed)

    def result(self) -> dict[str, Any]:
        per_class = {name: kendalls_tau(videos.items, self._distance) for name, videos in self._classes.items()}
        return {
            "mean": float(np.mean(list(per_class.values()))),
            "per_class": per_class,
            "n_videos": sum(len(videos.items) for videos in self._classes.values()),
            "stride": self._stride,
            "distance": self._distance,
            "seed": self._seed,
        }


def _tau_lines(tau: dict[str, Any], n_videos: int) -> list[str]:
    subset = f", on a seeded subset of {count(tau['n_videos'], 'video')}" if tau["n_videos"] < n_videos else ""
    rows = [(f"  {name}", f"{value:.3f}") for name, value in tau["per_class"].items()]
    heading = f"  Kendall's tau {tau['mean']:.3f}{subset} (1: neighbours keep the order of time; 0: they do not)"
    return [heading, *terminal.table(rows if len(rows) > 1 else [])]


def _experiment_config(output: Path, step: dict[str, Any] | None) -> XirlConfig:
    """Find the XIRL experiment's settings: in `output`, else in the step's model, else XIRL's defaults."""
    if is_experiment(output):
        _require_own_weights(output, step)
        return read_config(output)
    if step and "xirl" in step:
        if is_experiment(folder := Path(step["options"]["model"])):
            return read_config(folder)
        warn(
            f"warning: the experiment {folder} is gone, so its choice of classes and videos does not apply. "
            "Give its new folder as OUT, or choose with --class and --max-per-class"
        )
    return XirlConfig.model_validate({"model": {}})


def _require_own_weights(experiment: Path, step: dict[str, Any] | None) -> None:
    """Check that the experiment's checkpoint made the embeddings. XIRL itself would use the goal without checking."""
    if not (found := checkpoints(experiment)):
        return
    digest = (step or {}).get("weights_xxh3_128")
    used = next((path for path in reversed(found) if digest and digest_of_file(path) == digest), None)
    if used is None:
        raise UsageError(f"the embeddings were not made with a checkpoint of {experiment}. Name another folder")
    if used != found[-1]:
        warn(
            f"warning: this goal is for {used.name}, and XIRL will load the newest checkpoint, {found[-1].name}. "
            "Embed the videos with that one, or move the newer checkpoints away"
        )
