"""The failures that wdsproc expects. Each is shown as a message, never as a traceback."""

import difflib
import errno
import importlib.util
import re
import socket
from collections.abc import Iterable
from typing import Any

_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/\s@:]*:[^/\s]*@|(?<=https://)[^/\s]*@|(?<=http://)[^/\s]*@")
_QUERY = re.compile(r"""(https?://[^\s?'"]*|://[^\s?'"]*(?=\?\S*=))\?\S+?(?=[:,.;)'"]*(?:\s|$))""")


def redact(text: str) -> str:
    """The text without the passwords and the queries of its URLs, since a query may hold a signature."""
    return _QUERY.sub(r"\1", _USER_AND_PASSWORD.sub("", text)) if "://" in text else text


class WdsprocError(Exception):
    """The work failed."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class UsageError(WdsprocError):
    """The command, recipe or arguments are wrong."""

    exit_status = 2


class ShardError(WdsprocError):
    """One shard cannot be read or finished. The others are unaffected."""


class SampleError(WdsprocError):
    """One sample's own content is unusable. The others are unaffected."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def name_some(names: Iterable[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UsageError(
            f"this needs {' and '.join(missing)}, from wdsproc's extra '{extra}'. "
            f"In wdsproc's folder, run: pip install '.[{extra}]'"
        )


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_system_error(error: BaseException) -> bool:
    """Whether it is an `OSError` from the system or the network. Pillow and FFmpeg raise `OSError` for bad data too."""
    if not isinstance(error, OSError):
        return False
    if type(error).__module__ == "av.error" and error.errno in (errno.EOPNOTSUPP, errno.ENOSYS):
        return False  # FFmpeg borrows these numbers for a format that it cannot convert.
    cause: BaseException | None = error
    while cause:  # HTTP clients wrap a network error in an `OSError` of their own, without its errno.
        if isinstance(cause, ConnectionError | TimeoutError | socket.gaierror):
            return True
        cause = cause.__context__
    return error.errno is not None


def as_rejection(error: SampleError | OSError) -> SampleError:
    """Turn an error from decoding a sample into its rejection. A system error is not its fault, and is raised."""
    if is_system_error(error):
        raise error
    return error if isinstance(error, SampleError) else SampleError(f"cannot be decoded ({explain(error)})")


def explain(error: BaseException) -> str:
    """An exception as a short message for the user."""
    if isinstance(error, WdsprocError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        if is_disk_full(error):
            return f"{where}the disk is full ({error.strerror}). Free some space and run again"
        return where + error.strerror
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def check_at_least(least: int, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is None or isinstance(value, str) or value < least:
            raise UsageError(f"{name} must be a number of at least {least}, not {value!r}")
