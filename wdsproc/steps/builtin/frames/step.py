"""Step `frames`: an image, a sequence of frames or a video to embeddings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, PrivateAttr, StrictBool, ValidationInfo

from wdsproc.errors import UsageError
from wdsproc.format.samples.options import Needs
from wdsproc.models.transfer import Device
from wdsproc.models.xirl_config import XirlModelConfig, find_checkpoint, is_experiment, read_config
from wdsproc.steps.base import Contents, Count, recipe_folder
from wdsproc.steps.encoder import Encoder
from wdsproc.steps.pins import Pins
from wdsproc.steps.pretrained import PretrainedStep


def _name_or_absolute(value: Any, validation: ValidationInfo) -> Any:
    """Keep a checkpoint's step or file name as it is, and make a path absolute."""
    if not isinstance(value, int | str | os.PathLike):
        return value
    text = str(value)
    if "/" not in text:
        return text
    return os.path.abspath(recipe_folder(validation) / Path(text).expanduser())


class FramesStep(PretrainedStep):
    not_identifying: ClassVar[set[str]] = PretrainedStep.not_identifying | {"checkpoint"}

    size: Count | tuple[Count, Count] | None = None
    stride: Count | None = None
    features: Literal["global", "patches"] = "global"
    pool: Literal["none", "mean"] = "none"
    normalize: StrictBool = False
    checkpoint: Annotated[str, BeforeValidator(_name_or_absolute)] | None = None
    untrained: StrictBool = False
    _xirl: XirlModelConfig | None = PrivateAttr(None)

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        return Contents("embedding", "pictures", is_pooled=options["pool"] == "mean")

    @property
    def needs(self) -> Needs:
        return Needs(kinds=("image", "video"), stride=self.stride or 1, arrays=True)

    def settled(self, pins: Pins) -> Self:
        if self.is_folder and is_experiment(Path(self.model)):
            return super().settled(pins)._with_experiment(Path(self.model))
        if self.checkpoint or self.untrained:
            raise UsageError(
                f"`checkpoint` and `untrained` are for XIRL experiments, and {self.model} has no config.yaml. "
                "Leave them out"
            )
        defaults = {"stride": self.stride or 1, "precision": self.precision or pins.fast_precision(self.use)}
        return PretrainedStep.settled(self.model_copy(update=defaults), pins)

    def identity(self, pins: Pins) -> dict[str, Any]:
        return super().identity(pins) | ({"config.yaml": self._xirl.model_dump()} if self._xirl else {})

    def provenance(self, pins: Pins) -> dict[str, Any]:
        return super().provenance(pins) | ({"xirl": self._xirl.model_dump()} if self._xirl else {})

    def default_batch_size(self, on_gpu: bool) -> int:
        if on_gpu:
            return 256
        return 32 if self._xirl else 8

    def load(self, device: Device) -> Encoder:
        from wdsproc.steps.builtin.frames.encoder import FramesEncoder

        options = {
            "patches": self.features == "patches",
            "pools": self.pool == "mean",
            "normalizes": self.normalize,
            "compile": self.compile,
        }
        if self._xirl:
            from wdsproc.models.xirl import Stretch, XirlModel

            assert isinstance(self.size, tuple)
            checkpoint = Path(self.checkpoint) if self.checkpoint else None
            xirl = XirlModel(self._xirl, checkpoint, device.name, str(self.precision))
            return FramesEncoder(xirl, Stretch(self.size), device, **options)
        from wdsproc.models.vision import VisionModel

        model = VisionModel(self.model, self.revision, device.name, str(self.precision))
        declared = model.preprocessing
        return FramesEncoder(model, declared if self.size is None else declared.with_size(self.size), device, **options)

    def _with_experiment(self, folder: Path) -> Self:
        """Return a copy that takes its missing options and its checkpoint from an XIRL experiment."""
        config = read_config(folder)
        if config.transforms != ["global_resize"]:
            raise UsageError(
                f"{folder} has the eval_transforms {config.transforms}, and wdsproc has only global_resize. "
                "The model can run in a step of your own"
            )
        if self.features == "patches":
            raise UsageError("an XIRL model has no patches, so leave out `features`")
        if self.untrained and self.checkpoint:
            raise UsageError("`untrained` does not go with `checkpoint`. Leave one out")
        size = self.size or config.size
        step = self.model_copy(
            update={
                "size": size if isinstance(size, tuple) else (size, size),
                "stride": self.stride or config.stride,
                "checkpoint": None if self.untrained else str(find_checkpoint(folder, self.checkpoint)),
            }
        )
        step._xirl = config.model
        return step

    def _weights(self, pins: Pins) -> str | None:
        if self._xirl is None:
            return super()._weights(pins)
        # Only the checkpoint is hashed, because the folder also gets logs, later checkpoints and the goal.
        return pins.digest(Path(self.checkpoint)) if self.checkpoint else None
