"""A result that is a file of any format, such as a picture or a sound."""

import re
from dataclasses import dataclass, field

_EXTENSION = re.compile(r"[A-Za-z0-9]+(\.[A-Za-z0-9]+)*")


@dataclass(frozen=True, slots=True)
class Member:
    """A file as a step's result. `Member("jpg", data)` has these bytes stored unchanged, as `<step>.jpg`."""

    extension: str
    data: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.extension, str) and _EXTENSION.fullmatch(self.extension)):
            raise ValueError(f"a Member's extension is such as 'jpg' or 'json.gz', not {self.extension!r:.60}")
        if not isinstance(self.data, bytes | bytearray | memoryview):
            raise TypeError(f"a Member holds the bytes of a file, as from getvalue(), not a {type(self.data).__name__}")
        object.__setattr__(self, "extension", self.extension.lower())  # Readers take "JPG" and "jpg" for one field.
        object.__setattr__(self, "data", bytes(self.data))  # The step may fill the same buffer again.

    @property
    def nbytes(self) -> int:
        return len(self.data)
