"""diffusers' VAEs and the text halves of its pipelines, with seeded random weights, saved as a user's would be."""

import json
import string
from pathlib import Path

import diffusers
import torch
import transformers as hf

from bench.data import WORDS
from wdsproc.models.pretrained import load_quietly

CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}
TINY_CLIP = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
T5_XXL = {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_layers": 24, "num_heads": 64}
SDXL_VAE = {"latent_channels": 4, "scaling_factor": 0.13025}
FLUX_VAE = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159, "use_quant_conv": False}
VAE_WIDTHS, TINY_VAE_WIDTHS = (128, 256, 512, 512), (8, 8, 8, 8)
_CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation


def kl_vae(widths: tuple[int, ...], layers_per_block: int = 2, **config):
    torch.manual_seed(0)
    return diffusers.AutoencoderKL(
        block_out_channels=widths,
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        layers_per_block=layers_per_block,
        norm_num_groups=widths[0] // 4,
        **config,
    ).eval()


def clip(config: dict, has_projection: bool = False, pad_token: str = "<|endoftext|>"):
    """A tokenizer with a token for each character, and its encoder."""
    pieces = [*_CHARACTERS, *(f"{character}</w>" for character in _CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = hf.CLIPTokenizer(vocabulary, [], pad_token=pad_token, model_max_length=77)
    ids = {"bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1, "vocab_size": len(pieces)}
    model_class = hf.CLIPTextModelWithProjection if has_projection else hf.CLIPTextModel
    return tokenizer, model_class(hf.CLIPTextConfig(**config, **ids, projection_dim=config["hidden_size"])).eval()


def t5(config: dict, model_class: type = hf.T5EncoderModel):
    """A tokenizer that knows the benchmarks' words and single characters, and its encoder."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *_CHARACTERS, *(f"▁{word}" for word in WORDS)]
    tokenizer = hf.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0)
    sizes = config | {"vocab_size": len(pieces), "feed_forward_proj": "gated-gelu"}
    return tokenizer, model_class(model_class.config_class(**sizes)).eval()


def text_components(*pairs: tuple) -> dict:
    """Pairs of a tokenizer and an encoder, under the names that a pipeline gives them."""
    components = {}
    for ending, (tokenizer, encoder) in zip(("", "_2", "_3"), pairs, strict=False):
        components |= {f"tokenizer{ending}": tokenizer, f"text_encoder{ending}": encoder}
    return components


def save_without_denoiser(folder: Path, class_name: str, components: dict) -> Path:
    load_quietly()
    index = {"_class_name": class_name}
    for name, component in components.items():
        component.save_pretrained(folder / name)
        index[name] = [type(component).__module__.partition(".")[0], type(component).__name__]
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
