"""FAST's values, against its authors' processor."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

from helpers import ROOT, load_step
from wdsproc import SampleError, UsageError
from wdsproc.models.bpe import Bpe

DATA = ROOT / "tests/data/actions"
FITTED = DATA / "tokenizer_fitted"


def encoder(tokenizer=FITTED, **options):
    return load_step({"use": "actions", "tokenizer": tokenizer, "normalize": "none", "max_tokens": 2000, **options})


def check_cases(folder):
    cases, arrays = json.loads((folder / "vectors.json").read_text())["cases"], np.load(folder / "vectors.npz")
    encoders = {name: encoder(folder / name) for name in {case["tokenizer"] for case in cases}}
    for case in cases:
        step, chunks = encoders[case["tokenizer"]], arrays[f"{case['name']}.actions"]
        for number, outcome in enumerate(step([list(chunks)], 8)):
            if "upstream_error" in case:
                assert ("NaN or inf" if case["name"][-3:] in ("nan", "inf") else "beyond Unicode") in str(outcome)
            elif not case["decodable"][number]:
                assert "lacks a byte" in str(outcome)
            else:
                ids = outcome.outputs[""][outcome.outputs["mask"]].tolist()
                assert ids == case["tokens"][number], case["name"]
                assert outcome.counts.get("clamped_coefficients", 0) == case["clamped"][number]
                decoded = step.tokenizer.restore(step.tokenizer.coefficients(ids, *chunks.shape[1:]))
                expected = arrays[f"{case['name']}.decoded"][number]
                np.testing.assert_allclose(decoded, expected, rtol=0, atol=1e-9)
                assert outcome.counts["error"] == pytest.approx(np.abs(expected - chunks[number]).mean())
    return len(cases)


def test_tokens_of_the_fitted_tokenizer():
    assert check_cases(DATA) == 26


def test_tokens_of_both_tokenizers(reference):
    assert check_cases(reference / "actions") == 54


def test_padding_and_masks(reference):
    folder = reference / "actions"
    expected, chunks = (
        np.load(folder / "padding.npz"),
        np.load(folder / "vectors.npz")["published.smooth_50x14.actions"],
    )
    for name in expected:
        vocabulary, length, part = name.split(".")
        step = encoder(
            folder / "tokenizer_published", vocabulary=vocabulary, max_tokens=int(length), overflow="truncate"
        )
        found = np.stack([result.outputs[part.replace("tokens", "")] for result in step([list(chunks)], 8)])
        assert found.dtype == expected[name].dtype and np.array_equal(found, expected[name]), name
    assert len(expected) >= 20


def check_bpe(path):
    random, plain = np.random.default_rng(0), Tokenizer.from_file(str(path))
    tricky = [*map(ord, " '\t\n\x1c\x85\xa0stlrevmd6\xb2\xd7"), 354, 354]
    texts = [f"a{chr(code)}a 1{chr(code)}1 .{chr(code)}. {chr(code) * 2}" for code in range(0x500)]
    for _ in range(600):
        codes = random.choice([*random.choice(tricky, 6), *random.integers(0, 0x378, 2), 54, 354], 30)
        texts.append("".join(map(chr, np.repeat(codes, random.geometric(random.uniform(0.1, 1) ** 2, 30)))))
    for text, ours, theirs in zip(texts, Bpe(path.read_text()).encode(texts), plain.encode_batch(texts), strict=True):
        # Where the vocabulary lacks a byte, the chunk is refused whatever its ids are.
        assert ours == theirs.ids or plain.decode(theirs.ids) != text, ascii(text)


def test_the_quick_bpe_is_the_plain_one(tmp_path):
    check_bpe(FITTED / "tokenizer.json")
    random = np.random.default_rng(1)
    texts = ("".join(map(chr, np.repeat(random.choice([32, 39, 115, 354, 355], 9), 9))) for _ in range(99))
    (tmp_path / "whole.json").write_text(Bpe.train(texts, 400).description)
    check_bpe(tmp_path / "whole.json")


def test_the_quick_bpe_with_the_published_merges(reference):
    check_bpe(reference / "actions/tokenizer_published/tokenizer.json")


def test_bad_tokens_raise(reference):
    tokenizer = encoder(reference / "actions/tokenizer_published").tokenizer
    lone_byte = next(id for id, data in tokenizer.bpe.bytes_of.items() if data == b"\xc5")
    with pytest.raises(SampleError, match="not whole UTF-8"):
        tokenizer.coefficients([lone_byte], 1, 1)
    assert not tokenizer.coefficients([lone_byte], 2, 1, relaxed=True).any()


def test_only_json_files_are_read_wherever_they_lie(tmp_path):
    shutil.copytree(FITTED, tmp_path / "bpe_tokenizer")
    config = json.loads((FITTED / "processor_config.json").read_text()) | {"auto_map": {"AutoProcessor": "code.Trap"}}
    (tmp_path / "processor_config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text("raise SystemExit")
    chunk = np.linspace(-1, 1, 20).reshape(10, 2)
    moved, original = (encoder(folder)([[chunk]], 1)[0].outputs[""] for folder in (tmp_path, FITTED))
    assert moved.any() and np.array_equal(moved, original)

    path = tmp_path / "bpe_tokenizer/tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(UsageError, match="not FAST's"):
        encoder(tmp_path)
    path.unlink()
    with pytest.raises(UsageError, match=r"has no tokenizer\.json"):
        encoder(tmp_path)
