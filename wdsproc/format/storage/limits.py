"""Sizes past which data is refused, so that one bad member cannot exhaust the machine."""

import os
from dataclasses import dataclass
from functools import cached_property

from wdsproc.errors import SampleError, UsageError, WdsprocError


@dataclass
class Limit:
    """A limit that the user can change with an environment variable."""

    variable: str
    default: int
    unit: str

    @cached_property
    def value(self) -> int:
        text = os.environ.get(self.variable, str(self.default))
        if not text.isdecimal():
            raise UsageError(f"{self.variable} must be a whole number of {self.unit}, not {text!r}")
        return int(text)

    def check(self, amount: int, what: str, error: type[WdsprocError] = SampleError) -> None:
        if amount > self.value:
            raise self.refusal(what, error)

    def refusal(self, what: str, error: type[WdsprocError] = SampleError) -> WdsprocError:
        return error(f"{what} is over the limit of {self.value:,} {self.unit}; set {self.variable} to raise it")


MEMBER_BYTES = Limit("WDSPROC_MAX_MEMBER_BYTES", 1 << 30, "bytes")
INFLATED_BYTES = Limit("WDSPROC_MAX_INFLATED_BYTES", 256 << 20, "bytes")
IMAGE_PIXELS = Limit("WDSPROC_MAX_IMAGE_PIXELS", 1 << 27, "pixels")
SEQUENCE_BYTES = Limit("WDSPROC_MAX_SEQUENCE_BYTES", 4 << 30, "bytes")
RECORDING_SECONDS = Limit("WDSPROC_MAX_RECORDING_SECONDS", 24 * 3600, "seconds")
HEADER_BYTES = Limit("WDSPROC_MAX_HEADER_BYTES", 1 << 20, "bytes")
SPOOLED_BYTES = Limit("WDSPROC_MAX_SPOOLED_BYTES", 128 << 30, "bytes")
RETRIES = Limit("WDSPROC_RETRIES", 6, "retries")
READ_TIMEOUT = Limit("WDSPROC_READ_TIMEOUT", 30, "seconds")


def read_timeout() -> int | None:
    """How long a server may stay silent, as HTTP clients take it. A limit of 0 means that there is none."""
    return READ_TIMEOUT.value or None


def sample_limits() -> list[int]:
    """The limits that can reject a sample. When they change, rejected samples get another try."""
    values = [limit.value for limit in (MEMBER_BYTES, INFLATED_BYTES, IMAGE_PIXELS, SEQUENCE_BYTES)]
    # Records from before this limit list four values, and must still match.
    return values if RECORDING_SECONDS.value == RECORDING_SECONDS.default else [*values, RECORDING_SECONDS.value]
