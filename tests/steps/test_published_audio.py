"""Step `audio` on published weights, in batches of mixed lengths, against transformers on each sound alone."""

import numpy as np
import pytest

import wdsproc
from audio_references import assert_close, codes, decoded, features, network, write_sounds

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("worker_in_process")]

MIXED = [3.21, 0.025, 1.5, 0.517, 2.0001]
MIMI = "kyutai/mimi"


@pytest.fixture(autouse=True)
def _free_models():
    yield
    network.cache_clear()


def run(job, model):
    job.write({"new": {"use": "audio", "from": "wav", "model": model, "batch_size": 8}}).run()
    return job.arrays()


@pytest.mark.parametrize("model", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_features(job, model):
    sounds, found = write_sounds(job, MIXED, 16000), run(job, model)
    for key, sound in sounds.items():
        assert_close(found[key], features(model, sound))


def test_mimis_codes_and_their_decoding(job):
    sounds, found = write_sounds(job, MIXED, 24000), run(job, MIMI)
    for key, sound in sounds.items():
        np.testing.assert_array_equal(found[key], codes(MIMI, sound))
    unfilled = codes(MIMI, sounds["00"], fills_last_frame=False)
    assert unfilled.shape == found["00"].shape == (41, 32) and (found["00"][:-1] == unfilled[:-1]).all()
    sound = wdsproc.AudioCodec.from_dataset(job.out, "new").decode(found["02"])
    assert_close(sound, decoded(MIMI, found["02"]))
    assert np.corrcoef(sound[: len(sounds["02"])], sounds["02"])[0, 1] > 0.8


def test_mimi_streams_a_long_sound_to_the_codes_of_one_pass(job):
    (sound,) = write_sounds(job, [33.3], 24000).values()
    np.testing.assert_array_equal(run(job, MIMI)["00"], codes(MIMI, sound))
