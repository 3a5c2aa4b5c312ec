"""What `inspect`, the report and `init` make of audio and video files."""

import base64
import io
import json

import av
import numpy as np
import pytest
import yaml
from report_page import report_on

from helpers import cli, npy, write_tar
from media import audio_file, panning, tones, video_file
from wdsproc.format.dataset.dataset import find_dataset
from wdsproc.format.dataset.reading import find_sample
from wdsproc.viewer.one_sample import describe_sample, sample_lines
from wdsproc.viewer.report import sounds
from wdsproc.viewer.starter import starter_recipe

STEREO = audio_file(tones(66150, 44100, 2), rate=44100)
SOUND_IN_MP4 = audio_file(tones(32000), "mp4", "aac")


def heard(address):
    """The seconds and the strongest pitch in a data address."""
    with av.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))) as file:
        frames = list(file.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    seconds = len(samples) / frames[0].sample_rate
    return seconds, np.abs(np.fft.rfft(samples)).argmax() / seconds


def tone(pitch, seconds, rate=8000):
    return np.sin(2 * np.pi * pitch * np.arange(seconds * rate) / rate, dtype=np.float32)[None] / 2


def test_one_samples_recordings_are_described(job):
    members = {"k.wav": STEREO, "k.voice": audio_file(tones(4000), "flac", "flac"), "k.mp4": video_file(panning(15))}
    write_tar(job.raw / "s.tar", members | {"k.mute.mp4": SOUND_IN_MP4, "k.mp3": b"<html>", "k.bin": b"\xff" * 99})
    found = describe_sample(*find_sample(find_dataset(job.raw), "k"))
    assert {name: field.get("recording") for name, field in found["fields"].items()} == {
        "wav": {"seconds": 1.5, "sample_rate": 44100, "channels": 2},
        "voice": {"seconds": 0.25, "sample_rate": 16000, "channels": 1},
        "mp4": {"seconds": 0.5, "width": 48, "height": 32},
        "mute.mp4": {"seconds": pytest.approx(2, abs=0.07), "sample_rate": 16000, "channels": 1},
        "mp3": None,
        "bin": None,
    }
    shown = "\n".join(sample_lines(found))
    assert "1.5 s, 44100 Hz, 2 channels" in shown and "0.5 s, 48 x 32 pixels" in shown
    assert shown.count("not a recording") == 1
    assert json.loads(cli("inspect", job.raw, "--key", "k", "--json").stdout) == found


def test_init_proposes_a_step_for_audio(job):
    for key, sound in (("a", STEREO), ("b", audio_file(tones(4000))), ("c", b"")):
        members = {"wav": sound, "talk.mp4": SOUND_IN_MP4, "film.mp4": video_file(panning(3)), "txt": b"some words"}
        write_tar(job.raw / f"{key}.tar", {f"{key}.{field}": data for field, data in members.items()})
    text = starter_recipe(str(job.raw))
    steps = yaml.safe_load(text)["steps"]
    assert steps["whisper"] == {"use": "audio", "from": "wav", "model": "openai/whisper-tiny"}
    uses = {step["from"]: step["use"] for step in steps.values()}
    assert uses == {"wav": "audio", "talk.mp4": "audio", "film.mp4": "frames", "txt": "text"}
    assert "0.25-1.5 s, 16000-44100 Hz, 1-2 channels" in text


def test_the_report_has_each_samples_own_sound_and_says_what_it_left_out(job):
    members = {
        "a.wav": audio_file(tone(300, 2), rate=8000),
        "b.aiff": audio_file(tone(500, 45), "aiff", "pcm_s16be", rate=8000),
        "c.mp4": audio_file(tone(700, 1), "mp4", "alac", rate=8000),
        "d.mp4": video_file(panning(3)),
    }
    write_tar(job.raw / "s.tar", members)
    report = report_on(job.raw, job.folder)
    found = [sound for card in report.data["cards"] for sound in card["sounds"]]
    assert "warning" not in report.printed
    np.testing.assert_allclose([heard(it["address"]) for it in found], [(2, 300), (30, 500), (1, 700)], rtol=0.01)
    assert [sound["note"] for sound in found] == ["wav", "aiff: only the first 30 s", "mp4"]

    write_tar(job.raw / "s.tar", {"a.wav": STEREO[:-999], "b.mp3": b"<html>", "b.x.npy": npy(np.ones(3))})
    report = report_on(job.raw, job.folder)
    assert "2 drawn samples could not be read" in report.printed
    assert "wav: the recording is cut" in report.cards["a"]["problems"][0]
    assert "mp3: not a recording" in report.cards["b"]["problems"][0]
    assert not any(card["sounds"] for card in report.data["cards"])


@pytest.mark.slow
def test_sounds_after_the_first_page_share_a_budget_and_name_what_they_leave_out(job, monkeypatch):
    monkeypatch.setattr(sounds, "_SHARED_SECONDS", 8)
    monkeypatch.setattr("wdsproc.viewer.report.page.CARDS_PER_PAGE", 0)
    sound = audio_file(tone(300, 5), rate=8000)

    def last_card(n_samples):
        write_tar(job.raw / "s.tar", {f"{n}.{field}": sound for n in range(n_samples) for field in ("wav", "b.wav")})
        return report_on(job.raw, job.folder).data["cards"][-1]

    for n_samples, seconds, note in ((1, 5, "wav"), (4, 2, "wav: only the first 2 s")):
        card = last_card(n_samples)
        (found,) = card["sounds"]
        assert heard(found["address"]) == pytest.approx((seconds, 300), rel=0.01) and found["note"] == note
        assert card["notes"] == ["To stay small, this page leaves out the sound of b.wav."]
    card = last_card(9)
    assert not card["sounds"] and card["notes"] == ["To stay small, this page leaves out the sound of wav, b.wav."]
