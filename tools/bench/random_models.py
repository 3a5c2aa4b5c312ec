"""Real architectures with seeded random weights, saved as a user's model folders would be."""

import shutil
from pathlib import Path

import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from bench.data import WORDS
from wdsproc.models.pretrained import load_quietly

DINOV2_SMALL = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6, "image_size": 518}
TINY_DINOV2 = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# It has no layers, and the smallest patch that fits into the usual 224 x 224 pixels only once.
FREE_DINOV2 = {"hidden_size": 2, "num_hidden_layers": 0, "num_attention_heads": 1, "patch_size": 113}
T5_XL = {"d_model": 1024, "d_ff": 16384, "d_kv": 128, "num_layers": 24, "num_heads": 32}
TINY_T5 = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 1024}


def save_dinov2(folder: Path, config: dict, short_side: int = 256, crop: int = 224) -> Path:
    load_quietly()
    torch.manual_seed(0)
    hf.Dinov2Model(hf.Dinov2Config(**config)).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": short_side}, "crop_size": {"height": crop, "width": crop}}
    hf.BitImageProcessorPil(**sizes).save_pretrained(folder)
    return folder


def save_sentence_t5(folder: Path, config: dict, device: str = "cpu") -> Path:
    """`device` draws the weights, which takes a CPU minutes at the full size."""
    load_quietly()
    torch.manual_seed(0)
    vocabulary = {word: id for id, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    parts = folder.with_name("t5-parts")
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>").save_pretrained(parts)
    with torch.device(device):
        hf.T5EncoderModel(hf.T5Config(**config)).bfloat16().save_pretrained(parts)
    layers = [
        modules.Transformer(str(parts), max_seq_length=256),
        modules.Pooling(config["d_model"]),
        modules.Dense(config["d_model"], 768, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=layers, device="cpu").save(str(folder), create_model_card=False)
    shutil.rmtree(parts)
    torch.cuda.empty_cache()
    return folder
