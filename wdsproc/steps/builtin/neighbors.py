"""Step `neighbors`: for each frame, the mean of its nearest frame in each reference video."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.embedded_videos import embedded_videos
from wdsproc.format.dataset.info import steps_selected
from wdsproc.format.samples.selectors import KEY, Selector
from wdsproc.format.storage.addresses import is_remote, resolved
from wdsproc.models.trajectories import as_trajectory
from wdsproc.models.transfer import Device, Download
from wdsproc.steps.base import Contents, Count, Step, Texts, Upstream
from wdsproc.steps.batching import Row, batches_by_cost
from wdsproc.steps.encoder import Encoder, Prepared, Result
from wdsproc.steps.files import DatasetOption
from wdsproc.steps.origins import require_same_model
from wdsproc.steps.pins import Pins, digest_of_json

if TYPE_CHECKING:
    import torch

_ROWS_PER_BLOCK = 8192


class NeighborsStep(Step):
    not_identifying: ClassVar[set[str]] = Step.not_identifying | {"reference"}

    reference: DatasetOption
    classes: Texts | None = None
    max_per_class: Count | None = None
    precision: Literal["float32"] | None = None

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        return Contents("embedding")

    @property
    def title(self) -> str:
        return self.reference

    @property
    def selectors(self) -> list[Selector]:
        return [*super().selectors, Selector(KEY)]

    @property
    def suffixes(self) -> list[str]:
        return [".npy", "_index.npy"]

    def bound(self, upstream: Upstream) -> Self:
        dataset = None if resolved(self.reference) in upstream.outputs else open_dataset(self.reference)
        if dataset is None or not dataset.infos.keys().isdisjoint(upstream.outputs):
            raise UsageError(
                "the reference is this run's output, which changes as it runs. "
                "Use a second recipe, with that dataset as both its input and its reference"
            )
        for info in dataset.infos.values():
            theirs = next(iter(steps_selected(info, self.selectors[0])), None)
            require_same_model(theirs, upstream.made_by, f"{self.source} in the reference {self.reference}")
        return self

    def identity(self, pins: Pins) -> dict[str, Any]:
        dataset = open_dataset(self.reference)
        digests = [
            (dataset.listing(shard) or {}).get("xxh3_128")
            or (shard.stamp if is_remote(shard.address) else pins.digest(Path(shard.address)))
            for shard in dataset.shards
        ]
        return super().identity(pins) | {"reference": digest_of_json(digests)}

    def default_batch_size(self, on_gpu: bool) -> int:
        return 64

    def load(self, device: Device) -> Encoder:
        return _NeighborsEncoder(self, device)


class _NeighborsEncoder(Encoder):
    def __init__(self, step: NeighborsStep, device: Device) -> None:
        from wdsproc.models.neighbors import NearestRows

        super().__init__()
        self._device = device
        self._videos: list[np.ndarray] = []
        self._columns_of = defaultdict[str, list[int]](list)
        self.constants = {"videos": []}
        dataset = open_dataset(step.reference)
        for where, key, _, value in embedded_videos(dataset, step.selectors[0], step.classes or [], step.max_per_class):
            self._columns_of[key].append(len(self._videos))
            self.constants["videos"].append(key)
            try:
                self._videos.append(as_trajectory(value, self._videos[0].shape[1] if self._videos else None))
            except SampleError as error:
                raise UsageError(f"{where}: {error}") from None
        groups = batches_by_cost(list(map(len, self._videos)), _ROWS_PER_BLOCK, _ROWS_PER_BLOCK)
        self._nearest = NearestRows(self._videos, groups, device.name)

    def prepare_sample(self, values: Sequence[Any]) -> Prepared:
        value, key = values
        video = as_trajectory(value, self._videos[0].shape[1])
        return Prepared([Row(video, video.nbytes, length=len(video))], self._own_columns(key, video))

    def collate(self, rows: list[Row]) -> "torch.Tensor":
        import torch

        shape = sum(row.length for row in rows), self._videos[0].shape[1]
        batch = self._device.host_buffer(shape, torch.float32)
        np.concatenate([row.input for row in rows], out=batch.numpy(), casting="unsafe")
        return batch

    def forward(self, batch: "torch.Tensor") -> list[Download]:
        return [self._device.download(found) for found in self._nearest(self._device.upload(batch))]

    def collect(self, rows: list[Row], launched: list[Download]) -> Iterable[tuple[np.ndarray, ...]]:
        ends = np.cumsum([row.length for row in rows])[:-1]
        return zip(*(np.split(download.wait(), ends) for download in launched), strict=True)

    def finish(self, outputs: list[Any], context: list[int]) -> Result:
        ((mean, index),) = outputs
        for column in context:  # A video is its own neighbour, also where a frame repeats an earlier one.
            index[:, column] = np.arange(len(index))
        return Result({"": mean, "index": index})

    def _own_columns(self, key: str, rows: np.ndarray) -> list[int]:
        """Find the sample itself among the reference videos.

        Keys repeat across splits, so its values must agree too.
        """
        alike = (column for column in self._columns_of.get(key, ()) if self._videos[column].shape == rows.shape)
        return [column for column in alike if np.abs(self._videos[column] - rows).max() <= 1e-5 * np.abs(rows).max()]
