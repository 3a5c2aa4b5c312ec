"""Step `text`, against sentence-transformers' own `encode`."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from helpers import load, load_step, write_tar
from small_models import TOWER
from wdsproc import SampleError, UsageError
from wdsproc.models.sentences import SentenceModel
from wdsproc.steps.batching import batches_by_cost

T5, MINI = "sentence-transformers/sentence-t5-base", "sentence-transformers/all-MiniLM-L6-v2"
CAPTIONS = ["A person walks forward.", "", "Zwei Hunde 🐕 spielen", "jump", " spaced  out ", "two\nlines", "run " * 400]


@pytest.fixture(scope="module")
def mini():
    return SentenceTransformer(MINI, device="cpu")


def test_a_run_gives_sentence_t5s_float32_values(job):
    saved = [caption.encode() for caption in CAPTIONS] + ["\ufefftwo\r\nlines\r\n".encode(), b"jump\n"]
    members = {}
    for number, data in enumerate(saved):
        members[f"{number}.txt"] = data
        members[f"{number}.json"] = json.dumps([{"caption": text} for text in CAPTIONS[: number % 3]]).encode()
    write_tar(job.raw / "s.tar", members)
    steps = {
        "one": {"use": "text", "from": "txt", "model": T5, "batch_size": 3},
        "many": {"use": "text", "from": "json:[].caption", "model": T5, "dtype": "float16"},
    }
    job.write(steps).run()

    expected = SentenceTransformer(T5, device="cpu", model_kwargs={"dtype": torch.float32}).encode(CAPTIONS)
    np.testing.assert_allclose(list(job.arrays("one.npy").values()), expected[[*range(7), 5, 3]], atol=1e-5, rtol=0)
    for number in range(3):
        np.testing.assert_allclose(load(job.members()[f"{number}.many.npy"]), expected[:number], atol=2e-4, rtol=0)
    info = job.info()
    assert info["fields"]["many.npy"] == {"dtype": "float16", "shape": [None, 768]}
    one = info["steps"]["one"]
    assert (one["precision"], one["counts"], len(one["revision"])) == ("float32", {"cut_captions": 1}, 40)
    np.testing.assert_allclose(one["constants"]["empty_embedding"], expected[1], atol=1e-5, rtol=0)

    assert not job.write({"one": steps["one"]}).run().encoded
    assert job.info()["steps"] == {"one": one}


def test_token_outputs(mini):
    texts = CAPTIONS[:4]
    expected = [rows.numpy() for rows in mini.encode(texts, output_value="token_embeddings")]
    encoder = load_step({"use": "text", "model": "all-MiniLM-L6-v2", "output": "tokens"})
    single, several = (result.outputs for result in encoder([[texts[0], texts]], 2))
    np.testing.assert_allclose(single[""], expected[0], atol=1e-5)
    assert single["ids"].tolist() == mini.tokenizer(texts[0])["input_ids"] and single["mask"].all()
    assert several[""].shape == (4, max(map(len, expected)), 384)
    assert several["mask"].sum(1).tolist() == list(map(len, expected))
    np.testing.assert_allclose(several[""][several["mask"]], np.concatenate(expected), atol=1e-5)
    assert not several[""][~several["mask"]].any()
    np.testing.assert_allclose(encoder.constants["empty_embedding"], expected[1], atol=1e-5)


def test_max_tokens_cuts_counts_and_pads(mini):
    encoder = load_step({"use": "text", "model": MINI, "output": "tokens", "max_tokens": 5})
    short, exact, long = encoder([["jump", "a b c", "a b c d"]], 8)
    assert short.outputs["mask"].tolist() == [True] * 3 + [False] * 2
    assert (short.counts, exact.counts, long.counts) == ({}, {}, {"cut_captions": 1})
    np.testing.assert_allclose(long.outputs[""], mini.encode("a b c", output_value="token_embeddings"), atol=1e-5)
    with pytest.raises(UsageError, match="between 3 and 512"):
        load_step({"use": "text", "model": MINI, "max_tokens": 9999})


def test_a_repeated_caption_is_encoded_once_in_a_bounded_cache(monkeypatch):
    seen, pad = [], SentenceModel.pad
    monkeypatch.setattr(
        SentenceModel, "pad", lambda self, batch: seen.extend(it.caption for it in batch) or pad(self, batch)
    )
    monkeypatch.setattr("wdsproc.steps.builtin.text.CACHE_BYTES", 10_000)
    encoder = load_step({"use": "text", "model": MINI})
    encoder([["a", "b", ["a", "b\n", ""]]], 8)
    encoder([["b", "c"]], 8)
    assert sorted(seen) == ["", "a", "b", "c"]
    assert len(encoder([[f"other {n}" for n in range(20)]], 8)) == 20
    encoder([["a"]], 8)
    assert seen.count("a") == 2


def test_what_is_not_text_is_rejected_alone(mini):
    *bad, good = load_step({"use": "text", "model": MINI})([[7, {"a": 1}, ["ok", None], "half \ud83d", "fine"]], 8)
    assert all(isinstance(outcome, SampleError) for outcome in bad)
    np.testing.assert_allclose(good.outputs[""], mini.encode("fine"), atol=1e-5)


def test_a_model_folder_with_a_default_prompt_in_bfloat16(mini, tmp_path):
    prompted = SentenceTransformer(MINI, device="cpu", prompts={"query": "query: "}, default_prompt_name="query")
    prompted.save(str(tmp_path))
    (result,) = load_step({"use": "text", "model": tmp_path, "precision": "bfloat16"})([["jump"]], 8)
    assert result.outputs[""].dtype == np.float32
    assert 1e-5 < np.abs(result.outputs[""] - mini.encode("query: jump")).max() < 1e-2


def small_model(folder, kind, tokenizer, **config):
    torch.manual_seed(0)
    tower = TOWER | {"vocab_size": len(tokenizer), "pad_token_id": 1} | config
    hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **tower), add_pooling_layer=False).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_checkpoint_that_lacks_weights_is_refused(mini, tmp_path):
    folder = small_model(tmp_path, "bert", mini.tokenizer)
    assert_as_encode(folder, CAPTIONS[:4])  # It lacks only the pooler, which is never used.
    weights = load_file(folder / "model.safetensors")
    # So jina-embeddings-v2 looks to BERT's code: it has other names for its feed-forward layers.
    save_file({name.replace("intermediate", "mlp"): it for name, it in weights.items()}, folder / "model.safetensors")
    with pytest.raises(UsageError, match=r"lacks weights.*layer\.0\.intermediate\.dense"):
        load_step({"use": "text", "model": folder})


@pytest.mark.parametrize("kind", ["mpnet", "roberta"])
def test_models_that_cannot_use_their_first_two_positions(mini, tmp_path, kind):
    folder = small_model(tmp_path, kind, mini.tokenizer, max_position_embeddings=34)
    with pytest.raises(UsageError, match="between 3 and 32 for it, not 34"):
        load_step({"use": "text", "model": folder, "max_tokens": 34})
    expected = SentenceTransformer(str(folder), device="cpu").encode("run " * 30)
    for options in ({}, {"max_tokens": 32}):
        (result,) = load_step({"use": "text", "model": folder, **options})([["run " * 400]], 8)
        np.testing.assert_allclose(result.outputs[""], expected, atol=1e-5)
        assert result.counts == {"cut_captions": 1}


def assert_as_encode(folder, captions):
    found = [result.outputs[""] for result in load_step({"use": "text", "model": folder})([captions], 8)]
    np.testing.assert_allclose(found, SentenceTransformer(str(folder), device="cpu").encode(captions), atol=1e-5)


def test_models_that_pad_on_the_left_or_not_at_all(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(MINI, padding_side="left")
    config = hf.Qwen3Config(**TOWER, vocab_size=len(tokenizer), num_key_value_heads=2, head_dim=16)
    hf.Qwen3Model(config).save_pretrained(tmp_path / "left")
    tokenizer.save_pretrained(tmp_path / "left")
    assert_as_encode(tmp_path / "left", CAPTIONS[:6])
    static = modules.StaticEmbedding(hf.AutoTokenizer.from_pretrained(MINI), embedding_dim=8)
    SentenceTransformer(modules=[static], device="cpu").save(str(tmp_path / "static"), create_model_card=False)
    assert_as_encode(tmp_path / "static", CAPTIONS[:6])


def test_an_unknown_model_offline_is_a_short_message(job, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_tar(job.raw / "s.tar", {"a.txt": b"a"})
    stderr = job.write({"t": {"use": "text", "from": "txt", "model": "owner/unknown"}}).cli(status=2).stderr
    assert stderr.startswith("error: step t: the model 'owner/unknown' is not in the local cache")


def test_batches_are_of_like_length_and_within_their_cost():
    assert list(batches_by_cost([1, 50, 2, 10, 3, 10, 1, 1], 3, 20)) == [[1], [3, 5], [4, 2, 0], [6, 7]]


@torch.no_grad()
def test_prefix_and_layer(mini):
    texts = CAPTIONS[:4]
    step = {"use": "text", "model": MINI, "prefix": "query: "}
    found = [result.outputs[""] for result in load_step(step)([texts], 4)]
    np.testing.assert_allclose(found, mini.encode([f"query: {text}" for text in texts]), atol=1e-5)

    inner = load_step(step | {"layer": -3, "output": "tokens", "normalize": True})([texts], 4)
    pooled = load_step(step | {"layer": 4})([texts], 4)
    for text, per_token, mean in zip(texts, inner, pooled, strict=True):
        tokens = mini.tokenizer(f"query: {text}", return_tensors="pt")
        states = mini[0].auto_model(**tokens, output_hidden_states=True).hidden_states[4][0]
        np.testing.assert_allclose(per_token.outputs[""], torch.nn.functional.normalize(states), atol=1e-5)
        np.testing.assert_allclose(mean.outputs[""], states.mean(0) / states.mean(0).norm(), atol=1e-5)
    with pytest.raises(UsageError, match="`layer` must be between -7 and 6"):
        load_step(step | {"layer": 7})
