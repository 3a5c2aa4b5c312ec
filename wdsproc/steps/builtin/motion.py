"""Step `motion`: a clip (T, 272) to the causal TAE's latents, with the end latent as a last row."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import xxhash
from pydantic import Field, StrictBool

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.selectors import KEY, Selector
from wdsproc.models.motion import WIDTH, wrong_width
from wdsproc.steps.base import Count, Encoder, Outcome, Result, Step, describe_value
from wdsproc.steps.batching import batches_by_cost
from wdsproc.steps.files import FileOption, local_file, pinned, read_array
from wdsproc.steps.pins import Pins

_FRAMES_PER_CLIP = 200  # A batch of longer clips holds fewer than `batch_size`.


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

    def default_batch_size(self, device: str) -> int:
        return 12 if device == "cpu" else 256

    def samples_per_call(self, batch_size: int) -> int:
        """Many batches, so that clips of like length can be put together."""
        return max(batch_size, 1024)

    @property
    def bytes_per_call(self) -> float:
        return 128 << 20

    def load(self, device: str) -> Encoder:
        return _MotionEncoder(self, device)

    def _files(self) -> dict[str, str]:
        files = {"checkpoint": self.checkpoint, "mean": self.mean, "std": self.std}
        return files | ({"end_latent": self.end_latent} if isinstance(self.end_latent, str) else {})


class _MotionEncoder(Encoder):
    def __init__(self, step: MotionStep, device: str) -> None:
        from wdsproc.models.device import compiled, use_precision
        from wdsproc.models.tae import TaeEncoder, read_checkpoint

        super().__init__()
        self._step, self._device, self._dtype = step, device, use_precision(str(step.precision))
        self._mean, self._std = map(_statistics, (step.mean, step.std))
        if not (self._std > 0).all():
            raise UsageError(f"{step.std} holds a value that is not above 0. Are `mean` and `std` swapped?")
        path = local_file(step.checkpoint)
        self._tae = TaeEncoder(read_checkpoint(path), step.dilation_growth)
        if self._tae.width != WIDTH:
            raise UsageError(f"its input {wrong_width(self._tae.width)}")
        self._end_rows = self._end_latent()
        if (device, step.precision) != ("cpu", "float32"):
            self._tae = TaeEncoder(read_checkpoint(path, device, self._dtype), step.dilation_growth)
        self._encode_padded = compiled(self._tae, step.compile)
        self.constants = {"mean": self._mean, "std": self._std, "frames_per_latent": self._tae.frames_per_latent}
        if step.end_latent:
            self.constants["end_latent"] = self._end_rows[0][0].astype(step.dtype)

    def __call__(self, columns: Sequence[list[Any]], batch_size: int) -> list[Outcome]:
        clips, keys = columns
        outcomes: list[Outcome] = list(map(self._problem, clips))
        usable = [place for place, problem in enumerate(outcomes) if problem is None]
        lengths = [len(clips[place]) for place in usable]
        batches = batches_by_cost(lengths, 4 * batch_size, batch_size * _FRAMES_PER_CLIP)
        groups = [[usable[number] for number in batch] for batch in batches]
        encoded = self._encode([[clips[place] for place in group] for group in groups])
        for place, (mu, logvar) in zip(chain.from_iterable(groups), encoded, strict=True):
            outputs = {"": np.concatenate([self._latent(mu, logvar, keys[place]), self._end_rows[0]])}
            if self._step.logvar:
                outputs["logvar"] = np.concatenate([logvar, self._end_rows[1]])
            outcomes[place] = Result(outputs)
        return outcomes

    def _problem(self, clip: Any) -> SampleError | None:
        if not (isinstance(clip, np.ndarray) and clip.ndim == 2 and clip.dtype.kind in "iuf"):
            problem = f"is {describe_value(clip)}, not a clip (T, {WIDTH})"
        elif clip.shape[1] != WIDTH:
            problem = wrong_width(clip.shape[1])
        elif len(clip) < self._tae.frames_per_latent:
            problem = f"has {len(clip)} frames, and one latent takes {self._tae.frames_per_latent}"
        elif not np.isfinite(clip).all():
            problem = "holds NaN or infinity"
        else:
            return None
        return SampleError(f"{self._step.sources[0]} {problem}")

    def _encode(self, batches: list[list[np.ndarray]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every batch is under way before any result is fetched, so the device never waits for the next."""
        from wdsproc.models.device import to_device, to_numpy

        results = []
        for clips in batches:
            padded = np.zeros((max(map(len, clips)), len(clips), WIDTH), np.float32)
            for column, clip in enumerate(clips):
                padded[: len(clip), column] = (clip - self._mean) / self._std
            results.append(self._encode_padded(to_device(padded, self._device).to(self._dtype)))
        for clips, result in zip(batches, results, strict=True):
            mu, logvar = (to_numpy(part.float()) for part in result)
            lengths = (len(clip) // self._tae.frames_per_latent for clip in clips)
            yield from ((mu[:length, column], logvar[:length, column]) for column, length in enumerate(lengths))

    def _latent(self, mu: np.ndarray, logvar: np.ndarray, key: str | None) -> np.ndarray:
        """The noise follows from the seed and the key alone. The end latent has no key."""
        if self._step.latent == "mean":
            return mu
        owner = () if key is None else (xxhash.xxh3_64_intdigest(key.encode(errors="surrogateescape")),)
        # RandomState gives the same numbers in every NumPy, which Generator does not promise.
        random = np.random.RandomState(np.random.PCG64(np.random.SeedSequence(self._step.seed, spawn_key=owner)))
        sampled: np.ndarray = mu + np.exp(logvar / 2) * random.standard_normal(mu.shape)
        return sampled.astype(np.float32)

    def _end_latent(self) -> tuple[np.ndarray, np.ndarray]:
        """The row that ends each clip, and its logvar; no row, without an end latent."""
        import torch

        # In float64 on the CPU, so that every worker on any device rounds to the same float32.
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
