"""`wdsproc pack lerobot`. Each picture shows its frame's index as eight blocks."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from demo.lerobot import CAMERA, write_lerobot, write_video
from helpers import cli, encoded, load, pillow_rgb, read_tar
from wdsproc import UsageError
from wdsproc.convert.lerobot import camera
from wdsproc.convert.lerobot.pack import LeRobotOptions, pack_lerobot
from wdsproc.convert.writer import ShardLimits

FPS, STARTS = 10, [0, 35, 38, 70]
ACTIONS = np.arange(140, dtype=np.float32).reshape(70, 2)
V3_VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"


def drawn(indices):
    bits = (np.array(indices)[:, None] >> np.arange(8)) & 1
    return np.broadcast_to((255 * bits.repeat(8, axis=1))[:, None, :, None], (len(bits), 16, 64, 3)).astype(np.uint8)


def shown(data):
    return int((pillow_rgb(data)[4, 4::8, 0] > 127) @ (1 << np.arange(8)))


def write(folder, version="v3.0"):
    episodes = [
        {"task": f"tâche {start}", "action": ACTIONS[start:end], "observation.state": -ACTIONS[start:end]}
        | {CAMERA: drawn(range(start, end))}
        for start, end in pairwise(STARTS)
    ]
    write_lerobot(folder, episodes, FPS, version)
    return folder


def samples_in(folder):
    samples = {}
    for path in sorted(folder.glob("*.tar")):
        for name, data in read_tar(path).items():
            key, _, field = name.partition(".")
            value = load(data) if field.endswith("npy") else json.loads(data) if field.endswith("json") else data
            samples.setdefault(key, {})[field] = value
    return list(samples.values())


def pack(*sources, **options):
    shutil.rmtree(output := sources[0].with_name("packed"), ignore_errors=True)
    report = pack_lerobot(sources, output, ShardLimits(max_samples=30), LeRobotOptions(**options))
    return samples_in(output), report


def pictured(samples):
    """The indices that have a picture, which must be their own."""
    found = {it["meta.json"]["index"]: shown(it[f"{CAMERA}.jpg"]) for it in samples if f"{CAMERA}.jpg" in it}
    assert list(found) == list(found.values())
    return list(found)


@pytest.mark.parametrize(("version", "n_videos"), [("v2.1", 3), ("v3.0", 1)])
def test_a_sample_for_each_frame(tmp_path, monkeypatch, version, n_videos):
    opened, frames = [], camera.video_frames
    monkeypatch.setattr(camera, "video_frames", lambda *given: opened.append(given) or frames(*given))
    samples, report = pack(write(tmp_path / "robot", version))
    assert pictured(samples) == list(range(70)) and len(opened) == n_videos and not report.problems
    sample = samples[36]
    assert sample["action.npy"][:, 0].tolist() == [72] + [74] * 9
    assert sample["action_is_pad.npy"].tolist() == [False] * 2 + [True] * 8
    assert sample["observation.state.npy"].tolist() == [-72, -73] and sample["task.txt"].decode() == "tâche 35"
    meta = {"index": 36, "episode_index": 1, "timestamp": pytest.approx(0.1), "frame_index": 1, "task_index": 1}
    assert sample["meta.json"] == meta and report.info["fps"] == FPS
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(report.info["stats"]["action"][name], getattr(ACTIONS, name)(axis=0), rtol=1e-6)


def test_windows_and_whole_episodes_from_the_command(tmp_path):
    source = write(tmp_path / "robot")
    windows = ("--delta-timestamps", f"{CAMERA}=0,-0.2", "--delta-timestamps", '{"observation.state": [-0.1, 0]}')
    cli("pack", "lerobot", source, tmp_path / "windows", "--horizon", 2, "--episodes", "1:3", *windows)
    samples = samples_in(tmp_path / "windows")
    assert len(samples) == 35 and samples[3]["action.npy"].shape == (2, 2)
    assert [shown(samples[4][f"{CAMERA}.000{place}.jpg"]) for place in (0, 1)] == [39, 38]
    assert samples[4][f"{CAMERA}_is_pad.npy"].tolist() == [False, True]
    assert samples[4]["observation.state.npy"][:, 0].tolist() == [-76, -78]
    assert "--delta-timestamps takes" in cli("pack", "lerobot", source, "x", "--delta-timestamps", "a", status=2).stderr

    _, short, _ = pack(source, whole_episodes=True)[0]
    assert np.array_equal(short["action.npy"], ACTIONS[35:38]) and short["meta.json"]["length"] == 3
    assert [shown(short[f"{CAMERA}.000{row}.jpg"]) for row in range(3)] == [35, 36, 37]
    assert pictured(pack(source, video=False)[0]) == []


def test_videos_that_are_short_missing_or_damaged_are_reported(tmp_path):
    source = write(tmp_path / "v2", "v2.1")
    videos = sorted(source.rglob("*.mp4"))
    write_video(videos[0], drawn(range(30)), FPS)
    videos[1].unlink()
    videos[2].write_bytes(videos[2].read_bytes()[:900])
    samples, report = pack(source)
    assert len(samples) == 70 and pictured(samples) == list(range(30))
    ((short, missing, damaged),) = report.info["pack_report"].values()
    assert "5 of 35 frames" in short and "is short" in short and "is missing" in missing and "damaged" in damaged
    assert "missing or short" in str(report)
    assert not any(field.endswith("jpg") for field in pack(source, whole_episodes=True)[0][0])


def test_an_episode_never_gets_the_next_ones_pictures(tmp_path):
    source = write(tmp_path / "robot")
    write_video(source / V3_VIDEO, drawn([*range(33), *range(35, 70)]), FPS)
    rows = parquet.read_table(path := next(source.glob("meta/episodes/*/*"))).to_pylist()
    for row, start, end in zip(rows, (0, 3.3, 3.6), (3.3, 3.6, 6.8), strict=True):
        row |= {f"videos/{CAMERA}/from_timestamp": start, f"videos/{CAMERA}/to_timestamp": end}
    parquet.write_table(pa.Table.from_pylist(rows), path)
    assert pictured(pack(source)[0]) == [*range(33), *range(35, 70)]
    assert pictured(pack(source, episodes=[2])[0]) == list(range(38, 70))


def test_timestamps_between_frames_need_a_tolerance(tmp_path):
    source = write(tmp_path / "robot")
    table = parquet.read_table(path := source / "data/chunk-000/file-000.parquet")
    late = pa.array(table["timestamp"].to_numpy() + 0.02)
    parquet.write_table(table.drop_columns("timestamp").append_column("timestamp", late), path)
    samples, report = pack(source)
    assert pictured(samples) == [] and "--tolerance" in str(report)
    assert pictured(pack(source, tolerance=0.03)[0]) == list(range(70))


def test_av1_images_text_and_odd_names(tmp_path):
    source = write(tmp_path / "robot")
    write_video(source / V3_VIDEO, drawn(range(70)).repeat(4, axis=1), FPS, "libsvtav1")
    pngs = [encoded(Image.fromarray(frame), "PNG") for frame in drawn(range(70))]
    table = parquet.read_table(path := source / "data/chunk-000/file-000.parquet")
    table = table.append_column("wrist/left", pa.array([{"bytes": png, "path": None} for png in pngs]))
    table = table.append_column("note", pa.array(["héllo"] * 70)).append_column("done", pa.array([True] * 70))
    parquet.write_table(table, path)
    info = json.loads((source / "meta/info.json").read_text())
    info["features"]["wrist/left"] = {"dtype": "image"}
    (source / "meta/info.json").write_text("\ufeff" + json.dumps(info))
    samples, _ = pack(source)
    assert pictured(samples) == list(range(70)) and [sample["wrist.left.png"] for sample in samples] == pngs
    assert (samples[0]["note.txt"].decode(), samples[0]["done.npy"].dtype) == ("héllo", bool)


def test_two_sources(tmp_path):
    samples, report = pack(write(tmp_path / "a.1"), write(tmp_path / "b", "v2.1"), video=False)
    assert [sample["meta.json"]["source"] for sample in samples] == ["a.1"] * 70 + ["b"] * 70
    assert report.info["stats"]["action"]["count"] == [140] and "q01" not in report.info["stats"]["action"]


def test_refusals_name_the_cause(tmp_path):
    source = write(tmp_path / "robot", "v2.1")
    for options, message in (
        ({"delta_timestamps": {"action": [0.05]}}, "not a multiple of 1/10 s"),
        ({"delta_timestamps": {"actoin": [0]}}, "Did you mean 'action'"),
        ({"horizon": 3, "whole_episodes": True}, "not with --unit episode"),
        ({"episodes": [3]}, "no episode 3"),
    ):
        with pytest.raises(UsageError, match=message):
            pack(source, **options)
    (data := source / "data/chunk-000/episode_000001.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    info = json.loads((path := source / "meta/info.json").read_text())
    for change, message in (
        (lambda: None, "git lfs pull"),
        (data.unlink, "data files are missing"),
        (lambda: path.write_text(json.dumps(info | {"video_path": "../x.mp4"})), "lies outside"),
        (lambda: path.write_text(json.dumps(info | {"codebase_version": "v1.6"})), r"format v1\.6"),
        (path.unlink, "not a LeRobot dataset"),
    ):
        change()
        with pytest.raises(UsageError, match=message):
            pack(source)


@pytest.mark.parametrize("name", ["lerobot_v21", "lerobot_v30"])
def test_reference_windows_and_pictures(tmp_path, reference, name):
    expected, source = np.load(reference / "actions/windows.npz"), tmp_path / name
    source.symlink_to(reference / "actions" / name)
    for window in ("future", "mixed"):
        samples, report = pack(source, delta_timestamps={"action": expected[f"{window}.delta_timestamps"]})
        assert np.array_equal([it["action.npy"] for it in samples], expected["actions"][expected[f"{window}.index"]])
        assert np.array_equal([it["action_is_pad.npy"] for it in samples], expected[f"{window}.is_pad"])
    assert [shown(sample["observation.images.ego_view.jpg"]) for sample in samples] == list(range(247))
    assert [sample["meta.json"]["index"] for sample in samples] == list(range(247)) and not report.problems


def test_reference_tokens_end_to_end(job, reference):
    folder = reference / "actions"
    expected = np.load(folder / "windows.npz")
    options = LeRobotOptions(delta_timestamps={"action": expected["future.delta_timestamps"]}, video=False)
    pack_lerobot([folder / "lerobot_v30"], job.raw, ShardLimits(), options)
    job.write(
        {"fast": {"use": "actions", "from": "action.npy", "tokenizer": str(folder / "tokenizer_published")}}
    ).run()
    tokens = [sample["fast.npy"][sample["fast_mask.npy"]] for sample in samples_in(job.out)]
    assert list(map(len, tokens)) == expected["future.token_lengths"].tolist()
    assert np.array_equal(np.concatenate(tokens), expected["future.tokens"])


def test_a_third_partys_bent_dataset(tmp_path, reference):
    (source := tmp_path / "bent").symlink_to(reference / "actions/lerobot_v20")
    samples, report = pack(source)
    column = parquet.read_table(source / "data/chunk-000/episode_000001.parquet")["action"].to_pylist()
    assert len(samples) == 886 and samples[416]["action.npy"].tolist() == column[:20]
    assert [len(found) for found in report.problems.values()] == [4, 1] and "q99" in report.info["stats"]["action"]
