"""Step `motion`: a clip (T, 272) to the causal TAE's latents, with the end latent as a last row."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, StrictBool

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.selectors import KEY, Selector
from wdsproc.models.motion import WIDTH, wrong_width
from wdsproc.models.transfer import Device, Download
from wdsproc.steps.base import Contents, Count, Step, describe_value
from wdsproc.steps.batching import Padding, Row
from wdsproc.steps.encoder import Encoder, Prepared, Result
from wdsproc.steps.files import FileOption, local_file, pinned, read_array
from wdsproc.steps.noise import noise_source
from wdsproc.steps.pins import Pins

if TYPE_CHECKING:
    import torch


class MotionStep(Step):
    not_identifying: ClassVar[set[str]] = Step.not_identifying | {"checkpoint", "mean", "std"}

    checkpoint: FileOption
    mean: FileOption
    std: FileOption
    dilation_growth: Count = 3
    latent: Literal["mean", "sample"] = "mean"
    seed: Annotated[int, Field(ge=0, strict=True)] = 0
    end_latent: StrictBool | FileOption = True
    logvar: StrictBool = False
    compile: StrictBool = False

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        return Contents("latent", "motion")

    @property
    def title(self) -> str:
        return self.checkpoint

    @property
    def selectors(self) -> list[Selector]:
        return [*super().selectors, Selector(KEY)]

    @property
    def suffixes(self) -> list[str]:
        return [".npy", "_logvar.npy"] if self.logvar else [".npy"]

    def settled(self, pins: Pins) -> Self:
        return super().settled(pins).model_copy(update={name: pinned(at, pins) for name, at in self._files().items()})

    def identity(self, pins: Pins) -> dict[str, Any]:
        identity = super().identity(pins) | {name: pins.digest(local_file(at)) for name, at in self._files().items()}
        if self.latent == "mean":
            identity.pop("seed", None)
        return identity

    def provenance(self, pins: Pins) -> dict[str, Any]:
        return super().provenance(pins) | {"weights_xxh3_128": pins.digest(local_file(self.checkpoint))}

    def default_batch_size(self, on_gpu: bool) -> int:
        return 256 if on_gpu else 12

    def load(self, device: Device) -> Encoder:
        return _MotionEncoder(self, device)

    def _files(self) -> dict[str, str]:
        files = {"checkpoint": self.checkpoint, "mean": self.mean, "std": self.std}
        return files | ({"end_latent": self.end_latent} if isinstance(self.end_latent, str) else {})


class _MotionEncoder(Encoder):
    padding = Padding(usual_length=200, rows_to_sort=1024, short_rows_factor=4)

    def __init__(self, step: MotionStep, device: Device) -> None:
        from wdsproc.models.device import compiled, dtype_named
        from wdsproc.models.tae import TaeEncoder, read_checkpoint

        super().__init__()
        self._step, self._device, self._dtype = step, device, dtype_named(str(step.precision))
        self._mean, self._std = map(_statistics, (step.mean, step.std))
        if not (self._std > 0).all():
            raise UsageError(f"{step.std} holds a value that is not above 0. Are `mean` and `std` swapped?")
        path = local_file(step.checkpoint)
        self._tae = TaeEncoder(read_checkpoint(path), step.dilation_growth)
        if self._tae.width != WIDTH:
            raise UsageError(f"its input {wrong_width(self._tae.width)}")
        self._end_rows = self._end_latent()
        if (device.name, step.precision) != ("cpu", "float32"):
            self._tae = TaeEncoder(read_checkpoint(path, device.name, self._dtype), step.dilation_growth)
        self._encode_padded = compiled(self._tae, step.compile)
        self.constants = {"mean": self._mean, "std": self._std, "frames_per_latent": self._tae.frames_per_latent}
        if step.end_latent:
            self.constants["end_latent"] = self._end_rows[0][0].astype(step.dtype)

    def prepare_sample(self, values: Sequence[Any]) -> Prepared:
        clip, key = values
        self._check(clip)
        normalised = ((clip - self._mean) / self._std).astype(np.float32)
        return Prepared([Row(normalised, normalised.nbytes, length=len(clip))], key)

    def collate(self, rows: list[Row]) -> "torch.Tensor":
        import torch

        batch = self._device.host_buffer((max(row.length for row in rows), len(rows), WIDTH), torch.float32)
        for column, row in zip(batch.numpy().swapaxes(0, 1), rows, strict=True):
            column[: row.length], column[row.length :] = row.input, 0
        return batch

    def forward(self, batch: "torch.Tensor") -> Download:
        import torch

        from wdsproc.models.device import exact_inference

        with exact_inference():
            mu, logvar = self._encode_padded(self._device.upload(batch).to(self._dtype))
            return self._device.download(torch.stack([mu, logvar]).float())

    def collect(self, rows: list[Row], launched: Download) -> list[np.ndarray]:
        both = launched.wait()
        return [both[:, : row.length // self._tae.frames_per_latent, column] for column, row in enumerate(rows)]

    def finish(self, outputs: list[np.ndarray], context: str) -> Result:
        ((mu, logvar),) = outputs
        result = Result({"": np.concatenate([self._latent(mu, logvar, context), self._end_rows[0]])})
        if self._step.logvar:
            result.outputs["logvar"] = np.concatenate([logvar, self._end_rows[1]])
        return result

    def _check(self, clip: Any) -> None:
        if not (isinstance(clip, np.ndarray) and clip.ndim == 2 and clip.dtype.kind in "iuf"):
            problem = f"is {describe_value(clip)}, not a clip (T, {WIDTH})"
        elif clip.shape[1] != WIDTH:
            problem = wrong_width(clip.shape[1])
        elif len(clip) < self._tae.frames_per_latent:
            problem = f"has {len(clip)} frames, and one latent takes {self._tae.frames_per_latent}"
        elif not np.isfinite(clip).all():
            problem = "holds NaN or infinity"
        else:
            return
        raise SampleError(f"{self._step.source} {problem}")

    def _latent(self, mu: np.ndarray, logvar: np.ndarray, key: str | None) -> np.ndarray:
        """Return the mean, or a sample whose noise depends on the key. The end latent's key is None."""
        if self._step.latent == "mean":
            return mu
        sampled: np.ndarray = mu + np.exp(logvar / 2) * noise_source(self._step.seed, key).standard_normal(mu.shape)
        return sampled.astype(np.float32)

    def _end_latent(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the row that ends each clip, and its logvar. Both have no rows if there is no end latent."""
        import torch

        # This runs in float64 on the CPU, so that every worker on any device rounds to the same float32.
        zeros = torch.zeros(self._tae.frames_per_latent, 1, WIDTH, dtype=torch.float64)
        mu, logvar = (part[0].numpy() for part in self._tae(zeros))
        latent, choice = self._latent(mu, logvar, None), self._step.end_latent
        if isinstance(choice, str):
            latent = read_array(choice)
            if latent.shape not in (mu.shape, mu.shape[1:]):
                raise UsageError(f"the end latent {choice} has shape {latent.shape}, not {mu.shape}")
        rows = 1 if choice else 0
        return latent.reshape(mu.shape)[:rows].astype(np.float32), logvar[:rows].astype(np.float32)


def _statistics(address: str) -> np.ndarray:
    values = read_array(address).astype(np.float64).reshape(-1)
    if len(values) != WIDTH:
        raise UsageError(f"{address} {wrong_width(len(values))}")
    return values
