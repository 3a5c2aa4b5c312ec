"""Packing videos, reading video files, and goals and neighbours of any embeddings."""

import json
import tracemalloc

import av
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from demo.lerobot import write_video
from helpers import cli, encoded, load_step, npy, picture, read_tar, write_tar
from wdsproc import Goal, SampleError, UsageError
from wdsproc.analysis.goal import GoalOptions, make_goal
from wdsproc.convert.pack_videos import pack_videos
from wdsproc.convert.writer import ShardLimits
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.models import neighbors

FRAMES = np.stack([np.asarray(picture(seed, 32, 48)) for seed in range(40)])
CODECS = {"mp4": "libx264", "webm": "libvpx-vp9", "gif": "gif"}


def video(data):
    return Selector({"field": "mp4", "as": "video"}).fetch(Sample.from_bytes("k", {"mp4": data}))


def files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def packed(source):
    reports = list(pack_videos([source], source.with_name(f"{source.name}-packed"), ShardLimits()))
    members = {report.folder.name: read_tar(report.folder / "shard-00000.tar") for report in reports}
    return {split: {name: data.decode() for name, data in found.items()} for split, found in members.items()}, reports


def test_folders_of_frames(tmp_path):
    names = ["a/10/0.png", "a/2/10.png", "a/2/2.png", "a/2/actions.json", "a/2/.DS_Store", "b.x/2/0.PNG", "notes.txt"]
    found, (report,) = packed(files(tmp_path / "plain", *names))
    assert list(found["plain-packed"].items()) == [
        *{"a/2.frame_0000.png": "a/2/2.png", "a/2.frame_0001.png": "a/2/10.png"}.items(),
        *{"a/2.actions.json": "a/2/actions.json", "a/2.meta.json": '{"class": "a", "video": "2"}'}.items(),
        *{"a/10.frame_0000.png": "a/10/0.png", "a/10.meta.json": '{"class": "a", "video": "10"}'}.items(),
        *{"b-x/2.frame_0000.png": "b.x/2/0.PNG", "b-x/2.meta.json": '{"class": "b.x", "video": "2"}'}.items(),
    ]
    assert "notes.txt" in str(report)


def test_renderings_posters_and_times(tmp_path):
    found = packed(files(tmp_path / "x", *(f"a/1/{name}" for name in ("0.png", "1.png", "2.png", "1.gif"))))[0][
        "x-packed"
    ]
    assert found["a/1.frame_0001.png"] == "a/1/1.png" and found["a/1.1.gif"] == "a/1/1.gif"
    found, (report,) = packed(files(tmp_path / "y", "0.mp4", "1.mp4", "0_thumb.jpg", "1_thumb.jpg"))
    assert report.info["n_samples"] == 2 and "0_thumb.jpg" in str(report)
    found = packed(files(tmp_path / "z", "a/0/0.5.png", "a/0/0.25.png"))[0]["z-packed"]
    assert found["a/0.frame_0000.png"] == "a/0/0.25.png"


def test_video_files_with_and_without_splits_and_classes(tmp_path):
    found, _ = packed(files(tmp_path / "deep", "train/push/v1.2.mp4", "train/push/v1.2.txt", "valid/push/v1.webm"))
    assert {split: list(members) for split, members in found.items()} == {
        "train": ["push/v1-2.mp4", "push/v1-2.txt", "push/v1-2.meta.json"],
        "valid": ["push/v1.webm", "push/v1.meta.json"],
    }
    assert list(packed(files(tmp_path / "split", "train/a.mp4", "val/a.mp4"))[0]) == ["train", "val"]
    flat = packed(files(tmp_path / "flat", "1.mp4", "1.jpg"))[0]["flat-packed"]
    assert json.loads(flat["flat/1.meta.json"]) == {"class": "flat", "video": "1"} and flat["flat/1.jpg"] == "1.jpg"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/0/0.png", "a/0/thumb.png"], "not one numbered series"),
        (["a/0/1.png", "a/0/01.png"], "not one numbered series"),
        (["a/0.mp4", "b/c/0.mp4"], "a/0 and b/c/0"),
        (["a/notes.txt"], "no frames or video files"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        packed(files(tmp_path / "source", *names))
    assert not (tmp_path / "source-packed").exists()


def untrained(folder):
    (folder / "config.yaml").write_text("{model: {embedding_size: 4}, data_augmentation: {image_size: 32}}")
    return {"use": "frames", "model": str(folder), "untrained": True}


def test_video_members_give_what_their_frames_give(job):
    members, decoded = {}, {}
    for kind, codec in CODECS.items():
        write_video(path := job.folder / f"clip.{kind}", FRAMES, 10, codec)
        members[f"{kind}.{kind}"] = data = path.read_bytes()
        members[f"cut-{kind}.{kind}"] = data[: len(data) // 2]
        with av.open(path) as container:
            decoded[kind] = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    members["list.mp4"] = f"ffconcat version 1.0\nfile {job.folder}/clip.mp4\n".encode()
    members |= {f"frames.{n}.png": encoded(Image.fromarray(frame), "PNG") for n, frame in enumerate(FRAMES)}
    write_tar(job.raw / "s.tar", members | {"array.npy": npy(FRAMES)})
    step = untrained(job.folder)
    job.write({"new": step | {"from": "mp4;webm;gif;npy;*.png", "stride": 3, "batch_size": 4}}, max_rejects=9).run()
    assert set(job.rejected()) == {"cut-mp4", "cut-webm", "cut-gif", "list"}
    encoder = load_step(step)
    for key, frames in (decoded | {"frames": FRAMES, "array": FRAMES}).items():
        np.testing.assert_allclose(job.arrays()[key], encoder([[frames[::3]]], 64)[0].outputs[""], atol=1e-5)
    assert job.info()["steps"]["new"]["options"]["untrained"] is True


def test_a_streamable_mp4_that_is_cut_anywhere_is_refused(tmp_path):
    with av.open(path := tmp_path / "clip.mp4", "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", 10, width=48, height=32)
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in FRAMES), None]:
            container.mux(stream.encode(frame))
    with av.open(path) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    assert len(list(video(path.read_bytes()).frames())) == 40
    for end in (starts[20], starts[20] + 9, starts[-1]):
        with pytest.raises(SampleError, match=r"cut|damaged"):
            list(video(path.read_bytes()[:end]).frames())


def test_a_long_video_is_never_whole_in_memory(tmp_path):
    write_video(tmp_path / "long.mp4", [np.zeros((240, 320, 3), np.uint8)] * 300, 30)
    encoder, data = load_step(untrained(tmp_path)), (tmp_path / "long.mp4").read_bytes()
    tracemalloc.start()
    (outcome,) = encoder([[video(data)]], 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcome.outputs[""].shape == (300, 4) and peak < 300 * 240 * 320 * 3 / 5


def write_embeddings(folder, videos):
    write_tar(folder / "s.tar", {f"{number:03d}.emb.npy": npy(rows) for number, rows in enumerate(videos)})


def test_a_goal_of_anyones_embeddings(job):
    random = np.random.default_rng(0)
    videos = [random.normal(size=(length, 3)).cumsum(axis=0) for length in [1, *random.integers(2, 12, 40)]]
    write_embeddings(job.raw, videos)
    assert "a seeded subset of 20 videos" in cli("goal", job.raw, job.folder / "goal", "--from", "emb.npy").stdout
    goal, points = Goal.load(job.folder / "goal"), np.linspace(0, 1, int(np.median(list(map(len, videos)))))
    resampled = [[np.interp(points * (len(it) - 1), range(len(it)), column) for column in it.T] for it in videos]
    np.testing.assert_allclose(goal.mean_trajectory, np.mean(resampled, axis=0).T, atol=1e-6)
    assert goal.reward_of_embedding([rows[0] for rows in videos]).mean() == pytest.approx(-1)
    with pytest.raises(UsageError, match="no `frames` step"):
        goal.reward(FRAMES[0])

    step = {"use": "reward", "from": "emb.npy", "goal": "goal"}
    assert job.write({"new": step}).run().encoded == {"new": 41}
    make_goal(job.raw, job.folder / "goal", Selector("emb.npy"), GoalOptions(length=3))
    assert not job.run().workers
    make_goal(job.raw, job.folder / "goal", Selector("emb.npy"), GoalOptions(max_per_class=3))
    assert "new: goal changed" in str(job.run(dry_run=True))

    for bad, message in ([np.ones((4, 3))], "no scale"), ([videos[1], np.ones((4, 2))], "key 001: .* 2 wide"):
        write_embeddings(job.folder / "bad", bad)
        with pytest.raises((UsageError, SampleError), match=message):
            make_goal(job.folder / "bad", job.folder / "none", Selector("emb.npy"), GoalOptions())


def test_neighbours_in_small_blocks_against_brute_force(job, monkeypatch):
    random = np.random.default_rng(0)
    videos = [(100 + random.normal(0, 0.01, (length, 33))).astype(np.float32) for length in random.integers(1, 30, 12)]
    videos[3] = videos[3][[0, 0, 0, 0, 0]]  # A still scene.
    write_embeddings(job.raw, videos)
    monkeypatch.setattr(neighbors, "_DISTANCES_AT_A_TIME", 200)
    monkeypatch.setattr("wdsproc.steps.builtin.neighbors._ROWS_PER_BLOCK", 50)
    step = {"use": "neighbors", "from": "emb.npy", "reference": str(job.raw)}
    outcomes = load_step(step)([[*videos, "text"], [f"{number:03d}" for number in range(13)]], 64)
    assert isinstance(outcomes.pop(), SampleError)
    for number, (rows, outcome) in enumerate(zip(videos, outcomes, strict=True)):
        index = np.stack([cdist(rows, other, "sqeuclidean").argmin(axis=1) for other in videos], axis=1)
        index[:, number] = range(len(rows))
        assert np.array_equal(outcome.outputs["index"], index)
        mean = np.mean([other[at] for other, at in zip(videos, index.T, strict=True)], axis=0, dtype=float)
        np.testing.assert_allclose(outcome.outputs[""], mean, atol=1e-9)
    with pytest.raises(UsageError, match="this run's output"):
        job.write({"new": step | {"reference": "out"}}).run()
