"""Parse one line of a HumanML3D or BABEL-stream caption file."""

import math
import re
from typing import TypedDict

from wdsproc.errors import SampleError

_TOKENS = re.compile(r"(#?[^\s#]*/[^\s#]+( +|$))*")  # word/POS word/POS ...
_NUMBER_SIGN = re.compile(r"(?<!\S)#\d+(?![./]?\w)")  # As in "pose #2", where the sign is not a separator.


class Caption(TypedDict):
    """A caption, with the span in seconds that it describes. A span from 0 to 0 is the whole clip."""

    caption: str
    start: float
    end: float
    history_frames: int


def parse_clip_line(line: str) -> Caption:
    """Parse `caption#tokens#start#end`, or plain text.

    The caption is kept exactly, because exports look it up by its hash.
    """
    if _is_plain(line):
        return _of_whole_clip(line)
    if line.count("#") < 3:
        raise SampleError("it is not caption#tokens#start#end")
    *parts, start, end = line.split("#")
    # A caption may hold a #, and then its tokens may too.
    cuts = (cut for cut in range(1, len(parts)) if _TOKENS.fullmatch("#".join(parts[cut:])))
    return Caption(
        caption="#".join(parts[: next(cuts, -1)]), start=_seconds(start), end=_seconds(end), history_frames=0
    )


def parse_stream_line(line: str) -> Caption:
    """Parse `A*B#n`, or plain text. The caption is B, and the first n frames, which show A, are history."""
    if _is_plain(line) and "*" not in line:
        return _of_whole_clip(line)
    _, star, rest = line.partition("*")
    caption, history = rest.partition("#")[0], rest.rpartition("#")[2].strip()
    if not (star and "#" in rest and history.isdecimal()):
        raise SampleError("it is not first*second#frames")
    if not caption:
        raise SampleError("its second caption is empty")
    return Caption(caption=caption, start=0.0, end=0.0, history_frames=int(history))


def _is_plain(line: str) -> bool:
    """Tell whether a line has no `#` separator. One with too few is damaged, and must not be taken for a caption."""
    return "#" not in _NUMBER_SIGN.sub("", line)


def _of_whole_clip(text: str) -> Caption:
    return Caption(caption=text, start=0.0, end=0.0, history_frames=0)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        raise SampleError(f"'{text}' is not a time") from None
    return 0.0 if math.isnan(seconds) else seconds
