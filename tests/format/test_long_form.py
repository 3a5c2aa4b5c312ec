"""Selectors in long form: text, tensors, bytes, defaults, and what is refused."""

import gzip
import io
import json

import numpy as np
import pytest
import safetensors.torch
import torch

from helpers import cli, npy, write_tar
from wdsproc import SampleError, UsageError
from wdsproc.format.samples.options import Needs
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector

CAPTION = "the chef\u2019s café"
TENSOR = torch.arange(6.0).reshape(2, 3)


def read(spec, members, **needs):
    return Selector(spec, Needs(**needs)).read(Sample.from_bytes("k", members))


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_an_encoding_is_named_and_never_guessed(encoding):
    members = {"txt": CAPTION.encode(encoding), "cap.gz": gzip.compress(CAPTION.encode(encoding))}
    members["json"] = json.dumps({"caption": CAPTION}, ensure_ascii=False).encode(encoding)
    for spec in ({"field": "txt"}, {"field": "cap.gz", "as": "text"}, {"field": "json:caption", "as": "text"}):
        assert read(spec | {"encoding": encoding}, members) == CAPTION
    with pytest.raises(SampleError, match=r"not UTF-8 text.*`encoding:`"):
        read("txt", members)
    if encoding == "cp1252":
        with pytest.raises(SampleError, match="`encoding:`"):
            read("json:caption", members)
    else:
        assert read("json:caption", members) == json.loads(members["json"])["caption"]


def test_an_unknown_extension_stays_bytes_unless_the_selector_or_the_step_says_otherwise():
    members = {"caption": b"a cup", "txt.gz": gzip.compress(b"a hat"), "cls": b"7"}
    assert read("caption", members) == b"a cup"
    assert read({"field": "caption", "as": "text"}, members) == read("caption", members, kinds=("text",)) == "a cup"
    assert read({"field": "cls", "as": "text"}, members) == "7"
    assert read({"field": "txt.gz", "as": "bytes"}, members) == members["txt.gz"]


def test_tensors():
    members = {
        "pth": saved(torch.nn.Parameter(TENSOR)),
        "old.pt": saved(TENSOR, _use_new_zipfile_serialization=False),
        "dict.pt": saved({"z": TENSOR.bfloat16(), "step": 3}),
        "safetensors": safetensors.torch.save({"z": TENSOR}),
    }
    for field in ("pth", "old.pt", "dict.pt:z", "safetensors:z"):
        found = read({"field": field, "as": "tensor"}, members)
        assert found.tolist() == TENSOR.tolist() and not found.requires_grad
        assert found.dtype == (torch.bfloat16 if field == "dict.pt:z" else torch.float32)
        array = read({"field": field, "as": "tensor"}, members, arrays=True)
        assert isinstance(array, np.ndarray) and array.tolist() == TENSOR.tolist()
    assert read({"field": "dict.pt", "as": "tensor"}, members)["step"] == 3


def test_a_tensor_member_with_other_objects_is_refused():
    with pytest.raises(SampleError, match="never unpickles"):
        read({"field": "pth", "as": "tensor"}, {"pth": saved({"file": io.StringIO()})})


def test_a_default_stands_in_for_a_missing_field_and_for_null():
    members = {"json": b'{"caption": null, "score": 0, "tags": [null]}', "txt": b""}
    with pytest.raises(SampleError, match=r"'caption' is null.*`default:`"):
        read("json:caption", members)
    with pytest.raises(SampleError, match=r"'tags\[0\]' is null"):
        read("json:tags[0]", members)
    found = {field: read({"field": field, "default": "?"}, members) for field in ("json:caption", "json:x", "cls")}
    assert set(found.values()) == {"?"}
    assert [read({"field": field, "default": 1}, members) for field in ("json:score", "txt")] == [0, ""]
    assert read({"field": "jpg", "default": None}, members) is None
    array = read({"field": "x.npy", "default": [0.5, 1]}, members)
    assert array.dtype == np.float32 and array.tolist() == [0.5, 1]
    with pytest.raises(SampleError, match="cut"):  # A damaged field is not a missing one.
        read({"field": "npy", "default": 0}, {"npy": npy(np.ones(9))[:-1]})

    selector, sample = Selector({"field": "json:x", "default": []}), Sample.from_bytes("k", members)
    selector.read(sample).append("changed by a step")
    assert selector.read(sample) == []


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"as": "video"}, "a mapping whose `field` is text"),
        ({"field": "mp4", "as": "movie"}, "`as` is one of image, raw, video"),
        ({"field": "mp4", "as": ["video"]}, "`as` is one of"),
        ({"field": "mp4", "as": "video", "frame": 8}, "unknown key 'frame'. Did you mean 'frames'"),
        ({"field": "mp4", "fps": 8}, "`fps` needs `as: raw` or `as: video`"),
        ({"field": "jpg", "encoding": "cp1252"}, "`encoding` needs `as: text`"),
        ({"field": "png", "as": "raw", "background": "black"}, "`background` needs"),
        ({"field": "mp4", "as": "video", "fps": 0}, "fps: should be greater than 0"),
        ({"field": "mp4", "as": "video", "start": "random"}, "needs `frames`"),
        ({"field": "jpg", "orientation": "up"}, "'upright' or 'stored'"),
        ({"field": "txt", "encoding": "ansi-ish"}, "no text encoding 'ansi-ish'"),
        ({"field": "txt", "encoding": "zip"}, "no text encoding 'zip'"),
        ({"field": "json:a", "as": "image"}, "JMESPath"),
    ],
)
def test_a_wrong_long_form_is_named(spec, message):
    with pytest.raises(UsageError, match=message):
        Selector(spec)


@pytest.mark.slow
def test_a_command_takes_the_long_form(tmp_path):
    write_tar(tmp_path / "s.tar", {f"{number}.pth": saved(row) for number, row in enumerate(TENSOR)})
    command = ["export", "matrix", tmp_path / "s.tar", tmp_path / "rows.npy", "--from"]
    cli(*command, "{field: pth, as: tensor}")
    assert np.load(tmp_path / "rows.npy").tolist() == TENSOR.tolist()
    assert "not a YAML mapping" in cli(*command, "{field: pth", status=2).stderr
