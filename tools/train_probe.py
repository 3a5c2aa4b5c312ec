"""Train a linear probe from the demo's frame embeddings to its true factors.

Stop it whenever you like; run it again, and it goes on with the very next batch.

    python tools/train_probe.py
    torchrun --standalone --nproc-per-node 2 tools/train_probe.py
"""

import argparse
import os
from pathlib import Path

import torch
from torch import distributed

import wdsproc
from wdsproc.cli.common import exit_on_error

FIELDS = {"embeddings": "dino.npy", "factors": "latents.npy"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--train", default="shards/train")
    parser.add_argument("--val", default="shards/val")
    parser.add_argument("--checkpoint", type=Path, default=Path("shards/probe.pt"))
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--steps", type=int, help="stop after so many steps, as if pre-empted")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    is_first = not distributed.is_initialized() or distributed.get_rank() == 0

    dataset = wdsproc.ShardDataset(arguments.train, FIELDS)
    loader = wdsproc.make_loader(dataset, batch_size=4, num_workers=1, seed=0)
    probe = torch.nn.Linear(dataset[0]["embeddings"].shape[-1], dataset[0]["factors"].shape[-1])
    for parameter in probe.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.AdamW(probe.parameters(), lr=1e-3, weight_decay=0.1)
    parts = {"probe": probe, "optimizer": optimizer, "loader": loader}
    if arguments.checkpoint.exists():
        for name, state in torch.load(arguments.checkpoint).items():
            parts[name].load_state_dict(state)
    model = torch.nn.parallel.DistributedDataParallel(probe) if distributed.is_initialized() else probe

    batches = (batch for _ in range(loader.epoch, arguments.epochs) for batch in loader)
    for step, batch in enumerate(batches, 1):
        loss = torch.nn.functional.mse_loss(model(batch["embeddings"].float()), batch["factors"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if is_first:  # Any rank's loader state serves for all of them.
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{arguments.checkpoint}.new")
            os.replace(f"{arguments.checkpoint}.new", arguments.checkpoint)
        if step == arguments.steps:
            break

    if is_first:
        print(f"Saved {arguments.checkpoint} in epoch {loader.epoch}. R² of each factor:")
        scores = [r_squared(probe, folder) for folder in (arguments.train, arguments.val)]
        for name, train, val in zip(dataset.info["latent_names"], *scores, strict=True):
            print(f"  {name:<12} train {train:5.2f}   val {val:5.2f}")
    if distributed.is_initialized():
        distributed.destroy_process_group()


@torch.no_grad()
def r_squared(probe: torch.nn.Module, folder: str) -> list[float]:
    batches = list(wdsproc.make_loader(wdsproc.ShardDataset(folder, FIELDS), num_workers=0, world_size=1))
    embeddings, factors = (torch.cat([batch[name].flatten(0, 1) for batch in batches]) for name in FIELDS)
    return (1 - (probe(embeddings.float()) - factors).square().mean(0) / factors.var(0, correction=0)).tolist()


if __name__ == "__main__":
    with exit_on_error():
        main()
