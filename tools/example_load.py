"""Load one batch of a dataset, and print what is in it."""

import argparse
from pathlib import Path

import torch
from PIL import Image

from wdsproc import ShardDataset, make_loader, tlt12
from wdsproc.cli.common import exit_on_error, show
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.reading import first_sample
from wdsproc.viewer.film import Film
from wdsproc.viewer.pictures import write_gif

STANDARD = ("frames", "latents", "base_latent", "traversal_velocities")
PER_SEQUENCE = ("synset_id", "obj_id", "traversal_factors", "__key__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", default="shards/train", help="a split's folder (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--num-workers", type=int, default=2)
    parser.add_argument("--gif", type=Path, metavar="PATH", help="write the first sequence as a looping GIF")
    arguments = parser.parse_args()
    is_tlt12 = {"latents.npy", "velocities.npy"} <= set(first_sample(open_dataset(arguments.shards)).fields)
    (show_tlt12 if is_tlt12 else show_any)(arguments)


def show_any(arguments: argparse.Namespace) -> None:
    dataset = ShardDataset(arguments.shards)
    show(f"Split:      {arguments.shards}")
    show(f"Shards:     {len(dataset.counts)}")
    show(f"Samples:    {len(dataset)}")
    batch = next(iter(make_loader(dataset, arguments.batch_size, arguments.num_workers)))
    show("\nOne batch:")
    for name, value in batch.items():
        show(f"  {name:<{max(map(len, batch)) + 2}}{describe(name, value)}")
    if arguments.gif:
        found = open_dataset(arguments.shards)
        show(f"Wrote {write_gif(arguments.gif, first_sample(found), found.info)}")


def show_tlt12(arguments: argparse.Namespace) -> None:
    dataset = tlt12.TraversalWebDataset(arguments.shards)
    show(f"Split:      {arguments.shards}")
    show(f"Shards:     {len(dataset.urls)}")
    show(f"Sequences:  {dataset.n_sequences}")
    show(f"Frames:     {dataset.n_frames} per sequence")
    show(f"Image size: {dataset.image_size}")
    show(f"Factors:    {', '.join(dataset.latent_names)}")

    batch = next(iter(tlt12.make_loader(dataset, arguments.batch_size, arguments.num_workers)))
    show("\nOne batch:")
    for name, value in batch.items():
        if name not in PER_SEQUENCE:
            show(f"  {name:<22}{describe(name, value)}")

    show("\nSequences:")
    for row, synset in enumerate(batch["synset_id"]):
        varying = ", ".join(map(dataset.factor_name, batch["traversal_factors"][row])) or "nothing"
        name, label = dataset.category_names.get(synset, "unknown"), dataset.class_indices.get(synset, -1)
        show(f"  [{row}] {name} (synset {synset}, class {label}), varying: {varying}")
    show(f"\nClass labels: {[dataset.class_indices.get(synset, -1) for synset in batch['synset_id']]}")

    if arguments.gif:
        frames = batch["frames"][0].mul(255).round().byte().permute(0, 2, 3, 1)
        arguments.gif.parent.mkdir(parents=True, exist_ok=True)
        Film("frames", list(map(Image.fromarray, frames.numpy())), fps=12).save(arguments.gif, "GIF")
        show(f"Wrote {arguments.gif}")


def describe(name: str, value: torch.Tensor | list[object]) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a list, starting with {value[0]!r:.80}"
    text = f"{tuple(value.shape)}"
    if name == "frames":
        return f"{text}  {value.dtype} in [{value.min():.2f}, {value.max():.2f}]"
    return text if name in STANDARD else f"{text}  {value.dtype}"


if __name__ == "__main__":
    with exit_on_error():
        main()
