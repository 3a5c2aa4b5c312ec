"""`wdsproc pack folder` with classes, metadata and dots in names."""

import pyarrow as pa
import pytest
from pyarrow import parquet

import wdsproc
from commands import command, info_in, members_in, refusal, write_files


def pack(tmp_path, files, *options):
    return command("pack", "folder", write_files(tmp_path / "in", files), tmp_path / "out", *options)


def test_classes_are_numbered_in_sorted_order(tmp_path):
    files = {"dog/1.jpg": "d", "train/1.jpg": "t", "Zebra/far/1.jpg": "z", "dog/1.txt": "woof", "LICENSE.txt": ""}
    summary = pack(tmp_path, files, "--labels").stdout
    assert "in no class folder: 1" in summary and "classes: 3 (Zebra, dog, train)" in summary
    assert info_in(tmp_path / "out")["classes"] == ["Zebra", "dog", "train"]
    assert members_in(tmp_path / "out") == {
        "dog/1.jpg": b"d",
        "dog/1.txt": b"woof",
        "dog/1.cls": b"1",
        "train/1.jpg": b"t",
        "train/1.cls": b"2",
        "Zebra/far/1.jpg": b"z",
        "Zebra/far/1.cls": b"0",
    }
    assert [it["y"] for it in wdsproc.ShardDataset(tmp_path / "out", fields={"y": "cls"})] == [1, 2, 0]


def test_splits_share_their_class_numbers(tmp_path):
    pack(tmp_path, dict.fromkeys(["train/cat/1.jpg", "train/dog/1.jpg", "val/dog/1.jpg", "test/1.jpg"], ""), "--labels")
    assert members_in(tmp_path / "out/val") == {"val/dog/1.jpg": b"", "val/dog/1.cls": b"1"}
    assert info_in(tmp_path / "out/val")["classes"] == info_in(tmp_path / "out/train")["classes"] == ["cat", "dog"]
    assert list(info_in(tmp_path / "out/train")["pack_report"].values()) == [[str(tmp_path / "in/test/1.jpg")]]


def test_dotted_names_are_split_at_the_last_dot_on_request(tmp_path):
    names = ["cat.0.jpg", "cat.1.jpg", "v1.2/Shot at 09.12.01.png", "v1.2/Shot at 09.12.01.txt", "cat.1.npy.gz"]
    result = pack(tmp_path, {name: name for name in names})
    assert "--last-dot" in result.stderr and "2 samples" in result.stdout
    result = command("pack", "folder", tmp_path / "in", tmp_path / "split", "--last-dot")
    assert "3 samples" in result.stdout and not result.stderr
    renamed = ["cat-0.jpg", "cat-1.jpg", "v1.2/Shot at 09-12-01.png", "v1.2/Shot at 09-12-01.txt", "cat-1.npy.gz"]
    assert members_in(tmp_path / "split") == {new: old.encode() for old, new in zip(names, renamed, strict=True)}


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "\ufefffile_name;id\r\n./sub/b.png;010\r\n;\r\na.jpg;007\r\ngone.jpg;1\r\n"),
        (
            "metadata.jsonl",
            '{"file_name": "./sub/b.png", "id": "010"}\n{"file_name": "a.jpg", "id": "007"}\n{"file_name": "gone.jpg"}',
        ),
    ],
)
def test_metadata_goes_to_its_samples(tmp_path, name, table):
    files = {"train/a.jpg": b"a", "train/sub/b.png": b"b", "train/c.jpg": b"c"}
    shown = pack(tmp_path, files | {f"train/{name}": table}).stdout
    assert members_in(tmp_path / "out") == files | {
        "train/a.json": {"file_name": "a.jpg", "id": "007"},
        "train/sub/b.json": {"file_name": "./sub/b.png", "id": "010"},
    }
    assert "whose file is missing: 1 (gone.jpg" in shown and "without a row of metadata: 1 (train/c)" in shown


def test_metadata_leaves_a_samples_own_json_alone(tmp_path):
    (tmp_path / "in").mkdir()
    parquet.write_table(pa.table({"file_name": ["a.1.jpg"], "n": [2]}), tmp_path / "in/metadata.parquet")
    pack(tmp_path, {"a.1.jpg": "", "a.1.json": "[1]"}, "--last-dot")
    expected = {"a-1.jpg": b"", "a-1.json": [1], "a-1.metadata.json": {"file_name": "a.1.jpg", "n": 2}}
    assert members_in(tmp_path / "out") == expected


def test_metadata_that_holds_files_is_a_case_for_pack_table(tmp_path):
    write_files(tmp_path / "in", {"a.jpg": ""})
    parquet.write_table(pa.table({"file_name": ["a.jpg"], "mask": [b"\x89PNG"]}), tmp_path / "in/metadata.parquet")
    assert "wdsproc pack table" in refusal("pack", "folder", tmp_path / "in", tmp_path / "out")


def test_a_table_by_itself_is_packed_with_a_warning(tmp_path):
    files = {"a.jpg": b"", "a.csv": b"x\n1\n", "metadata.csv": b"image,text\na.jpg,hi\n"}
    warning = pack(tmp_path, files).stderr
    assert "metadata.csv is packed as one sample" in warning and "pack table" in warning and "file_name" in warning
    assert members_in(tmp_path / "out") == files


def test_a_file_that_is_only_called_metadata_is_packed_as_it_is(tmp_path):
    files = {"a.jpg": b"", "metadata.csv": b'LJ001|He said "no\xe9\nLJ002|one|two\n', "b/metadata.jsonl": b"[1,\n2]"}
    assert "pack table" in pack(tmp_path, files).stderr
    assert members_in(tmp_path / "out") == files


@pytest.mark.parametrize(
    ("files", "option", "message"),
    [
        ({"README.md": "", "data/train-00000-of-00001.parquet": ""}, [], "Use `wdsproc pack table`"),
        ({"a.jpg": "", "metadata.csv": "file_name,text\na.jpg,one\na.jpg,two\n"}, [], "already has a row"),
        ({"a.jpg": "", "metadata.csv": "file_name,text\na.jpg,one, two\n"}, [], "line 2 has 3 cells"),
        ({"a.1.jpg": "", "a-1.txt": ""}, ["--last-dot"], "would both have the key 'a-1'"),
        ({"a.jpg": ""}, ["--labels"], "needs the files in a folder for each class"),
        ({"cat/a.jpg": "", "cat/a.cls": "3"}, ["--labels"], "has a .cls file already"),
        ({"train/cat/a.jpg": "", "extra/cat/a.jpg": ""}, ["--labels"], "splits or classes"),
    ],
)
def test_refusals_write_nothing(tmp_path, files, option, message):
    assert message in refusal("pack", "folder", write_files(tmp_path / "in", files), tmp_path / "out", *option)
    assert not (tmp_path / "out").exists()
