"""Byte-level BPE as FAST sets it up, made quick for texts that are mostly one repeated character."""

import json
from collections.abc import Iterable, Sequence

import regex
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from wdsproc.errors import UsageError

_PIECE = regex.compile(
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{WSpace}\p{L}\p{N}]+|\p{WSpace}+(?!\P{WSpace})|\p{WSpace}+"
)
# From here on, what is a letter depends on the Unicode version, and `regex` may have another than `tokenizers`.
_UNSETTLED = regex.compile(r"[^\x00-\u0377]")
_BETWEEN_PIECES, _BETWEEN_TEXTS = "\xff", "\xfe"  # UTF-8 never uses these bytes.
_MERGES_BY_REPLACING = 16


class Bpe:
    """Most of a text is the code for zero, and the first few merges do little but halve those runs.

    `str.replace` applies them to a whole batch. `tokenizers` then goes on from a text that is a tenth
    as long, in which each token is one character.
    """

    def __init__(self, description: str) -> None:
        try:
            self._whole = Tokenizer.from_str(description)
        except Exception as error:  # It has no narrower class.
            raise UsageError(f"its tokenizer.json cannot be read: {error}") from None
        self._whole.no_padding()
        self._whole.no_truncation()
        self.description: str = self._whole.to_str()
        setup = json.loads(self.description)
        _require_plain(setup)
        ids, byte_of = setup["model"]["vocab"], _byte_of_symbol()
        # Other people's fits also have entries that are not made of byte symbols. No text gives those.
        self.bytes_of = {
            id: bytes(map(byte_of.__getitem__, token)) for token, id in ids.items() if set(token) <= byte_of.keys()
        }
        char = {token: chr(byte_of.get(token, 0x10000 + id)) for token, id in ids.items()}
        merges = [(char[left], char[right], char[left + right]) for left, right in setup["model"]["merges"]]
        self._replacements = _replacements(merges[:_MERGES_BY_REPLACING])
        self._gap = max(ids.values(), default=0) + 1
        vocabulary = {char[token]: id for token, id in ids.items()} | {_BETWEEN_PIECES: self._gap}
        vocabulary |= {left + right: vocabulary[merged] for left, right, merged in merges}
        self._rest = Tokenizer(models.BPE(vocabulary, [merge[:2] for merge in merges], cache_capacity=0))

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "Bpe":
        """From all 256 bytes. Without them, one that the texts lack would later be dropped without a word."""
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            show_progress=False,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            max_token_length=10_000,
        )
        tokenizer.train_from_iterator(texts, trainer)
        return cls(tokenizer.to_str())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        pieces = "\udcfe".join("\udcff".join(_PIECE.findall(text)) for text in texts)
        symbols = pieces.encode(errors="surrogateescape").decode("latin-1")
        for run, merged in self._replacements:
            symbols = symbols.replace(run, merged)
        encodings = self._rest.encode_batch_fast(symbols.split(_BETWEEN_TEXTS))
        return [
            self._whole.encode(text).ids if _UNSETTLED.search(text) else [id for id in found.ids if id != self._gap]
            for text, found in zip(texts, encodings, strict=True)
        ]


def _replacements(merges: list[tuple[str, str, str]]) -> list[tuple[str, str]]:
    """As long as one pass each will do: until a merge makes a token that an earlier one could take."""
    chains: list[list[tuple[str, str]]] = []
    seen: set[str] = set()
    for left, right, merged in merges:
        seen |= {left, right}
        if merged in seen:
            break
        seen.add(merged)
        # Doubling a token again and again cuts its runs into powers of two. Longest first does that at once.
        if chains and left == right == chains[-1][0][1]:
            chains[-1].insert(0, (chains[-1][0][0] * 2, merged))
        else:
            chains.append([(left + right, merged)])
    return [replacement for chain in chains for replacement in chain]


def _require_plain(setup: dict[str, dict[str, object]]) -> None:
    splitting = setup["pre_tokenizer"] or {}
    extras = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    if (
        (setup["model"]["type"], splitting.get("type"), splitting.get("use_regex")) != ("BPE", "ByteLevel", True)
        or any([setup["normalizer"], setup["added_tokens"], splitting["add_prefix_space"]])
        or any(map(setup["model"].get, extras))
    ):
        raise UsageError("its tokenizer.json is not FAST's: a byte-level BPE without normaliser or special tokens")


def _byte_of_symbol() -> dict[str, int]:
    """A visible byte stands for itself, and the others take the code points from 256 on."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(symbol) for symbol in symbols if ord(symbol) < 256]
    return dict(zip(symbols, [*visible, *sorted(set(range(256)) - set(visible))], strict=True))
