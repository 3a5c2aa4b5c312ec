"""A user's step that returns files."""

import json

import numpy as np
import pytest

import wdsproc
from helpers import npy, pillow_rgb, write_numbered
from wdsproc.convert.export import export_matrix
from wdsproc.errors import WdsprocError
from wdsproc.format.samples.selectors import Selector
from wdsproc.viewer.report.page import write_report

pytestmark = pytest.mark.usefixtures("worker_in_process")

FILES = """
    import gzip, io
    from PIL import Image
    from wdsproc import Member

    def png(value):
        Image.new("RGB", (6, 4), (int(value),) * 3).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def npy(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()
"""
STEP = """
    def step(batch):
        return {
            "": [None if x[0] == 1 else Member("PNG", png(x[0])) for x in batch],
            "raw": [Member("bin", bytearray(x.tobytes())) for x in batch],
            "exact": [Member("npy", npy(x.astype(np.float64))) for x in batch],
            "notes": [Member("json.gz", gzip.compress(b'{"n": %d}' % x[0], mtime=0)) for x in batch],
            "twice": [2 * x for x in batch],
        }
"""


def test_files_are_stored_as_they_are_and_read_by_their_extension(job):
    write_numbered(job.raw, [4])
    summary = job.own(FILES + STEP).run()
    assert (summary.n_in, summary.n_out) == (4, 3)
    written = job.members()
    assert (pillow_rgb(written["0003.new.png"]) == 3).all() and written["0003.new_raw.bin"] == b"\0\0\x40\x40" * 3
    assert written["0003.new_exact.npy"] == npy(np.full(3, 3.0))
    fields = job.info()["fields"]
    assert [fields[name]["dtype"] for name in ("new.png", "new_raw.bin", "new_exact.npy")] == [
        "bytes",
        "bytes",
        "float64",
    ]

    batch = next(iter(wdsproc.make_loader(wdsproc.ShardDataset(job.out), batch_size=3, shuffle=False, num_workers=0)))
    assert batch["new.png"].shape == (3, 3, 4, 6) and batch["new.png"][:, 0, 0, 0].tolist() == [0, 2, 3]
    assert batch["new_raw.bin"][2] == written["0003.new_raw.bin"] and batch["new_notes.json.gz"][1] == {"n": 2}
    export_matrix(job.out, job.folder / "all.npy", Selector("new.png"))
    assert np.load(job.folder / "all.npy").mean(axis=(1, 2, 3)).tolist() == [0, 2, 3]
    with pytest.raises(WdsprocError, match=r"new_raw\.bin is not an array of numbers"):
        export_matrix(job.out, job.folder / "raw.npy", Selector("new_raw.bin"))
    assert "warning" not in write_report(job.out, job.folder / "report.html")
    assert "new.png of 0002" in (job.folder / "report.html").read_text()


def test_a_result_that_cannot_be_stored_rejects_only_its_sample(job):
    mistakes = {
        "png(0)": "return wdsproc.Member(extension, data)",
        "io.BytesIO()": "return wdsproc.Member(extension, data)",
        "{'picture': png(0)}": "return wdsproc.Member(extension, data)",
        "{'picture': Member('png', png(0))}": "Make it a named output",
        "[Member('png', png(0))]": "Make it a named output",
        "[Member('png', png(0)), 'text']": "Make it a named output",
        "Member('.png', png(0))": "extension is such as 'jpg' or 'json.gz', not '.png'",
        "Member('a/b', png(0))": "extension is such as",
        "Member('png', io.BytesIO())": "as from getvalue(), not a BytesIO",
        "Member('npy', x.tobytes())": "new.npy: not a .npy array",
        "Member('npy', npy(x)[:7])": "not what its extension says",
        "Member('npy', npy(x)[:-1])": "the array is cut",
        "Member('npy', npy(np.array([{}])))": "pickled objects",
        "Member('npy', npy(x * np.nan))": "NaN",
        "Member('npy', npy(np.zeros(1, 'f4,' * 200)))": "not what its extension says",
        "Member('json', b'{')": "new.json: cannot be decoded",
        "Member('jpg', b'')": "new.jpg: not an image",
    }
    write_numbered(job.raw, [2 * len(mistakes)])
    step = f"""
    def step(batch):
        mistakes = {json.dumps(list(mistakes))}
        return [eval(mistakes[int(x[0]) // 2]) if x[0] % 2 else Member("bin", b"") for x in batch]
    """
    assert job.own(FILES + step, max_rejects=len(mistakes)).run().n_out == len(mistakes)
    rejected = job.rejected()
    for number, message in enumerate(mistakes.values()):
        assert message in rejected[f"{2 * number + 1:04d}"]["reason"]
