"""The columns of anyone's shards, their cache, and `wdsproc query`."""

import codecs
import csv
import io
import json
import shutil
import wave

import numpy as np
import pytest
from pyarrow import parquet
from untidy import keys_of, write_untidy

from helpers import cli, encoded, npy, picture, snapshot, write_numbered, write_tar
from loopback import serving_files
from media import panning, video_file, with_orientation
from wdsproc import Blend, ShardDataset, UsageError, make_loader
from wdsproc.analysis.query import query


def rows(shards, statement, join=()):
    return [tuple(row.values()) for row in query(shards, statement, join).to_pylist()]


def write_json(folder, *shards):
    """Each shard is a list of JSON texts."""
    for number, texts in enumerate(shards):
        write_tar(folder / f"s{number}.tar", {f"{number}-{n}.json": text.encode() for n, text in enumerate(texts)})
    return folder


def silence(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(int(16000 * seconds)))
    return file.getvalue()


def test_each_kind_of_field_gives_its_columns(tmp_path):
    members = {
        "a.meta.json": b'{"synset": {"id": "n01"}, "two words": [1, 2.5]}',
        "a.caption.txt": "café".encode(),
        "a.caption.npy": npy(np.zeros(4)),
        "a.cls": b"7",
        "a.score.npy": npy(np.float16(0.5)),
        "a.vae.npy": npy(np.zeros((4, 8, 6))),
        "a.jpg": with_orientation(picture(0, 24, 32), 6),
        "a.mask.png": encoded(picture(0, 5, 9), "PNG"),
        "a.mp4": video_file(panning(15)),
        "a.wav": silence(1.5),
        "b.cls": b"8",
    }
    expected = {"__key__": "a", "__shard__": "s", "meta.synset.id": "n01", 'meta."two words"': [1, 2.5]}
    expected |= {"caption": "café", '"caption.npy".length': 4, "cls": 7, "score": 0.5, "vae.shape": [4, 8, 6]}
    expected |= {"jpg.width": 24, "jpg.height": 32, "mask.width": 9, "mp4.seconds": 0.5, "wav.seconds": 1.5}
    shard = write_tar(tmp_path / "s.tar", members)
    first, second = rows(shard, f"SELECT {', '.join(expected)} FROM samples")
    assert dict(zip(expected, first, strict=True)) == expected
    assert [value for value in second if value is not None] == ["b", "s", 8]
    everything = query(shard, "SELECT * FROM samples").to_pylist()[0]
    assert (everything["caption.txt"], everything["jpg"], everything["cls"]) == ("café", {"width": 24, "height": 32}, 7)


def test_json_as_people_have_it(tmp_path):
    shards = (
        ['{"x": 1, "id": 18446744073709551615}', '\ufeff{"x": 2, "id": 3}'],
        ['{"x": null}', "{}", "[]", '{"x": NaN}'],
        ['{"x": 2.5, "text": "cut \\ud83d"}', '{"x": Infinity, "id": -1}'],
    )
    folder = write_json(tmp_path, *shards)
    assert [x for (x,) in rows(folder, "SELECT json.x FROM samples")] == [1, 2, *[None] * 4, 2.5, np.inf]
    assert rows(folder, "SELECT __key__ FROM samples WHERE json.id = 18446744073709551615") == [("0-0",)]
    assert rows(folder, "SELECT __key__ FROM samples WHERE json.text LIKE 'cut%'") == [("2-0",)]


@pytest.mark.parametrize("shards", [[['{"x": 7}', '{"x": "6"}', '{"x": "n/a"}']], [['{"x": 7}'], ['{"x": "6"}']]])
def test_a_column_of_numbers_and_text_names_a_sample_of_each(tmp_path, shards):
    dataset = ShardDataset(write_json(tmp_path, *shards))
    text_key = "0-1" if len(shards) == 1 else "1-0"
    with pytest.raises(UsageError, match=f"a number in the sample 0-0 of s0 and text in the sample {text_key} "):
        dataset.where("json.x > 5")
    assert keys_of(dataset.where("TRY_CAST(json.x AS DOUBLE) > 5")) == ["0-0", text_key]


def test_an_unreadable_value_is_null_and_reported_each_time(tmp_path, capsys):
    dataset = ShardDataset(write_json(tmp_path, ['{"x": 1}', '{"x": ']))
    for _ in range(2):
        assert len(dataset.where("json.x IS NULL")) == 1
        assert "json.x is NULL for 1 sample in which it cannot be read" in capsys.readouterr().err


def test_columns_are_cached_by_content_and_nothing_is_written_beside_the_data(tmp_path, private_cache):
    folder, statement = write_json(tmp_path / "data", ['{"x": 1}'], ['{"x": 2}']), "SELECT sum(json.x) FROM samples"
    before = snapshot(folder)
    assert rows(folder, statement) == [(3,)] and snapshot(folder) == before
    cached = {path: it for path, it in snapshot(private_cache).items() if path.suffix == ".parquet"}
    assert rows(shutil.copytree(folder, tmp_path / "copy"), statement) == [(3,)]
    assert len(cached) == 2 and {it: snapshot(private_cache)[it] for it in private_cache.rglob("*.parquet")} == cached
    for path in cached:
        path.write_bytes(path.read_bytes()[:50])
    assert rows(folder, statement) == [(3,)]
    assert rows(write_json(folder, ['{"x": 5}']), statement) == [(7,)]


@pytest.mark.slow
def test_many_samples_are_read_by_processes(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsproc.loader.access.columns._SAMPLES_WORTH_PROCESSES", 1)
    dataset, facts = write_untidy(tmp_path, np.random.default_rng(0), [9, 0, 20, 5])
    assert keys_of(dataset.where("codes.length > 9")) == [key for key, it in facts.items() if it["length"] > 9]


def test_remote_shards_are_not_downloaded_for_their_columns(job, monkeypatch, worker_in_process):
    members = {}
    for n in range(12):
        members |= {f"{n:02}.json": b'{"n": %d}' % n, f"{n:02}.z.npy": npy(np.zeros((n % 2 + 1, 100_000), np.float32))}
    write_tar(job.raw / "s.tar", members)
    job.own("def step(batch): return [len(z) for z in batch]", "z.npy").run()
    with serving_files(job.out, monkeypatch) as site:
        part = ShardDataset(f"{site.url}/s.tar", {"z": "z.npy"}).where("json.n >= 8")
        loader = make_loader(part, 4, 0, same_shape="z")
        assert sum(size for method, _, size in site.requests if method == "GET") < 1_000_000
        assert sorted(sorted(batch["__key__"]) for batch in loader) == [["08", "10"], ["09", "11"]]


def test_columns_come_from_add_ons_too(job, worker_in_process):
    write_numbered(job.raw, [4, 3])
    job.own("def step(batch): return [None if x[0] == 5 else 2 * x[0] for x in batch]", keep=[]).run()
    part = ShardDataset(job.raw, join=job.out).where("new > 4 AND txt != 'sample 4'")
    assert keys_of(part) == ["0003", "0006"]
    assert rows(job.raw, "SELECT count(txt), sum(new) FROM samples", [job.out]) == [(6, 32)]


@pytest.mark.parametrize("statement", ["SELECT * FROM '{}'", "SELECT * FROM read_text('{}')", "COPY samples TO '{}'"])
def test_sql_reaches_no_file(tmp_path, statement):
    (other := tmp_path / "other.csv").write_text("a\n1\n")
    with pytest.raises(UsageError, match=r"disabled|one SELECT"):
        query(write_numbered(tmp_path / "data", [1]), statement.format(other))
    assert other.read_text() == "a\n1\n"


@pytest.mark.slow
def test_query_prints_and_writes_captions_as_text(tmp_path):
    captions = ["=1+1", " @SUM(A1)", 'a "b", c\nd', "猫 \x1b[31m"]
    members = {}
    for n, caption in enumerate(captions):
        members |= {f"{n}.txt": caption.encode(), f"{n}.json": json.dumps({"n": -n, "tags": ["a"]}).encode()}
    shard, statement = write_tar(tmp_path / "s.tar", members), "SELECT txt, json.n, json.tags, 0/0 n FROM samples"
    printed = cli("query", shard, statement).stdout
    assert len(printed.splitlines()) == 5 and "猫 \\x1b[31m" in printed
    listed = json.loads(cli("query", shard, statement, "--json").stdout)
    assert listed == [{"txt": it, "n": -n, "tags": ["a"], "n_": None} for n, it in enumerate(captions)]
    cli("query", shard, statement, "--output", tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet")["txt"].to_pylist() == captions
    cli("query", shard, statement, "--output", path := tmp_path / "out.csv")
    assert path.read_bytes().startswith(codecs.BOM_UTF8)
    with path.open(encoding="utf-8-sig", newline="") as file:
        written = [(row["txt"], row["n"], row["tags"]) for row in csv.DictReader(file)]
    assert written == [(("'" if n < 2 else "") + it, str(-n), '["a"]') for n, it in enumerate(captions)]
    assert "must end in .parquet or .csv" in cli("query", shard, statement, "--output", shard, status=2).stderr


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    dataset = ShardDataset(write_numbered(tmp_path / "data", [2]))
    monkeypatch.setenv("WDSPROC_CACHE", str(tmp_path))
    (tmp_path / "columns").touch()
    with pytest.raises(UsageError, match="Set WDSPROC_CACHE elsewhere"):
        dataset.where("txt <> ''")


@pytest.mark.parametrize(("dtype", "shape"), [("float32", ()), ("float16", (1,)), ("float64", (1, 1))])
def test_a_score_that_equals_the_threshold_compares_as_in_numpy(tmp_path, dtype, shape):
    scores = (np.arange(10) / 10).astype(dtype)
    write_tar(tmp_path / "s0.tar", {f"{n}.score.npy": npy(score.reshape(shape)) for n, score in enumerate(scores)})
    dataset = ShardDataset(tmp_path)
    assert len(dataset.where("score >= 0.7")) == (scores >= 0.7).sum() == 3
    assert len(dataset.where("score > 0.3")) == (scores > 0.3).sum() == 6


def test_equal_values_are_equal_however_they_were_saved(tmp_path):
    write_json(tmp_path / "mixed", ['{"v": 5}'], ['{"v": 5}', '{"v": 0.5}'], ['{"v": 5}', '{"v": "n/a"}'])
    assert len(ShardDataset(tmp_path / "mixed").where("CAST(json.v AS TEXT) = '5'")) == 3
    write_tar(tmp_path / "texts/s0.tar", {"a.txt": b"cat", "b.txt": b"cat\n", "c.txt": codecs.BOM_UTF8 + b"cat\r\n"})
    assert len(ShardDataset(tmp_path / "texts").where("txt = 'cat'")) == 3


def test_names_that_were_meant_are_suggested(tmp_path):
    write_tar(tmp_path / "s0.tar", {"a.json": b'{"clip-score": 1, "id": 2}', "a.z.npy": npy(np.ones(3))})
    with pytest.raises(UsageError, match=r'Did you mean json\."clip-score"'):
        ShardDataset(tmp_path).where("json.clip-score > 0")
    with pytest.raises(UsageError, match=r"Did you mean z\.length"):
        ShardDataset(tmp_path).where("z.npy.length > 0")


def test_warnings_of_a_blend_with_other_names_and_of_too_many_shapes(tmp_path, capsys):
    write_tar(tmp_path / "s0.tar", {f"{n}.z.npy": npy(np.ones(n % 5 + 2)) for n in range(15)})
    dataset = ShardDataset(tmp_path, {"z": "z.npy"})
    Blend([dataset.where("z.length > 2"), ShardDataset(tmp_path, {"latent": "z.npy"})])
    assert "only some datasets of this blend give latent, z" in capsys.readouterr().err
    assert len(list(make_loader(dataset, 2, num_workers=0, same_shape="z", drop_last=True))) == 5
    assert capsys.readouterr().err.count("leaves out 5 of its 15 samples") == 1
    assert len(list(make_loader(dataset, 10, num_workers=0, similar_length="z", drop_last=True))) == 1
    assert "leaves out 5 of its 15 samples, because its last step" in capsys.readouterr().err
