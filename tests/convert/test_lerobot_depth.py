"""`wdsproc pack lerobot` keeps every value of a depth camera."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from demo.lerobot import CAMERA, write_lerobot
from helpers import cli, encoded, read_tar
from wdsproc import ShardDataset

# Rows of 50 values are padded inside a decoded frame.
CODES = np.random.default_rng(0).integers(0, 4096, (3, 32, 50), np.uint16)
STORED = {"mm": CODES[0] + 500, "m": CODES[0].astype(np.float32) / 1000}


def write(folder, declared):
    episode = {"task": "reach", "action": np.zeros((3, 2), np.float32), CAMERA: np.zeros((3, 32, 50, 3), np.uint8)}
    write_lerobot(folder, [episode], 10)
    with av.open(str(folder / f"videos/{CAMERA}/chunk-000/file-000.mp4"), "w") as container:
        options = {"x265-params": "lossless=1:log-level=none"}
        stream = container.add_stream("libx265", 10, options, width=50, height=32, pix_fmt="gray12le")
        for codes in CODES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(codes, "gray12le")))
        container.mux(stream.encode())
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"][CAMERA]["info"] = declared
    table = parquet.read_table(path := folder / "data/chunk-000/file-000.parquet")
    for unit, pixels in STORED.items():
        table = table.append_column(unit, pa.array([{"bytes": encoded(Image.fromarray(pixels), "TIFF")}] * 3))
        info["features"][unit] = {"dtype": "image", "info": {"is_depth_map": True, "depth_unit": unit}}
    parquet.write_table(table, path)
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (
            {"is_depth_map": True, "video.depth_max": 4.0},
            {"values": "codes", "top_code": 4095, "depth_min": 0.01, "depth_max": 4.0, "shift": 3.5, "use_log": True},
        ),
        ({"video.is_depth_map": True}, {"values": "unknown"}),
        ({}, None),
    ],
)
def test_every_value_is_kept_with_its_parameters(tmp_path, declared, expected):
    assert "as: raw" in cli("pack", "lerobot", write(tmp_path / "robot", declared), tmp_path / "out").stderr
    members = read_tar(tmp_path / "out/shard-00000.tar")
    fields = {"codes": f"{CAMERA}.png", "mm": "mm.img", "m": "m.img"}
    dataset = ShardDataset(tmp_path / "out", {name: {"field": it, "as": "raw"} for name, it in fields.items()})
    for row, codes in enumerate(CODES):
        np.testing.assert_array_equal(Image.open(io.BytesIO(members[f"000000-{row:06d}.{CAMERA}.png"])), codes)
        for name, values in (STORED | {"codes": codes}).items():
            np.testing.assert_array_equal(dataset[row][name].numpy(), values)
    assert dataset.info["depth"].get(CAMERA) == expected
    assert dataset.info["depth"]["mm"] == {"values": "distances", "unit": "mm"}


def test_sources_whose_codes_mean_different_distances_are_refused(tmp_path):
    sources = [write(tmp_path / str(far), {"is_depth_map": True, "video.depth_max": far}) for far in (4, 10)]
    assert "Pack them apart" in cli("pack", "lerobot", *sources, tmp_path / "out", status=2).stderr
