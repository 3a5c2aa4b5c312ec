"""The models, with seeded random weights, and a recipe entry for each."""

import io
import json
import shutil
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import wdsproc
from demo.tae import initial_weights, save_checkpoint
from wdsproc.models.bpe import Bpe
from wdsproc.models.pretrained import load_quietly

WORDS = [f"w{number}" for number in range(1000)]
_DINOV2_SMALL = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6, "image_size": 518}
_T5_XL = {"d_model": 1024, "d_ff": 16384, "d_kv": 128, "num_layers": 24, "num_heads": 32}
_TINY_DINOV2 = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TINY_T5 = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 1024}


class Material:
    def __init__(self, folder: Path, device: str, is_tiny: bool, compile: bool) -> None:
        self.folder, self.device, self.is_tiny = folder, device, is_tiny
        load_quietly()
        torch.manual_seed(0)
        self._save_dinov2(folder / "dinov2")
        self._save_sentence_t5(folder / "t5")
        save_checkpoint(initial_weights(hidden=16 if is_tiny else 1024), folder / "tae.pth")
        for name in ("mean", "std"):
            np.save(folder / f"{name}.npy", np.ones(272))
        for name, text in {
            "xirl/config.yaml": "model: {model_type: resnet18_linear}",
            "fast/tokenizer.json": Bpe.train(["a" * 64], 300).description,
            "fast/processor_config.json": json.dumps({"scale": 10, "min_token": -97}),
        }.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        tae = {"checkpoint": folder / "tae.pth", "mean": folder / "mean.npy", "std": folder / "std.npy"}
        self.steps = {
            "dinov2": {"use": "frames", "from": "frame_*.jpg", "model": folder / "dinov2", "compile": compile},
            "xirl": {
                "use": "frames",
                "from": "frame_*.jpg",
                "model": folder / "xirl",
                "untrained": True,
                "compile": compile,
            },
            "t5": {"use": "text", "from": "txt", "model": folder / "t5", "compile": compile},
            "tae": {"use": "motion", "from": "motion.npy", "latent": "sample", "compile": compile, **tae},
            "fast": {"use": "actions", "from": "action.npy", "tokenizer": folder / "fast", "normalize": "none"},
        }

    def run(self, input: Path, output: str, steps: dict, **options) -> tuple[wdsproc.RunSummary, str]:
        """With what it printed."""
        shutil.rmtree(self.folder / output, ignore_errors=True)
        recipe = {"input": input, "output": self.folder / output, "steps": steps, "max_rejects": 0}
        with redirect_stderr(messages := io.StringIO()):
            return wdsproc.run(recipe, **{"device": self.device} | options), messages.getvalue()

    def _save_dinov2(self, folder: Path) -> None:
        hf.Dinov2Model(hf.Dinov2Config(**_TINY_DINOV2 if self.is_tiny else _DINOV2_SMALL)).save_pretrained(folder)
        edge, crop = (32, 28) if self.is_tiny else (256, 224)
        hf.BitImageProcessorPil(
            size={"shortest_edge": edge}, crop_size={"height": crop, "width": crop}
        ).save_pretrained(folder)

    def _save_sentence_t5(self, folder: Path) -> None:
        tokenizer = Tokenizer(
            models.WordLevel({word: id for id, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}, "<unk>")
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
        parts = folder.with_name("t5-parts")
        hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>").save_pretrained(
            parts
        )
        config = hf.T5Config(**_TINY_T5 if self.is_tiny else _T5_XL)
        with torch.device(self.device):
            hf.T5EncoderModel(config).bfloat16().save_pretrained(parts)
        dense = modules.Dense(config.d_model, 768, bias=False, activation_function=torch.nn.Identity())
        layers = [
            modules.Transformer(str(parts), max_seq_length=256),
            modules.Pooling(config.d_model),
            dense,
            modules.Normalize(),
        ]
        SentenceTransformer(modules=layers, device="cpu").save(str(folder), create_model_card=False)
        shutil.rmtree(parts)
        torch.cuda.empty_cache()


def captions(count: int) -> list[str]:
    random = np.random.default_rng(0)
    return [
        " ".join(WORDS[at] for at in random.integers(len(WORDS), size=random.integers(6, 30))) for _ in range(count)
    ]


def clips(count: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.standard_normal((random.integers(40, 301), 272), np.float32) for _ in range(count)]
