"""The text towers of CLIP and SigLIP, in the step `text` and in `search --text`."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models

from helpers import cli, encoded, load_step, write_tar
from small_models import saved, saved_with_tokenizer
from wdsproc import UsageError
from wdsproc.models.text_towers import embed_with_text_tower
from wdsproc.steps.builtin.text import TextStep

SIGLIP = "google/siglip-base-patch16-224"


@torch.no_grad()
def test_a_query_is_lower_cased_where_the_tokenizer_keeps_capitals(tmp_path):
    model, _, _ = saved("siglip", tmp_path)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "red": 1, "Red": 2}, "<pad>"))
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(tmp_path)
    expected = model.get_text_features(torch.tensor([[1] + [0] * 63])).pooler_output[0]
    np.testing.assert_allclose(embed_with_text_tower(str(tmp_path), None, "Red"), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
@torch.no_grad()
def test_a_tower_gives_each_caption_what_the_whole_model_gives_it_alone(tmp_path, kind):
    model, _, tokenizer = saved_with_tokenizer(kind, tmp_path)
    captions, step = ["red", "", "a green circle " * 40, "a red circle"], {"use": "text", "model": tmp_path}
    length = {"padding": "max_length", "max_length": 64} if kind == "siglip" else {"max_length": 77}
    pooled = load_step(step | {"prefix": "a photo of "})([captions], 4)
    tokens = load_step(step | {"prefix": "a photo of ", "output": "tokens", "layer": -2})([captions], 4)
    for caption, embedded, per_token in zip(captions, pooled, tokens, strict=True):
        ids, mask = map(
            tokenizer([f"a photo of {caption}"], truncation=True, **length).get, ("input_ids", "attention_mask")
        )
        expected = model.get_text_features(torch.tensor(ids), output_hidden_states=True)
        np.testing.assert_allclose(embedded.outputs[""], expected.pooler_output[0], atol=1e-5)
        np.testing.assert_allclose(per_token.outputs[""], expected.hidden_states[-2][0, : sum(mask[0])], atol=1e-5)
        assert embedded.counts == ({"cut_captions": 1} if len(caption) > 100 else {})
    with pytest.raises(UsageError, match="`layer` needs `output: tokens`"):
        load_step(step | {"layer": -2})


@pytest.mark.usefixtures("worker_in_process")
def test_siglip_captions_of_the_first_release_are_kept_until_forced(job, monkeypatch, capsys):
    saved_with_tokenizer("siglip", job.folder / "model")
    write_tar(job.raw / "s.tar", {"a.txt": b"a red circle"})
    job.write({"new": {"use": "text", "from": "txt", "model": "model"}})
    with monkeypatch.context() as first_release:
        first_release.setattr(TextStep, "_tower", lambda _: None)
        job.run()
    unpadded = job.arrays()["a"]
    write_tar(job.raw / "t.tar", {"b.txt": b"a red circle"})
    assert job.run().encoded == {"new": 1} and "--force corrects" in capsys.readouterr().err
    np.testing.assert_array_equal(job.arrays()["b"], unpadded)
    job.run(force=True)
    assert not np.allclose(job.arrays()["a"], unpadded, atol=1e-3)
    assert not job.run().workers and "--force corrects" not in capsys.readouterr().err


@pytest.mark.slow
@torch.no_grad()
def test_the_published_siglip_finds_a_drawn_shape(job):
    pictures = {colour: Image.new("RGB", (224, 224), "white") for colour in ("blue", "green", "red")}
    for colour, image in pictures.items():
        ImageDraw.Draw(image).circle((112, 112), 70, colour)
    write_tar(job.raw / "s.tar", {f"{colour}.png": encoded(image, "PNG") for colour, image in pictures.items()})
    job.write({"new": {"use": "frames", "from": "png", "model": SIGLIP}}).run()
    found = json.loads(cli("search", job.out, "--from", "new.npy", "--text", "A Green circle", "--json").stdout)

    pixels = hf.SiglipImageProcessorPil.from_pretrained(SIGLIP)(images=list(pictures.values()), return_tensors="pt")
    ids = hf.AutoTokenizer.from_pretrained(SIGLIP)(["a green circle"], padding="max_length", return_tensors="pt")
    output = hf.AutoModel.from_pretrained(SIGLIP)(input_ids=ids["input_ids"], **pixels)
    expected = dict(zip(pictures, (output.image_embeds @ output.text_embeds[0]).tolist(), strict=True))
    assert found[0]["key"] == "green"
    assert {match["key"]: match["score"] for match in found} == pytest.approx(expected, abs=1e-4)
