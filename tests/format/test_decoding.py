"""Selectors and codecs."""

import gzip
import io
import json
import pickle
import struct
import tracemalloc
import zlib

import cbor2
import msgpack
import numpy as np
import pytest
from PIL import Image
from webdataset import tenbin

from helpers import encoded, npy, picture, pillow_rgb
from wdsproc import SampleError, UsageError
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import FieldFilter, Selector, group_fields
from wdsproc.format.storage import limits

RGB = picture(0)


def read(selector, members):
    return Selector(selector).read(Sample.from_bytes("k", members))


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("jpg", encoded(RGB)),
        ("jpg", encoded(RGB, progressive=True)),
        ("jpg", encoded(RGB, subsampling=1)),
        ("jpg", encoded(picture(1, 17, 31), subsampling=0)),
        ("jpg", encoded(RGB.convert("L"))),
        ("jpg", encoded(RGB.convert("CMYK"))),
        ("jpg", encoded(RGB, "PNG")),
        ("jpg", encoded(RGB) + b"trailing bytes"),
        ("png", encoded(RGB)),
        ("png", encoded(RGB.convert("L"), "PNG")),
        ("png", encoded(RGB.convert("LA"), "PNG")),
        ("png", encoded(RGB.convert("1"), "PNG")),
        ("png", encoded(RGB.convert("P"), "PNG", transparency=3)),
        ("png", encoded(RGB.convert("RGBA"), "PNG")),
        ("webp", encoded(RGB, "WEBP")),
        ("bmp", encoded(RGB, "BMP")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_equal_pillows_in_both_layouts(field, data):
    selector = {"field": field, "background": "none"}
    np.testing.assert_array_equal(read(selector, {field: data}), pillow_rgb(data))
    planes = Selector(selector).fetch(Sample.from_bytes("k", {field: data})).decode_channels_first()
    np.testing.assert_array_equal(planes, pillow_rgb(data).transpose(2, 0, 1))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_not_clipped(format):
    data = encoded(Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)), format)
    assert read("png", {"png": data}).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGB")])
def test_broken_exif_is_harmless(format, mode):
    data = encoded(RGB.convert(mode), format, exif=b"Exif\0\0II*\0\xff\xff\xff\x7fnonsense")
    np.testing.assert_array_equal(read("img", {"img": data}), pillow_rgb(encoded(RGB.convert(mode), format)))


def test_frames_come_in_numeric_order_whatever_their_case():
    members = {f"Frames.{n}.JPG": encoded(picture(n)) for n in sorted(range(12), key=str)}
    expected = [pillow_rgb(members[f"Frames.{n}.JPG"]) for n in range(12)]
    np.testing.assert_array_equal(read("frames.*.jpg", members), expected)
    assert read("frames.*.jpg", {"frames.0.jpg": encoded(RGB)}).shape == (1, 24, 32, 3)


@pytest.mark.parametrize("dtype", ["<f8", ">f4", ">i2", "?", "<f2"])
@pytest.mark.parametrize("order", "CF")
def test_arrays_have_their_values_in_native_layout(dtype, order):
    array = np.asarray(np.arange(12).reshape(3, 4), dtype, order=order)
    found = read("npy", {"npy": npy(array)})
    assert found.tolist() == array.tolist()
    assert found.dtype.isnative and found.flags.c_contiguous and found.flags.writeable


def test_the_other_codecs():
    archive = io.BytesIO()
    np.savez_compressed(archive, a=np.arange(3))
    members = {
        "txt": "\ufeffcafé\n".encode(),
        "cls": b"7\n",
        "meta.json": b'\xef\xbb\xbf{"a": [{"b": 1}, {"b": 2}], "no": false}',
        "note.txt.gz": gzip.compress(b"packed"),
        "npz": archive.getvalue(),
        "mp": msgpack.packb({"x": 1}),
        "cbor": cbor2.dumps([1, "a"]),
        "ten": bytes(tenbin.encode_buffer([np.ones(2)])),
        "scalar.npy": npy(np.float32(2)),
    }
    expected = {
        "txt": "café\n",
        "cls": 7,
        "meta.json:a[].b": [1, 2],
        "meta.json:no": False,
        "note.txt.gz": "packed",
        "mp:x": 1,
        "cbor": [1, "a"],
        "png;CLS;txt": 7,
        "__key__": "k",
        "scalar.npy": 2,
    }
    assert {selector: read(selector, members) for selector in expected} == expected
    assert read("npz:a", members).tolist() == [0, 1, 2]
    assert read("ten", members)[0].tolist() == [1, 1]


def test_pickles_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    data = pickle.dumps(Trap())
    assert [read(field, {field: data}) for field in ("pkl", "pth", "pyd")] == [data] * 3
    with pytest.raises(SampleError, match="never unpickles"):
        read("npy", {"npy": npy(np.array([Trap()], object))})
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("selector", "members", "message"),
    [
        ("jpg", {"jpg": encoded(RGB)[:-60]}, "jpg: damaged JPEG"),
        ("jpg", {"jpg": b"<html>"}, "not an image"),
        ("jpg", {"jpg": b""}, "not an image"),
        ("png", {"png": encoded(RGB, "PNG")[:-60]}, "png: cannot be decoded"),
        ("json", {"json": b"{"}, "json: cannot be decoded"),
        (
            "json:captoin",
            {"json": json.dumps({"caption": ""}).encode()},
            "no value at 'captoin'. Its keys are: caption",
        ),
        ("txt", {"txt": "é".encode("latin-1")}, "not UTF-8"),
        ("npy", {"npy": npy(np.ones(9))[:-1]}, "array is cut"),
        ("f*.jpg", {"f0.jpg": encoded(RGB), "f1.jpg": encoded(picture(0, 8, 8))}, "f1.jpg is 8 x 8"),
        ("f*.npy", {"f0.npy": npy([1]), "f1.npy": npy([1, 2])}, "cannot be stacked"),
        ("jpeg", {"jpg": b"", "txt": b""}, "The fields are: jpg, txt. Did you mean 'jpg'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_members_say_what_is_wrong(selector, members, message):
    with pytest.raises(SampleError, match=message):
        read(selector, members)


def huge_png(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return encoded(RGB, "PNG")[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded(RGB, "PNG")[33:]


@pytest.mark.filterwarnings("ignore:Image size")
def test_claimed_sizes_are_refused_before_they_are_allocated(monkeypatch):
    monkeypatch.setitem(vars(limits.INFLATED_BYTES), "value", 1 << 20)
    jpeg, archive = encoded(RGB), io.BytesIO()
    size_at = jpeg.index(b"\xff\xc0") + 5
    np.savez_compressed(archive, a=np.zeros(30 << 20, np.uint8))
    members = {
        "jpg": jpeg[:size_at] + struct.pack(">HH", 60000, 60000) + jpeg[size_at + 4 :],
        "png": huge_png(12_000),
        "b.png": huge_png(100_000),
        "npy": npy(np.zeros(1)).replace(b"(1,), }" + b" " * 12, b"(9999999999999,), }"),
        "txt.gz": gzip.compress(bytes(30 << 20)),
        "npz": archive.getvalue(),
    }
    tracemalloc.start()
    for field in members:
        with pytest.raises(SampleError, match=r"set WDSPROC_MAX_\w+ to raise it|its header says"):
            read(field, members)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


def test_bad_selectors():
    for text in ("", "jpg;", "meta.json:[", ":a"):
        with pytest.raises(UsageError, match="selector"):
            Selector(text)


def test_keep_patterns():
    fields = ("a.jpg", "B.JPG", "txt")
    kept = {("*",): (0, 1, 2), (): (), ("*.jpg",): (0, 1), ("*", "!b.jpg"): (0, 2), ("!*.jpg",): (2,)}
    assert {patterns: FieldFilter(patterns).positions(fields) for patterns in kept} == kept


def test_only_numbered_frames_are_grouped():
    fields = ["frame_00.jpg", "frame_01.jpg", "t5.npy", "t6.npy", "cam1.jpg", "cam2.jpg", "1.png"]
    assert group_fields(fields) == ["frame_*.jpg", *fields[2:]]


def test_a_shared_thumbnail_does_not_make_two_jpegs_alike():
    thumbnail = encoded(picture(0, 8, 8))
    for size in [(24, 32), (24, 32), (16, 16), (24, 32)]:
        data = encoded(picture(1, *size), comment=thumbnail)
        assert np.array_equal(Selector("jpg").read(Sample.from_bytes("k", {"jpg": data})), pillow_rgb(data))
