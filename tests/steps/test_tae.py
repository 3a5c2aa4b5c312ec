"""The causal TAE, step `motion` and `MotionCodec`, against MotionStreamer's own outputs for a tiny checkpoint."""

import shutil

import numpy as np
import pytest
import torch

from helpers import ROOT, Job, load_step, npy, write_tar
from wdsproc import MotionCodec, SampleError, ShardDataset, UsageError
from wdsproc.steps.files import local_file, pinned
from wdsproc.steps.pins import Pins

DATA = ROOT / "tests/data/motion"
VECTORS = dict(np.load(DATA / "tae_vectors.npz"))
LENGTHS = VECTORS["lengths"].tolist()
MEAN, STD = np.linspace(-1, 1, 272), np.linspace(0.5, 2, 272)
CLIPS = [VECTORS[f"normalised_{length}"] * STD + MEAN for length in LENGTHS]


def close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def with_end(name, length):
    return np.concatenate([VECTORS[f"{name}_{length}"], VECTORS[f"end_{name}"]])


@pytest.fixture
def step(tmp_path):
    np.save(tmp_path / "Mean.npy", MEAN)
    np.save(tmp_path / "Std.npy", STD)
    files = {
        "checkpoint": shutil.copy(DATA / "tiny_tae.pth", tmp_path),
        "mean": tmp_path / "Mean.npy",
        "std": tmp_path / "Std.npy",
    }
    return {"use": "motion", "from": "motion.npy"} | {name: str(path) for name, path in files.items()}


def encode(step, clips, keys=None, batch_size=4):
    return load_step(step)([clips, keys or list(map(str, range(len(clips))))], batch_size)


@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_mu_logvar_and_the_end_latent_in_mixed_batches(step, batch_size):
    for length, result in zip(LENGTHS, encode(step | {"logvar": True}, CLIPS, batch_size=batch_size), strict=True):
        close(result.outputs[""], with_end("mu", length))
        close(result.outputs["logvar"], with_end("logvar", length))


def test_logvar_is_clamped(step):
    (result,) = encode(step | {"logvar": True, "end_latent": False}, [VECTORS["loud_input"] * STD + MEAN])
    close(result.outputs[""], VECTORS["loud_mu"], 1e-3)
    close(result.outputs["logvar"], VECTORS["loud_logvar"], 1e-3)


def test_the_real_statistics(step, reference):
    vectors, folder = np.load(reference / "motion/tae_vectors.npz"), reference / "motion"
    real = {
        "mean": folder / "Mean.npy",
        "std": folder / "Std.npy",
        "end_latent": folder / "reference_end_latent_t2m_272.npy",
    }
    for length, result in zip(LENGTHS, encode(step | real, [vectors[f"raw_{n}"] for n in LENGTHS]), strict=True):
        close(result.outputs[""], np.concatenate([vectors[f"mu_{length}"], np.load(real["end_latent"])]))


def test_sampled_noise_follows_seed_and_key_alone(step):
    sampling = step | {"latent": "sample"}
    a, _, b = (result.outputs[""] for result in encode(sampling, [CLIPS[-1], CLIPS[2], CLIPS[-1]], ["a", "x", "b"]))
    close(encode(sampling, [CLIPS[-1]], ["b"])[0].outputs[""], b, 1e-5)
    reseeded = encode(sampling | {"seed": 1}, [CLIPS[-1]], ["a"])[0].outputs[""]
    noise = [(rows - with_end("mu", 196)) / np.exp(with_end("logvar", 196) / 2) for rows in (a, b, reseeded)]
    draws = np.array(noise)[:, with_end("logvar", 196) > -15]  # Elsewhere the noise is lost in rounding.
    assert (
        draws.shape[1] > 400 and np.abs(draws.mean(axis=1)).max() < 0.15 and np.abs(draws.std(axis=1) - 1).max() < 0.1
    )
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.15
    assert a[-1].tolist() == b[-1].tolist() != reseeded[-1].tolist() and np.abs(noise[0][-1]).max() > 0.5


def test_unusable_clips_are_rejected_alone(step):
    holed = np.where(np.arange(41)[:, None] == 40, np.nan, CLIPS[3])
    *bad, good = encode(step, [np.zeros((3, 272)), np.zeros((40, 263)), holed, "text", CLIPS[2]])
    for outcome, words in zip(bad, ["has 3 frames", "263 wide, not 272", "NaN", "not a clip"], strict=True):
        assert isinstance(outcome, SampleError) and words in str(outcome)
    close(good.outputs[""], with_end("mu", 40))


def test_wrong_files_are_named(step, tmp_path):
    np.save(narrow := tmp_path / "narrow.npy", np.ones(263))
    weights = torch.load(step["checkpoint"])["net"]
    del weights["tae.encoder.model.3.1.model.2.conv1.weight"]
    torch.save({"net": weights}, tmp_path / "partial.pth")
    for options, message in (
        ({"mean": narrow}, r"narrow\.npy is 263 wide"),
        ({"std": step["mean"]}, "swapped"),
        ({"end_latent": narrow}, r"not \(1, 16\)"),
        ({"checkpoint": narrow}, "not a causal TAE checkpoint"),
        ({"checkpoint": tmp_path / "partial.pth"}, r"lacks tae\.encoder\.model\.3\.1\.model\.2"),
        ({"checkpoint": tmp_path / "gone.pth"}, "there is no file"),
        ({"checkpoint": "hf://owner/only"}, "write hf://owner/repo/file"),
    ):
        with pytest.raises(UsageError, match=message):
            load_step(step | options)


def test_joints_of_a_step_a_quarter_turn_and_a_step():
    motion = np.zeros((3, 272))
    motion[:, 2:8] = [[1, 0, 0, 0, 1, 0], [0, 0, 2, 0, 3, 1], [1, 0, 0, 0, 1, 0]]  # Not yet orthonormal.
    motion[1:, 1] = 1
    motion[:, 8:14] = [0, 0.9, 0, 0.1, 0.8, 0]
    joints = MotionCodec.joints(motion)
    close(joints[:, 0], [[0, 0.9, 0], [0, 0.9, 1], [-1, 0.9, 1]])
    close(joints[:, 1], [[0.1, 0.8, 0], [0, 0.8, 1.1], [-1, 0.8, 1.1]])


def test_joints_of_the_reference_clips(reference):
    vectors = np.load(reference / "motion/tae_vectors.npz")
    for length in LENGTHS:
        close(MotionCodec.joints(vectors[f"raw_{length}"]), vectors[f"joints_{length}"])


def test_a_run_and_the_way_back(step, tmp_path):
    job = Job(tmp_path / "job")
    for shard in range(2):
        write_tar(job.raw / f"{shard}.tar", {f"{len(clip)}.motion.npy": npy(clip) for clip in CLIPS[shard::2]})
    job.write({"tae": step, "noisy": step | {"latent": "sample", "dtype": "float16"}}).run(workers=2)
    codec, dataset = MotionCodec.from_dataset(job.out, "tae"), ShardDataset(job.out)
    for length in LENGTHS:
        latents, expected = dataset[str(length)]["tae.npy"], VECTORS[f"decoded_{length}"]
        for rows in (latents, latents[:-1].numpy(), torch.nn.functional.pad(latents, (0, 0, 0, 5))):
            close((codec.decode(rows) - MEAN) / STD, expected)
    for name in ("tae", "noisy"):
        ends = [rows[-1].tolist() for rows in job.arrays(f"{name}.npy").values()]
        assert ends == [job.info()["steps"][name]["constants"]["end_latent"]] * 7
    assert len(MotionCodec.from_dataset(job.out, "noisy").decode(dataset["40"]["noisy.npy"])) == 40

    moved = shutil.move(step["checkpoint"], tmp_path / "moved.pth")
    with pytest.raises(UsageError, match="Say where the checkpoint is now"):
        MotionCodec.from_dataset(job.out, "tae")
    with pytest.raises(UsageError, match="is not the checkpoint that made"):
        MotionCodec.from_dataset(job.out, "tae", checkpoint=step["mean"])
    job.write({"tae": step | {"checkpoint": str(moved), "seed": 3}})
    assert list(job.run(dry_run=True).reasons[job.out]) == ["noisy: removed"]
    np.save(step["std"], STD * 2)
    assert "tae: std changed" in str(job.run(dry_run=True))


def test_a_checkpoint_by_its_hub_name(step, tmp_path, monkeypatch):
    """From a hub cache that holds the tiny checkpoint under the published one's name."""
    repository, commit = tmp_path / "hub/models--lxxiao--MotionStreamer", "a" * 40
    for folder in ("refs", f"snapshots/{commit}/Causal_TAE"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    shutil.copy(step["checkpoint"], repository / f"snapshots/{commit}/Causal_TAE/net_last.pth")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    job = Job(tmp_path / "job")
    write_tar(job.raw / "s.tar", {"k.motion.npy": npy(CLIPS[2])})
    job.write({"new": step | {"checkpoint": "hf://lxxiao/MotionStreamer/Causal_TAE/net_last.pth"}}).cli()
    close(job.arrays()["k"], with_end("mu", 40))
    assert f"MotionStreamer@{commit}/" in job.info()["steps"]["new"]["options"]["checkpoint"]


def test_a_file_downloads_from_the_hub():
    assert '"dinov2"' in local_file(pinned("hf://facebook/dinov2-small/config.json", Pins({}))).read_text()
