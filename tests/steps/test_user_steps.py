"""A user's step: what it is given, what it may return, and what happens when it fails."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import webdataset
import xxhash

from helpers import Job, counting, encoded, load, npy, picture, pillow_rgb, write_numbered, write_tar
from wdsproc import RunFailed, UsageError, WdsprocError


def test_the_output_folder(job):
    write_numbered(job.raw, [3, 2])
    summary = job.write({"a": counting("Scale", tag="a", factor=3, dtype="float16")}).run()
    assert (summary.n_in, summary.n_out, summary.encoded) == (5, 5, {"a": 5})
    assert {"read", "decode", "encode a", "write"} <= summary.stage_seconds.keys()
    assert sorted(os.listdir(job.out)) == [".wdsproc", "dataset_info.json", "s0.tar", "s1.tar"]
    samples = webdataset.WebDataset([str(job.out / "s1.tar")], shardshuffle=False).decode()
    assert [(one["txt"], one["a.npy"].tolist()) for one in samples] == [("sample 3", [9] * 3), ("sample 4", [12] * 3)]
    assert subprocess.check_output(["tar", "-tf", job.out / "s1.tar"]).split()[:3] == [
        b"0003.x.npy",
        b"0003.txt",
        b"0003.a.npy",
    ]
    info = job.info()
    assert (info["format_version"], info["complete"], info["wids_version"]) == (1, True, 1)
    assert info["fields"] == {"a.npy": {"dtype": "float16", "shape": [3]}}
    assert (info["steps"]["a"]["constants"], info["steps"]["a"]["options"]["factor"]) == ({"factor": 3}, 3)
    assert info["shardlist"][1] == {
        "url": "s1.tar",
        "nsamples": 2,
        "filesize": (job.out / "s1.tar").stat().st_size,
        "xxh3_128": xxhash.xxh3_128_hexdigest((job.out / "s1.tar").read_bytes()),
        "source_xxh3_128": xxhash.xxh3_128_hexdigest((job.raw / "s1.tar").read_bytes()),
    }


def test_workers_and_batch_size_change_no_byte(tmp_path):
    raw = write_numbered(tmp_path / "raw", [70, 1, 9, 33, 5])
    outputs = []
    for workers, batch_size in ((1, 4), (2, 4), (3, 50)):
        steps = {
            "a": counting("Scale", tag="a", batch_size=batch_size),
            "ok": counting("sieve", tag="ok", filtered=[0, 70, 75], rejected=[40]),
            "b": counting("Scale", "a.npy", tag="b", batch_size=batch_size + 3),
        }
        job = Job(tmp_path / str(workers)).write(steps, input=str(raw))
        assert len(job.run(workers=workers).workers) == workers
        outputs.append((job.shard_bytes(), job.info()))
    assert outputs[0] == outputs[1] == outputs[2]
    assert {int(key): value[0] for key, value in job.arrays("b.npy").items()} == {
        number: number * 4 for number in range(118) if number not in (0, 40, 70, 75)
    }


def test_workers_share_out_the_cores_and_load_once(job):
    write_numbered(job.raw, [1] * 6)
    source = """
        import os, torch
        class step:
            def __init__(self, device):
                assert device == "cpu"
                open(f"pid.{os.getpid()}", "x").close()
            def __call__(self, batch):
                return [torch.get_num_threads()] * len(batch)
    """
    job.own(source).run(workers=2)
    assert len(job.pids()) == 2
    assert max(job.arrays().values()) <= max(1, (os.cpu_count() + 1) // 2)


def test_splits_load_a_step_once(job):
    write_numbered(job.raw / "train", [2, 2])
    write_numbered(job.raw / "val", [3])
    summary = job.write({"a": counting("Scale", tag="a")}, splits=["train", "val"]).run()
    assert job.calls() == {"load a": 1, "a": 7}
    assert [(output.path.name, output.n_out) for output in summary.outputs] == [("train", 4), ("val", 3)]
    assert json.loads((job.out / "val/dataset_info.json").read_text())["steps"]["a"]["constants"] == {"factor": 2}


def test_arguments_and_every_kind_of_result(job):
    frames = {
        f"{key}.f_{n}.jpg": encoded(picture(n, 8 * size)) for size, key in enumerate("ab", 1) for n in range(size)
    }
    write_tar(job.raw / "s.tar", frames | {"a.json": b'{"n": 1}', "b.json": b'{"n": 2}'})
    source = """
        import torch
        def step(keys, clips, numbers, greeting):
            big = torch.arange(2000.0).reshape(2, 1000).bfloat16()
            return {
                "": clips, "text": [f"{greeting} {key}" for key in keys], "number": numbers, "row": big[:, :2],
                "dict": [{"n": np.int64(n), "t": torch.ones(1)} for n in numbers], "list": [[0.5, n] for n in numbers],
                "words": [[key] for key in keys], "half": np.array(numbers) / 2,
            }
    """
    job.own(source, ["__key__", "f_*.jpg", "json:n"], {"greeting": "hé"}).run()
    members = job.members()
    np.testing.assert_array_equal(load(members["b.new.npy"]), [pillow_rgb(frames[f"b.f_{n}.jpg"]) for n in range(2)])
    assert members["b.new_text.txt"].decode() == "hé b"
    assert (json.loads(members["b.new_dict.json"]), json.loads(members["b.new_words.json"])) == (
        {"n": 2, "t": [1]},
        ["b"],
    )
    assert members["b.new_number.npy"] == npy(np.int64(2))
    assert members["b.new_half.npy"] == npy(np.float32(1))
    assert members["b.new_list.npy"] == npy(np.float32([0.5, 2]))
    assert members["b.new_row.npy"] == npy(np.float32([1000, 1000]))
    assert job.info()["fields"]["new.npy"] == {"dtype": "uint8", "shape": [None, None, 32, 3]}


def test_a_later_step_reads_a_field_as_it_is_stored(job):
    write_tar(job.raw / "s.tar", {"a.x.npy": npy(np.float64([0.1]))})
    first = counting("Scale", tag="a", factor=1, dtype="float16")
    job.write({"a": first, "b": counting("Scale", "a.npy", tag="b", factor=1, dtype="float64")}).run()
    assert job.arrays("b.npy")["a"][0] == float(np.float16(0.1))


def test_a_module_beside_the_recipe_with_its_own_imports(job):
    write_numbered(job.raw, [1])
    (job.folder / "pkg").mkdir()
    job.code("ONE = 1", "pkg/__init__.py")
    job.code("from pkg import ONE\ndef step(batch): return [x + ONE for x in batch]", "pkg/inner.py")
    job.write({"new": {"use": "pkg.inner:step", "from": "x.npy"}}).run()
    assert job.arrays()["0000"].tolist() == [1, 1, 1]
    assert "pkg" not in sys.modules


def test_precision_applies_to_a_users_step(job):
    write_numbered(job.raw, [1])
    source = "import torch\ndef step(batch): return [str((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)]"
    job.own(source, options={"precision": "bfloat16"}).run()
    assert job.members()["0000.new.txt"] == b"torch.bfloat16"


@pytest.mark.parametrize(
    ("field", "data", "reason"),
    [
        ("jpg", encoded(picture(5))[:-50], "damaged JPEG"),
        ("jpg", b"nonsense", "not an image"),
        ("json", b"{", "JSONDecodeError"),
        ("json", None, "no field matches 'json'"),
    ],
    ids=["cut", "corrupt", "json", "missing"],
)
def test_one_bad_sample_among_ten(job, field, data, reason):
    members = {
        f"{n}.{kind}": value for n in range(10) for kind, value in (("jpg", encoded(picture(n))), ("json", b"%d" % n))
    }
    write_tar(job.raw / "s.tar", {name: value for name, value in (members | {f"5.{field}": data}).items() if value})
    source = "def step(images, numbers): return [[image.sum(), n] for image, n in zip(images, numbers)]"
    job.own(source, ["jpg", "json"], {"batch_size": 4}).run()
    expected = {str(n): [pillow_rgb(members[f"{n}.jpg"]).sum(), n] for n in range(10) if n != 5}
    assert {key: value.tolist() for key, value in job.arrays().items()} == expected
    assert reason in job.rejected()["5"]["reason"]


def test_values_that_cannot_be_stored_reject_their_sample(job):
    write_numbered(job.raw, [7])
    source = (
        "def step(batch): return [[1.0, np.nan, -np.inf, 1e6, {'a': np.nan}, object(), []][int(x[0])] for x in batch]"
    )
    job.own(source, options={"dtype": "float16"}, max_rejects="100%").run()
    rejected = job.rejected().values()
    assert list(job.arrays()) == ["0000"] and {note["step"] for note in rejected} == {"new"}
    for note, words in zip(
        rejected, ["NaN", "infinity", "overflows dtype float16", "JSON", "object", "empty"], strict=True
    ):
        assert words in note["reason"]


RAISES = """
    def step(batch, bad):
        for x in batch:
            x += 100
            if x[0] - 100 in bad:
                raise ValueError(f"cannot do {x[0] - 100:.0f}")
        return batch
"""


def test_only_the_sample_that_raises_is_rejected_and_the_others_are_decoded_afresh(job):
    write_numbered(job.raw, [10])
    job.own(RAISES, options={"bad": [6], "batch_size": 4}).run()
    assert {int(key): value[0] for key, value in job.arrays().items()} == {n: n + 100 for n in range(10) if n != 6}
    assert job.rejected()["0006"]["reason"] == "ValueError: cannot do 6"


def test_too_many_rejects_fail_the_shard_with_the_users_traceback(job):
    write_numbered(job.raw, [21, 3])
    result = job.own(RAISES, options={"bad": [3, 4, 5]}).cli(status=1)
    assert "more than 2 of its 21 samples were rejected" in result.stderr
    assert "key 0003, step new: ValueError: cannot do 3" in result.stderr
    assert 'steps.py", line 7, in step' in result.stderr and "wdsproc/engine" not in result.stderr
    assert list(job.shard_bytes()) == ["s1.tar"]
    assert job.own(RAISES, options={"bad": [3, 4, 5]}, max_rejects=3).run().n_rejected == 3


@pytest.mark.parametrize(
    "error", ["MemoryError()", "OSError(5, 'Input/output error')", "RuntimeError('CUDA error: ECC')"]
)
def test_the_machines_errors_never_reject_a_sample(job, error):
    write_numbered(job.raw, [2, 2])
    source = f"def step(batch):\n    if batch[0][0] == 0: raise {error}\n    return batch"
    with pytest.raises(RunFailed, match=r"s0\.tar: key 0000 and the 1 after it, step new") as failure:
        job.own(source, max_rejects="100%").run()
    assert (failure.value.summary.n_rejected, list(job.shard_bytes())) == (0, ["s1.tar"])


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("def step(batch): return batch[1:]", {}, WdsprocError, "returned 2 results for a batch of 3"),
        ("def step(batch): pass", {}, WdsprocError, "returned one NoneType"),
        ("def step(batch): return {'../a': batch}", {}, WdsprocError, "returned the output '../a'"),
        ("def step(batch, scale=1): return batch", {"scael": 2}, UsageError, "Did you mean 'scale'"),
        ("def steps(batch): return batch", {}, UsageError, "no function or class 'step'. Did you mean 'steps'"),
        ("class step:\n    def __init__(self): pass", {}, UsageError, "unexpected keyword argument 'device'"),
        ("import no_such_thing", {}, WdsprocError, r'steps.py", line 2, in <module>'),
    ],
)
def test_a_broken_step_stops_the_run_and_rejects_nothing(job, source, options, error, message):
    write_numbered(job.raw, [3])
    with pytest.raises(error, match=message):
        job.own(source, options=options, max_rejects="100%").run()
    assert not job.shard_bytes() and not job.rejected()


def test_two_steps_may_not_write_one_field(job):
    write_numbered(job.raw, [1])
    job.code("def parts(batch): return {'b': batch}\ndef plain(batch): return batch")
    with pytest.raises(UsageError, match=r"a and a_b both write a_b\.npy"):
        job.write(
            {"a": {"use": "steps.py:parts", "from": "x.npy"}, "a_b": {"use": "steps.py:plain", "from": "x.npy"}}
        ).run()


def test_pictures_that_decode_to_far_more_than_their_size_come_in_bounded_batches(job):
    flat = encoded(picture(0, 1, 1).resize((2000, 2000)), "PNG")
    write_tar(job.raw / "s.tar", {f"{n:02d}.png": flat for n in range(14)})
    job.own("def step(batch): return [sum(x.nbytes for x in batch)] * len(batch)", "png").run()
    assert len(job.arrays()) == 14 and max(job.arrays().values()) < 80e6
    job.own("def step(batch): return [len(batch)] * len(batch)", "png", {"batch_size": 14}).run()
    assert set(map(int, job.arrays().values())) == {14}


def test_a_script_without_a_main_guard_can_run_a_dict(job):
    write_numbered(job.raw, [2, 2])
    recipe = {"input": "raw", "output": "out", "steps": {"a": counting("Scale", tag="a")}}
    job.code(f"import wdsproc\nprint(wdsproc.run({recipe!r}, workers=2).n_out)", "script.py")
    assert subprocess.check_output([sys.executable, "script.py"], cwd=job.folder, text=True) == "4\n"


def test_a_step_never_gets_another_steps_helper_module(job):
    write_numbered(job.raw, [1])
    for name in "ab":
        (job.folder / name).mkdir()
        job.code(f"NAME = '{name}'", f"{name}/utils.py")
        job.code("import utils\ndef step(batch): return [utils.NAME]", f"{name}/step.py")
    job.write({name: {"use": f"{name}/step.py:step", "from": "txt"} for name in "ab"})
    with pytest.raises(UsageError, match=r"a/utils\.py, which would stand in for \S*b/utils\.py"):
        job.run()
    (job.folder / "b/utils.py").unlink()
    job.code("def step(batch): return ['alone']", "b/step.py")
    job.run()
    assert (job.members()["0000.a.txt"], job.members()["0000.b.txt"]) == (b"a", b"alone")
