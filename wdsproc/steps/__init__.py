"""A step reads fields and writes new ones.

It knows nothing of tars or queues, and imports its model only to load it.
"""

from wdsproc.steps.base import Step
from wdsproc.steps.builtin.actions.step import ActionsStep
from wdsproc.steps.builtin.audio.step import AudioStep
from wdsproc.steps.builtin.clips.step import ClipsStep
from wdsproc.steps.builtin.filter import FilterStep
from wdsproc.steps.builtin.frames.step import FramesStep
from wdsproc.steps.builtin.motion import MotionStep
from wdsproc.steps.builtin.neighbors import NeighborsStep
from wdsproc.steps.builtin.prompt import PromptStep
from wdsproc.steps.builtin.resize import ResizeStep
from wdsproc.steps.builtin.reward import RewardStep
from wdsproc.steps.builtin.similarity import SimilarityStep
from wdsproc.steps.builtin.text import TextStep
from wdsproc.steps.builtin.vae.step import VaeStep

BUILT_IN: dict[str, type[Step]] = {
    "text": TextStep,
    "frames": FramesStep,
    "motion": MotionStep,
    "actions": ActionsStep,
    "reward": RewardStep,
    "neighbors": NeighborsStep,
    "vae": VaeStep,
    "prompt": PromptStep,
    "similarity": SimilarityStep,
    "filter": FilterStep,
    "clips": ClipsStep,
    "resize": ResizeStep,
    "audio": AudioStep,
}
