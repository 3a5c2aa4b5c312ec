"""One input shard's add-on shards, opened for reading."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.recipe.inputs import AddOnShard
from wdsproc.errors import ShardError
from wdsproc.format.dataset.add_ons import other_origin
from wdsproc.format.dataset.shard import OpenShard, error_context
from wdsproc.format.samples.sample import Sample
from wdsproc.format.tar.index import ShardIndex


class OpenAddOns:
    """The shards stay open until `files` is closed."""

    def __init__(self, add_ons: Sequence[AddOnShard], scratch: Path | None, files: ExitStack) -> None:
        self._add_ons = add_ons
        self._opened: list[tuple[OpenShard, ShardIndex]] = []
        for add_on in add_ons:
            if add_on.location is None:
                continue
            with error_context(add_on.location):
                file = files.enter_context(OpenShard(add_on.location, scratch))
                self._opened.append((file, file.scan()))
                if file.digest() != add_on.digest:
                    raise ShardError("it is not the file that dataset_info.json lists. `wdsproc verify` says more")

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(field for _, index in self._opened for field in index.fields)

    def check_origin(self, input_digest: str) -> None:
        """Refuse an add-on that was made from other content than the input shard has."""
        for add_on in self._add_ons:
            if add_on.input_digest not in ("", input_digest):
                raise ShardError(other_origin(add_on.location or "in `join`", "this shard"))

    def check_unchanged(self) -> None:
        for file, _ in self._opened:
            with error_context(file.location):
                file.check_unchanged()

    def joined(self, sample: Sample) -> Sample | None:
        """The sample with the add-ons' fields, which hide its own. None if an add-on lacks it."""
        for file, index in self._opened:
            if sample.key not in index.position_of:
                return None
            sample = sample.overlaid(index.sample(index.position_of[sample.key], file.source))
        return sample if len(self._opened) == len(self._add_ons) else None

    def read_by(self, step: ResolvedStep) -> list[str]:
        """The digests of the add-on shards whose fields a step reads."""
        return [
            file.digest()
            for file, index in self._opened
            if any(selector.positions(layout) for selector in step.selectors for layout in index.layouts)
        ]
