"""Step `reward`: each frame's closeness to a goal, as XIRL computes it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import PrivateAttr

from wdsproc.format.goal_files import StoredGoal
from wdsproc.models.trajectories import Reward
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Contents, Step, Upstream
from wdsproc.steps.encoder import Encoder, Outcome, Result
from wdsproc.steps.files import FileOption
from wdsproc.steps.origins import require_same_model
from wdsproc.steps.pins import Pins, digest_of_json


class RewardStep(Step):
    not_identifying: ClassVar[set[str]] = Step.not_identifying | {"goal"}

    goal: FileOption
    precision: Literal["float32"] | None = None
    _reward: Reward = PrivateAttr()

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        return Contents("reward")

    def bound(self, upstream: Upstream) -> Self:
        stored, step = StoredGoal.read(Path(self.goal)), self.model_copy()
        require_same_model(stored.about["step"], upstream.made_by, f"the goal {self.goal}")
        step._reward = Reward(stored.goal_emb, stored.distance_scale, stored.is_classifier)
        return step

    def identity(self, pins: Pins) -> dict[str, Any]:
        return super().identity(pins) | {"goal": digest_of_json(self._constants())}

    def load(self, device: Device) -> Encoder:
        return _RewardEncoder(self._reward, self._constants())

    def _constants(self) -> dict[str, Any]:
        return vars(self._reward) | {"goal_emb": self._reward.goal_emb.tolist()}


class _RewardEncoder(Encoder):
    def __init__(self, reward: Reward, constants: dict[str, Any]) -> None:
        super().__init__()
        self._reward, self.constants = reward, constants

    def prepare_sample(self, values: Sequence[Any]) -> Outcome:
        return Result({"": self._reward(values[0])})
