"""`as: audio` gives the samples that were stored, and refuses a file that lacks some."""

import gzip
import io
import struct
import wave

import av
import numpy as np
import pytest
import soxr

from media import audio_file, decode, fetch, ffmpeg_sound, film, panning, tones, video_file, with_cover
from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.audio import PendingAudio
from wdsproc.format.samples.options import Needs
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.samples.video import PendingVideo
from wdsproc.format.storage import limits

STEREO = tones(80_001, 48000, 2)
FASTSTART = {"movflags": "frag_keyframe+empty_moov"}  # Its index comes first, so a cut file can be opened.
# Each with the mean error that its codec makes.
FORMATS = [
    ("wav", "pcm_u8", 4e-3),
    ("wav", "pcm_s16le", 2e-5),
    ("wav", "pcm_s24le", 1e-7),
    ("wav", "pcm_s32le", 1e-8),
    ("wav", "pcm_f32le", 0),
    ("wav", "pcm_f64le", 0),
    ("wav", "pcm_mulaw", 4e-3),
    ("aiff", "pcm_s16be", 2e-5),
    ("flac", "flac", 2e-5),
    ("mp3", "libmp3lame", 0.02),
    ("ogg", "libopus", 0.01),
    ("ogg", "flac", 2e-5),
    ("ipod", "aac", 0.01),
    ("ipod", "alac", 2e-5),
    ("mp4", "libopus", 0.01),
    ("webm", "libopus", 0.01),
]


def sound(data, **options):
    return decode(data, "a", kind="audio", **options)


def mp3(samples, rate=48000, **more):
    return audio_file(samples, "mp3", "libmp3lame", rate, **more)


@pytest.mark.parametrize(("format", "codec", "error"), FORMATS)
def test_each_format_gives_its_samples_and_is_refused_when_cut(format, codec, error):
    data = audio_file(STEREO, format, codec, 48000)
    samples = sound(data, mono=False)
    assert samples.dtype == np.float32 and samples.shape == STEREO.shape and samples.flags.c_contiguous
    assert np.abs(samples - STEREO).mean() <= error
    assert np.array_equal(sound(data), (samples[0] + samples[1]) / 2)
    for share in (0.3, 0.6):
        with pytest.raises(SampleError, match=r"^a: .*cut"):
            sound(data[: int(share * len(data))])


def test_a_wav_from_the_standard_library_is_exact():
    integers = np.random.default_rng(0).integers(-(2**15), 2**15, (999, 3)).astype("<i2")
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((3, 2, 11025, 0, "NONE", ""))
        file.writeframes(integers.tobytes())
    assert np.array_equal(sound(buffer.getvalue(), mono=False), integers.T / 2**15)
    with pytest.raises(SampleError, match="declares 5,994 bytes of sound, and has 5,992"):
        sound(buffer.getvalue()[:-2])


def test_vorbis_and_surround_sound():
    vorbis = audio_file(STEREO, "ogg", "vorbis", 48000, {"strict": "experimental"})
    assert np.array_equal(sound(vorbis, mono=False), ffmpeg_sound(vorbis)[0])
    six = tones(5000, channels=6)
    assert np.allclose(sound(audio_file(six, "flac", "flac")), six.mean(axis=0), atol=2e-5)
    assert sound(audio_file(tones(5000, channels=8), "ipod", "aac"), mono=False).shape == (8, 5000)


@pytest.mark.parametrize("mono", [True, False])
@pytest.mark.parametrize("rate", [8000, 22050, 96000])
def test_blocks_are_bounded_and_join_to_what_soxr_makes_of_the_whole(rate, mono):
    source = tones(300_000, 22050, 2)
    data = audio_file(source, codec="pcm_f32le", rate=22050)
    expected = soxr.resample(source.mean(axis=0) if mono else source.T, 22050, rate).T
    assert np.array_equal(sound(data, sample_rate=rate, mono=mono), expected)
    pending = fetch(data, "a", kind="audio", sample_rate=1000, mono=mono)
    blocks = list(pending.blocks(rate))
    assert np.array_equal(np.concatenate(blocks, axis=-1), expected) and pending.own_rate() == 22050
    assert max(block.shape[-1] for block in blocks) < 100_000


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 0x7FFFF000, 0x80000000])
def test_a_wav_that_was_written_to_a_pipe_is_read_to_its_end(size):
    data = audio_file(STEREO, rate=48000)
    at = data.index(b"data") + 4
    streamed = data[:4] + struct.pack("<I", size) + data[8:at] + struct.pack("<I", size) + data[at + 4 :]
    assert np.array_equal(sound(streamed), sound(data))


def test_wavs_with_long_sizes_or_trailing_chunks():
    data, long = audio_file(STEREO, rate=48000), audio_file(STEREO, rate=48000, muxer={"rf64": "always"})
    assert np.array_equal(sound(long), sound(data))
    assert np.array_equal(sound(data + b"LIST\x04\0\0\0INFO"), sound(data))
    with pytest.raises(SampleError, match="is cut"):
        sound(long[:-100])


def test_a_vbr_mp3_without_a_header_is_not_held_to_the_length_that_ffmpeg_guesses():
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 400_000)).astype(np.float32)
    noise[:, :300_000] = 0
    data = mp3(noise, options={"abr": "1", "b": "128k"}, muxer={"write_xing": "0"})
    expected, _ = ffmpeg_sound(data)
    assert av.open(io.BytesIO(data)).duration / 1e6 * 48000 > 1.2 * expected.shape[1]
    assert np.array_equal(sound(data), expected[0])


@pytest.mark.parametrize(("format", "codec"), [("mp3", "libmp3lame"), ("flac", "flac"), ("mp4", "aac")])
def test_cover_art_changes_nothing(format, codec):
    assert np.array_equal(sound(with_cover(STEREO, format, codec)), sound(audio_file(STEREO, format, codec, 48000)))


ID3V2 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
ID3V1 = b"TAG" + b"a title".ljust(125, b"\0")
APE = b"APETAGEX" + struct.pack("<4I", 2000, 32, 0, 0) + bytes(8)


@pytest.mark.parametrize(("format", "codec"), [("mp3", "libmp3lame"), ("flac", "flac"), ("wav", "pcm_s16le")])
@pytest.mark.parametrize(("before", "after"), [(ID3V2, b""), (b"", ID3V1), (ID3V2, APE + ID3V1)], ids=["2", "1", "all"])
def test_tags_around_a_file_change_nothing(format, codec, before, after):
    data = audio_file(STEREO, format, codec, 48000)
    assert np.array_equal(sound(before + data + after), sound(data))
    with pytest.raises(SampleError, match="cut"):
        sound(before + data[: len(data) // 2])


def test_joined_mp3s_are_read_whole():
    assert len(sound(mp3(STEREO) + ID3V1 + mp3(STEREO))) >= 2 * STEREO.shape[1]


def test_a_change_of_rate_or_channels_in_mid_stream():
    bare = {"write_xing": "0", "id3v2_version": "0"}
    first, second = audio_file(tones(32000), "adts", "aac"), audio_file(tones(96000, 48000), "adts", "aac", 48000)
    expected = np.concatenate([ffmpeg_sound(first)[0][0], soxr.resample(ffmpeg_sound(second)[0][0], 48000, 16000)])
    samples = sound(first + second)
    assert samples.shape == expected.shape and np.abs(samples - expected).mean() < 0.01
    joined = mp3(STEREO, muxer=bare) + mp3(STEREO[:1], muxer=bare)
    assert len(sound(joined)) >= 2 * STEREO.shape[1]
    with pytest.raises(SampleError, match=r"changes from 2 to 1 channels.*`mono: true`"):
        sound(joined, mono=False)


@pytest.mark.parametrize("n_samples", [700, 5000, 5110, 5120, 5200])
def test_aac_in_mp4_has_no_padding(n_samples):
    assert sound(audio_file(tones(n_samples, 44100), "ipod", "aac", 44100)).shape == (n_samples,)


def test_apples_tag_says_where_aac_begins_and_ends():
    tag = {"iTunSMPB": f" 00000000 00000400 00000100 {4000:016X} 00000000"}
    muxer = {"use_editlist": "0", "movflags": "use_metadata_tags"}
    assert sound(audio_file(tones(5000), "mp4", "aac", muxer=muxer, metadata=tag)).shape == (4000,)


@pytest.mark.parametrize(("format", "codec"), [("flac", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus")])
def test_damage_in_the_middle_is_refused(format, codec):
    data = bytearray(audio_file(tones(200_000, 48000, 2), format, codec, 48000))
    data[len(data) // 2 : len(data) // 2 + 1500] = bytes(range(250)) * 6
    with pytest.raises(SampleError, match="damaged"):
        sound(bytes(data))


def test_a_videos_sound():
    source = tones(20_000, channels=2)
    assert np.abs(sound(film(10, {0: source}), mono=False) - source).mean() < 0.01
    with_gap = fetch(film(30, {0: source, 2: source}, "matroska", "pcm_s16le"), "mkv", kind="audio")
    assert with_gap.decode().shape == (40_000,) and with_gap.notices == {"recordings_with_gaps"}
    fragmented = film(10, {0: source}, muxer=FASTSTART)
    with pytest.raises(SampleError, match="cut"):
        sound(fragmented[:-1000])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a recording"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n", "not a recording"),
        (video_file(panning(3)), "has no sound"),
        (audio_file(tones(1))[:-6] + bytes(4), "has no samples"),
        (audio_file(np.full((1, 9), np.nan, np.float32), codec="pcm_f32le"), "NaN"),
        (audio_file(tones(9), rate=1), "sample rate of 1 Hz"),
    ],
    ids=range(6),
)
def test_what_is_no_sound_is_refused(data, message):
    with pytest.raises(SampleError, match=f"^a: .*{message}"):
        sound(data)


def test_the_limits_name_their_variables_and_leave_old_records_valid(monkeypatch):
    data, released = audio_file(tones(48000)), [1 << 30, 256 << 20, 1 << 27, 4 << 30]
    assert limits.sample_limits() == released
    monkeypatch.setitem(vars(limits.RECORDING_SECONDS), "value", 2)
    assert limits.sample_limits() == [*released, 2]
    with pytest.raises(SampleError, match="2 seconds; set WDSPROC_MAX_RECORDING_SECONDS"):
        sound(data)
    monkeypatch.setitem(vars(limits.RECORDING_SECONDS), "value", 3)
    assert len(sound(data)) == 48000
    monkeypatch.setitem(vars(limits.SEQUENCE_BYTES), "value", 100_000)
    with pytest.raises(SampleError, match="WDSPROC_MAX_SEQUENCE_BYTES"):
        sound(data)


def test_which_reader_gets_a_field():
    wav, mp4 = audio_file(tones(100)), film(3, {0: tones(100)})
    sample = Sample.from_bytes("k", {"wav": wav, "mp4": mp4, "speech": wav, "take": mp4, "wav.gz": gzip.compress(wav)})
    assert Selector("wav").read(sample) == wav
    for field in sample.fields:
        assert Selector(field, Needs(kinds=("audio",))).read(sample).shape == (100,)
        either = Selector(field, Needs(kinds=("video", "audio"))).fetch(sample)
        assert type(either) is (PendingVideo if field in ("mp4", "take") else PendingAudio)
    with pytest.raises(UsageError, match="`sample_rate` needs `as: audio`"):
        Selector({"field": "wav", "sample_rate": 16000})
