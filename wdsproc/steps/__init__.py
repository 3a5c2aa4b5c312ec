"""Steps: fields in, fields out. They know nothing of tars, queues or ranks, and import a model only to load it."""

from wdsproc.steps.actions import ActionsStep
from wdsproc.steps.base import Step
from wdsproc.steps.frames import FramesStep
from wdsproc.steps.motion import MotionStep
from wdsproc.steps.neighbors import NeighborsStep
from wdsproc.steps.reward import RewardStep
from wdsproc.steps.text import TextStep

BUILT_IN: dict[str, type[Step]] = {
    "text": TextStep,
    "frames": FramesStep,
    "motion": MotionStep,
    "actions": ActionsStep,
    "reward": RewardStep,
    "neighbors": NeighborsStep,
}
