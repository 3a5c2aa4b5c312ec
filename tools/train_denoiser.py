"""Train a tiny denoiser of SDXL's kind for a few steps, on what `make shards DEMO=diffusion` wrote.

It loads neither a VAE nor a text encoder, and decodes no picture.
"""

import argparse
from itertools import chain, islice, repeat

import diffusers
import torch

import wdsproc
from wdsproc.cli.common import exit_on_error

FIELDS = {"latents": "vae.npy", "size": "vae_size.npy", "states": "prompt.npy", "pooled": "prompt_pooled.npy"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shards", default="shards/diffusion")
    parser.add_argument("--where", default="jpg.width * jpg.height >= 96 * 96", help="default: those not enlarged")
    parser.add_argument("--caption-dropout", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # So small a model gains nothing from more.

    everything = wdsproc.ShardDataset(arguments.shards, FIELDS)
    dataset = everything.where(arguments.where)
    print(f"Training on {len(dataset)} of {len(everything)} pictures")
    loader = wdsproc.make_loader(dataset, batch_size=8, num_workers=1, same_shape="latents")
    negative = wdsproc.negative_prompt(arguments.shards)
    denoiser, scheduler = tiny_unet(dataset[0]), diffusers.DDPMScheduler()
    optimizer = torch.optim.AdamW(denoiser.parameters(), lr=3e-3)

    for step, batch in enumerate(islice(chain.from_iterable(repeat(loader)), arguments.steps), 1):
        latents = batch["latents"].float()  # They are scaled already.
        is_dropped = torch.rand(len(latents)) < arguments.caption_dropout
        for name in ("states", "pooled"):
            batch[name][is_dropped] = negative[FIELDS[name]]
        noise = torch.randn_like(latents)
        times = torch.randint(scheduler.config.num_train_timesteps, (len(latents),))
        predicted = denoiser(
            scheduler.add_noise(latents, noise, times),
            times,
            encoder_hidden_states=batch["states"].float(),
            added_cond_kwargs={"text_embeds": batch["pooled"].float(), "time_ids": batch["size"]},
        ).sample
        loss = torch.nn.functional.mse_loss(predicted, noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            print(f"step {step:3}  loss {loss:.3f}  latents {tuple(latents.shape)}  {is_dropped.sum()} without caption")


def tiny_unet(sample: dict) -> diffusers.UNet2DConditionModel:
    width_of_each_size = 4
    return diffusers.UNet2DConditionModel(
        in_channels=len(sample["latents"]),
        out_channels=len(sample["latents"]),
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=sample["states"].shape[-1],
        addition_embed_type="text_time",
        addition_time_embed_dim=width_of_each_size,
        projection_class_embeddings_input_dim=len(sample["pooled"]) + len(sample["size"]) * width_of_each_size,
    )


if __name__ == "__main__":
    with exit_on_error():
        main()
