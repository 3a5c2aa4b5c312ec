"""Videos as people really have them, and clips from them, against FFmpeg and Pillow."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from helpers import encoded, picture
from media import animation, decode, fetch, ffmpeg_frames, panning, video_file
from wdsproc import SampleError, ShardError
from wdsproc.format.samples import member, video_files
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage import limits

OPEN_GOP = {"x264-params": "open-gop=1:keyint=20:min-keyint=20:scenecut=0:bframes=3:b-adapt=0"}
equal = np.testing.assert_array_equal


def clip(data, **options):
    return decode(data, "mp4", kind="video", **options)


def filtered(data, *filters):
    """Through FFmpeg's own filters."""
    with av.open(io.BytesIO(data)) as container:
        graph = av.filter.Graph()
        nodes = [graph.add(*text.split("=", 1)) for text in ("format=rgb24", *filters)]
        graph.link_nodes(graph.add_buffer(template=container.streams.video[0]), *nodes, graph.add("buffersink"))
        graph.configure()
        return np.stack([graph.push(frame) or graph.pull().to_ndarray() for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("matrix", "filters"),
    [
        ((1, 0, 0, 1), []),
        ((-1, 0, 0, 1), ["hflip"]),
        ((-1, 0, 0, -1), ["hflip", "vflip"]),
        ((1, 0, 0, -1), ["vflip"]),
        ((0, 1, 1, 0), ["transpose=cclock_flip"]),
        ((0, 1, -1, 0), ["transpose=clock"]),
        ((0, -1, -1, 0), ["transpose=clock_flip"]),
        ((0, -1, 1, 0), ["transpose=cclock"]),
    ],
)
def test_a_display_matrix_is_applied_as_the_ffmpeg_command_applies_it(matrix, filters):
    plain = video_file(panning(4))
    at, (a, b, c, d) = plain.index(b"tkhd") + 44, (part << 16 for part in matrix)
    data = plain[:at] + struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 1 << 30) + plain[at + 36 :]
    expected = filtered(plain, *filters)
    assert clip(data).shape == expected.shape and np.abs(clip(data) - expected.astype(int)).mean() < 2
    equal(clip(data, orientation="stored"), ffmpeg_frames(plain))
    assert clip(data, size=[10, 20]).shape == (4, 10, 20, 3)
    assert clip(data, size=16).shape[1:3] == (expected.shape[1] // 2, expected.shape[2] // 2)


def test_the_best_stream_is_read_and_not_a_preview():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        streams = [container.add_stream("libx264", 30, width=side, height=side) for side in (16, 64)]
        streams[1].disposition = av.stream.Disposition.default
        for stream, count in zip(streams, (2, 6), strict=True):
            for pixels in panning(count, stream.height, stream.width):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
    equal(clip(file.getvalue()), ffmpeg_frames(file.getvalue(), stream=1))


def copied_from(data, format, first_packet):
    """What `ffmpeg -ss ... -c copy` does."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=format) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][first_packet:]:
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


def test_other_containers_and_trimmed_files_give_ffmpegs_frames():
    frames = panning(60)
    open_gop, broadcast = video_file(frames, options=OPEN_GOP), video_file(frames, "mpegts", options={"g": "20"})
    with av.open(io.BytesIO(open_gop)) as container:
        second_key_frame = [at for at, packet in enumerate(container.demux()) if packet.is_keyframe][1]
    files = [copied_from(open_gop, format, second_key_frame) for format in ("mp4", "matroska")]
    for data in (*files, broadcast, broadcast + broadcast, video_file(frames, "flv")):
        equal(clip(data), ffmpeg_frames(data))
    begun_late = copied_from(broadcast, "mpegts", 5)
    assert len(clip(begun_late)) >= 40
    equal(clip(begun_late), ffmpeg_frames(broadcast)[-len(clip(begun_late)) :])


@pytest.mark.parametrize("layout", ["threads=1", "slices=3:cabac=0"])
def test_damage_that_the_h264_decoder_can_see_is_refused(layout):
    data = video_file(panning(12, 96, 96), options={"x264-params": layout})
    random, n_seen = np.random.default_rng(0), 0
    for at in random.integers(data.index(b"mdat") + 800, data.index(b"moov") - 20, 80):
        damaged = data[:at] + random.bytes(6) + data[at + 6 :]
        try:
            with av.open(io.BytesIO(damaged)) as container:
                container.streams.video[0].codec_context.options = {"err_detect": "explode"}
                list(container.decode(video=0))
        except av.InvalidDataError:
            n_seen += 1
            with pytest.raises(SampleError, match="damaged"):
                clip(damaged)
    assert n_seen > 3


def test_a_webm_that_changes_size_is_scaled_to_its_first():
    file = io.BytesIO()
    with av.open(file, "w", format="webm") as container:
        stream = container.add_stream("libvpx", 10, width=64, height=48)
        for first, (height, width) in (0, (48, 64)), (3, (24, 32)):
            encoder = av.CodecContext.create("libvpx", "w")
            encoder.height, encoder.width, encoder.pix_fmt = height, width, "yuv420p"
            encoder.time_base = Fraction(1, 10)
            frames = [av.VideoFrame.from_image(picture(first + number, height, width)) for number in range(3)]
            for number, frame in enumerate(frames):
                frame.pts = first + number
            for packet in (packet for frame in [*frames, None] for packet in encoder.encode(frame)):
                packet.stream = stream
                container.mux(packet)
    with av.open(io.BytesIO(file.getvalue())) as container:
        options = {"format": "rgb24", "width": 64, "height": 48, "interpolation": "BICUBIC"}
        expected = [frame.to_ndarray(**options) for frame in container.decode(video=0)]
    assert len(expected) == 6 and np.abs(clip(file.getvalue()) - np.array(expected, int)).mean() < 1


def pillow_frames(data):
    return np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))])


def test_animations():
    gif = animation("GIF")
    for data in (gif, gif + b"<!-- served in 3 ms, or so; -->", animation("WEBP", lossless=True), animation("PNG")):
        equal(clip(data), pillow_frames(data))
        equal(clip(data, start=0.1, fps=5), pillow_frames(data)[1::2])
    for end in range(20, len(gif), 97):
        with pytest.raises(SampleError, match="cut"):
            clip(gif[:end])
    half_clear = [Image.new("RGBA", (8, 8), (red, 0, 0, 51)) for red in (0, 255)]
    data = encoded(half_clear[0], "WEBP", save_all=True, append_images=half_clear[1:], lossless=True)
    assert clip(data)[:, 0, 0].tolist() == [[204, 204, 204], [255, 204, 204]]
    assert clip(data, background="none")[:, 0, 0].tolist() == [[0, 0, 0], [255, 0, 0]]


@pytest.mark.parametrize(("rare", "nearest"), [(8, 6), (10, 9)])
def test_a_rare_colour_matrix_is_read_as_the_nearest_common_one(rare, nearest):
    def tagged(matrix):
        return video_file(panning(3), prepare=lambda stream: setattr(stream.codec_context, "colorspace", matrix))

    video = fetch(tagged(rare), "mp4", kind="video")
    equal(video.decode(), ffmpeg_frames(tagged(nearest)))
    assert video.notices == {"videos_with_rare_colour_matrix"}


@pytest.mark.parametrize(
    ("format", "codec", "pix_fmt", "bits"),
    [("mp4", "libx265", "gray12le", 12), ("matroska", "ffv1", "gray16le", 16), ("matroska", "ffv1", "gray", 8)],
)
def test_raw_reads_a_grey_video_exactly(format, codec, pix_fmt, bits):
    depth = np.random.default_rng(0).integers(0, 1 << bits, (4, 64, 72), np.uint16 if bits > 8 else np.uint8)
    options = {"x265-params": "lossless=1:log-level=none:bframes=0"} if codec == "libx265" else {}
    data = video_file(depth, format, codec, 10, options, source=pix_fmt, pix_fmt=pix_fmt)
    found = fetch(data, "mp4", kind="raw").decode_channels_first()
    assert found.dtype == depth.dtype and np.array_equal(found, depth)
    equal(decode(data, "mp4", kind="raw", start=0.1, frames=2), depth[1:3])
    with pytest.raises(SampleError, match="only grey videos"):
        decode(video_file(panning(2)), "mp4", kind="raw")


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "libx264", {"g": "20"}),
        ("mp4", "libx264", OPEN_GOP),
        ("mp4", "libx265", {"x265-params": "keyint=20:log-level=none"}),
        ("matroska", "libx264", {"g": "20"}),
        ("webm", "libvpx", {"g": "20"}),
        ("mpegts", "libx264", {"g": "20"}),
        ("flv", "libx264", {"g": "20"}),
        ("avi", "mpeg4", {"g": "20"}),
    ],
)
def test_a_clip_has_the_frames_that_decoding_from_the_start_gives(format, codec, options):
    data = video_file(panning(90, 64, 80) if codec == "libx265" else panning(90), format, codec, options=options)
    every = ffmpeg_frames(data)
    for first in (0, 1, 18, 19, 20, 21, 59, 80, 89):
        equal(clip(data, start=first / 30, frames=4), every[first : first + 4])
    equal(clip(data, start=1.05), every[31:])
    equal(clip(data, fps=10), every[::3])
    equal(clip(data, fps=8, start=1, frames=6), every[[30, 33, 37, 41, 45, 48]])
    equal(clip(data, fps=60, start=2.9), every[[87, 87, 88, 88, 89, 89]])
    with pytest.raises(SampleError, match="ends before `start: 3"):
        clip(data, start=3)
    for share, options, expected in [
        (0.0, {}, every[:5]),
        (0.5, {}, every[43:48]),
        (0.9999, {}, every[85:]),
        (0.9999, {"fps": 10}, every[77::3]),
        (0.9999, {"fps": 1}, every[::30]),
    ]:
        video = fetch(data, "mp4", kind="video", start="random", frames=5, **options)
        video.place(share)
        equal(video.decode(), expected)


def test_a_variable_frame_rate_goes_by_the_timestamps():
    data = video_file(panning(8), rate=10, options={"bf": "0"}, times=[0, 1, 2, 3, 10, 20, 21, 30])
    every = ffmpeg_frames(data)
    equal(clip(data, fps=2), every[[0, 3, 4, 4, 5, 6, 7]])
    for share, first in ((0.5, 3), (0.99, 5)):
        video = fetch(data, "mp4", kind="video", start="random", frames=3)
        video.place(share)
        equal(video.decode(), every[first : first + 3])


def test_a_clip_that_runs_into_a_cut_is_refused():
    data = video_file(panning(90), "matroska", options={"g": "10"})
    cut = data[: len(data) // 2]
    equal(clip(cut, frames=3), ffmpeg_frames(data)[:3])
    for start in (0.5, 2.5):
        with pytest.raises(SampleError, match=r"cut|damaged"):
            clip(cut, start=start)


class CountingSource:
    def __init__(self, data):
        self.data, self.n_read, self.error = data, 0, None

    def read(self, offset, size):
        if self.error and offset:
            raise self.error
        self.n_read += size
        return self.data[offset : offset + size]


def test_a_clip_of_a_long_video_reads_and_decodes_little_of_it(monkeypatch):
    data = video_file(panning(3000), options={"g": "30", "qp": "5", "preset": "ultrafast"})
    monkeypatch.setattr(member, "WHOLE_UP_TO", 0)
    monkeypatch.setattr(member, "_BUFFER_BYTES", 1 << 10)
    monkeypatch.setitem(vars(limits.MEMBER_BYTES), "value", 1000)
    decoded, seconds_shown = [], video_files.seconds_shown
    monkeypatch.setattr(video_files, "seconds_shown", lambda frame: decoded.append(frame) or seconds_shown(frame))
    source, selector = CountingSource(data), Selector({"field": "mp4", "as": "video", "start": 50.5, "frames": 8})
    sample = Sample.of_sources("k", ["mp4"], [source], [len(data)])
    equal(selector.read(sample), ffmpeg_frames(data)[1515:1523])
    assert len(decoded) < 40 and source.n_read < len(data) / 3

    source.error = OSError(5, "Input/output error")
    with pytest.raises(ShardError, match="Input/output error"):
        selector.read(sample)


def test_a_whole_clip_is_held_to_the_limit(monkeypatch):
    monkeypatch.setitem(vars(limits.SEQUENCE_BYTES), "value", 20_000)
    data = video_file(panning(10))
    with pytest.raises(SampleError, match="WDSPROC_MAX_SEQUENCE_BYTES"):
        clip(data)
    assert len(clip(data, frames=4)) == 4
