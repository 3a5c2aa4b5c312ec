"""wdsproc: `make` for training data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wdsproc.errors import SampleError, ShardError, UsageError, WdsprocError
from wdsproc.version import __version__ as __version__

if TYPE_CHECKING:
    from wdsproc.engine.run import run
    from wdsproc.engine.summary import RunFailed, RunSummary
    from wdsproc.inference.action_codec import ActionCodec
    from wdsproc.inference.audio_codec import AudioCodec
    from wdsproc.inference.goal import Goal
    from wdsproc.inference.latent_codec import LatentCodec
    from wdsproc.inference.motion_codec import MotionCodec
    from wdsproc.inference.negative_prompt import negative_prompt
    from wdsproc.loader.blend import Blend
    from wdsproc.loader.dataset import ShardDataset
    from wdsproc.loader.epochs.loader import make_loader
    from wdsproc.loader.frameworks.trainer import accept_loaders
    from wdsproc.loader.motion import MotionDataset
    from wdsproc.steps.member import Member

__all__ = [
    "ActionCodec",
    "AudioCodec",
    "Blend",
    "Goal",
    "LatentCodec",
    "Member",
    "MotionCodec",
    "MotionDataset",
    "RunFailed",
    "RunSummary",
    "SampleError",
    "ShardDataset",
    "ShardError",
    "UsageError",
    "WdsprocError",
    "accept_loaders",
    "make_loader",
    "negative_prompt",
    "run",
]

# Each name is imported from its module on first use, so that `import wdsproc` is quick and never imports torch.
_MODULE_OF = {
    "run": "engine.run",
    "RunFailed": "engine.summary",
    "RunSummary": "engine.summary",
    "ShardDataset": "loader.dataset",
    "Blend": "loader.blend",
    "make_loader": "loader.epochs.loader",
    "accept_loaders": "loader.frameworks.trainer",
    "MotionDataset": "loader.motion",
    "MotionCodec": "inference.motion_codec",
    "ActionCodec": "inference.action_codec",
    "AudioCodec": "inference.audio_codec",
    "Member": "steps.member",
    "Goal": "inference.goal",
    "LatentCodec": "inference.latent_codec",
    "negative_prompt": "inference.negative_prompt",
}


def __getattr__(name: str) -> Any:
    if name == "tlt12":
        return import_module("wdsproc.tlt12")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'wdsproc' has no attribute {name!r}")
    return getattr(import_module(f"wdsproc.{_MODULE_OF[name]}"), name)
