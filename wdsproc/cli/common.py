"""What all commands share: how they print, and how they end."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Option

from wdsproc.errors import UsageError, WdsprocError, explain
from wdsproc.terminal import printable, warn

if TYPE_CHECKING:
    from wdsproc.format.samples.selectors import Selector

Shards = Annotated[
    list[str], Argument(help="Read these shards: a folder, files, a glob, a brace pattern, a URL or pipe:COMMAND.")
]
From = Annotated[str, Option("--from", metavar="SELECTOR", help="Read this field, such as dino.npy.")]
Seed = Annotated[int, Option(min=0, help="The seed with which samples are drawn.")]


class _Stopped(BaseException):
    """Not an `Exception`, so that nothing on the way out takes it for a failure."""


def selector(argument: str) -> "Selector":
    """A selector from the command line. The long form is written as in a recipe, in YAML."""
    import yaml

    from wdsproc.format.samples.options import Needs
    from wdsproc.format.samples.selectors import Selector

    try:
        spec = yaml.safe_load(argument) if argument.startswith("{") else argument
    except yaml.YAMLError:
        raise UsageError(f"the selector {argument} is not a YAML mapping, such as {{field: pth, as: tensor}}") from None
    return Selector(spec, Needs(arrays=True))


def show(result: object) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # A batch job's locale may be plain ASCII.
    print(printable(result).encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Expected failures become a message and a status. Ctrl-C and SIGTERM unwind, so that workers are ended."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        yield
    except _Stopped as stopped:
        warn("Stopped. Run the same command again to go on.")
        os._exit(128 + stopped.args[0])  # Threads that are still reading would hold up an ordinary exit.
    except (WdsprocError, OSError) as error:
        warn(f"error: {explain(error)}")
        sys.exit(getattr(error, "exit_status", 1))


def _stop(number: int, _: object) -> NoReturn:
    raise _Stopped(number)
