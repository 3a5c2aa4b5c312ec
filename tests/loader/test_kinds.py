"""Selectors in long form in the loader."""

import io

import av
import numpy as np
import pytest
import torch
from PIL import Image

from helpers import encoded, picture, write_tar
from media import animation, as_pillow_shows, ffmpeg_frames, panning, video_file, with_orientation
from wdsproc import SampleError, ShardDataset, make_loader

VIDEO = video_file(panning(60), options={"g": "10"})
FRAMES = torch.from_numpy(ffmpeg_frames(VIDEO)).permute(0, 3, 1, 2)
RANDOM_CLIP = {"field": "mp4", "as": "video", "start": "random", "frames": 4}


def start_of(clip):
    (start,) = (at for at in range(57) if torch.equal(FRAMES[at : at + 4], clip))
    return start


def test_a_random_start_follows_from_the_seed_the_epoch_and_the_sample(tmp_path):
    write_tar(tmp_path / "s.tar", {f"{key}.{field}": VIDEO for key in range(8) for field in ("mp4", "left.mp4")})
    dataset = ShardDataset(tmp_path, {"clip": RANDOM_CLIP, "left": RANDOM_CLIP | {"field": "left.mp4"}})

    def epoch(loader):
        starts = {}
        for batch in loader:
            assert torch.equal(batch["clip"], batch["left"]) and set(batch["clip_length"].tolist()) == {4}
            starts |= zip(batch["__key__"], map(start_of, batch["clip"]), strict=True)
        return starts

    loader = make_loader(dataset, batch_size=4, num_workers=0, seed=1)
    first, second = epoch(loader), epoch(loader)
    assert len(set(first.values())) > 4 and first != second
    assert epoch(make_loader(dataset, batch_size=3, num_workers=1, seed=1, shuffle=False)) == first
    assert epoch(make_loader(dataset, batch_size=4, num_workers=0, seed=2)) != first
    assert len({start_of(sample["clip"]) for sample in dataset.stream()}) > 1


def test_every_kind_by_index_in_a_stream_and_in_a_batch(tmp_path):
    depth = np.arange(48, dtype=np.uint16).reshape(6, 8) * 1000
    photo, tensor = with_orientation(picture(0), 6), torch.arange(6.0).reshape(2, 3)
    torch.save(tensor, file := io.BytesIO())
    shared = {"jpg": photo, "pth": file.getvalue(), "mp4": VIDEO}
    shared |= {f"depth_{at}.png": encoded(Image.fromarray(depth + at), "PNG") for at in range(2)}
    members = {f"{key}.{field}": data for key in "ab" for field, data in shared.items()}
    members |= {"a.json": b'{"caption": "a cup"}', "a.cls": b"3", "b.json": b'{"caption": null}'}
    write_tar(tmp_path / "s.tar", sorted(members.items()))
    fields = {
        "photo": "jpg",
        "z": {"field": "pth", "as": "tensor"},
        "depth": {"field": "depth_*.png", "as": "raw"},
        "clip": {"field": "mp4", "as": "video", "fps": 2},
        "caption": {"field": "json:caption", "default": ""},
        "label": {"field": "cls", "default": -1},
    }
    dataset = ShardDataset(tmp_path, fields)
    (batch,) = make_loader(dataset, batch_size=2, num_workers=0, shuffle=False)
    assert batch["caption"] == ["a cup", ""] and batch["label"].tolist() == [3, -1]
    for sample in (dataset["b"], list(dataset.stream(shuffle=0))[1], {name: rows[1] for name, rows in batch.items()}):
        assert np.array_equal(sample["photo"].permute(1, 2, 0), as_pillow_shows(photo))
        assert torch.equal(sample["z"], tensor) and torch.equal(sample["clip"], FRAMES[::15])
        assert sample["depth"].dtype == torch.uint16 and np.array_equal(sample["depth"], [depth, depth + 1])
        assert (sample["caption"], sample["label"]) == ("", -1)
    assert ShardDataset(tmp_path, [{"field": "jpg", "as": "bytes"}, "mp4"])[0] == {
        "__key__": "a",
        "jpg": photo,
        "mp4": VIDEO,
    }
    with pytest.raises(SampleError, match=r"key b: json: 'caption' is null.*`default:`"):
        ShardDataset(tmp_path, ["json:caption"])[1]


def test_the_loader_warns_once_of_an_animation_read_as_a_picture(tmp_path, capsys):
    write_tar(tmp_path / "s.tar", {f"{key}.webp": animation("WEBP") for key in "ab"})
    assert [sample["webp"].shape for sample in ShardDataset(tmp_path).stream()] == [(3, 24, 32)] * 2
    assert capsys.readouterr().err.count("`as: video`") == 1


def test_forked_workers_decode_after_the_trainer_has_used_ffmpegs_threads(tmp_path):
    write_tar(tmp_path / "s.tar", {"a.mp4": VIDEO})
    with av.open(io.BytesIO(VIDEO)) as container:
        next(container.decode(video=0)).reformat(640, 480, "rgb24", threads=4)
    dataset = ShardDataset(tmp_path, {"clip": {"field": "mp4", "as": "video", "frames": 4}})
    (batch,) = make_loader(dataset, num_workers=1, multiprocessing_context="fork", timeout=30)
    assert torch.equal(batch["clip"][0], FRAMES[:4])
