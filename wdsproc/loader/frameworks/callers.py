"""Find the framework that is calling the loader.

No framework tells a loader who iterates it, and what they do tell is too little to resume. So we look up the call
stack for the framework's own object. That imports nothing, and leaves every other loader in the process alone.
"""

import inspect
import sys
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any

from wdsproc.errors import UsageError

_PASSED_THROUGH = ("wdsproc.loader.", "torch.utils.data.")


def frames(passed_through: tuple[str, ...] = _PASSED_THROUGH) -> Iterator[FrameType]:
    """The calls that led here, innermost first, without the loader's own and those of torch's DataLoader."""
    frame = inspect.currentframe()
    while frame:
        if not module_of(frame).startswith(passed_through):
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def caller() -> FrameType | None:
    return next(frames(), None)


def calling_accelerator() -> tuple[Any, bool | None] | None:
    """The `Accelerator` that is preparing the loader, and the `device_placement` that it was asked for."""
    frame = caller()
    if frame is None or module_of(frame) != "accelerate.accelerator":
        return None
    return frame.f_locals["self"], frame.f_locals.get("device_placement")


def calling_trainer() -> Any:
    """The Hugging Face `Trainer` that is calling the loader from its training or evaluation loop, or None."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer_class is None:
        return None
    frame = next((frame for frame in frames() if module_of(frame) != "accelerate.data_loader"), None)
    if frame is None or not (module_of(frame).startswith("transformers.") or is_evaluating()):
        return None
    owner = frame.f_locals.get("self")
    return owner if isinstance(owner, trainer_class) else None


def is_evaluating() -> bool:
    """Whether the caller is the Trainer's evaluation loop, which subclasses often replace."""
    frame = caller()
    return frame is not None and frame.f_code.co_name == "evaluation_loop"


def iterating_wrapper() -> Any:
    """Accelerate's wrapper of a loader, if it is calling as it begins a pass."""
    calls = takewhile(lambda frame: module_of(frame) == "accelerate.data_loader", frames())
    return next((frame.f_locals["self"] for frame in calls if frame.f_code.co_name == "__iter__"), None)


def check_stream_under_accelerate(world_size: int, is_repeatable: bool) -> None:
    """Refuse a stream from which Accelerate would lose samples.

    Accelerate divides a stream itself: either its first process reads for all, or each picks from the same order.
    """
    frame = caller()
    if frame is None or module_of(frame) != "accelerate.data_loader":
        return
    wrapper, wrappers = frame.f_locals["self"], sys.modules["accelerate.data_loader"]
    each_picks = isinstance(wrapper, wrappers.IterableDatasetShard) and wrapper.num_processes > 1
    is_divided_twice = world_size > 1 and (each_picks or isinstance(wrapper, wrappers.DataLoaderDispatcher))
    if is_divided_twice or (each_picks and not is_repeatable):
        raise UsageError(
            "Accelerate divides this stream between the processes itself, so each must have all of it, in the same "
            "order, or samples would be lost. Write dataset.stream(world_size=1, seed=0), or use make_loader"
        )


def refuse_accelerate_wrapper() -> None:
    """Refuse Accelerate's batch samplers, which would divide a rank's batches again or skip some uncounted."""
    iterating = next(frames((__name__, "wdsproc.loader.epochs.sampler", "torch.utils.data.")), None)
    if module_of(iterating) == "accelerate.data_loader":
        raise UsageError(
            "Accelerate has wrapped a wdsproc loader that it has not prepared, which would lose samples. "
            "First write: loader = accelerator.prepare(loader)"
        )
