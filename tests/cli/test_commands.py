"""The commands, as a user types them."""

import json
import os
import pty
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xxhash
import yaml

from helpers import (
    COMMAND,
    ROOT,
    cli,
    counting,
    encoded,
    npy,
    numbered,
    picture,
    read_tar,
    snapshot,
    write_numbered,
    write_tar,
)


def test_run_reports_on_stdout_and_progress_on_stderr(job):
    write_numbered(job.raw, [3, 3])
    result = job.write({"s": counting("sieve", tag="s", filtered=[0, 1], rejected=[5])}).cli("--timings")
    assert "6 in = 3 out + 2 filtered + 1 rejected" in result.stdout and "encode s" in result.stdout
    assert "100%, 2 of 2 shards, 6 samples" in result.stderr and "\x1b" not in result.stderr


def test_a_terminal_gets_a_bar(job):
    write_numbered(job.raw, [8, 8])
    job.write({"a": counting("Scale", tag="a", batch_size=2, pause=0.1)})
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*COMMAND, "run", job.recipe], stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        while b"2 of 2 shards" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert "━".encode() in shown and b"/s" in shown and b" left" in shown


def test_try_projects_and_writes_nothing(job):
    write_numbered(job.raw, [3, 10, 7])
    job.write({"a": counting("Scale", tag="a", dtype="float16")})
    shown = job.cli("--try", "5").stdout
    assert job.calls() == {"load a": 1, "a": 5} and not job.out.exists()
    assert "a.npy  float16  (3,)" in shown and "Projected for about" in shown
    trial = job.run(try_samples=99)
    job.run()
    assert trial.projected_samples == 20
    assert trial.projected_bytes == pytest.approx(sum(map(len, job.shard_bytes().values())), rel=0.1)


def test_init_prints_a_recipe_for_the_fields(tmp_path):
    members = {
        **{f"a.frame_{n}.jpg": encoded(picture(n)) for n in range(2)},
        "a.txt": b"hi",
        "a.captions.json": b'[{"caption": "x"}]',
        "a.dino.npy": npy([1]),
    }
    write_tar(tmp_path / "my #1: data/train/s.tar", members)
    recipe = yaml.safe_load(cli("init", "my #1: data", cwd=tmp_path).stdout)
    assert (recipe["input"], recipe["splits"]) == (str(tmp_path / "my #1: data"), ["train"])
    assert {name: (step["use"], step["from"]) for name, step in recipe["steps"].items()} == {
        "dino-2": ("frames", "frame_*.jpg"),
        "t5": ("text", "txt"),
        "t5-2": ("text", "captions.json:[].caption"),
    }
    write_numbered(tmp_path / "plain", [1])
    (tmp_path / "r.yaml").write_text(cli("init", write_tar(tmp_path / "b/s.tar", {"a.npy": npy(1)})).stdout)
    assert "1 in = 1 out" in cli("run", tmp_path / "r.yaml").stdout


def test_inspect_anyones_shards(tmp_path):
    members = {f"{n}.f_{t}.png": encoded(picture(t), "PNG") for n in (1, 2) for t in range(n)}
    write_tar(tmp_path / "s.tgz", members | {"2.x.npy": npy(np.ones(4, np.int8))}, "w:gz")
    found = json.loads(cli("inspect", tmp_path, "--json").stdout)
    assert (found["n_shards"], found["n_samples"], found["complete"]) == (1, 2, None)
    assert sum(spec.pop("share") for spec in found["fields"].values()) == pytest.approx(1)
    assert found["fields"] == {
        "f_*.png": {"dtype": "uint8", "shape": [None, 24, 32, 3]},
        "x.npy": {"dtype": "int8", "shape": [4], "optional": True},
    }


def test_keys_stay_text_in_the_terminal(job):
    key = "[red]<script>\x1b[2J/../a"
    write_tar(job.raw / "s.tar", {f"{key}.x.npy": b"junk"} | numbered([1]))
    job.write({"a": counting("Scale", tag="a")}).run()
    shown = cli("inspect", job.out).stdout
    assert r"[red]<script>\x1b[2J/../a" in shown and "\x1b" not in shown
    assert json.loads(cli("inspect", job.out, "--json").stdout)["rejected"][0]["key"] == key


def test_verify_holds_values_against_what_is_declared(job):
    write_numbered(job.raw, [1] * 7)
    job.write({"a": counting("Scale", tag="a")}).run()
    copy = shutil.copytree(job.out, job.folder / "copy", ignore=shutil.ignore_patterns(".wdsproc"))
    assert "OK: 7 shards" in cli("verify", copy).stdout
    info = job.info()
    faults = [
        {"a.a.npy": npy(np.float32([1, np.nan, 1]))},
        {"a.a.npy": npy(np.ones(3))},
        {"a.a.npy": npy(np.ones(4, "f4"))},
        {"a.txt": b""},
    ]
    for entry, members in zip(info["shardlist"], faults, strict=False):
        data = write_tar(copy / entry["url"], members).read_bytes()
        entry.update(filesize=len(data), xxh3_128=xxhash.xxh3_128_hexdigest(data))
    info["shardlist"][4]["nsamples"] = 2
    (copy / "dataset_info.json").write_text(json.dumps(info))
    (copy / "s5.tar").rename(copy / "stray.tar")
    shown = cli("verify", copy, status=1).stdout
    for words in (
        "s0.tar: key a: a.npy holds NaN",
        "s1.tar: key a: a.npy is float64 (3,), not float32 (3,)",
        "s2.tar: key a: a.npy is float32 (4,)",
        "s3.tar: key a: a.npy is missing",
        "s4.tar: its nsamples is 1, not 2",
        "s5.tar: the file is missing",
        "stray.tar: dataset_info.json does not list it",
        "says 7 samples, and lists 8",
    ):
        assert words in shown
    assert "s6.tar" not in shown
    for entry in info["shardlist"]:  # As `pack` writes it. A run could repair the copy as it was.
        entry["source_xxh3_128"] = None
    (copy / "dataset_info.json").write_text(json.dumps(info))
    assert "no records of a run" in cli("verify", copy, "--repair", status=2).stderr


def test_verify_checks_the_structure_of_other_peoples_shards(tmp_path):
    write_numbered(tmp_path, [2, 2])
    assert "Only the structure" in cli("verify", tmp_path).stdout
    (tmp_path / "s0.tar").write_bytes((tmp_path / "s0.tar").read_bytes()[:2048])
    write_tar(tmp_path / "s2.tar", [("a.txt", b""), ("a.txt", b"")])
    shown = cli("verify", tmp_path, status=1).stdout
    assert "s0.tar: the tar is cut" in shown and "s2.tar: key a: the field txt occurs twice" in shown


def test_pack_folder(tmp_path):
    files = {"10.jpg": b"j", "10.txt": b"t", "2.jpg": b"", "2.seg.png": b"p", "sub dir/é.txt": b"e" * 5000}
    for name, data in (files | {".DS_Store": b"", "README": b"", "dataset_info.json": b'{"about": 1}'}).items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    (tmp_path / "in/sub dir/loop").symlink_to(tmp_path / "in")
    out = tmp_path / "in/out"
    shown = cli("pack", "folder", tmp_path / "in", out, "--max-samples", "2").stdout
    assert "3 samples in 2 shards" in shown and "files without an extension: 1" in shown
    shards = [read_tar(path) for path in sorted(out.glob("*.tar"))]
    assert list(shards[0]) == ["2.jpg", "2.seg.png", "10.jpg", "10.txt"] and shards[0] | shards[1] == files
    assert json.loads((out / "dataset_info.json").read_text())["about"] == 1
    assert "OK: 2 shards" in cli("verify", out).stdout

    before = snapshot(out)
    assert "already holds other files" in cli("pack", "folder", tmp_path / "in", out, status=2).stderr
    assert "would both be" in cli("pack", "folder", *[tmp_path / "in"] * 2, tmp_path / "two", status=2).stderr
    assert snapshot(out) == before
    (tmp_path / "in/Track 2.0 (Clean).txt").touch()
    assert "a key ends at the first dot" in cli("pack", "folder", tmp_path / "in", tmp_path / "dots").stderr


def samples_in(folder):
    """For each shard, its samples in order: the key and the members."""
    shards = []
    for path in sorted(folder.glob("*.tar*")):
        grouped = {}
        for name, data in read_tar(path).items():
            grouped.setdefault(name.partition(".")[0], []).append((name, data))
        shards.append(list(grouped.items()))
    return shards


def test_reshard_keeps_the_order_and_the_limits(job):
    write_numbered(job.raw, [10, 3, 7])
    job.write({"a": counting("Scale", tag="a")}).run()
    expected = [sample for shard in samples_in(job.out) for sample in shard]
    for name, limit, counts in (("n", ["--max-samples", "8"], [8, 8, 4]), ("b", ["--max-size", "20kB"], [6, 6, 6, 2])):
        cli("reshard", job.out, job.folder / name, *limit)
        shards = samples_in(job.folder / name)
        assert list(map(len, shards)) == counts and [sample for shard in shards for sample in shard] == expected
    assert json.loads((job.folder / "b/dataset_info.json").read_text())["steps"] == job.info()["steps"]
    cli("verify", job.folder / "b")


def test_reshard_shuffles_fully_even_when_keys_repeat(tmp_path):
    for shard in range(4):
        members = {f"{n}.{field}": b"%d" % (100 * shard + n) for n in range(100) for field in ("cls", "B.txt")}
        write_tar(tmp_path / f"in/{shard}.tar.gz", members, "w:gz")
    runs = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        cli("reshard", tmp_path / "in", tmp_path / name, "--shuffle", seed, "--max-samples", 50)
        runs.append([sample for shard in samples_in(tmp_path / name) for sample in shard])
    assert runs[0] == runs[1] != runs[2]
    assert sorted(runs[0]) == sorted(sample for shard in samples_in(tmp_path / "in") for sample in shard)
    origins = [int(members[0][1]) for _, members in runs[0]]
    assert abs(np.corrcoef(origins, range(400))[0, 1]) < 0.2 and len({origin // 100 for origin in origins[:50]}) == 4
    assert len(samples_in(tmp_path / "a")) <= 11


def test_the_light_commands_never_import_torch(job):
    write_tar(job.raw / "s.tar", numbered([0]) | {"0000.jpg": encoded(picture(0)), "0000.ten": b""})
    job.write({"a": counting("Scale", tag="a")}).run()
    job.code("raise SystemExit('torch was imported')", "torch.py")
    for arguments in (
        ["--help"],
        ["run", job.recipe],
        ["inspect", job.out],
        ["verify", job.out],
        ["pack", "folder", job.raw, job.folder / "packed"],
    ):
        cli(*arguments, cwd=job.folder)
    assert subprocess.run([sys.executable, "-c", "import wdsproc.loader.dataset"], cwd=job.folder).returncode == 1


def test_make_hands_paths_over_as_text(tmp_path):
    odd = "a b'c\"$(echo x)$HOME;`id`"
    (tmp_path / "wdsproc").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "wdsproc").chmod(0o755)
    command = ["make", "-s", "shards", "READY=", f"BIN={tmp_path}", f"RECIPE={odd}", f"INPUT={odd}/*", f"OUTPUT={odd}"]
    shown = subprocess.check_output(command, cwd=ROOT, text=True, env={"PATH": os.environ["PATH"]})
    assert shown.splitlines() == ["run", odd, "--input", f"{odd}/*", "--output", odd]
