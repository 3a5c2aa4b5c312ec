"""`MotionCodec` decodes a dataset's latents back to motion, and motion to joint positions."""

import os
from typing import Any

import numpy as np
import torch

from wdsproc.errors import UsageError
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.storage.addresses import Address, Addresses
from wdsproc.format.storage.byte_sources import digest_of_file
from wdsproc.models.device import exact_inference, to_numpy
from wdsproc.models.motion import WIDTH, joint_positions
from wdsproc.models.tae import TaeDecoder, read_checkpoint
from wdsproc.steps.contents import MOTION_LATENTS, step_named
from wdsproc.steps.files import local_file


class MotionCodec:
    """Decodes the latents that a dataset's step `motion` stored."""

    def __init__(self, decoder: TaeDecoder, constants: dict[str, Any], device: str = "cpu") -> None:
        self._decoder, self._device = decoder, device
        self.mean, self.std = np.array(constants["mean"]), np.array(constants["std"])
        self.end_latent = np.array(constants["end_latent"], np.float32) if "end_latent" in constants else None

    @classmethod
    def from_dataset(
        cls, shards: Addresses, step: str = "tae", checkpoint: Address | None = None, device: str = "cpu"
    ) -> "MotionCodec":
        """Load the checkpoint and statistics that the step of this name used. Give `checkpoint` if it has moved."""
        return cls.from_entry(step_named(open_dataset(shards).info, step, MOTION_LATENTS), checkpoint, device)

    @classmethod
    def from_entry(cls, entry: dict[str, Any], checkpoint: Address | None = None, device: str = "cpu") -> "MotionCodec":
        """Do the same from the step's entry in `dataset_info.json`."""
        options = entry["options"]
        try:
            path = local_file(os.fspath(checkpoint or options["checkpoint"]))
        except UsageError as error:
            raise UsageError(f"{error}. Say where the checkpoint is now, with checkpoint=...") from None
        if digest_of_file(path) != entry["weights_xxh3_128"]:
            raise UsageError(
                f"{path} is not the checkpoint that made these latents. Name that one, with checkpoint=..."
            )
        return cls(TaeDecoder(read_checkpoint(path, device), options["dilation_growth"]), entry["constants"], device)

    def decode(self, latents: np.ndarray | torch.Tensor) -> np.ndarray:
        """Decode one clip's latents (L, Z) to float32 motion in its own units, four frames for each row.

        The end latent, and any padding after it, is left out.
        """
        rows = _as_array(latents).astype(np.float32)
        if rows.ndim != 2 or rows.shape[1] != self._decoder.latent_size:
            raise UsageError(f"decode takes one clip's latents (L, {self._decoder.latent_size}), not {rows.shape}")
        used = np.flatnonzero(rows.any(axis=1))
        if len(used) and self.end_latent is not None and np.allclose(rows[used[-1]], self.end_latent, 1e-6, 1e-6):
            rows = rows[: used[-1]]
        if not len(rows):
            return np.zeros((0, WIDTH), np.float32)
        with exact_inference():
            normalised = to_numpy(self._decoder(torch.from_numpy(rows).to(self._device)[:, None])[:, 0])
        motion: np.ndarray = normalised * self.std + self.mean
        return motion.astype(np.float32)

    @staticmethod
    def joints(motion: np.ndarray | torch.Tensor) -> np.ndarray:
        """Convert motion in its own units (T, 272) to float32 joint positions (T, 22, 3) in metres, with y up."""
        frames = _as_array(motion)
        if frames.ndim != 2 or frames.shape[1] != WIDTH:
            raise UsageError(f"joints takes one clip (T, {WIDTH}), not {frames.shape}")
        return joint_positions(frames).astype(np.float32)


def _as_array(values: np.ndarray | torch.Tensor) -> np.ndarray:
    return to_numpy(values) if isinstance(values, torch.Tensor) else np.asarray(values)
