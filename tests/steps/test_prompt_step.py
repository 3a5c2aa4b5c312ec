"""Step `prompt`, against what each pipeline hands to its denoiser while it generates."""

import json
import shutil

import numpy as np
import pytest
import torch

import wdsproc
from helpers import load_step, write_tar
from small_diffusion import generate, saved_vae, small_pipeline
from wdsproc import UsageError
from wdsproc.models.diffusion.prompts import PromptModel

pytestmark = pytest.mark.usefixtures("worker_in_process")
T5 = "google-t5/t5-small"
CAPTIONS = ["A red fox,  w12 &amp; w7", "", "Zwei Hunde 🐕", "w1 " * 600]
LENGTHS = {"sd": 77, "sdxl": 77, "sd3": 77 + 256, "flux": 512, "wan": 512, "ltx": 128, "cogvideox": 226}


def saved_pipeline(family, folder, **options):
    """Only the text's side is left in the folder, which shows that nothing else is loaded."""
    pipeline = small_pipeline(family, saved_vae(family, folder / "vae"), **options)
    pipeline.save_pretrained(folder)
    for name in ("vae", "unet", "transformer", "scheduler"):
        shutil.rmtree(folder / name, ignore_errors=True)
    return pipeline


def handed_to_denoiser(pipeline, caption, **options):
    """By the step's fields: the caption's values, and the negative prompt's if generation used one."""
    calls = []
    denoiser = getattr(pipeline, "unet", None) or pipeline.transformer
    with denoiser.register_forward_pre_hook(lambda _, args, named: calls.append(named), with_kwargs=True):
        generate(pipeline, prompt=caption, **options)
    positive, negative = {}, {}
    for field, name in (
        ("prompt.npy", "encoder_hidden_states"),
        ("prompt_pooled.npy", "pooled_projections"),
        ("prompt_pooled.npy", "text_embeds"),
        ("prompt_mask.npy", "encoder_attention_mask"),
    ):
        found = [(call | (call.get("added_cond_kwargs") or {})).get(name) for call in calls]
        if found[0] is not None:  # Guidance either joins the two in one batch, or makes a second call.
            negative[field], positive[field] = found[0] if len(found[0]) == 2 else (found[-1][0], found[0][0])
    return positive, negative


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    return saved_pipeline("flux", folder), folder


def step_of(folder, **options):
    return {"prompt": {"use": "prompt", "from": "txt", "model": str(folder), **options}}


@pytest.mark.parametrize("family", [pytest.param(it, marks=() if it == "sdxl" else pytest.mark.slow) for it in LENGTHS])
def test_each_family_stores_what_its_denoiser_is_handed(job, family):
    pipeline = saved_pipeline(family, job.folder / "pipeline")
    write_tar(job.raw / "s.tar", {f"{number}.txt": caption.encode() for number, caption in enumerate(CAPTIONS)})
    job.write(step_of("pipeline", batch_size=3), keep=[]).run()
    guidance = {"true_cfg_scale": 2, "negative_prompt": ""} if family == "flux" else {}
    for number, caption in enumerate(CAPTIONS):
        expected, negative = handed_to_denoiser(pipeline, caption, **guidance)
        assert set(job.info()["fields"]) == set(expected) and len(expected["prompt.npy"]) == LENGTHS[family]
        for field, values in expected.items():
            np.testing.assert_allclose(job.arrays(field)[str(number)], values, atol=1e-5, rtol=0)
    torch.testing.assert_close(wdsproc.negative_prompt(job.out), negative)
    assert bool(negative["prompt.npy"].any()) == (family != "sdxl")
    assert job.info()["steps"]["prompt"]["counts"] == {"cut_captions": 1}


def test_an_sdxl_that_encodes_its_negative_prompt(job):
    pipeline = saved_pipeline("sdxl", job.folder / "pipeline", force_zeros_for_empty_prompt=False)
    write_tar(job.raw / "s.tar", {"0.txt": b"a"})
    job.write(step_of("pipeline")).run()
    negative = wdsproc.negative_prompt(job.out)
    torch.testing.assert_close(negative, handed_to_denoiser(pipeline, "a")[1])
    assert negative["prompt.npy"].any()


def test_max_tokens_and_lists_of_captions(flux):
    pipeline, folder = flux
    encoder = load_step({"use": "prompt", "model": folder, "max_tokens": 20})
    several, none, number = encoder([[CAPTIONS[:2], [], 7]], 4)
    for position, caption in enumerate(CAPTIONS[:2]):
        expected, _ = handed_to_denoiser(pipeline, caption, max_sequence_length=20)
        np.testing.assert_allclose(several.outputs[""][position], expected["prompt.npy"], atol=1e-5)
        np.testing.assert_allclose(several.outputs["pooled"][position], expected["prompt_pooled.npy"], atol=1e-5)
    assert none.outputs[""].shape == (0, 20, 16) and "not text or a list of texts" in str(number)
    assert none.counts == {"empty_lists": 1}


def test_repeated_captions_are_encoded_once(job, flux, monkeypatch):
    seen, call = [], PromptModel.__call__
    monkeypatch.setattr(PromptModel, "__call__", lambda self, captions: seen.extend(captions) or call(self, captions))
    texts = [b"w1", b"w2", b"w1\r\n", b"\xef\xbb\xbfw2", b"w3"]
    for shard in range(2):
        write_tar(job.raw / f"{shard}.tar", {f"{shard}{number}.txt": text for number, text in enumerate(texts)})
    job.write(step_of(flux[1], max_tokens=8, batch_size=2)).run()
    assert sorted(seen) == ["", "w1", "w2", "w3"]  # The empty one is the negative prompt.
    assert len({states.tobytes() for states in job.arrays("prompt.npy").values()}) == 3


def test_a_large_negative_prompt_is_a_file_that_is_restored_and_passed_on(job, flux):
    from wdsproc.analysis.verify import verify
    from wdsproc.convert.reshard import reshard
    from wdsproc.convert.writer import ShardLimits

    write_tar(job.raw / "s.tar", {"0.txt": b"w1", "1.txt": b""})
    job.write(step_of(flux[1], dtype="float16")).run()
    expected = {field: torch.from_numpy(job.arrays(field)["1"]) for field in ("prompt.npy", "prompt_pooled.npy")}
    torch.testing.assert_close(wdsproc.negative_prompt(job.out), expected)
    assert (job.out / "dataset_info.json").stat().st_size < 4000

    (file,) = (job.out / ".wdsproc/arrays").iterdir()
    file.write_bytes(file.read_bytes()[:-2] + b"no")
    with pytest.raises(UsageError, match=r"missing or damaged\. Run its recipe again"):
        wdsproc.negative_prompt(job.out)
    assert not verify(job.out).is_ok and not job.run().encoded and verify(job.out).is_ok

    wdsproc.run({"input": job.out, "output": job.folder / "copied"}, device="cpu")
    reshard(job.out, job.folder / "resharded", ShardLimits())
    for folder in ("out", "copied", "resharded"):
        torch.testing.assert_close(wdsproc.negative_prompt(job.folder / folder), expected)
    shutil.rmtree(job.folder / "copied/.wdsproc")
    assert f"{file.name}: it is missing or damaged" in str(verify(job.folder / "copied"))
    job.write({}).run()
    assert not file.exists()
    with pytest.raises(UsageError, match="has no prompt step 'prompt'"):
        wdsproc.negative_prompt(job.out)


def test_of_a_pipelines_folder_only_the_text_side_counts(job, flux):
    folder = shutil.copytree(flux[1], job.folder / "pipeline")
    write_tar(job.raw / "s.tar", {"0.txt": b"w1"})
    job.write(step_of(folder, max_tokens=8)).run()
    (folder / "transformer.safetensors").write_text("trained further")
    assert not job.run().encoded
    with (folder / "tokenizer_2/tokenizer_config.json").open("a") as file:
        file.write("\n")
    assert job.run().encoded == {"prompt": 1}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"_class_name": "SanaPipeline"}, {}, "is a SanaPipeline, and the step `prompt` knows StableDiffusion"),
        ({"text_encoder_2": [None, None]}, {}, "has no text_encoder_2"),
        ({"text_encoder": ["os", "system"]}, {}, "Remote code is never run"),
        ({}, {"max_tokens": 513}, "at most 512 tokens"),
        ({"_class_name": "StableDiffusionPipeline"}, {"max_tokens": 20}, "fixed length"),
    ],
)
def test_what_cannot_be_exact_is_refused(tmp_path, flux, change, options, message):
    index = shutil.copytree(flux[1], tmp_path / "pipeline") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(UsageError, match=message):
        load_step({"use": "prompt", "model": index.parent, **options})


@pytest.mark.slow
def test_a_published_t5_under_the_names_that_pipelines_give_it(job):
    """Published pipelines name `T5TokenizerFast`, and their tokenizers have a limit of their own."""
    import transformers as hf

    from bench.random_diffusion import save_without_denoiser, text_components

    pair = hf.AutoTokenizer.from_pretrained(T5), hf.T5EncoderModel.from_pretrained(T5)
    index = save_without_denoiser(job.folder / "ltx", "LTXPipeline", text_components(pair)) / "model_index.json"
    index.write_text(index.read_text().replace("T5Tokenizer", "T5TokenizerFast"))
    write_tar(job.raw / "s.tar", {"0.txt": b"A red fox."})
    job.write(step_of("ltx")).run()
    tokens = pair[0](["A red fox."], padding="max_length", max_length=128, return_tensors="pt")
    np.testing.assert_allclose(job.arrays("prompt.npy")["0"], pair[1](tokens.input_ids)[0][0].detach(), atol=1e-5)
    assert job.arrays("prompt_mask.npy")["0"].tolist() == tokens.attention_mask[0].bool().tolist()
