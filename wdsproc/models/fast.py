"""FAST: a chunk of actions (H, D) becomes rounded DCT coefficients, those a text, and the text BPE tokens."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.fft import dct, idct

from wdsproc.errors import SampleError
from wdsproc.models.bpe import Bpe

_SURROGATES, _LAST_CODE = (0xD800, 0xDFFF), 0x10FFFF


def quantise(chunks: np.ndarray, scale: float) -> np.ndarray:
    """Return the rounded DCT coefficients (B, H, D). Near a tie they depend on SciPy's DCT and on the input's dtype."""
    with np.errstate(all="ignore"):
        rounded: np.ndarray = np.around(dct(chunks, axis=1, norm="ortho") * scale)
    return rounded.astype(np.float64)


def as_text(codes: np.ndarray) -> str:
    """Make the text whose code points are these codes."""
    return codes.astype("<u4").tobytes().decode("utf-32-le")


@dataclass
class Encoded:
    """A batch of tokenised chunks. `n_clamped` counts each chunk's coefficients that were raised to `min_token`."""

    ids: list[list[int] | SampleError]
    coefficients: np.ndarray  # The values that the ids stand for, which are those after clamping.
    n_clamped: np.ndarray


@dataclass(frozen=True)
class FastTokenizer:
    bpe: Bpe
    scale: float
    min_token: int

    def encode(self, chunks: np.ndarray) -> Encoded:
        """Tokenise normalised chunks (B, H, D). A chunk that tokens cannot hold gets an error in place of its ids."""
        rounded = quantise(chunks, self.scale)
        codes = np.maximum(rounded - self.min_token, 0)
        unusable = (
            ~np.isfinite(rounded) | (codes > _LAST_CODE) | ((codes >= _SURROGATES[0]) & (codes <= _SURROGATES[1]))
        )
        codes[unusable] = 0
        texts = list(map(as_text, codes))
        ids: list[list[int] | SampleError] = []
        for chunk, text, found, is_unusable in zip(
            chunks, texts, self.bpe.encode(texts), unusable.any(axis=(1, 2)), strict=True
        ):
            if is_unusable:
                ids.append(_out_of_range(chunk))
            elif b"".join(map(self.bpe.bytes_of.__getitem__, found)) != text.encode():
                reason = "the tokenizer's vocabulary lacks a byte that this chunk needs, so it could not be decoded"
                ids.append(SampleError(f"{reason}. One from `wdsproc fit actions` has them all"))
            else:
                ids.append(found)
        return Encoded(ids, codes + self.min_token, (rounded < self.min_token).sum(axis=(1, 2)))

    def coefficients(self, ids: Sequence[int], horizon: int | None, width: int, relaxed: bool = False) -> np.ndarray:
        """Decode one chunk's ids to its coefficients (H, D).

        With `relaxed`, extra values are dropped and missing ones are 0, which loses only high frequencies.
        """
        try:
            data = b"".join(map(self.bpe.bytes_of.__getitem__, ids))
            text = codecs.getincrementaldecoder("utf-8")().decode(data, final=not relaxed)
        except KeyError as error:
            raise SampleError(f"the token {error} is not in the vocabulary") from None
        except UnicodeDecodeError:
            raise SampleError("the tokens are cut or mixed up: their bytes are not whole UTF-8") from None
        found = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.float64) + self.min_token
        horizon = horizon or max(1, len(found) // width)
        if len(found) != horizon * width and not relaxed:
            raise SampleError(f"the tokens hold {len(found)} values, and a chunk has {horizon} x {width}")
        coefficients = np.zeros(horizon * width)
        coefficients[: len(found)] = found[: horizon * width]
        return coefficients.reshape(horizon, width)

    def restore(self, coefficients: np.ndarray) -> np.ndarray:
        """Turn coefficients (..., H, D) back into normalised float64 chunks."""
        chunks: np.ndarray = idct(coefficients / self.scale, axis=-2, norm="ortho")
        return chunks


def _out_of_range(chunk: np.ndarray) -> SampleError:
    if not np.isfinite(chunk).all():
        return SampleError("the chunk holds NaN or infinity")
    peaks = np.abs(chunk).max(axis=0)
    return SampleError(
        f"column {peaks.argmax()} reaches {peaks.max():.3g} once normalised, and its code is a surrogate or beyond "
        "Unicode. If that dimension hardly moves, leave it out with `dims`, or use `normalize: quantile_clipped`"
    )
