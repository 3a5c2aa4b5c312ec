"""`wdsproc pack table`: what becomes of a row. How text files are read is in test_text_tables.py."""

import datetime
import decimal
import errno
import io
import json
import subprocess
import sys
import threading
import wave

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import wdsproc
from commands import command, info_in, members_in, refusal, write_files
from helpers import ROOT, encoded, picture, pillow_rgb, visible

JPEG, PNG = encoded(picture(0)), encoded(picture(1), "PNG")


def wav():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(200)))
    return file.getvalue()


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns), path, **options)
    return path


def embedded(*files):
    """A column as Hugging Face stores pictures and audio."""
    cells = [file and dict(zip(("bytes", "path"), file, strict=True)) for file in files]
    return pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))


def test_embedded_files_keep_their_bytes(tmp_path):
    write_files(tmp_path, {"beside.png": PNG})
    columns = {
        "image": embedded((JPEG, None), (PNG, "misnamed.jpg"), None, (None, "beside.png")),
        "audio": embedded((wav(), None), (b"?" * 50, "speech.SPH"), (b"?" * 50, None), None),
        "text": ["a", "é", None, "007"],
    }
    table, out = write_parquet(tmp_path / "t.parquet", columns, row_group_size=3), tmp_path / "out"
    shown = command("pack", "table", table, out, "--max-samples", 3).stdout
    assert "4 samples in 2 shards" in shown and "image.png (in 2)" in shown
    assert members_in(out) == {
        "000000000.image.jpg": JPEG,
        "000000000.audio.wav": wav(),
        "000000000.json": {"text": "a"},
        "000000001.image.png": PNG,
        "000000001.audio.sph": b"?" * 50,
        "000000001.json": {"image": "misnamed.jpg", "audio": "speech.SPH", "text": "é"},
        "000000002.audio.bin": b"?" * 50,
        "000000002.json": {"text": None},
        "000000003.image.png": PNG,
        "000000003.json": {"image": "beside.png", "text": "007"},
    }
    assert "OK: 2 shards" in command("verify", out).stdout
    sample = wdsproc.ShardDataset(out, fields={"image": "image.jpg;image.png", "text": "json:text"})[1]
    assert sample["text"] == "é" and np.array_equal(sample["image"].permute(1, 2, 0), pillow_rgb(PNG))


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "gif", "tif", "bmp", "avif"])
def test_a_picture_is_named_after_its_format(tmp_path, extension):
    data = encoded(picture(0), {"jpg": "JPEG", "tif": "TIFF"}.get(extension, extension))
    command("pack", "table", write_parquet(tmp_path / "t.parquet", {"x": [data]}), tmp_path / "out")
    assert members_in(tmp_path / "out")[f"000000000.x.{extension}"] == data


def test_other_columns_become_valid_json(tmp_path):
    columns = {
        "hash": pa.array([2**64 - 1], pa.uint64()),
        "scores": [[0.1, float("nan"), float("inf")]],
        "box": [{"x": 1, "names": ["a"]}],
        "price": [decimal.Decimal("1.10")],
        "day": [datetime.date(2024, 3, 1)],
        "at": pa.array([1_700_000_000_000_000_001], pa.timestamp("ns")),
        "kind": pa.array(["cat"]).dictionary_encode(),
        "views": [[JPEG, PNG]],
        "left/right": [{"mask": PNG, "area": 2, "holes": []}],
        "half": np.array([0.5], np.float16),
    }
    command("pack", "table", write_parquet(tmp_path / "t.parquet", columns), tmp_path / "out")
    assert {name.partition(".")[2]: value for name, value in members_in(tmp_path / "out").items()} == {
        "views_0000.jpg": JPEG,
        "views_0001.png": PNG,
        "left_right_mask.png": PNG,
        "json": {
            "hash": 2**64 - 1,
            "scores": [0.1, None, None],
            "box": {"x": 1, "names": ["a"]},
            "price": "1.10",
            "day": "2024-03-01",
            "at": "2023-11-14 22:13:20.000000001",
            "kind": "cat",
            "left/right": {"mask": None, "area": 2, "holes": []},
            "half": 0.5,
        },
    }


def test_a_float32_keeps_its_digits_and_so_meets_its_threshold(tmp_path):
    single = pa.float32()
    columns = {
        "score": pa.array([0.7, 0.3, None], single),
        "vector": pa.array([[0.1, 1e-30], [float("nan"), 3e38], [None, 2]], pa.list_(single, 2)),
        "boxes": pa.array([[{"p": 0.9}], [], None], pa.list_(pa.struct({"p": single}))),
    }
    command("pack", "table", write_parquet(tmp_path / "t.parquet", columns), tmp_path / "out")
    assert list(members_in(tmp_path / "out").values()) == [
        {"score": 0.7, "vector": [0.1, 1e-30], "boxes": [{"p": 0.9}]},
        {"score": 0.3, "vector": [None, 3e38], "boxes": []},
        {"score": None, "vector": [None, 2], "boxes": None},
    ]
    assert len(wdsproc.ShardDataset(tmp_path / "out").where("json.score >= 0.7")) == 1


def test_every_format_gives_the_same_shards(tmp_path):
    rows = [{"id": "007", "path": "a.JPEG", "n": 1, "x": 0.5}, {"id": "a.b", "path": "sub/b", "n": None, "x": 2.0}]
    files = {
        "a.JPEG": JPEG,
        "sub/b": PNG,
        "t.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "t.csv": "id,path,n,x\n007,a.JPEG,1,0.5\na.b,sub/b,,2\n",
        "t.tsv": "id\tpath\tn\tx\n007\ta.JPEG\t1\t0.5\na.b\tsub/b\t\t2\n",
    }
    write_parquet(write_files(tmp_path, files) / "t.parquet", pa.Table.from_pylist(rows))
    for name in ("parquet", "csv", "tsv", "jsonl"):
        command("pack", "table", tmp_path / f"t.{name}", tmp_path / name, "--key", "id", "--files", "path")
        assert visible(tmp_path / name) == visible(tmp_path / "parquet")
    expected = {"007.path.jpg": JPEG, "007.json": rows[0], "a-b.path.png": PNG, "a-b.json": rows[1]}
    assert members_in(tmp_path / "csv") == expected


def test_missing_files_are_counted_and_listed(tmp_path):
    table = "image,mask\na.jpg,m/a.png\ngone.jpg,m/a.png\n a.jpg ,m\\a.png\na.jpg,\na.jpg,m\n"
    write_files(tmp_path, {"t.csv": table, "data/a.jpg": JPEG, "data/m/a.png": PNG})
    arguments = "pack", "table", tmp_path / "t.csv", tmp_path / "out", "--files", "image", "--files", "mask"
    assert "--root names another folder" in refusal(*arguments)
    shown = command(*arguments, "--root", tmp_path / "data").stdout
    assert "3 samples" in shown and "their file is missing: 2 (gone.jpg" in shown
    assert [name for name in members_in(tmp_path / "out") if not name.endswith("json")] == [
        *("000000000.image.jpg", "000000000.mask.png", "000000002.image.jpg", "000000002.mask.png"),
        "000000003.image.jpg",
    ]
    assert list(info_in(tmp_path / "out")["pack_report"].values()) == [
        [f"gone.jpg in {tmp_path}/t.csv, line 3", f"m in {tmp_path}/t.csv, line 6"],
        [f"'mask' in {tmp_path}/t.csv, line 5"],
    ]


@pytest.mark.parametrize("path", ["../private.txt", "{}/private.txt", "link.txt", "..\\private.txt", "../data2/a.txt"])
def test_paths_must_stay_under_the_root(tmp_path, path):
    write_files(tmp_path, {"private.txt": "private", "data2/a.txt": "private", "data/a.txt": "public"})
    (tmp_path / "data/link.txt").symlink_to(tmp_path / "private.txt")
    write_files(tmp_path, {"data/t.csv": f"path\n{tmp_path}/data/a.txt\n{path.format(tmp_path)}\n"})
    message = refusal("pack", "table", tmp_path / "data/t.csv", tmp_path / "out", "--files", "path")
    assert "line 3" in message and "must stay under it" in message
    assert members_in(tmp_path / "out") == {}


def test_an_embedded_column_cannot_leave_the_root_either(tmp_path):
    write_files(tmp_path, {"private.txt": "private"})
    table = write_parquet(tmp_path / "data/t.parquet", {"image": embedded((None, "../private.txt"))})
    assert "must stay under it" in refusal("pack", "table", table, tmp_path / "out")


def test_the_splits_of_a_folder_stay_apart(tmp_path):
    names = ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]
    tables = [write_parquet(tmp_path / f"hub/data/{name}.parquet", {"n": [at]}) for at, name in enumerate(names)]
    command("pack", "table", write_files(tmp_path / "hub", {"README.md": ""}), tmp_path / "out")
    assert members_in(tmp_path / "out/train") == {"000000000.json": {"n": 0}, "000000001.json": {"n": 1}}
    assert members_in(tmp_path / "out/test") == {"000000000.json": {"n": 2}}
    assert "packing test, train as one dataset" in command("pack", "table", *tables, tmp_path / "merged").stderr
    assert len(members_in(tmp_path / "merged")) == 3
    write_parquet(tmp_path / "hub/notes.parquet", {"n": [3]})
    assert "Name the files that belong together" in refusal("pack", "table", tmp_path / "hub", tmp_path / "other")


def test_tables_with_other_columns_give_a_warning(tmp_path):
    write_files(tmp_path / "in", {"captions.csv": "id,text\n1,a\n", "labels.csv": "id,label\n1,2\n"})
    assert "has the column 'label'" in command("pack", "table", tmp_path / "in", tmp_path / "out").stderr
    assert list(members_in(tmp_path / "out").values()) == [{"id": 1, "text": "a"}, {"id": 1, "label": 2}]


def test_a_disk_error_that_only_the_early_sync_sees_stops_the_packing(tmp_path, monkeypatch):
    def fsync(_):
        if threading.current_thread() is not own_thread:
            raise OSError(errno.EIO, "Input/output error")

    own_thread = threading.current_thread()
    table = write_parquet(tmp_path / "t.parquet", {"x": [bytes(17 << 20)]})
    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(OSError, match="Input/output error"):
        command("pack", "table", table, tmp_path / "out")
    assert not info_in(tmp_path / "out")["complete"] and not list((tmp_path / "out").rglob("*.t[am][rp]"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("t.csv --key name", "line 2 and t.csv, line 4 would both have the key 'a-b'"),
        ("t.csv --key blank", "line 3 has no text or number in 'blank'"),
        ("t.csv --key up", "line 2: '../a' cannot be a key"),
        ("t.csv --key hidden", "line 2: '__a__/b' cannot be a key"),
        ("t.csv --files nmae", "Did you mean 'name'?"),
        ("t.csv --root nowhere", "is not a folder"),
        ("t.csv t.jsonl", "of different formats"),
        ("t.csv t.csv", "named twice"),
        ("gone.csv", "there is no file or folder gone.csv"),
        ("book.xlsx", "found no table"),
        ("header.csv", "there are no rows"),
        ("pointer.parquet", "git lfs pull"),
        ("https://example.invalid/t.parquet", "local"),
    ],
)
def test_refusals_write_nothing(tmp_path, monkeypatch, arguments, message):
    table = "name,blank,up,hidden\na.b,1,../a,__a__/b\nc,,b,b\na-b,3,c,c\n"
    write_files(tmp_path, {"t.csv": table, "t.jsonl": "{}", "book.xlsx": "", "header.csv": "a,b\n"})
    monkeypatch.chdir(write_files(tmp_path, {"pointer.parquet": "version 1\nsize 12345\n"}))
    assert message in refusal("pack", "table", *arguments.split(), "out")
    assert not (tmp_path / "out").exists()


def test_damage_in_a_later_row_group_leaves_the_output_unfinished(tmp_path):
    columns = {"x": [np.random.default_rng(seed).bytes(1000) for seed in range(4)]}
    table = write_parquet(tmp_path / "t.parquet", columns, row_group_size=1, write_page_checksum=True)
    whole = table.read_bytes()
    table.write_bytes(whole.replace(columns["x"][3][500:508], bytes(8)))
    arguments = "pack", "table", table, tmp_path / "out", "--max-samples", 1
    assert "cannot read" in refusal(*arguments) and not info_in(tmp_path / "out")["complete"]
    table.write_bytes(whole)
    command(*arguments)
    assert [data for name, data in members_in(tmp_path / "out").items() if name.endswith("bin")] == columns["x"]
    assert "already holds other files" in refusal(*arguments)


@pytest.mark.slow
def test_a_dataset_as_the_datasets_library_writes_it(tmp_path):
    import datasets

    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    columns = {"image": [{"bytes": JPEG, "path": None}, {"bytes": PNG, "path": None}], "label": [1, 0]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(tmp_path / "t.parquet")
    command("pack", "table", tmp_path / "t.parquet", tmp_path / "out")
    assert list(members_in(tmp_path / "out").values()) == [JPEG, {"label": 1}, PNG, {"label": 0}]
    assert info_in(tmp_path / "out")["class_names"] == {"label": ["cat", "dog"]}


@pytest.mark.slow
def test_memory_does_not_follow_the_size_of_a_row_group(tmp_path):
    code = "import sys; from bench.curation import cost; print(cost('pack', 'table', *sys.argv[1:]).megabytes)"
    peaks = []
    for n_rows in (4_000, 24_000):
        random = np.random.default_rng(0)
        table = write_parquet(tmp_path / "t.parquet", {"x": [random.bytes(10_000) for _ in range(n_rows)]})
        arguments = [sys.executable, "-c", code, table, tmp_path / f"out-{n_rows}"]
        peaks.append(float(subprocess.check_output(arguments, cwd=ROOT / "tools")))
    assert peaks[1] - peaks[0] < 60  # The file has grown by 200 MB.


def test_a_forgotten_root_is_named_although_one_row_has_no_path(tmp_path):
    write_files(tmp_path, {"t.csv": "image,text\na.jpg,a\n,b\n", "photos/a.jpg": JPEG})
    assert "--root" in refusal("pack", "table", tmp_path / "t.csv", tmp_path / "out", "--files", "image")
