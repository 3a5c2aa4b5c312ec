"""`search --text` on pictures that SigLIP embedded."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models

from helpers import cli, encoded, write_tar
from small_models import saved
from wdsproc.models.text_towers import embed_with_text_tower

SIGLIP = "google/siglip-base-patch16-224"


@torch.no_grad()
def test_a_query_is_lower_cased_where_the_tokenizer_keeps_capitals(tmp_path):
    model, _, _ = saved("siglip", tmp_path)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "red": 1, "Red": 2}, "<pad>"))
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(tmp_path)
    expected = model.get_text_features(torch.tensor([[1] + [0] * 63])).pooler_output[0]
    np.testing.assert_allclose(embed_with_text_tower(str(tmp_path), None, "Red"), expected, atol=1e-6)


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
