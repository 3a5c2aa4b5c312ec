"""The models that the step `audio` knows, and what their `config.json` tells before any weights are loaded."""

import math
from collections.abc import Mapping
from typing import Any

SPEECH_MODELS = ("whisper", "wav2vec2", "hubert")
CODECS = ("mimi", "encodec", "dac")


def count_layers(config: Mapping[str, Any]) -> int:
    return int(config["encoder_layers" if config["model_type"] == "whisper" else "num_hidden_layers"])


def codebook_range(config: Mapping[str, Any]) -> tuple[int, int]:
    """The fewest and the most codebooks that a codec can give."""
    if config["model_type"] == "mimi":
        return config["num_semantic_quantizers"], config.get("num_quantizers", 32)  # kyutai/mimi does not say.
    if config["model_type"] == "dac":
        return 1, config["n_codebooks"]
    frame_rate = math.ceil(config["sampling_rate"] / math.prod(config["upsampling_ratios"]))
    codebook_bits_per_second = frame_rate * math.ceil(math.log2(config["codebook_size"]))
    return 1, int(1000 * config["target_bandwidths"][-1] // codebook_bits_per_second)


def unsupported_trait(config: Mapping[str, Any]) -> str | None:
    """What sets this checkpoint apart from those that the step can run, if anything does."""
    if config.get("audio_channels", 1) != 1:
        return "takes stereo, and the step gives its model one channel"
    if config["model_type"] == "encodec" and (config.get("normalize") or config.get("chunk_length_s")):
        return "encodes in chunks or scales its input, so its codes alone could not be decoded"
    if config["model_type"] == "mimi" and not config.get("use_causal_conv", True):
        return "has convolutions that look ahead, so padding would change its codes"
    if config.get("add_adapter"):
        return "has an adapter, which changes its frame rate"
    if config.get("codebook_size", 0) > 1 << 15:
        return "has codes that do not fit in int16"
    return None
