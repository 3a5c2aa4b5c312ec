"""TLT12's loading interface, on wdsproc's reader.

A batch has `frames`, float32 (B, T, 3, H, W) in [0, 1]; `latents`, `base_latent` and
`traversal_velocities`; the lists `synset_id`, `obj_id` and `traversal_factors`; and every other
field under its name without the extension, such as `dino`.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from wdsproc.errors import SampleError, UsageError, suggestion
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.info import declared, read_info
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.samples.selectors import KEY, Selector
from wdsproc.format.storage.addresses import Address, Addresses, resolved, split
from wdsproc.format.storage.atomic import parse_json_object
from wdsproc.format.storage.filesystem import Folder
from wdsproc.loader.access.join import join_shards
from wdsproc.loader.batches.collate import Collate
from wdsproc.loader.batches.fields import Fields, Stored, Values
from wdsproc.loader.batches.memory import for_transfer
from wdsproc.loader.stream import Pipeline, StoredSamples

CATEGORY_NAMES = {
    "02691156": "airplane",
    "02954340": "cap",
    "02958343": "car",
    "03001627": "chair",
    "03261776": "earphone",
    "03467517": "guitar",
    "03642806": "laptop",
    "03790512": "motorbike",
    "03797390": "mug",
    "03928116": "piano",
    "04401088": "telephone",
    "04530566": "watercraft",
}
LABELS_NAME = "synset_labels.json"

_RENAMED = {
    "frame_*.jpg": "frames",
    "latents.npy": "latents",
    "base_latent.npy": "base_latent",
    "velocities.npy": "traversal_velocities",
}
_META_KEYS = ("synset_id", "obj_id", "traversal_factors")
_META = Selector("meta.json")
_EVERY_FIELD = Fields(None)


class TraversalWebDataset:
    """A stream of TLT12 sequences.

    `transform` maps one float frame (3, H, W) to another. `shuffle` is a buffer size, or 0 for no shuffling.
    """

    def __init__(
        self,
        urls: Addresses,
        info_dir: Address | None = None,
        transform: Callable[[torch.Tensor], torch.Tensor] | None = None,
        shuffle: int = 1000,
        shardshuffle: int = 10,
    ) -> None:
        found = open_dataset(urls)
        self._shards = join_shards(found, [])
        self.urls = [shard.address for shard in found.shards]
        self.transform, self.shuffle, self.shardshuffle = transform, shuffle, shardshuffle
        folder = resolved(info_dir or next(iter(found.infos), "."))
        info = read_info(folder) if info_dir or found.infos else {}
        self.n_sequences: int | None = info.get("n_sequences", info.get("n_samples"))
        self.n_frames: int | None = info.get("n_frames")
        self.image_size: int | None = info.get("image_size")
        self.latent_names: list[str] = info.get("latent_names", [])
        self.latent_ranges = torch.tensor(info.get("latent_ranges", []), dtype=torch.float32).reshape(-1, 2)
        self.category_names, self.class_indices = read_labels(folder, info.get("unique_synset_ids", []))
        varying = [field for field, spec in declared(info, "fields").items() if None in (spec["shape"] or ())]
        self._collate = Collate({*varying, *(field.rpartition(".")[0] for field in varying)})
        self._keeps_bytes = False  # If it is set, frames stay uint8, and `_FloatLoader` converts them.

    def dataset(self, batch_size: int | None = None) -> Pipeline:
        return self._pipeline(None, batch_size)

    def filter_by_factor(self, factor: str | int, batch_size: int | None = None) -> Pipeline:
        """The sequences in which this factor varies."""
        if isinstance(factor, str):
            if factor not in self.latent_names:
                known = ", ".join(self.latent_names) or "unknown, without dataset_info.json"
                raise ValueError(f"no factor '{factor}'.{suggestion(factor, self.latent_names)} The names are {known}")
            factor = self.latent_names.index(factor)
        return self._pipeline(partial(_varies, factor), batch_size)

    def filter_by_synset(self, synset_id: str, batch_size: int | None = None) -> Pipeline:
        return self._pipeline(partial(_is_of_synset, str(synset_id)), batch_size)

    def factor_name(self, index: int) -> str:
        return self.latent_names[index] if index < len(self.latent_names) else f"factor_{index}"

    def _pipeline(self, wanted: Callable[[Stored], bool] | None, batch_size: int | None) -> Pipeline:
        pipeline = Pipeline(StoredSamples(self._shards, _EVERY_FIELD.needed, bool(self.shardshuffle)))
        if wanted:
            pipeline = pipeline.select(wanted)
        pipeline = pipeline.shuffle(self.shuffle)
        if batch_size is None:
            return cast(Pipeline, pipeline.map(self._one))
        return cast(Pipeline, pipeline.batched(batch_size, self._batch))

    def _one(self, stored: Stored) -> Values:
        return self._sequence(_EVERY_FIELD.decode([stored])[0], stored)

    def _batch(self, stored: list[Stored]) -> Any:
        decoded = _EVERY_FIELD.decode(stored, as_batch=self._keeps_bytes)
        batch = self._collate(list(map(self._sequence, decoded, stored)))
        return for_transfer(batch) if self._keeps_bytes else batch

    def _sequence(self, values: Values, stored: Stored) -> Values:
        try:
            meta = values.pop("meta.json")
            sequence = {name: values.pop(field) for field, name in _RENAMED.items()}
            sequence |= {name: meta[name] for name in _META_KEYS}
        except KeyError as error:
            raise SampleError(f"{stored[1]}: key {values[KEY]} lacks {error}, which TLT12's layout has") from None
        for field, value in values.items():
            short = field.rpartition(".")[0]
            sequence[short if short and short not in sequence else field] = value
        if not self._keeps_bytes:
            frames = _to_float(sequence["frames"])
            sequence["frames"] = torch.stack([self.transform(frame) for frame in frames]) if self.transform else frames
        return sequence


class _FloatLoader(DataLoader[Any]):
    """Frames leave the workers as bytes, a quarter of the size, and become floats here."""

    def __iter__(self) -> Iterator[Values]:  # type: ignore[override]
        return (batch | {"frames": _to_float(batch["frames"])} for batch in super().__iter__())


def make_loader(
    source: TraversalWebDataset | IterableDataset[Any] | Addresses,
    batch_size: int = 16,
    num_workers: int = 4,
    **dataset_options: Any,
) -> DataLoader[Any]:
    """Return a DataLoader of batches. `source` is a `TraversalWebDataset`, a batched pipeline, or URLs."""
    if not isinstance(source, TraversalWebDataset | IterableDataset):
        source = TraversalWebDataset(source, **dataset_options)
    elif dataset_options:
        raise UsageError(f"{', '.join(dataset_options)} can be given here only with URLs. Give them to the dataset")
    if isinstance(source, TraversalWebDataset) and source.transform is None:
        source = copy.copy(source)
        source._keeps_bytes = True
        return _FloatLoader(source.dataset(batch_size), batch_size=None, num_workers=num_workers, collate_fn=_as_it_is)
    pipeline = source.dataset(batch_size) if isinstance(source, TraversalWebDataset) else source
    return DataLoader(pipeline, batch_size=None, num_workers=num_workers, collate_fn=_as_it_is)


def read_labels(folder: Address, synset_ids: Iterable[str] = ()) -> tuple[dict[str, str], dict[str, int]]:
    """Category names and class indices by synset id, from the labels file in or above a split's folder.

    Without that file, the twelve ids are numbered in sorted order, and any other ids after them.
    """
    for place in map(Folder.at, (resolved(folder), split(resolved(folder))[0])):
        if place.address.endswith(":/"):  # This is what lies above a bucket, and is no folder.
            continue
        path = place.address_of(LABELS_NAME)
        if (data := place.read(LABELS_NAME)) is not None:
            try:
                synsets = parse_json_object(data, path)["synsets"].items()
                return {id: it["name"] for id, it in synsets}, {id: it["class_index"] for id, it in synsets}
            except (KeyError, TypeError, AttributeError):
                raise UsageError(f"{path} must give a name and a class_index for each id under 'synsets'") from None
    ids = [*sorted(CATEGORY_NAMES), *sorted(set(synset_ids) - set(CATEGORY_NAMES))]
    return {id: CATEGORY_NAMES.get(id, id) for id in ids}, {id: index for index, id in enumerate(ids)}


def _to_float(frames: torch.Tensor) -> torch.Tensor:
    # NumPy does it in one pass, and asks for huge pages, which are much cheaper to fill for the first time.
    return torch.from_numpy(np.divide(frames.numpy(), 255, dtype=np.float32))


def _meta(stored: Stored) -> Any:
    sample, location = stored
    with error_context(f"{location}: key {sample.key}"):
        return _META.read(sample)


def _varies(factor: int, stored: Stored) -> bool:
    return factor in _meta(stored)["traversal_factors"]


def _is_of_synset(synset_id: str, stored: Stored) -> bool:
    return bool(_meta(stored)["synset_id"] == synset_id)


def _as_it_is(batch: Any) -> Any:
    return batch
