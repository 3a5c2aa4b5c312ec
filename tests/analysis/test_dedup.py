"""`wdsproc dedup`. Expected results come from plain loops over all pairs."""

import io
import json
import os
import sys

import numpy as np
import pytest

import wdsproc
from commands import command, info_in, members_in, refusal
from helpers import cli, counting, encoded, npy, picture, snapshot, visible, write_numbered, write_tar
from wdsproc.format.dataset.output_folder import OutputFolder


def write_texts(folder, shards):
    """Each letter is a sample's text. Its key is the shard's number, a dash and its position."""
    for number, letters in enumerate(shards):
        write_tar(folder / f"s{number}.tar", {f"{number}-{at}.txt": it.encode() for at, it in enumerate(letters)})
    return folder


def write_vectors(folder, vectors, per_shard=700):
    for start in range(0, len(vectors), per_shard):
        rows = range(start, min(start + per_shard, len(vectors)))
        write_tar(folder / f"s{start:06d}.tar", {f"{row}.e.npy": npy(vectors[row]) for row in rows})
    return folder


def at_angles(*degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1).astype(np.float32)


def kept(folder):
    return [name.removesuffix(".dedup.kept") for name in members_in(folder)]


def removed(folder):
    return json.loads(command("inspect", folder, "--json", "--all-removed").stdout)["removed"]


def repeats(folder):
    return {it["key"]: it["repeats_key"] for it in removed(folder)}


def test_equal_bytes_keep_the_first_and_the_loader_joins_the_rest(tmp_path):
    raw, out = write_texts(tmp_path / "raw", ["aba", "ab", "cbd"]), tmp_path / "out"
    shown = command("dedup", raw, out, "--from", "txt").stdout
    assert "8 in = 4 kept + 4 removed" in shown and "by its bytes" in shown
    assert repeats(out) == {"0-2": "0-0", "1-0": "0-0", "1-1": "0-1", "2-1": "0-1"}
    assert sorted(visible(out)) == ["dataset_info.json", "s0.tar", "s2.tar"]
    dataset = wdsproc.ShardDataset(raw, fields={"text": "txt"}, join=[out])
    assert [(it["__key__"], it["text"]) for it in dataset] == [("0-0", "a"), ("0-1", "b"), ("2-0", "c"), ("2-2", "d")]
    assert dataset.n_left_out == 4
    assert "OK: 2 shards" in command("verify", out).stdout

    write_texts(raw, ["abx"])
    with pytest.raises(wdsproc.UsageError, match="made from other data"):
        len(wdsproc.ShardDataset(raw, join=[out]))


def test_inspect_lists_each_removed_sample_with_the_one_that_it_repeats(tmp_path):
    write_tar(tmp_path / "raw/a.tar", {"first\x1b[2J.txt": b"x"})
    write_tar(tmp_path / "raw/b.tar", {f"copy{number}.txt": b"x" for number in range(25)})
    command("dedup", tmp_path / "raw", out := tmp_path / "out", "--from", "txt")
    rows = [line.split() for line in command("inspect", out, "--all-removed").stdout.splitlines() if "copy" in line]
    assert rows == [["b", f"copy{number}", r"first\x1b[2J", "a", "same", "bytes"] for number in range(25)]
    assert "and 5 more; --all-removed lists them" in command("inspect", out).stdout
    assert r"first\x1b[2J" in command("inspect", out, "--key", "copy3").stdout

    (out / ".wdsproc/duplicates.jsonl").write_text("")
    assert "missing or damaged" in command("inspect", out).stderr


def test_a_rerun_changes_only_the_shards_whose_survivors_change(tmp_path):
    raw, out = write_vectors(tmp_path / "raw", at_angles(0, 90, 180, 190, 20, 110), 2), tmp_path / "out"

    def shards_at(threshold):
        command("dedup", raw, out, "--from", "e.npy", "--threshold", threshold)
        return {path.stem[-1]: state for path, state in snapshot(out).items() if path.suffix == ".tar"}

    strict, middle = shards_at(0.99), shards_at(0.95)
    assert kept(out) == ["0", "1", "2", "4", "5"]
    assert [strict[shard] == middle[shard] for shard in "024"] == [True, False, True]
    assert shards_at(0.9) == {"0": middle["0"], "2": middle["2"]}
    assert shards_at(0.99)["4"][1] == strict["4"][1] and removed(out) == []
    command("dedup", raw, tmp_path / "fresh", "--from", "e.npy", "--threshold", 0.99)
    assert visible(out) == visible(tmp_path / "fresh")


def test_an_interrupted_rerun_is_unfinished_until_the_next_one(tmp_path, monkeypatch):
    raw, out = write_texts(tmp_path / "raw", ["ab", "cd", "ef"]), tmp_path / "out"
    command("dedup", raw, out, "--from", "txt")
    (raw / "s2.tar").unlink()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(OutputFolder, "write_index", lambda *_: 1 / 0)
        command("dedup", raw, out, "--from", "txt")
    with pytest.raises(wdsproc.WdsprocError, match="unfinished"):
        wdsproc.ShardDataset(raw, join=[out])
    assert "UNFINISHED" in command("inspect", out).stdout
    assert "already holds other files" in refusal("reshard", raw, out)
    command("dedup", raw, out, "--from", "txt")
    assert kept(out) == ["0-0", "0-1", "1-0", "1-1"]


def test_untidy_shards(tmp_path):
    large = np.random.default_rng(0).bytes(3 << 20)
    members = {
        "a.f_0.bin": b"ab",
        "b.f_0.bin": b"a",
        "a.f_1.bin": b"c",
        "b.f_1.bin": b"bc",
        "lacks.txt": b"",
        "also lacks.txt": b"",
        "large.f_0.bin": large,
        "é/" + "x" * 120 + ".f_0.bin": b"",
    }
    write_tar(tmp_path / "raw/0.tar.gz", members, "w:gz")
    others = {"a.f_0.bin": large[:-1] + b"?", "b.f_0.bin": large, "c.f_1.bin": b"c", "c.f_0.bin": b"ab"}
    write_tar(tmp_path / "raw/1.tar", others)
    write_tar(tmp_path / "raw/2.tar", {})
    result = command("dedup", tmp_path / "raw", out := tmp_path / "out", "--from", "f_*.bin")
    assert [(it["shard"], it["key"], it["repeats_key"]) for it in removed(out)] == [
        ("1", "b", "large"),
        ("1", "c", "a"),
    ]
    assert "kept 2 samples without comparing" in result.stderr and "2 could not be compared" in result.stdout
    joined = wdsproc.ShardDataset(tmp_path / "raw", fields={"key": "__key__"}, join=[out])
    assert [it["key"] for it in joined] == ["a", "b", "lacks", "also lacks", "large", "é/" + "x" * 120, "a"]


def test_a_selector_may_pick_a_value(tmp_path):
    def npz(array):
        np.savez(file := io.BytesIO(), x=array, other=np.random.default_rng().random(1))
        return file.getvalue()

    long, changed = np.zeros(5000), np.zeros(5000)
    changed[2500] = 1
    urls = [b'{"url": "u", "n": 1}', b'{"url": 1}', b'{"n": 2, "url": "u"}', b'{"url": "1"}', b'{"url": null}', b"{"]
    members = {f"{number}.json": text for number, text in enumerate(urls)}
    members |= {f"{number}.npz": npz(array) for number, array in enumerate([long, changed, changed])}
    write_tar(tmp_path / "raw/s.tar", members)
    for selector, expected in (("json:url", {"2": "0"}), ("npz:x", {"2": "1"})):
        command("dedup", tmp_path / "raw", tmp_path / "out", "--from", selector)
        assert repeats(tmp_path / "out") == expected


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_cosines_agree_with_a_loop_over_all_pairs(tmp_path, dtype):
    random = np.random.default_rng(0)
    vectors = (random.standard_normal((1300, 6)) * random.uniform(0.1, 50, (1300, 1))).astype(dtype)
    unit = vectors.astype(np.float64) / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    close = {row: np.flatnonzero(unit[:row] @ unit[row] >= 0.95) for row in range(len(unit))}
    expected = {str(row): str(earlier[0]) for row, earlier in close.items() if len(earlier)}
    raw, out = write_vectors(tmp_path / "raw", vectors), tmp_path / "out"
    assert "exactly" in command("dedup", raw, out, "--from", "e.npy", "--threshold", 0.95).stdout
    assert repeats(out) == expected and 300 < len(expected) < 1000
    assert kept(out) == [str(row) for row in range(len(unit)) if str(row) not in expected]
    for it in removed(out):
        assert it["cosine"] == pytest.approx(unit[int(it["key"])] @ unit[int(it["repeats_key"])], abs=1e-6)


def test_a_threshold_of_one_removes_only_what_points_the_same_way(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((50, 768)).astype(np.float32)
    raw = write_vectors(tmp_path / "raw", np.concatenate([vectors, 3 * vectors, vectors + 0.01]))
    command("dedup", raw, tmp_path / "out", "--from", "e.npy", "--threshold", 1)
    assert repeats(tmp_path / "out") == {str(row + 50): str(row) for row in range(50)}


def test_embeddings_without_a_direction_are_kept_and_counted(tmp_path):
    vectors = np.array([[0, 0], [0, 0], [np.nan, 1], [1, 2], [np.inf, 1], [2, 4]], np.float32)
    raw = write_vectors(tmp_path / "raw", vectors)
    write_tar(raw / "t.tar", {"6.e.npy": b"junk", "7.e.npy": npy([[3, 6]])})
    result = command("dedup", raw, tmp_path / "out", "--from", "e.npy", "--threshold", 0.9)
    assert repeats(tmp_path / "out") == {"5": "3", "7": "3"}
    assert "kept 5 samples without comparing" in result.stderr and "all zeros" in result.stderr


def test_against_removes_what_another_dataset_has(tmp_path):
    train, test = write_texts(tmp_path / "train", ["abca", "dc"]), write_texts(tmp_path / "test", ["ccx"])
    more, out = write_texts(tmp_path / "more", ["d"]), tmp_path / "out"
    shown = command("dedup", train, out, "--from", "txt", "--against", test, "--against", more).stdout
    assert "6 in = 2 kept + 4 removed" in shown and "3 repeat a sample of --against" in shown
    assert [(it["key"], it["repeats_shard"], it["repeats_key"]) for it in removed(out)] == [
        ("0-2", str(test / "s0.tar"), "0-0"),
        ("0-3", "s0", "0-0"),
        ("1-0", str(more / "s0.tar"), "0-0"),
        ("1-1", str(test / "s0.tar"), "0-0"),
    ]
    assert [it["txt"] for it in wdsproc.ShardDataset(train, join=[out])] == ["a", "b"]


@pytest.mark.parametrize("method", ["exact", "clusters"])
def test_against_by_cosine(tmp_path, method):
    train = write_vectors(tmp_path / "train", at_angles(0, 100, 5, 200, 95))
    test = write_vectors(tmp_path / "test", at_angles(300, 301, 90))
    options = "--from", "e.npy", "--threshold", 0.98, "--against", test, "--method", method
    command("dedup", train, out := tmp_path / "out", *options)
    assert kept(out) == ["0", "3"] and repeats(out) == {"1": "2", "2": "0", "4": "2"}


def test_when_nothing_survives(tmp_path):
    train, test = write_texts(tmp_path / "train", ["aa"]), write_texts(tmp_path / "test", ["a"])
    command("dedup", train, out := tmp_path / "out", "--from", "txt", "--against", test)
    assert info_in(out)["n_samples"] == 0 and repeats(out) == {"0-0": "0-0", "0-1": "0-0"}


def planted(n_rows, width):
    """The last tenth of the rows are near the first tenth. No other cosine comes near 0.95."""
    random = np.random.default_rng(0)
    vectors, n_pairs = random.standard_normal((n_rows, width), np.float32), n_rows // 10
    vectors[-n_pairs:] = vectors[:n_pairs] + 0.15 * vectors[-n_pairs:]
    return vectors, {str(n_rows - n_pairs + row): str(row) for row in range(n_pairs)}


def test_a_large_dataset_is_compared_in_clusters_and_says_so(tmp_path, monkeypatch):
    vectors, pairs = planted(1500, 64)
    arguments = "dedup", write_vectors(tmp_path / "raw", vectors), tmp_path / "out", "--from", "e.npy"
    monkeypatch.setattr("wdsproc.analysis.dedup.command.MOST_EXACT_PAIRS", 1000)
    assert "within k-means clusters" in command(*arguments, "--threshold", 0.95).stdout
    found = repeats(tmp_path / "out")
    assert found.items() <= pairs.items() and len(found) >= 0.98 * len(pairs)

    monkeypatch.setitem(sys.modules, "faiss", None)
    assert "extra 'dedup'" in refusal(*arguments, "--threshold", 0.95)
    assert "exactly" in command(*arguments, "--threshold", 0.95, "--method", "exact").stdout
    assert repeats(tmp_path / "out") == pairs


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "clusters"])
def test_the_number_of_cores_changes_nothing(tmp_path, method):
    """At this threshold the clusters miss many pairs, so any change to them would show."""
    raw, cores = write_vectors(tmp_path / "raw", planted(12_000, 96)[0], 5000), sorted(os.sched_getaffinity(0))
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    results = []
    try:
        for allowed in (cores[:1], cores):
            os.sched_setaffinity(0, allowed)
            out = tmp_path / f"out-{len(results)}"
            cli("dedup", raw, out, "--from", "e.npy", "--threshold", 0.38, "--method", method, env=environment)
            results.append((visible(out), removed(out)))
    finally:
        os.sched_setaffinity(0, cores)
    assert results[0] == results[1] and len(results[0][1]) > 2000


def test_the_output_of_a_run(job, worker_in_process):
    write_numbered(job.raw, [3, 2])
    job.write({"a": counting("Scale", tag="a")}).run()
    command("dedup", job.out, unique := job.folder / "unique", "--from", "a.npy", "--threshold", 0.99)
    assert [it["__key__"] for it in wdsproc.ShardDataset(job.out, join=[unique])] == ["0000", "0001"]

    other = write_vectors(job.folder / "other", np.ones((1, 3)))
    options = "--from", "a.npy;e.npy", "--threshold", 0.99, "--against", other
    assert "do not record the same model" in refusal("dedup", job.out, unique, *options)
    before = snapshot(job.out), snapshot(unique)
    assert "already holds other files" in refusal("dedup", job.raw, job.out, "--from", "txt")
    with pytest.raises(wdsproc.UsageError, match="already holds other files"):
        job.run(output=unique)
    assert (visible(job.out), visible(unique)) == tuple(
        {path.name: data for path, (_, data) in files.items() if ".wdsproc" not in path.parts} for files in before
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--from text", "Did you mean 'txt'"),
        ("--from txt --threshold 0.9", "not an array of numbers"),
        ("--from jpg --threshold 0.9", "not an array of numbers"),
        ("--from e.npy --threshold 95", "a cosine above 0 and at most 1"),
        ("--from e.npy --threshold nan", "a cosine above 0 and at most 1"),
        ("--from e.npy --threshold 0.9", "is 3 wide, and the embeddings before it are 2 wide"),
        ("--from grid.npy --threshold 0.9", "has the shape (2, 2)"),
        ("--from score.npy --threshold 0.9", "has the shape ()"),
        ("--from txt --method exact", "needs --threshold"),
        ("--from txt --against raw", "would repeat itself"),
        ("other --from txt", "more than one is called s"),
    ],
)
def test_refusals_write_nothing(tmp_path, monkeypatch, options, message):
    members = {"txt": b"", "jpg": encoded(picture(0)), "grid.npy": npy(np.eye(2)), "score.npy": npy(0.5)}
    members = {f"a.{field}": data for field, data in members.items()}
    for folder in ("raw", "other"):
        write_tar(tmp_path / folder / "s.tar", members | {"a.e.npy": npy([1, 2]), "b.e.npy": npy([1, 2, 3])})
    monkeypatch.chdir(tmp_path)
    assert message in refusal("dedup", "raw", *options.split(), "out")
    assert not (tmp_path / "out").exists()


def test_a_cut_shard_stops_it(tmp_path):
    raw = write_texts(tmp_path / "raw", ["ab", "cd"])
    os.truncate(raw / "s1.tar", 1536)
    assert "s1.tar: the tar is cut" in cli("dedup", raw, tmp_path / "out", "--from", "txt", status=1).stderr
    assert not (tmp_path / "out").exists()
