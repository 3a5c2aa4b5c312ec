"""Small vision models of real architectures."""

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


def tiny(kind):
    """A small model of a real architecture, its processor, and how its own code gives the embedding."""
    torch.manual_seed(0)
    cropping = {"size": {"shortest_edge": 36}, "crop_size": SQUARE}
    if kind == "clip":
        model = hf.CLIPModel(hf.CLIPConfig(vision_config=VISION, text_config=TOWER, projection_dim=12))
        return model, hf.CLIPImageProcessorPil(**cropping), lambda x: model.get_image_features(x).pooler_output
    if kind == "siglip":
        model = hf.SiglipModel(hf.SiglipConfig(vision_config=VISION, text_config=TOWER))
        return model, hf.SiglipImageProcessorPil(size=SQUARE), lambda x: model.get_image_features(x).pooler_output
    if kind == "vit":
        model = hf.ViTForImageClassification(hf.ViTConfig(**VISION))
        return model, hf.ViTImageProcessorPil(size=SQUARE), lambda x: model.vit(x).last_hidden_state[:, 0]
    if kind == "registers":
        model = hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**VISION))
        return model, hf.BitImageProcessorPil(**cropping), lambda x: model(x).pooler_output
    if kind == "resnet":
        model = hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
    else:
        model = hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]))
    return model, hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}), lambda x: model(x).pooler_output.flatten(1)


def saved(kind, folder):
    model, processor, embed = tiny(kind)
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor, embed


def saved_with_tokenizer(kind, folder):
    """A whole CLIP or SigLIP. Its tokenizer knows a few words, keeps capitals, and ends a caption with CLIP's id."""
    model, processor, _ = saved(kind, folder)
    end = 49407 if kind == "clip" else 1
    words = {word: id for id, word in enumerate(["<unk>", "a", "red", "Red", "green", "circle", "photo", "of"], 2)}
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": end} | words, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", end)])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return model, processor, tokenizer
