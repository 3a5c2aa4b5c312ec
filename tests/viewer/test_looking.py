"""`inspect --key`, `--gif`, what the report finds, and `search`."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from demo.lerobot import write_video
from demo.motion import make_clip
from helpers import cli, counting, encoded, npy, numbered, picture, write_tar
from small_models import saved
from wdsproc import UsageError
from wdsproc.analysis import search as searching
from wdsproc.format.dataset.dataset import find_dataset
from wdsproc.format.samples.selectors import Selector
from wdsproc.steps.pins import Pins
from wdsproc.steps.recorded import embed_text
from wdsproc.viewer.report.page import write_report
from wdsproc.viewer.report.sampling import OpenedShards, draw_samples


def test_shares_of_the_bytes_and_one_sample(job):
    write_tar(job.raw / "a.tar", numbered([0, 1]) | {"0001.bin": bytes(9000), "0001.json": b'{"a": "\\u001b[31m"}'})
    write_tar(job.raw / "b.tgz", numbered([0, 2]), "w:gz")
    fields = json.loads(cli("inspect", job.raw, "--json").stdout)["fields"]
    assert fields["bin"]["share"] == pytest.approx(9000 / (9000 + 19 + 4 * (140 + 8)))
    shown = cli("inspect", job.raw, "--key", "0001").stdout
    assert "sample 1" in shown and "1 1 1" in shown and "9.0 kB" in shown and "\x1b" not in shown
    one = json.loads(cli("inspect", job.raw, "--key", "0002", "--json").stdout)
    assert one["shard"].endswith("b.tgz") and one["fields"]["x.npy"]["first"] == [2, 2, 2]
    assert "in several shards" in cli("inspect", job.raw, "--key", "0000", status=2).stderr
    job.write({"s": counting("sieve", tag="s", rejected=[2])}).run()
    assert "It was rejected" in cli("inspect", job.out, "--key", "0002", status=2).stderr


def test_gifs(job):
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)] * 4
    members = {f"a.f_{n}.png": encoded(Image.new("RGB", (16, 16), colour), "PNG") for n, colour in enumerate(colours)}
    write_video(job.folder / "v.mp4", [np.asarray(picture(seed)) for seed in range(12)], 30)
    members |= {"v.mp4": (job.folder / "v.mp4").read_bytes(), "t.txt": b""}
    write_tar(job.raw / "s.tar", members | {"m.motion.npy": npy(make_clip("run", 20, np.random.default_rng(0)))})
    cli("inspect", job.raw, "--gif", path := job.folder / "out.gif")
    gif = Image.open(path)
    assert [gif.seek(n) or gif.convert("RGB").getpixel((0, 0)) for n in range(gif.n_frames)] == colours
    for key, n_frames in ("m", 20), ("v", 12):
        cli("inspect", job.raw, "--key", key, "--gif", path)
        assert Image.open(path).n_frames == n_frames
    assert "no frames" in cli("inspect", job.raw, "--key", "t", "--gif", path, status=2).stderr
    assert "must end in .gif" in cli("inspect", job.raw, "--gif", job.raw / "s.tar", status=2).stderr


def test_the_report_warns_of_collapse_and_draws_a_seeded_sample(job):
    random = np.random.default_rng(0)
    for shard in range(12):
        members = {}
        for number in range(5):
            noise = random.normal(size=32)
            fields = {"good": noise, "same": np.ones(32), "cone": 1 + noise / 1e3, "line": noise[0] * np.arange(32.0)}
            fields |= {"still": np.stack([noise] * 3), "nan": noise * np.nan}
            members |= {f"{shard}-{number}.{name}.npy": npy(value) for name, value in fields.items()}
        write_tar(job.raw / f"{shard}.tar", members)
    printed = write_report(job.raw, job.folder / "report.html", most_samples=30)
    for finding in (
        "same.npy: constant.",
        "cone.npy: collapsed",
        "line.npy: collapsed",
        "still.npy: constant over time",
    ):
        assert finding in printed
    assert "nan.npy holds NaN" in printed and "good.npy" not in printed
    assert "a random sample of 30, from 8 of 12 shards" in (job.folder / "report.html").read_text()
    draws = (draw_samples(OpenedShards(find_dataset(job.raw)), 9, seed) for seed in (1, 1, 2))
    first, again, other = ([sample.key for sample, _ in draw.samples] for draw in draws)
    assert first == again != other and len(set(first)) == 9


def test_search_against_brute_force(job, monkeypatch):
    random = np.random.default_rng(0)
    clips = [random.normal(size=(random.integers(1, 5), 8)).astype(np.float16) for _ in range(200)]
    for shard in range(4):
        fields = ((n, {"emb.npy": npy(clips[n]), "txt": f"clip {n}\n".encode()}) for n in range(shard, 200, 4))
        members = {f"{n}.{field}": data for n, found in fields for field, data in found.items()}
        write_tar(job.raw / f"{shard}.tar", members | {f"odd{shard}.emb.npy": npy(np.ones(3))})
    means = np.array([clip.mean(axis=0, dtype=float) for clip in clips])
    scores = means @ means[42] / np.linalg.norm(means, axis=1) / np.linalg.norm(means[42])
    order = np.argsort(-scores)[1:]
    monkeypatch.setattr(searching, "_NUMBERS_PER_BLOCK", 3000)
    for top in (1, 17, 30, 70, 500):
        found = searching.search(job.raw, Selector("emb.npy"), None, "42", top)
        assert [(it.key, it.caption) for it in found] == [(str(n), f"clip {n}") for n in order[:top]]
        np.testing.assert_allclose([it.score for it in found], scores[order[:top]], atol=1e-12)
    printed = cli("search", job.raw, "--from", "emb.npy", "--key", 42)
    assert f"{scores[order[0]]:.4f}  {order[0]}" in printed.stdout and "left out 4 samples" in printed.stderr
    assert "records no model" in cli("search", job.raw, "--from", "emb.npy", "--text", "a", status=2).stderr


@pytest.mark.parametrize("kind", ["clip", "siglip", "vit"])
@torch.no_grad()
def test_a_text_goes_through_the_image_models_own_text_tower(tmp_path, kind):
    model, _, _ = saved(kind, tmp_path)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "red": 1, "cube": 2}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(tmp_path)
    options = {"from": "jpg", "model": str(tmp_path), "size": None, "features": "global", "untrained": False}
    entry = {"use": "frames", "key": "k", "options": options, "weights_xxh3_128": Pins({}).digest(tmp_path)}
    if kind == "vit":
        with pytest.raises(UsageError, match="takes no text"):
            embed_text(entry, "red cube")
        return
    ids = torch.tensor([[1, 2] + [0] * (model.config.text_config.max_position_embeddings - 2)])
    np.testing.assert_allclose(embed_text(entry, "red cube"), model.get_text_features(ids).pooler_output[0], atol=1e-6)
