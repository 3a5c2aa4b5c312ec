"""What the step `audio` needs from a model, whichever family it is of."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils import parametrize

from wdsproc.models.audio.windows import Window, Windowing
from wdsproc.models.device import dtype_named
from wdsproc.models.pretrained import load_quietly, noting_missing_weights, refuse_missing_weights


@dataclass(frozen=True)
class Checkpoint:
    """A model, and how it is to be run."""

    location: str
    revision: str | None
    device: str
    precision: str
    compile: bool

    @property
    def dtype(self) -> torch.dtype:
        return dtype_named(self.precision)

    def network(self) -> Any:
        """Still on the CPU, so that the parts that are not needed never reach the device."""
        load_quietly()
        with noting_missing_weights() as missing:
            network = transformers.AutoModel.from_pretrained(
                self.location, revision=self.revision, dtype=self.dtype, trust_remote_code=False
            )
        # Only training uses `masked_spec_embed`, and published checkpoints lack it.
        refuse_missing_weights(name for name in missing if not name.endswith("masked_spec_embed"))
        for module in list(network.modules()):
            if parametrize.is_parametrized(module, "weight"):  # Or each call would normalise the weight again.
                parametrize.remove_parametrizations(module, "weight")
        return network.eval()

    def feature_extractor(self) -> Any:
        return transformers.AutoFeatureExtractor.from_pretrained(
            self.location, revision=self.revision, trust_remote_code=False
        )


class AudioModel(ABC):
    sample_rate: int
    windowing: Windowing
    width: int  # The numbers in a frame.
    fewest_samples = 1
    has_fixed_cost = False  # A short window takes as long as a full one.

    def count_frames(self, n_samples: int) -> int:
        return -(-n_samples // self.windowing.hop)

    def prepare(self, samples: np.ndarray) -> np.ndarray:
        """What is done to a window on the host."""
        return samples

    @abstractmethod
    def encode(self, sounds: Sequence[torch.Tensor], windows: Sequence[Window]) -> Sequence[torch.Tensor]:
        """For each window's prepared samples, (T, width). Rows beyond `count_frames` may follow, and mean nothing.

        A window's frames do not depend on the others in the batch. The windows of one sound come in their order.
        """
