"""Small seeded VAEs and whole pipelines, of diffusers' real classes."""

from inspect import signature
from unittest.mock import patch

import diffusers
import torch
import transformers as hf

from bench.random_diffusion import FLUX_VAE, SDXL_VAE, TINY_CLIP, TINY_VAE_WIDTHS, clip, kl_vae, t5, text_components
from bench.random_models import TINY_T5

_STATISTICS = {"latents_mean": [0.3, -0.2, 0.1, 0.5], "latents_std": [2.0, 0.5, 1.5, 3.0]}
_WAN = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1, **_STATISTICS}
_BLOCKS = {"block_out_channels": TINY_VAE_WIDTHS, "layers_per_block": 1, "norm_num_groups": 2, "latent_channels": 4}
_LTX = {
    "latent_channels": 8,
    "block_out_channels": TINY_VAE_WIDTHS,
    "decoder_block_out_channels": TINY_VAE_WIDTHS,
    "layers_per_block": (1,) * 5,
    "decoder_layers_per_block": (1,) * 5,
    "scaling_factor": 0.9,
}
_DC = {
    "latent_channels": 4,
    "attention_head_dim": 2,
    "scaling_factor": 0.41407,
    **{f"{half}_block_out_channels": TINY_VAE_WIDTHS for half in ("encoder", "decoder")},
    **{f"{half}_layers_per_block": (1,) * 4 for half in ("encoder", "decoder")},
}
_TINY = {f"{half}_block_out_channels": TINY_VAE_WIDTHS for half in ("encoder", "decoder")}
_WAN_LARGE = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "is_residual": True, "scale_factor_spatial": 16}

VAES = {
    "sd": lambda: kl_vae(TINY_VAE_WIDTHS, 1),
    "sdxl": lambda: kl_vae(TINY_VAE_WIDTHS, 1, **SDXL_VAE),
    "playground": lambda: kl_vae(TINY_VAE_WIDTHS, 1, scaling_factor=0.5, **_STATISTICS),
    "sd3": lambda: kl_vae(TINY_VAE_WIDTHS, 1, latent_channels=16, scaling_factor=1.5305, shift_factor=0.0609),
    "flux": lambda: kl_vae(TINY_VAE_WIDTHS, 1, **FLUX_VAE),
    "flux2": lambda: diffusers.AutoencoderKLFlux2(**_BLOCKS),
    "dc": lambda: diffusers.AutoencoderDC(**_DC),
    "tiny": lambda: diffusers.AutoencoderTiny(**_TINY),
    "qwen": lambda: diffusers.AutoencoderKLQwenImage(**_WAN),
    "wan": lambda: diffusers.AutoencoderKLWan(**_WAN),
    "wan large": lambda: diffusers.AutoencoderKLWan(**_WAN, **_WAN_LARGE),
    "hunyuan": lambda: diffusers.AutoencoderKLHunyuanVideo(**_BLOCKS),
    "cogvideox": lambda: diffusers.AutoencoderKLCogVideoX(**_BLOCKS),
    "ltx": lambda: diffusers.AutoencoderKLLTXVideo(**_LTX),
    "ltx with timestep": lambda: diffusers.AutoencoderKLLTXVideo(**_LTX, timestep_conditioning=True),
}

_WIDTH, _FOUR = TINY_CLIP["hidden_size"], {"in_channels": 4, "out_channels": 4}
_FLUX = {"joint_attention_dim": _WIDTH, "num_single_layers": 1}
_SD3 = {"joint_attention_dim": 48, "caption_projection_dim": 32, "pooled_projection_dim": 2 * _WIDTH}
_SANA = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32, "sample_size": 4}
_QWEN = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": _WIDTH, "axes_dims_rope": (4, 6, 6)}
_HUNYUAN = {"num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (4, 6, 6), **_FOUR}
_COG = {"text_embed_dim": _WIDTH, "time_embed_dim": 8, "sample_frames": 9, "sample_width": 8, "sample_height": 4}
_TRANSFORMERS = {
    "sd3": ("StableDiffusion3Pipeline", "SD3Transformer2DModel", _SD3 | {"sample_size": 4, "pos_embed_max_size": 8}),
    "flux": (
        "FluxPipeline",
        "FluxTransformer2DModel",
        _FLUX | {"pooled_projection_dim": _WIDTH, "axes_dims_rope": (4, 6, 6)},
    ),
    "flux2": ("Flux2Pipeline", "Flux2Transformer2DModel", _FLUX | {"in_channels": 16, "axes_dims_rope": (4,) * 4}),
    "dc": ("SanaPipeline", "SanaTransformer2DModel", _SANA | _FOUR | {"caption_channels": _WIDTH}),
    "qwen": ("QwenImagePipeline", "QwenImageTransformer2DModel", _QWEN),
    "wan": ("WanPipeline", "WanTransformer3DModel", _FOUR | {"text_dim": _WIDTH, "ffn_dim": 8}),
    "hunyuan": (
        "HunyuanVideoPipeline",
        "HunyuanVideoTransformer3DModel",
        _HUNYUAN | {"text_embed_dim": _WIDTH, "pooled_projection_dim": _WIDTH},
    ),
    "cogvideox": ("CogVideoXPipeline", "CogVideoXTransformer3DModel", _FOUR | _COG),
    "ltx": (
        "LTXPipeline",
        "LTXVideoTransformer3DModel",
        {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 32, "caption_channels": _WIDTH},
    ),
}


def saved_vae(family, folder, **config):
    """Statistics that are kept among the weights start as 0 and 1, which would hide a wrong formula."""
    torch.manual_seed(0)
    vae = VAES[family]().eval()
    for name, buffer in vae.named_buffers():
        if name in ("latents_mean", "latents_std", "bn.running_mean", "bn.running_var"):
            buffer.uniform_(0.5, 2)
    vae.register_to_config(**config)
    vae.save_pretrained(folder)
    return vae


def as_input(clip):
    """From uint8 (T, H, W, 3) to what a VAE takes, (1, 3, T, H, W)."""
    return torch.tensor(clip).permute(3, 0, 1, 2)[None] / 127.5 - 1


def small_pipeline(family, vae, **options):
    """Its denoiser can take one real step. The families that `prompt` does not know have no text encoders."""
    torch.manual_seed(0)
    build = _unet_pipeline if family in ("sd", "tiny", "sdxl", "playground") else _transformer_pipeline
    pipeline_class, components = build(family.split()[0])
    absent = {name: None for name, it in signature(pipeline_class).parameters.items() if it.default is it.empty}
    pipeline = pipeline_class(**absent | components | options | {"vae": vae})
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _unet_pipeline(family):
    unet = {
        "block_out_channels": (8,),
        "down_block_types": ("CrossAttnDownBlock2D",),
        "up_block_types": ("CrossAttnUpBlock2D",),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
        "sample_size": 4,
    }
    components = {"scheduler": diffusers.EulerDiscreteScheduler(steps_offset=1)}
    if family in ("sd", "tiny"):
        components["unet"] = diffusers.UNet2DConditionModel(**unet, cross_attention_dim=_WIDTH)
        return diffusers.StableDiffusionPipeline, components | text_components(clip(TINY_CLIP))
    unet |= {"addition_embed_type": "text_time", "addition_time_embed_dim": 2, "cross_attention_dim": 2 * _WIDTH}
    components["unet"] = diffusers.UNet2DConditionModel(**unet, projection_class_embeddings_input_dim=12 + _WIDTH)
    text = text_components(clip(TINY_CLIP), clip(TINY_CLIP, True, pad_token="!"))
    return diffusers.StableDiffusionXLPipeline, components | text


def _transformer_pipeline(family):
    pipeline, denoiser, sizes = _TRANSFORMERS[family]
    pairs = []
    if family == "sd3":
        pairs = [clip(TINY_CLIP, True), clip(TINY_CLIP, True, "!"), t5(TINY_T5 | {"d_model": 48})]
    elif family == "flux":
        pairs = [clip(TINY_CLIP), t5(TINY_T5)]
    elif family in ("wan", "ltx", "cogvideox"):
        pairs = [t5(TINY_T5, hf.UMT5EncoderModel if family == "wan" else hf.T5EncoderModel)]
    transformer = getattr(diffusers, denoiser)(num_attention_heads=2, attention_head_dim=16, num_layers=1, **sizes)
    is_flow = family != "cogvideox"
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler() if is_flow else diffusers.CogVideoXDDIMScheduler()
    return getattr(diffusers, pipeline), {"transformer": transformer, "scheduler": scheduler, **text_components(*pairs)}


def generate(pipeline, **options):
    """One real step at 64 x 32 pixels."""
    if hasattr(pipeline, "video_processor"):
        options["num_frames"] = 9
    return pipeline(height=32, width=64, num_inference_steps=1, output_type="np", **options)[0]


def unscaled_by_pipeline(family, vae, latents):
    """What the VAE is given to decode when generation ends with these latents, and the pixels from 0 to 255."""
    pipeline = small_pipeline(family, vae)
    # The denoisers of these families take a sequence of patches, or frames before channels.
    if family in ("flux", "qwen"):
        latents = pipeline._pack_latents(latents, *latents.shape)
    elif family == "flux2" or family.startswith("ltx"):
        latents = pipeline._pack_latents(latents)
    elif family == "cogvideox":
        latents = latents.transpose(1, 2)
    states, mask = torch.zeros(1, 3, _WIDTH), torch.ones(1, 3)
    prompts = {
        "flux2": {"prompt_embeds": states},
        "dc": {"prompt_embeds": states, "prompt_attention_mask": mask, "use_resolution_binning": False},
        "qwen": {"prompt_embeds": states, "prompt_embeds_mask": mask},
        "hunyuan": {"prompt_embeds": states, "prompt_attention_mask": mask, "pooled_prompt_embeds": states[:, 0]},
    }
    options = prompts.get(family, {"prompt": "a"}) | {"guidance_scale": 1.0}
    with patch.object(vae, "decode", wraps=vae.decode) as decode:
        pixels = generate(pipeline, callback_on_step_end=lambda *_: {"latents": latents}, **options)
    return decode.call_args.args[0], 255 * pixels
