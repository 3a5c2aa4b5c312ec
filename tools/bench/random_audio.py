"""Speech models and codecs with seeded random weights, at a published size or a tiny one."""

from pathlib import Path

import torch
import transformers as hf

from wdsproc.models.pretrained import load_quietly

_NO_WHISPER_DECODER = {"decoder_layers": 0, "vocab_size": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# The others' defaults are the published sizes.
_WHISPER_SMALL = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
_TINY_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_TINY_WAV2VEC2 = _TINY_TRANSFORMER | {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2, "initializer_range": 0.2}
_TINY = {
    "whisper": {
        "d_model": 16,
        "encoder_layers": 2,
        "encoder_attention_heads": 1,
        "encoder_ffn_dim": 32,
        "init_std": 0.2,
    },
    "wav2vec2": _TINY_WAV2VEC2,
    "hubert": _TINY_WAV2VEC2,
    "mimi": _TINY_TRANSFORMER
    | {
        "num_filters": 2,
        "num_key_value_heads": 2,
        "upsample_groups": 16,
        "codebook_dim": 8,
        "vector_quantization_hidden_dimension": 8,
        "codebook_size": 64,
        "num_quantizers": 4,
        "initializer_range": 0.2,
        "layer_scale_initial_scale": 0.1,  # So that what came before matters to the codes.
    },
    "encodec": {"hidden_size": 8, "num_filters": 2, "codebook_size": 64, "target_bandwidths": [0.9, 1.8]},
    "dac": {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "codebook_size": 64, "n_codebooks": 4},
}


def save_audio_model(family: str, folder: Path, is_tiny: bool = True, **config) -> Path:
    load_quietly()
    torch.manual_seed(0)
    if family == "whisper":
        config = _NO_WHISPER_DECODER | ({} if is_tiny else _WHISPER_SMALL) | config
    config = hf.AutoConfig.for_model(family, **(_TINY[family] if is_tiny else {}) | config)
    model = hf.AutoModel.from_config(config).eval()
    if family == "whisper":
        hf.WhisperFeatureExtractor(feature_size=config.num_mel_bins).save_pretrained(folder)
    elif family in ("wav2vec2", "hubert"):
        hf.Wav2Vec2FeatureExtractor(do_normalize=family == "wav2vec2").save_pretrained(folder)
    else:
        _make_codes_vary(model)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def _make_codes_vary(codec) -> None:
    """As transformers makes a codec, its codebooks are zeros and its biases drown the sound."""
    for name, tensor in codec.state_dict().items():
        if name.endswith(("codebook.embed", "codebook.embed_sum")):
            tensor.copy_(torch.nn.functional.normalize(torch.randn_like(tensor)) * 0.02)
        elif "bias" in name:
            tensor.mul_(0.01)
        elif codec.config.model_type == "dac" and name.endswith("weight") and tensor.ndim == 3:
            torch.nn.init.kaiming_normal_(tensor, nonlinearity="linear")
