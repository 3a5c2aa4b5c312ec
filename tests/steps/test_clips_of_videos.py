"""Each clip of a video has exactly its frames, as a viewer shows them, and its sound in step."""

import io
import os
from fractions import Fraction

import av
import numpy as np
import pytest

from clip_cutting import cut
from media import (
    animation,
    audio_file,
    counting_frame,
    decode,
    ffmpeg_frames,
    ffmpeg_sound,
    film,
    number_shown,
    panning,
    tones,
    video_file,
    with_cover,
)
from wdsproc.errors import SampleError
from wdsproc.format.storage import limits

B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:keyint=25:scenecut=0"}
STEADY = list(range(95))
VARYING = np.cumsum([0, *np.random.default_rng(0).integers(1, 8, 59)]).tolist()
COLOURS = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200], [240, 240, 240], [15, 15, 15]], np.uint8)
BARS = np.tile(COLOURS.repeat(16, axis=0), (32, 1, 1))


def counting_video(times, format="mp4", codec="libx264", options=B_FRAMES, rate=30, size=(32, 48), **more):
    frames = [counting_frame(number, *size) for number in range(len(times))]
    return video_file(frames, format, codec, rate, options, times=times, **more)


def numbers(data):
    return list(map(number_shown, ffmpeg_frames(data)))


def timing(data):
    """The frames' times, and the video's length."""
    with av.open(io.BytesIO(data)) as container:
        (stream,) = container.streams.video
        assert stream.codec_context.name == "h264"
        return [frame.time for frame in container.decode(stream)], float(stream.duration * stream.time_base)


@pytest.mark.parametrize("stride", [1, 0.4, 1.5])
@pytest.mark.parametrize("times", [STEADY, VARYING], ids=["steady", "varying"])
@pytest.mark.parametrize(("format", "first"), [("mp4", 0), ("mp4", 7), ("matroska", 7), ("mpegts", 7)])
def test_each_clip_has_the_frames_of_its_time(format, times, first, stride):
    source = counting_video([first + time for time in times], format)
    clips = cut(source, "video", length=1, stride=stride)
    starts = range(0, times[-1] + 1 - 29, round(30 * stride))
    expected = [[at for at, time in enumerate(times) if start <= time < start + 30] for start in starts]
    assert list(map(numbers, clips.files)) == expected
    for data, span, frames in zip(clips.files, clips.spans, expected, strict=True):
        assert list(range(span["start_frame"], span["end_frame"])) == frames
        own_times, seconds = timing(data)
        assert np.add(own_times, span["start"]) == pytest.approx([times[at] / 30 for at in frames], abs=1e-3)
        assert seconds == pytest.approx(span["end"] - span["start"], abs=1e-4)


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("avi", "mpeg4", {"bf": "2"}),
        ("avi", "libx264", B_FRAMES),
        ("avi", "mjpeg", {"strict": "unofficial"}),
        ("flv", "libx264", B_FRAMES),
        ("webm", "libvpx-vp9", {"deadline": "realtime"}),
        ("mov", "libx265", {"x265-params": "log-level=none"}),
    ],
)
def test_other_containers_and_codecs(format, codec, options):
    # The H.265 encoder crashes on smaller frames.
    clips = cut(counting_video(range(48), format, codec, options, size=(96, 128)), "video", length=16 / 30)
    assert list(map(numbers, clips.files)) == [list(range(at, at + 16)) for at in (0, 16, 32)]
    assert not clips.counts


def test_frames_that_an_edit_list_hides_are_in_no_clip():
    clips = cut(counting_video(range(-5, 60)), "mp4", length=1)
    assert list(map(numbers, clips.files)) == [list(range(5, 35)), list(range(35, 65))]


def test_a_video_that_changes_size_keeps_that_of_its_first_frame():
    first, second = (counting_video(range(at, at + 30), "mpegts", size=(at + 2, 48)) for at in (30, 60))
    clips = cut(first + second, "video", length=0.5)
    assert [ffmpeg_frames(data).shape for data in clips.files] == [(15, 32, 48, 3)] * 4
    assert numbers(clips.files[-1]) == list(range(15, 30))


def test_an_interlaced_video_can_be_resized():
    source = counting_video(range(6), options={"flags": "+ildct+ilme"}, size=(64, 96))
    assert numbers(cut(source, "mp4", length=0.2, size=32).files[0]) == list(range(6))


def test_ntsc_frames_fall_on_the_right_side_of_each_cut():
    rate = Fraction(30000, 1001)
    clips = cut(counting_video(range(1030), rate=rate), "mp4", length=3, min_length=0)
    assert list(map(numbers, clips.files)) == [[n for n in range(1030) if n / rate // 3 == at] for at in range(12)]


def test_a_tail_is_kept_or_counted():
    source = counting_video(STEADY)
    assert cut(source, "mp4", length=1).counts == {"dropped_tails": 1, "dropped_seconds": pytest.approx(5 / 30)}
    kept = cut(source, "mp4", length=1, min_length=0.1)
    assert numbers(kept.files[-1]) == STEADY[90:] and not kept.counts
    assert [span["start"] for span in cut(source, "mp4", length=2, stride=0.5, min_length=0).spans] == [0, 0.5, 1, 1.5]
    assert cut(source, "mp4", length=4).files == []


def test_a_still_screen_is_shown_in_every_clip_that_it_lasts_through():
    clips = cut(counting_video([0, 1, 2, 200, 201, 239], options={"bf": "0"}), "mp4", length=2)
    assert list(map(numbers, clips.files)) == [[0, 1, 2], [2], [2], [3, 4, 5]]
    assert clips.times == [(0, 2), (2, 4), (4, 200 / 30), (200 / 30, 8)]


@pytest.mark.parametrize("fps", [8, 60])
@pytest.mark.parametrize("times", [STEADY, VARYING], ids=["steady", "varying"])
def test_fps_gives_the_frame_that_is_shown_at_each_tick(times, fps):
    clips = cut(counting_video(times), "mp4", length=1, fps=fps)
    assert len(clips.files) == (times[-1] + 1) // 30
    for at, data in enumerate(clips.files):
        ticks = range(at * fps, (at + 1) * fps)
        assert numbers(data) == [max(n for n, time in enumerate(times) if time * fps <= tick * 30) for tick in ticks]
        assert timing(data) == (pytest.approx(np.arange(fps) / fps), 1)


def clicks(seconds, rate, channels=1):
    """Silence, with a burst of 50 ms at 0.3 s after each whole second."""
    samples = tones(round(seconds * rate), rate, channels)
    return samples * ((np.arange(samples.shape[1]) / rate - 0.3) % 1 < 0.05)


def onset(data):
    samples, rate = ffmpeg_sound(data)
    loud = np.flatnonzero(np.abs(samples[0]) > 0.1)
    return loud[0] / rate if len(loud) else None


@pytest.mark.parametrize(
    ("sounds", "more", "onsets"),
    [
        ({0: 4}, {}, [0.3] * 4),
        ({1.2: 1.5}, {"format": "matroska", "codec": "pcm_s16le"}, [None, 0.5, 0.5, None]),
        ({0.5: 2}, {}, [0.8, 0.8, None, None]),
        ({0: 1, 2.4: 1.5}, {"format": "matroska", "codec": "pcm_s16le"}, [0.3, None, 0.7, 0.7]),
        ({0: 5}, {"first_frame": 2}, [0.1] * 4),
        ({10.1: 4}, {"first_frame": 100, "format": "mpegts"}, [0.4] * 4),
        ({0: 4}, {"format": "matroska", "codec": "libopus", "rate": 48000}, [0.3] * 4),
        ({0: 4}, {"format": "mov", "codec": "pcm_s16le", "rate": 17000}, [0.3] * 4),
    ],
    ids=["plain", "short", "late", "gap", "early", "broadcast", "opus", "odd rate"],
)
def test_the_sound_stays_in_step(sounds, more, onsets):
    source = film(40, {time: clicks(seconds, more.get("rate", 16000)) for time, seconds in sounds.items()}, **more)
    clips = cut(source, "video", length=1)
    assert list(map(numbers, clips.files)) == [list(range(at, at + 10)) for at in range(0, 40, 10)]
    assert list(map(onset, clips.files)) == pytest.approx(onsets, abs=0.003)
    for data in clips.files:
        assert len(decode(data, "mp4", kind="audio", sample_rate=16000)) == 16000


def test_overlapping_clips_keep_their_channels_and_sound_past_the_picture_is_counted():
    source = tones(48000, channels=6)
    clips = cut(film(20, {0: source}, "matroska", "pcm_s16le"), "mkv", length=1, stride=0.5)
    for data, start in zip(clips.files, (0, 8000, 16000), strict=True):
        samples = decode(data, "mp4", kind="audio", mono=False)
        errors = np.abs(samples - source[:, start : start + 16000]).mean(axis=1)
        assert np.delete(errors, 3).max() < 0.01  # The fourth channel of 5.1 holds only the lowest tones.
    assert clips.counts == {"videos_with_sound_beyond_the_picture": 1}


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_turned_video_is_stored_upright(degrees):
    frames = panning(3)
    source = video_file(frames, options={"crf": "0"}, prepare=lambda stream: stream.set_display_rotation(degrees))
    upright = np.rot90(ffmpeg_frames(source), degrees // 90, (1, 2))
    (data,) = cut(source, "mp4", length=0.1, quality=0).files
    assert np.array_equal(ffmpeg_frames(data), upright)
    assert np.array_equal(decode(data, "mp4", kind="video"), upright)
    (stored,) = cut(source, {"field": "mp4", "orientation": "stored"}, length=0.1, quality=0).files
    assert np.array_equal(decode(stored, "mp4", kind="video"), ffmpeg_frames(source))


@pytest.mark.parametrize(
    ("own", "size", "expected"),
    [((33, 47), None, (33, 47)), ((36, 64), 22, (22, 40)), ((64, 36), 21, (37, 21)), ((32, 48), [20, 20], (20, 20))],
)
def test_sizes(own, size, expected):
    (data,) = cut(counting_video(range(6), size=own, pix_fmt="yuv444p"), "mp4", length=0.2, size=size).files
    assert ffmpeg_frames(data).shape == (6, *expected, 3) and numbers(data) == list(range(6))


def tagged(matrix, range, pix_fmt):
    """Colour bars, converted to YUV by the standard's own formula."""
    red, blue = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}[matrix]
    r, g, b = BARS.transpose(2, 0, 1) / 255
    y = red * r + (1 - red - blue) * g + blue * b
    planes = np.stack([y, (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)])
    scales, offsets = ([219, 224, 224], [16, 128, 128]) if range == 1 else ([255] * 3, [0, 128, 128])
    frame = av.VideoFrame.from_ndarray(np.rint(planes.T * scales + offsets).T.astype(np.uint8), "yuv444p")
    frame.colorspace, frame.color_range = matrix, range
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", 10, {"crf": "1"}, height=32, width=80, pix_fmt=pix_fmt)
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, range
        container.mux([*stream.encode(frame.reformat(format=pix_fmt, dst_color_range=range)), *stream.encode()])
    return file.getvalue()


def colour_error(data):
    return np.abs(decode(data, "mp4", kind="video")[0, 8, 8::16].astype(int) - COLOURS).max()


@pytest.mark.parametrize("size", [None, [16, 80]])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv422p10le"])
@pytest.mark.parametrize(("matrix", "range"), [(1, 1), (1, 2), (6, 2), (9, 1)])
def test_colours_survive(matrix, range, pix_fmt, size):
    (data,) = cut(tagged(matrix, range, pix_fmt), "mp4", length=0.1, size=size, quality=1).files
    assert colour_error(data) <= 4
    frame = next(av.open(io.BytesIO(data)).decode(video=0))
    assert (frame.colorspace, frame.color_range) == (matrix, range) and frame.format.components[0].bits == 8


def test_rgb_grey_and_transparent_videos():
    def clip(frame, **more):
        return cut(video_file([frame], "mov", "png", 10, **more), "mov", length=0.1, quality=1).files[0]

    assert colour_error(clip(BARS, pix_fmt="rgb24")) <= 4
    grey = decode(clip(BARS[..., 0].copy(), source="gray", pix_fmt="gray"), "mp4", kind="video")
    assert np.abs(grey[0, 8, 8::16].astype(int) - COLOURS[:, :1]).max() <= 3
    hidden = clip(np.dstack([BARS, np.zeros_like(BARS[..., 0])]), source="rgba", pix_fmt="rgba")
    assert decode(hidden, "mp4", kind="video").min() >= 253


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_animations(format):
    source = animation(format, 6)
    clips = cut(source, {"field": format.lower(), "as": "video"}, length=0.2, quality=1)
    assert clips.times == [(0, 0.2), (0.2, 0.4), (0.4, 0.6)]
    joined = np.concatenate([decode(data, "mp4", kind="video") for data in clips.files])
    assert np.abs(joined.astype(int) - decode(source, "x", kind="video")).mean() < 8


def test_pixels_that_are_not_square_keep_their_shape():
    source = counting_video(
        range(3), prepare=lambda it: setattr(it.codec_context, "sample_aspect_ratio", Fraction(4, 3))
    )
    (data,) = cut(source, "mp4", length=0.1).files
    assert av.open(io.BytesIO(data)).streams.video[0].sample_aspect_ratio == Fraction(4, 3)


def test_the_bytes_depend_on_quality_and_not_on_the_cores():
    source = video_file(panning(30, 200, 300), options=B_FRAMES), film(20, {0: tones(32000, channels=2)})
    before, cores = [cut(data, "mp4", length=0.5, size=180).files for data in source], os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert [cut(data, "mp4", length=0.5, size=180).files for data in source] == before
    finally:
        os.sched_setaffinity(0, cores)
    assert len(cut(source[0], "mp4", length=0.5, size=180, quality=35).files[0]) < len(before[0][0]) / 2


def test_bad_videos_are_rejected(monkeypatch):
    whole, segment = counting_video(STEADY, "matroska"), counting_video(STEADY, "mpegts")
    for data, message in [
        (whole[: len(whole) * 3 // 4], "cut"),
        (segment + segment, "timestamps go back at 3.1"),
        (audio_file(tones(9000), "mp4", "aac"), "no video stream.*`as: audio`"),
        (with_cover(tones(9000, channels=2), "mp4", "aac"), "cover.*`as: audio`"),
        (b"not a video", "not a video"),
    ]:
        with pytest.raises(SampleError, match=f"^mp4: .*{message}"):
            cut(data, "mp4", length=1)
    monkeypatch.setitem(vars(limits.RECORDING_SECONDS), "value", 2)
    with pytest.raises(SampleError, match="WDSPROC_MAX_RECORDING_SECONDS"):
        cut(whole, "mp4", length=1)
