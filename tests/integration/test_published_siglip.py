"""A score of pictures against their captions, on SigLIP's published weights."""

import numpy as np
import torch
import transformers as hf
from fetch_models import SIGLIP
from PIL import Image, ImageDraw

from helpers import encoded, write_tar

PAIRS = [
    ("red", "A red circle."),
    ("red", "Two dogs play in the snow"),
    ("green", "a green circle on a white ground, " * 20),
    ("blue", ""),
]


def circle(colour):
    image = Image.new("RGB", (224, 224), "white")
    ImageDraw.Draw(image).circle((112, 112), 70, colour)
    return image


@torch.no_grad()
def test_embeddings_and_their_cosine_are_those_of_transformers(job):
    members = {}
    for number, (colour, caption) in enumerate(PAIRS):
        members |= {f"{number}.png": encoded(circle(colour), "PNG"), f"{number}.txt": caption.encode()}
    write_tar(job.raw / "s.tar", members)
    steps = {
        "image": {"use": "frames", "from": "png", "model": SIGLIP},
        "caption": {"use": "text", "from": "txt", "model": SIGLIP},
        "score": {"use": "similarity", "from": ["image.npy", "caption.npy"]},
    }
    job.write(steps).run()

    pictures, captions = [circle(colour) for colour, _ in PAIRS], [caption for _, caption in PAIRS]
    pixels = hf.SiglipImageProcessorPil.from_pretrained(SIGLIP)(images=pictures, return_tensors="pt")
    tokens = hf.AutoTokenizer.from_pretrained(SIGLIP)(captions, padding="max_length", truncation=True)
    output = hf.AutoModel.from_pretrained(SIGLIP)(input_ids=torch.tensor(tokens.input_ids), **pixels)
    expected = {
        "image.npy": output.vision_model_output.pooler_output,
        "caption.npy": output.text_model_output.pooler_output,
        "score.npy": (output.image_embeds * output.text_embeds).sum(dim=1),
    }
    for field, values in expected.items():
        np.testing.assert_allclose(list(job.arrays(field).values()), values, atol=1e-4, rtol=0)
    scores = job.arrays("score.npy")
    assert scores["0"] > scores["1"] + 0.05 and job.info()["steps"]["caption"]["counts"] == {"cut_captions": 1}
