"""Step `audio` and `AudioCodec` on small seeded models, against transformers on each sound alone."""

import json
import shutil
import tracemalloc
from functools import cache

import numpy as np
import pytest
import soxr
import torch
from safetensors.torch import load_file, save_file

import wdsproc
from audio_references import assert_close, codes, decoded, features, network, write_sounds
from bench.random_audio import save_audio_model
from bench.sounds import as_wav, babble
from helpers import encoded, load_step, npy, picture, write_tar
from wdsproc.analysis.search import search
from wdsproc.format.samples.selectors import Selector
from wdsproc.models.audio.codecs import Mimi
from wdsproc.models.audio.windows import Windowing

pytestmark = pytest.mark.usefixtures("worker_in_process")

MIXED = [1.3, 0.025, 2.0, 0.517, 0.08, 1.3, 1.0001]
VARIANTS = {
    "wav2vec2-large": {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
    "hubert-batch-norm": {"conv_pos_batch_norm": True},
    "encodec-looking-ahead": {"use_causal_conv": False},
    "dac-odd-stride": {"downsampling_ratios": [2, 4, 5, 8]},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    return cache(lambda name: str(save_audio_model(name.split("-")[0], folder / name, **VARIANTS.get(name, {}))))


def run(job, location, source="wav", **options):
    return job.write({"new": {"use": "audio", "from": source, "model": location, **options}}, max_rejects=100).run()


def rate_of(location):
    return getattr(network(location).config, "sampling_rate", 16000)


@pytest.mark.parametrize("name", ["whisper", "wav2vec2", "wav2vec2-large", "hubert", "hubert-batch-norm"])
def test_features_in_a_mixed_batch_are_those_of_each_sound_alone(job, model, name):
    if name == "hubert-batch-norm":  # Untrained, it would leave zeros as they are.
        weights = load_file(path := f"{model(name)}/model.safetensors")
        save_file(weights | {"encoder.pos_conv_embed.batch_norm.bias": torch.ones(16)}, path)
    sounds = write_sounds(job, MIXED, 16000)
    run(job, model(name), batch_size=8)
    found = job.arrays()
    for key, sound in sounds.items():
        assert found[key].dtype == np.float32
        assert_close(found[key], features(model(name), sound))
    assert job.info()["steps"]["new"]["constants"] == {"sample_rate": 16000, "frame_rate": 50, "resampler": "soxr HQ"}


@pytest.mark.parametrize("name", ["whisper", "wav2vec2", "wav2vec2-large"])
@pytest.mark.parametrize("layer", [0, -2, 2])
def test_a_layer_is_an_index_into_the_hidden_states(model, name, layer):
    sound = babble(0, 0.5, 16000)
    (result,) = load_step({"use": "audio", "model": model(name), "layer": layer, "array_rate": 16000})([[sound]], 1)
    assert_close(result.outputs[""], features(model(name), sound, layer))


@pytest.mark.parametrize("name", ["mimi", "encodec", "encodec-looking-ahead", "dac", "dac-odd-stride"])
def test_codes_in_a_mixed_batch_are_those_of_each_sound_alone_and_decode(job, model, name):
    sounds = write_sounds(job, MIXED, rate_of(model(name)))
    run(job, model(name), batch_size=8, dtype="float16")
    found = job.arrays()
    for key, sound in sounds.items():
        assert found[key].dtype == np.int16
        np.testing.assert_array_equal(found[key], codes(model(name), sound))
    assert found["02"].shape[1] == 4 and len(np.unique(found["02"][:, 0])) > 8

    codec = wdsproc.AudioCodec.from_dataset(job.out, "new")
    sound, expected = codec.decode(found["02"]), decoded(model(name), found["02"])
    assert sound.dtype == np.float32 and len(sound) == round(len(found["02"]) / codec.frame_rate * codec.sample_rate)
    assert_close(sound[: len(expected)], expected)
    batch = codec.decode(torch.tensor(np.stack([found["00"], found["05"]]))[..., :2])
    assert_close(batch[1, :1000], decoded(model(name), found["05"][:, :2])[:1000])

    run(job, model(name), codebooks=3)
    np.testing.assert_array_equal(job.arrays()["02"], found["02"][:, :3])


def test_whisper_takes_a_long_sound_in_windows_and_pools_all_of_its_frames(job, model):
    sounds = write_sounds(job, [30, 61.5], 16000)
    whole = {"use": "audio", "from": "wav", "model": model("whisper"), "batch_size": 3}
    job.write({"new": whole, "pooled": whole | {"pool": "mean"}}).run()
    for key, sound in sounds.items():
        windows = [sound[start : start + 480_000] for start in range(0, len(sound), 480_000)]
        expected = np.concatenate([features(model("whisper"), window) for window in windows])
        assert len(expected) == len(sound) // 320
        assert_close(job.arrays()[key], expected)
        assert_close(job.arrays("pooled.npy")[key], expected.mean(axis=0))


def test_wav2vec2_takes_a_long_sound_in_windows_with_context(job, model):
    (sound,) = write_sounds(job, [60.01], 16000).values()
    run(job, model("wav2vec2"))
    first, last = features(model("wav2vec2"), sound[: 60 * 16000]), features(model("wav2vec2"), sound[50 * 16000 :])
    assert_close(found := job.arrays()["00"], np.concatenate([first[: 55 * 50], last[5 * 50 :]]))
    assert len(found) == (len(sound) - 400) // 320 + 1


@pytest.mark.parametrize("name", ["mimi", *(pytest.param(it, marks=pytest.mark.slow) for it in ("dac", "encodec"))])
def test_the_codes_of_long_sounds_are_those_of_one_pass(job, model, name):
    """For EnCodec that holds only because this LSTM forgets within the context."""
    sounds = write_sounds(job, [61.01, 0.7, 30.5], rate_of(model(name)))
    run(job, model(name), batch_size=8)
    for key, sound in sounds.items():
        np.testing.assert_array_equal(job.arrays()[key], codes(model(name), sound))


def test_mimi_streams_on_rightly_after_running_out_of_memory(job, model, monkeypatch):
    encode, sizes = Mimi.encode, []

    def failing_late(self, sounds, windows):
        frames = encode(self, sounds, windows)
        sizes.append(len(sounds))
        if len(sizes) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return frames

    monkeypatch.setattr(Mimi, "encode", failing_late)
    (sound,) = write_sounds(job, [95], 24000).values()
    run(job, model("mimi"), batch_size=6)
    assert sizes == [2, 2, 1, 1]
    np.testing.assert_array_equal(job.arrays()["00"], codes(model("mimi"), sound))


@pytest.mark.parametrize("context", [(0, 0), (3, 1)])
def test_windows_keep_each_frame_once_however_the_blocks_fall(context):
    windowing, random = Windowing(4, 10, *context), np.random.default_rng(0)
    for n_samples in range(130):
        sound = np.arange(n_samples, dtype=np.float32)
        windows = list(windowing.cut(np.split(sound, np.sort(random.integers(0, n_samples + 1, 3)))))
        np.testing.assert_array_equal(np.concatenate([it.samples[::4][it.kept] for it in windows]), sound[::4])
        assert max(len(window.samples) for window in windows) <= 40 and (len(windows) == 1) == (n_samples <= 40)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("whisper", {"pool": "mean"}), ("mimi", {})])
def test_a_long_sound_is_never_whole_in_memory(job, model, name, options):
    write_tar(job.raw / "s.tar", {"0.wav": as_wav(np.tile(babble(0, 10, 8000), 120), 8000)})
    load_step({"use": "audio", "model": model(name)})  # Imports are not counted.
    tracemalloc.start()
    try:
        assert run(job, model(name), **options).n_out == 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1200 * rate_of(model(name)) * 4 * 0.7
    assert job.info()["steps"]["new"]["counts"]["frames"] == 1200 * (50 if name == "whisper" else 12.5)


def test_files_and_arrays_are_mixed_down_and_resampled(job, model):
    left, right = babble(0, 2.5, 44100), babble(1, 2.5, 44100)
    mono = (left + right) / 2
    members = {"file.wav": as_wav(np.stack([left, right], axis=1), 44100), "array.npy": npy(mono.astype(np.float64))}
    write_tar(job.raw / "s.tar", members)
    run(job, model("wav2vec2"), "wav;npy", array_rate=44100)
    for key in ("file", "array"):
        assert_close(job.arrays()[key], features(model("wav2vec2"), soxr.resample(mono, 44100, 16000)))


def test_bad_samples_are_rejected_with_their_cause(job, model):
    sound = babble(0, 1, 16000)
    bad = {
        "short.wav": (as_wav(sound[:399], 16000), "399 samples at 16000 Hz, and the model needs at least 400"),
        "cut.wav": (as_wav(sound, 16000)[:9000], "cut"),
        "picture.wav": (encoded(picture(0)), "not a recording"),
        "empty.npy": (npy(sound[:0]), "0 samples"),
        "nan.npy": (npy(sound * np.nan), "NaN"),
        "integers.npy": (npy(np.zeros(999, np.int16)), "a float array (N,)"),
        "stereo.npy": (npy(np.stack([sound, sound])), "a float array (N,)"),
    }
    write_tar(job.raw / "s.tar", {name: data for name, (data, _) in bad.items()} | {"good.npy": npy(sound)})
    run(job, model("wav2vec2"), "wav;npy", array_rate=16000)
    assert list(job.arrays()) == ["good"]
    for name, (_, cause) in bad.items():
        assert cause in job.rejected()[name.split(".")[0]]["reason"]
    (outcome,) = load_step({"use": "audio", "model": model("wav2vec2")})([[sound]], 1)
    assert "no sample rate. Give the step its `array_rate`" in str(outcome)


@pytest.mark.parametrize(
    ("name", "options", "config", "message"),
    [
        ("mimi", {"pool": "mean"}, {}, "is a codec"),
        ("dac", {"layer": 0}, {}, "is a codec"),
        ("encodec", {"codebooks": 5}, {}, "from 1 to 4"),
        ("whisper", {"codebooks": 1}, {}, "is for a codec"),
        ("hubert", {"layer": 3}, {}, "between -3 and 2"),
        ("hubert", {}, {"model_type": "bert"}, "knows whisper"),
        ("hubert", {}, {"num_hidden_layers": 3}, "lacks weights"),
        ("encodec", {}, {"normalize": True}, "could not be decoded"),
        ("encodec", {}, {"audio_channels": 2}, "stereo"),
        ("mimi", {"from": {"field": "wav", "as": "audio", "sample_rate": 8000}}, {}, "at the model's rate"),
    ],
)
def test_what_cannot_work_is_refused(job, model, name, options, config, message):
    path = shutil.copytree(model(name), job.folder / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(wdsproc.UsageError, match=message):
        load_step({"use": "audio", "model": str(path.parent), **options})


def test_features_are_searched_and_only_codes_are_decoded(job, model):
    voices = {f"{pitch}-{seed}": babble(seed, 1, 16000, pitch) for pitch in (90, 300) for seed in range(2)}
    voices["quieter"] = voices["300-1"] / 2
    write_tar(job.raw / "s.tar", {f"{key}.wav": as_wav(sound, 16000) for key, sound in voices.items()})
    step = {"use": "audio", "from": "wav", "model": model("wav2vec2")}
    steps = {"new": step, "pooled": step | {"pool": "mean"}, "codes": step | {"model": model("mimi")}}
    job.write(steps).run()
    for field in ("new.npy", "pooled.npy"):
        assert search(job.out, Selector(field), None, "quieter", top=1)[0].key == "300-1"
    with pytest.raises(wdsproc.UsageError, match="takes no text"):
        search(job.out, Selector("pooled.npy"), "a voice", None)
    with pytest.raises(wdsproc.UsageError, match=r"no audio codec step 'new'\. It has: codes"):
        wdsproc.AudioCodec.from_dataset(job.out, "new")
    codec, frames = wdsproc.AudioCodec.from_dataset(job.out), job.arrays("codes.npy")["quieter"]
    for wrong in (frames.T, frames.astype(np.float32), frames[:0], frames - 64, frames + 64):
        with pytest.raises(wdsproc.UsageError, match="codes"):
            codec.decode(wrong)

    written = job.shard_bytes()
    summary = job.write(steps | {"codes": steps["codes"] | {"codebooks": 4}}).run()
    assert not any(summary.encoded.values()) and job.shard_bytes() == written
