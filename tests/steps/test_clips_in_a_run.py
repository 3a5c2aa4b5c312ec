"""The step `clips` from shards to shards, and on to the loader."""

import json

import numpy as np

import wdsproc
from helpers import npy, write_tar
from media import audio_file, ffmpeg_frames, ffmpeg_sound, film, number_shown, tones


def test_a_shard_of_mixed_sources(job, worker_in_process):
    wav, array = audio_file(tones(70_000, channels=2)), np.arange(5)
    sources = {"film.mp4": film(45, {0: tones(72000)}), "talk.wav": wav, "rows.npy": npy(array)}
    sources |= {"short.wav": audio_file(tones(100)), "cut.wav": wav[:-4]}
    members = {}
    for name, data in sources.items():
        members |= {name: data, f"{name.partition('.')[0]}.txt": name.encode()}
    write_tar(job.raw / "a.tar", members)
    job.write({"clip": {"use": "clips", "from": "mp4;wav;npy", "length": 2}}).run()
    found = job.members()
    kinds = {"film": "mp4", "talk": "flac", "rows": "npy"}
    assert set(found) == {
        f"{key}-{number:04d}.{field}"
        for key, extension in kinds.items()
        for number in range(2)
        for field in ("txt", f"clip.{extension}", "clip_span.json")
    }
    assert list(map(number_shown, ffmpeg_frames(found["film-0001.clip.mp4"]))) == list(range(20, 40))
    assert np.array_equal(ffmpeg_sound(found["talk-0001.clip.flac"])[0], ffmpeg_sound(wav)[0][:, 32000:64000])
    assert found["rows-0001.clip.npy"] == npy(array[2:4]) and found["talk-0001.txt"] == b"talk.wav"
    assert json.loads(found["film-0001.clip_span.json"]) == {"start": 2, "end": 4, "start_frame": 20, "end_frame": 40}
    assert list(job.rejected()) == ["cut"]
    counts = job.info()["steps"]["clip"]["counts"]
    assert counts.items() >= {"clips": 6, "dropped_tails": 3, "dropped_seconds": 0.875, "dropped_rows": 1}.items()
    assert not job.run().workers


def test_later_steps_and_the_loader_read_the_clips(job, worker_in_process):
    wav = audio_file(tones(40_000))
    write_tar(job.raw / "a.tar", {"talk.wav": wav})
    job.code("def peak(sounds): return [sound.max() for sound in sounds]")
    sound = {"field": "clip.flac", "as": "audio"}
    clip = {"use": "clips", "from": "wav", "length": 1, "min_length": 0}
    job.write({"clip": clip, "peak": {"use": "steps.py:peak", "from": sound}}).run()
    dataset = wdsproc.ShardDataset(job.out, fields={"sound": sound, "peak": "peak.npy"})
    (batch,) = wdsproc.make_loader(dataset, batch_size=3, shuffle=False)
    assert batch["sound_length"].tolist() == [16000, 16000, 8000]
    assert np.array_equal(batch["sound"].flatten()[:40_000], ffmpeg_sound(wav)[0][0])
    assert np.array_equal(batch["peak"], batch["sound"].amax(dim=1))
