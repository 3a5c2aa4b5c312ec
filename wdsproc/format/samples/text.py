"""Kind `text`: a string, whatever the extension. The encoding is never guessed."""

from wdsproc.errors import SampleError

EXTENSIONS = frozenset(["txt", "text", "transcript"])


def decode_text(data: bytes, encoding: str | None = None) -> str:
    try:
        return data.decode(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError:
        raise wrong_encoding(encoding) from None


def wrong_encoding(tried: str | None) -> SampleError:
    return SampleError(
        f"not {tried or 'UTF-8'} text. Give the selector its `encoding:`, such as cp1252 or utf-16, "
        "as in {field: txt, encoding: cp1252}"
    )
