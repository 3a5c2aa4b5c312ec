"""An XIRL experiment folder: the keys of its config.yaml that matter, and its checkpoints. No torch here."""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import AliasPath, BaseModel, Field, PositiveInt, ValidationError

from wdsproc.errors import UsageError, name_some


class XirlModelConfig(BaseModel):
    model_type: Literal["resnet18_linear", "resnet18_classifier", "resnet18_features", "resnet18_linear_ae"] = (
        "resnet18_linear"
    )
    embedding_size: PositiveInt = 32
    normalize_embeddings: bool = False
    learnable_temp: bool = False


def _at(path: str, default: Any) -> Any:
    """Declare a field that is read from a dotted path in config.yaml."""
    return Field(default, validation_alias=AliasPath(*path.split(".")))


class XirlConfig(BaseModel, coerce_numbers_to_str=True):
    """The keys of an experiment's config.yaml that wdsproc uses, with XIRL's defaults."""

    model: XirlModelConfig
    size: PositiveInt | tuple[PositiveInt, PositiveInt] = _at("data_augmentation.image_size", 112)
    transforms: list[str] = _at("data_augmentation.eval_transforms", ["global_resize"])
    stride: PositiveInt = _at("frame_sampler.all_sampler.stride", 1)
    classes: list[str] = _at("data.downstream_action_class", [])
    max_per_class: int = _at("data.max_vids_per_class", -1)
    distance: Literal["sqeuclidean", "cosine"] = _at("eval.distance", "sqeuclidean")
    tau_stride: PositiveInt = _at("eval.kendalls_tau.stride", 3)


class _Loader(yaml.SafeLoader):
    """A safe loader that also reads the Python tuples in XIRL's config.yaml, as lists."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"])


def is_experiment(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() and not (folder / "config.json").exists()


def read_config(folder: Path) -> XirlConfig:
    path = folder / "config.yaml"
    try:
        return XirlConfig.model_validate(yaml.load(path.read_bytes(), _Loader))
    except yaml.YAMLError as error:
        raise UsageError(f"{path} cannot be read: {' '.join(str(error).split())}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path} is not XIRL's: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def checkpoints(folder: Path) -> list[Path]:
    """List the experiment's checkpoints, with the newest last."""
    numbered = (path for path in folder.glob("checkpoints/*.ckpt") if path.stem.isdecimal())
    return sorted(numbered, key=lambda path: int(path.stem))


def find_checkpoint(folder: Path, named: str | None) -> Path:
    """Return the checkpoint that is named by its step, its file name or its absolute path, or else the newest."""
    found = checkpoints(folder)
    if named is None and found:
        return found[-1]
    if named is None:
        raise UsageError(f"{folder} has no checkpoints/<step>.ckpt. For a baseline without one, set `untrained: true`")
    for path in (folder / "checkpoints" / name for name in (named, f"{named}.ckpt")):
        if path.is_file():
            return path
    raise UsageError(f"{folder} has no checkpoint {named}. It has: {name_some(path.stem for path in found) or 'none'}")
