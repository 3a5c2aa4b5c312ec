"""Step `similarity`, and the options that make embeddings comparable."""

import json

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine

from helpers import encoded, load_step, npy, picture, write_tar
from small_models import saved, saved_with_tokenizer
from wdsproc import UsageError, run

pytestmark = pytest.mark.usefixtures("worker_in_process")
CAPTIONS = ["a red circle", "a photo of a green circle", "green"]
SCORE = {"use": "similarity", "from": ["image.npy", "caption.npy"]}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    return str(folder), *saved_with_tokenizer("clip", folder)


def write_pairs(job):
    members = {}
    for number, caption in enumerate(CAPTIONS):
        members[f"{number}.png"] = encoded(picture(number, 36, 36), "PNG")
        members |= {f"{number}.txt": caption.encode(), f"{number}.json": json.dumps({"all": CAPTIONS}).encode()}
    write_tar(job.raw / "s.tar", members)


def towers(folder):
    return {
        "image": {"use": "frames", "from": "png", "model": folder},
        "caption": {"use": "text", "from": "txt", "model": folder},
    }


@torch.no_grad()
def test_a_clip_score_is_the_models_own_cosine(job, clip):
    folder, model, processor, tokenizer = clip
    write_pairs(job)
    steps = towers(folder) | {"score": SCORE}
    steps["all"] = steps["caption"] | {"from": "json:all", "normalize": True}
    steps["unit"] = steps["image"] | {"normalize": True}
    job.write(steps | {"best": SCORE | {"from": ["all.npy", "unit.npy"]}}).run()

    pixels = processor(images=[picture(number, 36, 36) for number in range(3)], return_tensors="pt")
    tokens = tokenizer(CAPTIONS, padding=True, return_tensors="pt")
    output = model(tokens.input_ids, attention_mask=tokens.attention_mask, **pixels)
    cosines = output.logits_per_image / model.logit_scale.exp()
    np.testing.assert_allclose(list(job.arrays("score.npy").values()), cosines.diag(), atol=1e-5)
    np.testing.assert_allclose(list(job.arrays("best.npy").values()), cosines.amax(dim=1), atol=1e-5)
    np.testing.assert_allclose(list(job.arrays("unit.npy").values()), output.image_embeds, atol=1e-5)
    np.testing.assert_allclose(job.arrays("all.npy")["0"], output.text_embeds, atol=1e-5)
    assert job.info()["fields"]["score.npy"] == {"dtype": "float32", "shape": []}


@pytest.mark.parametrize(
    ("step", "change"),
    [("image", {"model": "other"}), ("image", {"features": "patches"}), ("caption", {"output": "tokens"})],
)
def test_two_spaces_are_refused_before_anything_is_written(job, clip, step, change):
    write_pairs(job)
    saved("siglip", job.folder / "other")
    steps = towers(clip[0]) | {"score": SCORE}
    with pytest.raises(UsageError, match=r"step score: image\.npy and caption\.npy are embeddings of two different"):
        job.write(steps | {step: steps[step] | change}).run()
    assert not job.shard_bytes()


def test_the_spaces_of_an_earlier_run_are_known(job, clip):
    write_pairs(job)
    saved("registers", job.folder / "other")
    steps = towers(clip[0])
    job.write(steps | {"other": steps["image"] | {"model": "other"}, "score": SCORE}).run()
    later = {"input": job.out, "output": job.folder / "later"}
    for source, message in (("other.npy", "two different spaces"), ("score.npy", "writes no embeddings")):
        with pytest.raises(UsageError, match=message):
            run(later | {"steps": {"new": SCORE | {"from": [source, "caption.npy"]}}}, device="cpu")
    assert run(later | {"steps": {"new": SCORE}}, device="cpu").encoded == {"new": 3}


def test_arrays_of_no_known_model():
    encoder, random = load_step(SCORE), np.random.default_rng(0)
    first, frames = random.normal(size=8), random.normal(size=(5, 8))
    seconds = [frames, np.zeros(8), np.ones(7), np.full(8, np.nan), "text"]
    scored, *rejected = encoder([[first] * len(seconds), seconds], 1)
    assert scored.outputs[""] == pytest.approx(1 - cosine(first, frames.mean(axis=0)))
    for error, reason in zip(rejected, ("all zeros", "is 8 wide", "NaN", "no array"), strict=True):
        assert reason in str(error) and "caption.npy" in str(error)
    with pytest.raises(UsageError, match="name two embeddings"):
        load_step(SCORE | {"from": "image.npy"})


def test_an_embedding_of_no_known_model_beside_a_known_one_is_warned_of(job, clip, capsys):
    write_tar(job.raw / "s.tar", {"0.image.npy": npy(np.ones(12)), "0.txt": b"red"})
    job.write({"caption": towers(clip[0])["caption"], "score": SCORE}).run()
    assert "no built-in step made image.npy" in capsys.readouterr().err
    expected = 1 - cosine(np.ones(12), job.arrays("caption.npy")["0"])
    assert job.arrays("score.npy")["0"] == pytest.approx(expected, abs=1e-6)
