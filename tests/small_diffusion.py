"""Small seeded VAEs and whole pipelines, of diffusers' real classes."""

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


def small_vae(family):
    """Statistics that are kept among the weights start as 0 and 1, which would hide a wrong formula."""
    torch.manual_seed(0)
    vae = VAES[family]().eval()
    for name, buffer in vae.named_buffers():
        if name in ("latents_mean", "latents_std", "bn.running_mean", "bn.running_var"):
            buffer.uniform_(0.5, 2)
    return vae


def small_pipeline(family, **options):
    """Its denoiser can take one real step."""
    vae = small_vae(family)
    width, flow = TINY_CLIP["hidden_size"], diffusers.FlowMatchEulerDiscreteScheduler()
    attention = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
    unet = {
        "block_out_channels": (8,),
        "down_block_types": ("CrossAttnDownBlock2D",),
        "up_block_types": ("CrossAttnUpBlock2D",),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
        "sample_size": 4,
    }
    if family == "sd":
        denoiser = diffusers.UNet2DConditionModel(**unet, cross_attention_dim=width)
        scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
        unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        text = text_components(clip(TINY_CLIP))
        return diffusers.StableDiffusionPipeline(vae=vae, unet=denoiser, scheduler=scheduler, **text, **unchecked)
    if family in ("sdxl", "playground"):
        added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
        denoiser = diffusers.UNet2DConditionModel(
            **unet, **added, cross_attention_dim=2 * width, projection_class_embeddings_input_dim=12 + width
        )
        text = text_components(clip(TINY_CLIP), clip(TINY_CLIP, True, pad_token="!"))
        scheduler = diffusers.EulerDiscreteScheduler()
        return diffusers.StableDiffusionXLPipeline(vae=vae, unet=denoiser, scheduler=scheduler, **text, **options)
    if family == "sd3":
        sizes = {"joint_attention_dim": 48, "caption_projection_dim": 32, "pooled_projection_dim": 2 * width}
        denoiser = diffusers.SD3Transformer2DModel(**attention, **sizes, sample_size=4, pos_embed_max_size=8)
        text = text_components(clip(TINY_CLIP, True), clip(TINY_CLIP, True, "!"), t5(TINY_T5 | {"d_model": 48}))
        return diffusers.StableDiffusion3Pipeline(vae=vae, transformer=denoiser, scheduler=flow, **text)
    if family == "flux":
        sizes = {"joint_attention_dim": width, "pooled_projection_dim": width, "axes_dims_rope": (4, 6, 6)}
        denoiser = diffusers.FluxTransformer2DModel(**attention, **sizes, num_single_layers=1)
        text = text_components(clip(TINY_CLIP), t5(TINY_T5))
        return diffusers.FluxPipeline(vae=vae, transformer=denoiser, scheduler=flow, **text)
    if family == "wan":
        sizes = {"in_channels": 4, "out_channels": 4, "text_dim": width, "ffn_dim": 8}
        denoiser = diffusers.WanTransformer3DModel(**attention, **sizes)
        text = text_components(t5(TINY_T5, hf.UMT5EncoderModel))
        return diffusers.WanPipeline(vae=vae, transformer=denoiser, scheduler=flow, **text)
    text = text_components(t5(TINY_T5))
    if family == "ltx":
        sizes = {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 32, "caption_channels": width}
        denoiser = diffusers.LTXVideoTransformer3DModel(**attention, **sizes)
        return diffusers.LTXPipeline(vae=vae, transformer=denoiser, scheduler=flow, **text)
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": width, "time_embed_dim": 8, "sample_frames": 9}
    denoiser = diffusers.CogVideoXTransformer3DModel(**attention, **sizes, sample_width=4, sample_height=4)
    scheduler = diffusers.CogVideoXDDIMScheduler()
    return diffusers.CogVideoXPipeline(vae=vae, transformer=denoiser, scheduler=scheduler, **text)


def generate(pipeline, prompt="a", **options):
    """One real step at 32 x 32 pixels."""
    pipeline.set_progress_bar_config(disable=True)
    if hasattr(pipeline, "video_processor"):
        options["num_frames"] = 9
    return pipeline(prompt, **{"height": 32, "width": 32, "num_inference_steps": 1, "output_type": "pt"} | options)
