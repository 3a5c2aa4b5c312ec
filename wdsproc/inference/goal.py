"""`Goal`: rewards and subgoals for a reinforcement learning loop."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.goal_files import StoredGoal
from wdsproc.format.storage.addresses import Address
from wdsproc.models.trajectories import Reward, at_progress
from wdsproc.steps.base import Contents
from wdsproc.steps.contents import contents_of
from wdsproc.steps.encoder import Encoder, Result
from wdsproc.steps.recorded import load_recorded

_FRAMES_PER_BATCH = 64


class Goal:
    """A goal that `wdsproc goal` computed. It gives frames their rewards, and loads its model only to embed one."""

    def __init__(self, stored: StoredGoal, model: Address | None = None, device: str = "cpu") -> None:
        self.goal_emb, self.distance_scale = stored.goal_emb, stored.distance_scale
        self.mean_trajectory = stored.mean_trajectory
        self._reward = Reward(stored.goal_emb, stored.distance_scale, stored.is_classifier)
        self._step, self._model, self._device = stored.about["step"], model, device

    @classmethod
    def load(cls, folder: Address, model: Address | None = None, device: str = "cpu") -> "Goal":
        """Load the goal from the folder that `wdsproc goal` wrote. Give `model` if the model's folder has moved."""
        path = Path(folder).expanduser().absolute()
        stored = StoredGoal.read(path)
        is_experiment = "xirl" in (stored.about["step"] or {}) and (path / "config.yaml").is_file()
        return cls(stored, model or (path if is_experiment else None), device)

    def embed(self, frames: Any) -> np.ndarray:
        """Embed a uint8 RGB frame (H, W, 3) as (D,), or frames (N, H, W, 3) as (N, D), as the dataset's were."""
        (outcome,) = self._encoder([[np.array(frames, order="C")]], _FRAMES_PER_BATCH)
        if not isinstance(outcome, Result):
            raise SampleError(f"the frame cannot be embedded: {outcome}")
        return np.asarray(outcome.outputs[""])

    def reward(self, frames: Any) -> Any:
        """Return a float for one frame, or an array for several. The demonstrations' first frames average -1."""
        return self.reward_of_embedding(self.embed(frames))

    def reward_of_embedding(self, embeddings: Any) -> Any:
        """Return the reward of an embedding (D,), or the rewards of several (N, D)."""
        rewards = self._reward(np.atleast_2d(embeddings))
        return float(rewards[0]) if np.ndim(embeddings) == 1 else rewards

    def subgoal(self, progress: Any) -> np.ndarray:
        """Return the mean trajectory's embedding at a progress from 0 (the start) to 1 (the goal), or at several."""
        points = np.asarray(progress, np.float64)
        if not ((points >= 0) & (points <= 1)).all():
            raise UsageError(f"progress is from 0 to 1, not {progress}")
        return at_progress(self.mean_trajectory, points).astype(np.float32)

    def sample_subgoal(self, rng: np.random.Generator | int | None = None) -> np.ndarray:
        """Return the mean trajectory's embedding at a uniformly random point. `rng` is a generator or a seed."""
        generator: Any = rng if hasattr(rng, "random") else np.random.default_rng(rng)
        return self.subgoal(generator.random())

    def __getstate__(self) -> dict[str, Any]:
        """Leave the model out of a pickle, so that an environment in another process loads its own."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    @cached_property
    def _encoder(self) -> Encoder:
        if contents_of(self._step) != Contents("embedding", "pictures"):
            raise UsageError(
                "no `frames` step made this goal's embeddings. Embed the frame, and use reward_of_embedding"
            )
        return load_recorded(self._step, self._device, self._model)
