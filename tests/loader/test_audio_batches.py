"""Recordings in the loader and in a user's step."""

import numpy as np
import pytest

import wdsproc
from helpers import write_tar
from media import audio_file, tones
from wdsproc.errors import SampleError

LENGTHS = [900, 4000, 1000, 4100]
FILES = {f"{at}.wav": audio_file(tones(length, channels=2), codec="pcm_f32le") for at, length in enumerate(LENGTHS)}


def dataset(folder, members=FILES, **options):
    write_tar(folder / "a.tar", members)
    return wdsproc.ShardDataset(folder, fields={"sound": {"field": "wav", "as": "audio", **options}})


@pytest.mark.parametrize("mono", [True, False])
def test_batches_are_padded_in_time_and_have_their_lengths(tmp_path, mono):
    sounds = dataset(tmp_path, mono=mono)
    for source in (sounds, sounds.where("wav.seconds > 0"), wdsproc.Blend([sounds], weights=[1])):
        (batch,) = wdsproc.make_loader(source, batch_size=4, shuffle=False)
        assert set(batch) == {"__key__", "sound", "sound_length"}
        for key, padded, length in zip(batch["__key__"], batch["sound"], batch["sound_length"], strict=True):
            expected = tones(LENGTHS[int(key)], channels=2)
            assert np.array_equal(padded[..., :length], expected.mean(axis=0) if mono else expected)
            assert not padded[..., length:].any()


@pytest.mark.parametrize("length", ["sound", "wav.seconds * 8000"])
def test_similar_length_counts_samples_and_not_channels(tmp_path, length):
    loader = wdsproc.make_loader(dataset(tmp_path, mono=False, sample_rate=8000), batch_size=2, similar_length=length)
    assert sorted(sorted(batch["sound_length"].tolist()) for batch in loader) == [[450, 500], [2000, 2050]]


def test_a_cut_file_is_named(tmp_path):
    with pytest.raises(SampleError, match=r"a\.tar: key 0: wav: the recording is cut"):
        dataset(tmp_path, {"0.wav": FILES["0.wav"][:-8]})[0]


def test_a_users_step_gets_samples_and_a_cut_file_is_rejected(job, worker_in_process):
    write_tar(job.raw / "a.tar", FILES | {"cut.wav": FILES["0.wav"][:-8]})
    selector = {"field": "wav", "as": "audio", "sample_rate": 8000}
    job.own("def step(sounds): return [np.array(sound.shape) for sound in sounds]", selector).run()
    assert [shape.tolist() for shape in job.arrays().values()] == [[length // 2] for length in LENGTHS]
    assert list(job.rejected()) == ["cut"]
