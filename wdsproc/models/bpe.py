"""Byte-level BPE as FAST sets it up, made quick for texts that are mostly one repeated character."""

import json
from collections.abc import Iterable, Sequence

import regex
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from wdsproc.errors import UsageError

# The pattern by which the byte-level pre-tokenizer cuts a text into pieces. No merge crosses a piece's end.
_PIECE = regex.compile(
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{WSpace}\p{L}\p{N}]+|\p{WSpace}+(?!\P{WSpace})|\p{WSpace}+"
)
# Beyond U+0377, what is a letter depends on the Unicode version, in which `regex` and `tokenizers` may differ.
_VERSION_DEPENDENT = regex.compile(r"[^\x00-\u0377]")
_BETWEEN_PIECES, _BETWEEN_TEXTS = "\xff", "\xfe"  # UTF-8 never uses these bytes.
_MERGES_BY_REPLACING = 16


class Bpe:
    """A BPE tokenizer that gives the same ids as `tokenizers`, but faster on FAST's texts.

    Most of such a text is the code for zero, and the first few merges do little but halve those runs. `str.replace`
    applies them to a whole batch. `tokenizers` then goes on from a text that is a tenth as long, in which each token is
    one character.
    """

    def __init__(self, description: str) -> None:
        try:
            self._original = Tokenizer.from_str(description)
        except Exception as error:  # It has no narrower class.
            raise UsageError(f"its tokenizer.json cannot be read: {error}. Download it or fit it again") from None
        self._original.no_padding()
        self._original.no_truncation()
        self.description: str = self._original.to_str()
        setup = json.loads(self.description)
        _require_plain(setup)
        ids, byte_of = setup["model"]["vocab"], _byte_of_symbol()
        # Other people's fits also have entries that are not made of byte symbols. No text gives those.
        self.bytes_of = {
            id: bytes(map(byte_of.__getitem__, token)) for token, id in ids.items() if set(token) <= byte_of.keys()
        }
        # Each token stands as one character: a byte as itself, and a merged token as a code point above 0xFFFF.
        char = {token: chr(byte_of.get(token, 0x10000 + id)) for token, id in ids.items()}
        merges = [(char[left], char[right], char[left + right]) for left, right in setup["model"]["merges"]]
        self._replacements = _replacements(merges[:_MERGES_BY_REPLACING])
        self._separator_id = max(ids.values(), default=0) + 1
        vocabulary = {char[token]: id for token, id in ids.items()} | {_BETWEEN_PIECES: self._separator_id}
        vocabulary |= {left + right: vocabulary[merged] for left, right, merged in merges}
        self._after_replacing = Tokenizer(models.BPE(vocabulary, [merge[:2] for merge in merges], cache_capacity=0))

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "Bpe":
        """Train a tokenizer whose alphabet is all 256 bytes. A byte outside the alphabet would be dropped silently."""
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
        # These two surrogates are encoded as the bytes `_BETWEEN_TEXTS` and `_BETWEEN_PIECES`.
        pieces = "\udcfe".join("\udcff".join(_PIECE.findall(text)) for text in texts)
        symbols = pieces.encode(errors="surrogateescape").decode("latin-1")
        for run, merged in self._replacements:
            symbols = symbols.replace(run, merged)
        encodings = self._after_replacing.encode_batch_fast(symbols.split(_BETWEEN_TEXTS))
        return [
            self._original.encode(text).ids
            if _VERSION_DEPENDENT.search(text)
            else [id for id in found.ids if id != self._separator_id]
            for text, found in zip(texts, encodings, strict=True)
        ]


def _replacements(merges: list[tuple[str, str, str]]) -> list[tuple[str, str]]:
    """Turn the leading merges into string replacements, each of which needs only one pass.

    That ends at the first merge that makes a token which an earlier merge could use.
    """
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
        raise UsageError(
            "its tokenizer.json is not FAST's: a byte-level BPE without normaliser or special tokens. "
            "`wdsproc fit actions` makes one"
        )


def _byte_of_symbol() -> dict[str, int]:
    """Map the byte-level alphabet to bytes. A visible byte is its own symbol, and the others are those from 256 up."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(symbol) for symbol in symbols if ord(symbol) < 256]
    return dict(zip(symbols, [*visible, *sorted(set(range(256)) - set(visible))], strict=True))
