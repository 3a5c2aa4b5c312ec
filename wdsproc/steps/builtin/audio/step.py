"""Step `audio`: sound to the features of a speech model, or to the codes of a codec."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PrivateAttr, StrictInt, model_validator

from wdsproc.errors import UsageError, require_extra
from wdsproc.format.samples.options import Needs
from wdsproc.models.audio import families
from wdsproc.models.tokens import check_layer
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Contents, Count
from wdsproc.steps.encoder import Encoder
from wdsproc.steps.pins import Pins
from wdsproc.steps.pretrained import PretrainedStep

if TYPE_CHECKING:
    from wdsproc.models.audio.base import AudioModel


class AudioStep(PretrainedStep):
    layer: StrictInt | None = None
    pool: Literal["none", "mean"] = "none"
    codebooks: Count | None = None  # Once settled, every codec has a number here.
    array_rate: Count | None = None
    _family: str = PrivateAttr("")

    @model_validator(mode="after")
    def _check_selector(self) -> Self:
        source = self.sources[0]
        if isinstance(source, dict) and ("sample_rate" in source or source.get("mono") is False):
            raise ValueError(
                "the step reads sound as its model needs it, in mono and at the model's rate, so leave `sample_rate` "
                "and `mono` out of `from`. For the rate of an array, give the step `array_rate`"
            )
        return self

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        if options["codebooks"]:
            return Contents("tokens", "audio")
        return Contents("embedding", "audio", is_pooled=options["pool"] == "mean")

    @property
    def needs(self) -> Needs:
        return Needs(kinds=("audio",), arrays=True)

    def settled(self, pins: Pins) -> Self:
        require_extra("audio", "av", "soxr")
        step = super().settled(pins)
        config = step._read_config()
        try:
            if config["model_type"] in families.CODECS:
                step = step.model_copy(update={"codebooks": self._codebooks_of(config)})
            else:
                self._check_speech_options(config)
        except KeyError as error:
            raise UsageError(f"the config.json of {self.model} lacks {error}. Save it with `save_pretrained`") from None
        step._family = config["model_type"]
        return step

    def default_batch_size(self, on_gpu: bool) -> int:
        return 16 if on_gpu else 1

    def load(self, device: Device) -> Encoder:
        from wdsproc.steps.builtin.audio.encoder import AudioEncoder

        return AudioEncoder(self, self.load_model(device.name), device)

    def load_model(self, device: str) -> "AudioModel":
        from wdsproc.models.audio.base import Checkpoint
        from wdsproc.models.audio.codecs import Dac, Encodec, Mimi
        from wdsproc.models.audio.speech import Wav2Vec2, Whisper

        checkpoint = Checkpoint(self.model, self.revision, device, str(self.precision), self.compile)
        if self.codebooks:
            codecs: dict[str, type[Mimi | Encodec | Dac]] = {"mimi": Mimi, "encodec": Encodec, "dac": Dac}
            return codecs[self._family](checkpoint, self.codebooks)
        return (Whisper if self._family == "whisper" else Wav2Vec2)(checkpoint, self.layer)

    def _read_config(self) -> dict[str, Any]:
        config, known = self.read_json("config.json") or {}, (*families.SPEECH_MODELS, *families.CODECS)
        if "model_type" not in config:
            raise UsageError(f"{self.model} is not a transformers model: it has no config.json that names a model_type")
        if config["model_type"] not in known:
            raise UsageError(
                f"{self.model} is a '{config['model_type']}' model, and the step `audio` knows {', '.join(known)}. "
                "Any other can run in a step of your own"
            )
        if trait := families.unsupported_trait(config):
            raise UsageError(f"{self.model} {trait}. It can run in a step of your own")
        return config

    def _codebooks_of(self, config: dict[str, Any]) -> int:
        if self.layer is not None or self.pool != "none":
            raise UsageError(f"{self.model} is a codec, and `layer` and `pool` are for the features of a speech model")
        fewest, most = families.codebook_range(config)
        if self.codebooks and not fewest <= self.codebooks <= most:
            raise UsageError(f"`codebooks` must be from {fewest} to {most} for {self.model}")
        return self.codebooks or most

    def _check_speech_options(self, config: dict[str, Any]) -> None:
        if self.codebooks:
            raise UsageError(f"{self.model} gives features, and `codebooks` is for a codec")
        if self.layer is not None:
            check_layer(self.layer, families.count_layers(config))
