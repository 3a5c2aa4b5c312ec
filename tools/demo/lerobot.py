"""Write episodes in LeRobot's layout, v2.1 or v3.0."""

import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet

CAMERA = "observation.images.top"


def write_video(path: Path, frames, fps: int, codec: str = "libx264") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, fps, {"crf": "18", "g": "10"} if codec != "gif" else {})
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        for number, pixels in enumerate(frames):
            if not number:
                stream.height, stream.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def write_lerobot(folder: Path, episodes: list[dict], fps: int, version: str = "v3.0") -> None:
    """An episode has a `task`, an array for each feature, and frames under `CAMERA`."""
    tasks = list(dict.fromkeys(episode["task"] for episode in episodes))
    names = [name for name in episodes[0] if name not in ("task", CAMERA)]
    starts = np.cumsum([0, *(len(episode[names[0]]) for episode in episodes)]).tolist()
    tables, listed = [], []
    for number, episode in enumerate(episodes):
        rows = np.arange(starts[number + 1] - starts[number])
        columns = {name: pa.array(list(episode[name])) for name in names}
        columns |= {"timestamp": (rows / fps).astype(np.float32), "frame_index": rows, "index": rows + starts[number]}
        columns |= {"episode_index": rows * 0 + number, "task_index": rows * 0 + tasks.index(episode["task"])}
        tables.append(pa.table(columns))
        listed.append({"episode_index": number, "tasks": [episode["task"]], "length": len(rows)})
    features = {name: {"dtype": episodes[0][name].dtype.name, "shape": episodes[0][name].shape[1:]} for name in names}
    features[CAMERA] = {"dtype": "video", "shape": episodes[0][CAMERA].shape[1:]}
    info = {"codebase_version": version, "fps": fps, "robot_type": "synthetic", "total_frames": starts[-1]}
    task_rows = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
    if version == "v3.0":
        _table(folder / "data/chunk-000/file-000.parquet", pa.concat_tables(tables))
        frames = (frame for episode in episodes for frame in episode[CAMERA])
        write_video(folder / f"videos/{CAMERA}/chunk-000/file-000.mp4", frames, fps)
        for row, start, end in zip(listed, starts, starts[1:], strict=False):
            row |= {f"{place}/{what}_index": 0 for place in ("data", f"videos/{CAMERA}") for what in ("chunk", "file")}
            row |= {f"videos/{CAMERA}/from_timestamp": start / fps, f"videos/{CAMERA}/to_timestamp": end / fps}
        _table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed))
        _table(folder / "meta/tasks.parquet", pa.Table.from_pylist(task_rows))
        joined = {name: np.concatenate([episode[name] for episode in episodes]) for name in names}
        _lines(folder / "meta/stats.json", [{name: _statistics(joined[name], (1, 99)) for name in names}])
    else:
        for number, (episode, table) in enumerate(zip(episodes, tables, strict=True)):
            _table(folder / f"data/chunk-000/episode_{number:06d}.parquet", table)
            write_video(folder / f"videos/chunk-000/{CAMERA}/episode_{number:06d}.mp4", episode[CAMERA], fps)
        _lines(folder / "meta/episodes.jsonl", listed)
        _lines(folder / "meta/tasks.jsonl", task_rows)
        each = ({name: _statistics(episode[name]) for name in names} for episode in episodes)
        _lines(folder / "meta/episodes_stats.jsonl", [{"episode_index": n, "stats": it} for n, it in enumerate(each)])
    _lines(folder / "meta/info.json", [info | {"features": features}])


def _statistics(rows: np.ndarray, percents=()) -> dict:
    found = {name: getattr(np, name)(rows.astype(float), axis=0).tolist() for name in ("min", "max", "mean", "std")}
    return found | {"count": [len(rows)]} | {f"q{at:02d}": np.percentile(rows, at, axis=0).tolist() for at in percents}


def _table(path: Path, table: pa.Table) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path)


def _lines(path: Path, rows: list[dict]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
