"""Pictures as people really have them, against Pillow and the formats' own readers."""

import importlib.util
import io
import re
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from helpers import encoded, picture, pillow_rgb
from media import animation, as_pillow_shows, decode, fetch, with_orientation
from wdsproc import SampleError
from wdsproc.format.samples.options import Needs
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage import limits

RGB = picture(0)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
DEPTH = np.random.default_rng(0).integers(0, 1 << 16, (6, 8), np.uint16)
equal = np.testing.assert_array_equal


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@pytest.mark.parametrize("format", ["JPEG", "CMYK", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_orientation_is_upright_unless_stored_is_asked_for(format):
    image, format = (RGB.convert("CMYK"), "JPEG") if format == "CMYK" else (RGB, format)
    for orientation in range(1, 9):
        data = with_orientation(image, orientation, format)
        expected = as_pillow_shows(data)
        assert fetch(data, "img").shape == expected.shape == ((32, 24, 3) if orientation > 4 else (24, 32, 3))
        equal(decode(data), expected)
        equal(fetch(data, "img").decode_channels_first(), expected.transpose(2, 0, 1))
        equal(decode(data, orientation="stored"), pillow_rgb(encoded(image, format)))
        equal(decode(data, kind="video"), expected[None])


def test_orientations_in_other_places():
    big_endian = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 274, 3, 1, 8, 0, 0)
    little_endian_long = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 274, 4, 1, 6, 0)
    png = encoded(RGB, "PNG")
    for data in (
        encoded(RGB, exif=big_endian),
        encoded(RGB, exif=little_endian_long),
        encoded(RGB, xmp=b'<rdf:Description tiff:Orientation="6"/>'),
        png[:-12] + png_chunk(b"eXIf", big_endian[6:]) + png[-12:],
    ):
        assert as_pillow_shows(data).shape == (32, 24, 3)
        equal(decode(data), as_pillow_shows(data))
    equal(decode(with_orientation(RGB, 0)), pillow_rgb(encoded(RGB)))


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGBA", "PNG", {}),
        ("RGBA", "WEBP", {"lossless": True}),
        ("RGBA", "TIFF", {}),
        ("LA", "PNG", {}),
        ("P", "PNG", {"transparency": bytes(range(256))}),
        ("P", "GIF", {"transparency": RGB.convert("P").getpixel((0, 0))}),
        ("RGB", "PNG", {"transparency": RGB.getpixel((0, 0))}),
    ],
)
@pytest.mark.filterwarnings("ignore:Palette images")
def test_transparency_lies_over_the_background(mode, format, options):
    image = RGB.convert(mode)
    if "A" in mode:
        image.putalpha(picture(1).convert("L"))
    data = encoded(image, format, **options)
    assert not np.array_equal(as_pillow_shows(data), pillow_rgb(data))
    equal(decode(data), as_pillow_shows(data))
    equal(decode(data, background="black"), as_pillow_shows(data, "black"))
    equal(decode(data, background="none"), pillow_rgb(data))


def test_heic_is_one_whole_picture_under_any_name(monkeypatch):
    file = io.BytesIO()
    pillow_heif.from_pillow(picture(0, 128, 192)).save(file, tile_size=64)
    data = file.getvalue()
    assert b"grid" in data
    expected = np.asarray(pillow_heif.open_heif(io.BytesIO(data)))
    equal(decode(data, "jpg"), expected)
    equal(decode(data, "heic", kind="image"), expected)
    as_frames_reads = Selector("heic", Needs(kinds=("image", "video")))
    equal(as_frames_reads.read(Sample.from_bytes("k", {"heic": data})), expected)
    assert fetch(data, "heic") == data

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SampleError, match=r"HEIC photo needs .* pip install '.\[heic\]'"):
        decode(data, "jpg")


def test_a_portrait_heic_is_turned_once():
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = 6
    pillow_heif.from_pillow(picture(0, 64, 96)).save(file, exif=exif.tobytes())
    expected = np.asarray(pillow_heif.open_heif(io.BytesIO(file.getvalue())))
    assert expected.shape == (96, 64, 3)
    equal(decode(file.getvalue()), expected)


def padded(data, filler=bytes(64)):
    return data[:-2] + filler + data[-2:]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_whose_pixels_are_whole_is_read(options):
    clean = encoded(NOISE, quality=90, **options)
    untidy = [padded(clean), padded(clean, b"spare bytes " * 5), clean[:-2], clean[:-1]]
    scan = clean.index(b"\xff\xda")
    if "progressive" not in options:  # Some phones leave the scan's last three parameters at zero.
        untidy.append(clean[: scan + 11] + bytes(3) + clean[scan + 14 :])
    if "restart_marker_rows" in options:
        untidy.append(clean[:scan] + re.sub(rb"(?=\xff[\xd0-\xd7])", bytes(16), clean[scan:]))
    for data in untidy:
        equal(decode(data), pillow_rgb(clean))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_that_lacks_pixel_data_is_refused(options):
    clean = encoded(NOISE.crop((0, 0, 24, 32)), quality=90, **options)
    first_scan, last_scan = clean.index(b"\xff\xda"), clean.rindex(b"\xff\xda")
    # Every way of cutting it, among them those between two scans, and what a download that stopped leaves behind.
    damaged = [clean[:end] for end in range(first_scan, len(clean) - 2)]
    damaged += [clean[:-200] + b"\xff\xd9", clean[:-200] + bytes(4000), clean[:-200] + bytes(4000) + b"\xff\xd9"]
    if "restart_marker_rows" in options:  # The decoder's warning about the spare bytes comes first.
        at = clean.index(b"\xff\xd0", last_scan)
        damaged += [clean[:at] + bytes(16) + clean[at:-200] + end for end in (b"", b"\xff\xd9")]
    for data in damaged:
        with pytest.raises(SampleError):
            decode(data)


def test_a_png_with_large_metadata_is_read_up_to_the_limit(monkeypatch):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "history " * 150_000, zip=True)
    files = [encoded(RGB, "PNG", icc_profile=bytes(1_200_000)), encoded(RGB, "PNG", pnginfo=text)]
    for data in files:
        equal(decode(data), RGB)
    monkeypatch.setitem(vars(limits.INFLATED_BYTES), "value", 1 << 20)
    for data in files:
        with pytest.raises(SampleError, match="WDSPROC_MAX_INFLATED_BYTES"):
            decode(data)


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (DEPTH, "PNG"),
        (DEPTH, "TIFF"),
        (DEPTH, "PPM"),
        (DEPTH.astype(">u2"), "TIFF"),
        (DEPTH.astype(np.int32) - 40_000, "TIFF"),
        (DEPTH.astype(np.float32) / 999, "TIFF"),
        (DEPTH > 30_000, "PNG"),
        (np.asarray(RGB.convert("L")), "PNG"),
        (np.asarray(RGB.convert("LA")), "PNG"),
        (np.dstack([RGB, picture(1).convert("L")]), "PNG"),
    ],
    ids=lambda value: getattr(value, "dtype", value).__str__(),
)
def test_raw_keeps_every_value(values, format):
    found = decode(encoded(Image.fromarray(values), format), kind="raw")
    equal(found, values)
    assert found.dtype == values.dtype.newbyteorder("=") and found.flags.writeable


@pytest.mark.parametrize(("colour_type", "channels"), [(2, 3), (4, 2), (6, 4)])
def test_raw_keeps_sixteen_bit_colour_which_pillow_does_not(colour_type, channels):
    values = np.random.default_rng(0).integers(0, 1 << 16, (6, 7, channels), np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 7, 6, 16, colour_type, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    data = b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)
    equal(decode(data, kind="raw"), values)
    equal(fetch(data, "png", kind="raw").decode_channels_first(), values.transpose(2, 0, 1))


def tiff_by_hand(values, orientation=1):
    height, width, channels = np.atleast_3d(values).shape
    tags = {256: width, 257: height, 258: values.itemsize * 8, 259: 1, 262: 1 if channels == 1 else 2, 273: 8}
    tags |= {274: orientation, 277: channels, 278: height, 279: values.nbytes, 339: 1 + (values.dtype.kind == "i")}
    bits = struct.pack("<3H", *[tags[258]] * 3)  # Three do not fit in an entry, so they follow the pixels.
    entries = {tag: struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items()}
    entries |= {258: struct.pack("<HHII", 258, 3, 3, 8 + values.nbytes)} if channels == 3 else {}
    directory = struct.pack("<H", len(tags)) + b"".join(entries.values()) + bytes(4)
    return b"II*\0" + struct.pack("<I", 14 + values.nbytes) + values.tobytes() + bits + directory


def test_raw_of_the_rarer_layouts():
    colour = np.dstack([DEPTH, DEPTH // 2, DEPTH // 3])
    for values in (DEPTH.view(np.int16), DEPTH.astype(np.uint32) << 16, colour):
        found = decode(tiff_by_hand(values), kind="raw")
        assert found.dtype == values.dtype and found.tolist() == values.tolist()
        equal(decode(tiff_by_hand(values, 6), kind="raw"), np.rot90(values, -1))
        equal(decode(tiff_by_hand(values, 6), kind="raw", orientation="stored"), values)
    equal(decode(b"P5 8 6 4095\n" + (DEPTH >> 4).astype(">u2").tobytes(), kind="raw"), DEPTH >> 4)
    equal(decode(with_orientation(Image.fromarray(DEPTH), 8, "PNG"), kind="raw"), np.rot90(DEPTH))
    for data in (encoded(RGB.convert("P"), "PNG"), encoded(RGB.convert("L")), encoded(RGB)):
        equal(decode(data, kind="raw"), Image.open(io.BytesIO(data)))
    for data in (encoded(RGB, "AVIF"), b"P6 8 6 65535\n" + colour.tobytes()):
        with pytest.raises(SampleError, match="exactly"):
            decode(data, kind="raw")
    with pytest.raises(SampleError, match="Read it with `as: raw`"):
        decode(encoded(Image.fromarray(DEPTH.astype(np.float32)), "TIFF"))


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(("short_side", "factor"), [(25, 8), (26, 4), (60, 2), (101, 1)])
def test_fast_keeps_at_least_twice_the_size_that_is_needed(orientation, short_side, factor):
    data = with_orientation(picture(0, 403, 611), orientation)
    reduced = Image.open(io.BytesIO(data))
    reduced.draft("RGB", (611 // factor, 403 // factor))
    expected = ImageOps.exif_transpose(reduced)
    assert min(expected.size) == -(-403 // factor)

    def needed(height, width):
        return height * short_side // 403, width * short_side // 403

    equal(next(fetch(data, "jpg", fast=True).frames(needed)), expected)
    equal(next(fetch(data, "jpg").frames(needed)), as_pillow_shows(data))
    height, width = needed(*as_pillow_shows(data).shape[:2])
    resized = decode(data, fast=True, size=[height, width])
    equal(resized, expected.resize((width, height), Image.Resampling.BICUBIC))


def test_size_is_the_short_side():
    data = with_orientation(RGB, 6, "PNG")
    equal(decode(data, size=12), Image.fromarray(as_pillow_shows(data)).resize((12, 16), Image.Resampling.BICUBIC))


def test_an_animation_as_a_picture_is_its_first_frame():
    for format in ("GIF", "WEBP"):
        equal(decode(animation(format), format, kind="image"), pillow_rgb(animation(format)))
