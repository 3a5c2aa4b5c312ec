"""Clips of recordings and arrays, and the step's options."""

import gzip
import io
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soxr

from clip_cutting import clips_step, cut, results
from helpers import ROOT, encoded, load, npy, picture
from media import audio_file, decode, ffmpeg_sound, film, tones
from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.sample import Sample
from wdsproc.steps.pins import Pins


def joined(files):
    return np.concatenate([ffmpeg_sound(data)[0] for data in files], axis=1)


@pytest.mark.parametrize(
    ("format", "codec", "rate", "channels"),
    [
        ("wav", "pcm_s16le", 22050, 1),
        ("wav", "pcm_s24le", 17001, 6),
        ("flac", "flac", 44100, 2),
        ("mp3", "libmp3lame", 44100, 2),
        ("ogg", "libopus", 48000, 1),
    ],
)
def test_audio_clips_join_to_the_source(format, codec, rate, channels):
    source = audio_file(tones(150_001, rate, channels), format, codec, rate)
    clips, (expected, _) = cut(source, format, length=0.33, min_length=0), ffmpeg_sound(source)
    assert np.array_equal(joined(clips.files), np.rint(expected * 2**15) / 2**15) and not clips.counts
    assert all(data.startswith(b"fLaC") and ffmpeg_sound(data)[1] == rate for data in clips.files)
    for at, span in enumerate(clips.spans):
        assert abs(span["start_sample"] - at * 0.33 * rate) <= 0.5001 and span["start"] == span["start_sample"] / rate


@pytest.mark.parametrize("n_left", [1, 15, 16, 1153])
def test_the_shortest_tails_can_be_read(n_left):
    source = audio_file(tones(16000 + n_left))
    last = cut(source, "wav", length=1, min_length=0).files[-1]
    assert np.array_equal(decode(last, "flac", kind="audio"), ffmpeg_sound(source)[0][0, 16000:])


@pytest.mark.parametrize(
    ("options", "spans", "n_dropped"),
    [
        ({"length": 4}, [(0, 4), (4, 8)], 2),
        ({"length": 5}, [(0, 5), (5, 10)], 0),
        ({"length": 4, "min_length": 2}, [(0, 4), (4, 8), (8, 10)], 0),
        ({"length": 4, "min_length": 3}, [(0, 4), (4, 8)], 2),
        ({"length": 6, "stride": 3}, [(0, 6), (3, 9)], 1),
        ({"length": 6, "stride": 2, "min_length": 1}, [(0, 6), (2, 8), (4, 10)], 0),
        ({"length": 6, "stride": 3, "min_length": 1}, [(0, 6), (3, 9), (6, 10)], 0),
        ({"length": 2, "stride": 6}, [(0, 2), (6, 8)], 0),
        ({"length": 3, "stride": 8}, [(0, 3)], 2),
        ({"length": 11}, [], 0),
        ({"length": 99, "min_length": 10}, [(0, 10)], 0),
    ],
)
def test_arrays_recordings_and_videos_are_cut_at_the_same_places(options, spans, n_dropped):
    array, sound = np.arange(30).reshape(10, 3), tones(160_000)
    wav = audio_file(sound)
    rows, sounds = cut(npy(array), "x.npy", **options), cut(wav, "wav", **options)
    videos = cut(film(100, {0: sound[:, :100]}), "mp4", **options)
    for clips, unit in ((rows, "rows"), (sounds, "seconds"), (videos, "seconds")):
        assert clips.times == spans
        assert clips.counts == ({"dropped_tails": 1, f"dropped_{unit}": n_dropped} if n_dropped else {})
    for (start, end), row_file, sound_file in zip(spans, rows.files, sounds.files, strict=True):
        assert row_file == npy(array[start:end])
        assert np.array_equal(joined([sound_file]), ffmpeg_sound(wav)[0][:, start * 16000 : end * 16000])


def test_the_selector_can_mix_and_resample_a_videos_sound():
    sound = tones(32000, channels=2)
    source, selector = film(20, {0: sound}, "matroska", "pcm_f32le"), {"field": "mkv", "as": "audio"}
    assert np.abs(joined(cut(source, selector, length=1).files) - sound).max() <= 2**-16
    mixed = cut(source, selector | {"mono": True, "sample_rate": 8000}, length=1)
    assert np.abs(joined(mixed.files) - soxr.resample(sound.mean(axis=0), 16000, 8000)).max() <= 2**-16
    identities = [clips_step(selector | more, length=1).identity(Pins({})) for more in ({}, {"mono": True})]
    assert identities[0] != identities[1]


def test_samples_beyond_full_scale_are_limited_and_counted():
    sound = tones(32000) * np.repeat(np.float32([1, 4]), 16000)
    clips = cut(audio_file(sound, codec="pcm_f32le"), "wav", length=1)
    assert np.abs(joined(clips.files) - sound.clip(-1, 1)).max() <= 2**-15
    assert clips.counts == {"clips_limited_to_full_scale": 1}


def test_a_cut_recording_is_rejected_also_if_the_cut_lies_past_the_last_clip():
    source = audio_file(tones(16000 * 20), "mp3", "libmp3lame")
    with pytest.raises(SampleError, match=r"^mp3: the recording is cut"):
        cut(source[:-2000], "mp3", length=1, stride=100)


WIDE = np.dtype([(f"column {number}", ">i2") for number in range(80)])


@pytest.mark.parametrize(
    "array",
    [
        np.arange(7, dtype=np.float16),
        np.arange(42, dtype=">f8").reshape(7, 2, 3),
        np.asfortranarray(np.arange(21, dtype=">u4").reshape(7, 3)),
        np.array(list("abcdefg")),
        np.arange(7).astype("datetime64[s]"),
        np.arange(560, dtype=">i2").view(WIDE),
    ],
    ids=lambda array: array.dtype.str,
)
def test_arrays_keep_their_dtype_and_bytes(array):
    parts = list(map(load, cut(npy(array), "npy", length=3, min_length=1).files))
    assert [(part.dtype, part.shape[1:]) for part in parts] == [(array.dtype, array.shape[1:])] * 3
    assert b"".join(part.tobytes() for part in parts) == array.tobytes()


def test_arrays_inside_other_files():
    array = np.arange(8, dtype=np.int8)
    np.savez(buffer := io.BytesIO(), x=array)
    for data, source in ((gzip.compress(npy(array)), "npy.gz"), (buffer.getvalue(), "npz:x")):
        assert cut(data, source, length=4).files == [npy(array[:4]), npy(array[4:])]


@pytest.mark.slow
@pytest.mark.parametrize("field", ["npy", "wav"])
def test_a_long_source_is_never_whole_in_memory(field):
    silence = np.zeros((1, 6_000_000), np.float32)
    data = npy(silence.T) if field == "npy" else audio_file(silence, codec="pcm_f32le")
    unit = 16000 if field == "npy" else 1
    sample = Sample.from_bytes("k", {field: data})
    clips = results(sample, field, length=4 * unit, stride=3 * unit)
    tracemalloc.start()
    n_clips, (_, peak) = sum(1 for _ in clips), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert n_clips == 124 and peak < len(data) / 4


@pytest.mark.slow
def test_finished_clips_hold_no_memory_in_ffmpeg():
    """A worker seldom collects garbage. Only a fresh process shows what that would keep."""
    code = """
import gc
from bench.steps import peak_megabytes
from clip_cutting import Sample, results
from media import audio_file, tones
sample = Sample.from_bytes("k", {"wav": audio_file(tones(48000 * 15, 48000, 2), rate=48000)})
gc.disable()
peaks = [peak_megabytes() for _ in results(sample, "wav", length=10, stride=0.05)]
print(peaks[-1] - peaks[5])
"""
    paths = f"import sys; sys.path += {[str(ROOT / 'tests'), str(ROOT / 'tools')]}"
    assert float(subprocess.check_output([sys.executable, "-c", paths + code])) < 20


@pytest.mark.parametrize(
    ("data", "source", "length", "message"),
    [
        (npy(np.arange(9))[:-1], "npy", 2, "npy: the array is cut"),
        (npy(np.array([{}, {}])), "npy", 1, "pickled"),
        (npy(np.float32(1)), "npy", 1, "no rows"),
        (npy(np.arange(9)), "npy", 2.5, "whole numbers"),
        (b"some words", "txt", 1, "only a video, a recording or an array"),
        (encoded(picture(0)), "jpg", 1, "`as: video`"),
        (audio_file(tones(900), rate=200), "wav", 0.001, "at least one sample"),
    ],
    ids=range(7),
)
def test_what_cannot_be_cut_is_rejected(data, source, length, message):
    with pytest.raises(SampleError, match=message):
        cut(data, source, length=length)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("mp4", {"length": 0}, "length"),
        ("mp4", {"min_length": 3}, "more than `length`"),
        ("mp4", {"quality": 90}, "CRF"),
        ("npy", {"dtype": "float16"}, "keep its dtype"),
        ("wav", {"fps": 8}, "`fps` is for videos"),
        ({"field": "mp4", "as": "audio"}, {"quality": 20}, "`quality` is for videos"),
        ({"field": "mp4", "fps": 4}, {"fps": 8}, "given twice"),
        ({"field": "mp4", "start": 4}, {}, "take `start` out"),
        ({"field": "mkv", "as": "raw"}, {}, "`as: raw` gives none"),
        ({"field": "mp4", "sample_rate": 8000}, {}, "needs `as: audio`"),
    ],
)
def test_options_that_make_no_sense_are_refused(source, options, message):
    with pytest.raises(UsageError, match=message):
        clips_step(source, **{"length": 2} | options)
