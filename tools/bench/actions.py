"""FAST tokens for smooth 50 x 14 chunks. Ours is a whole run, from shards to shards; the loop has them in memory."""

import json
from functools import partial
from pathlib import Path

import numpy as np
from scipy.fft import dct

from bench.harness import compare, rate, step_rate
from wdsproc.convert.writer import ShardLimits, new_dataset
from wdsproc.format.samples.arrays import encode_npy
from wdsproc.format.samples.sample import Sample

_N_CHUNKS, _N_IN_LOOP = 40_000, 4000
_PUBLISHED_MIN_TOKEN = -354  # It makes the code for zero a letter of two bytes, which decides the cost of BPE.


def main(folder: Path) -> None:
    from wdsproc.models.bpe import Bpe
    from wdsproc.models.fast import as_text, quantise

    with new_dataset(folder / "chunks", ShardLimits()) as writer:
        for number, chunk in enumerate(_chunks(_N_CHUNKS)):
            writer.add(Sample.from_bytes(str(number), {"action.npy": encode_npy(chunk)}))
        writer.finish({})
    (tokenizer := folder / "tokenizer").mkdir()
    texts = map(as_text, quantise(_chunks(2000, seed=1), 10) - _PUBLISHED_MIN_TOKEN)
    (tokenizer / "tokenizer.json").write_text(Bpe.train(texts, 2048).description)
    (tokenizer / "processor_config.json").write_text(json.dumps({"scale": 10, "min_token": _PUBLISHED_MIN_TOKEN}))
    step = {"use": "actions", "from": "action.npy", "tokenizer": tokenizer, "normalize": "none"}
    ours = partial(step_rate, folder / "chunks", step, _N_CHUNKS)
    compare("chunks, against one BPE call each", 1, ours, partial(one_call_each, tokenizer), 2)


def one_call_each(folder: Path) -> float:
    from tokenizers import Tokenizer

    tokenizer, chunks = Tokenizer.from_file(str(folder / "tokenizer.json")), _chunks(_N_IN_LOOP)

    def encode_all() -> int:
        codes = np.maximum(np.around(dct(chunks, axis=1, norm="ortho") * 10) - _PUBLISHED_MIN_TOKEN, 0).astype(int)
        return len([tokenizer.encode("".join(map(chr, chunk.ravel().tolist()))).ids for chunk in codes])

    return rate(encode_all)


def _chunks(count: int, seed: int = 0) -> np.ndarray:
    speed, phase, size = np.random.default_rng(seed).random((3, count, 1, 14), np.float32)
    return 0.6 * size * np.sin(3 * speed * np.linspace(0, 1, 50, dtype=np.float32)[:, None] + 6.28 * phase)
