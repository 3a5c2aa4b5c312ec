"""Load the speech demo's clips in batches of similar length, and print each batch."""

import argparse

import wdsproc
from wdsproc.cli.common import exit_on_error

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shards", default="shards/speech")
arguments = parser.parse_args()

with exit_on_error():
    clips = wdsproc.ShardDataset(arguments.shards, {"features": "whisper.npy", "codes": "codes.npy"})
    print(f"{len(clips)} clips, in batches of up to 300 frames of codes:")
    for batch in wdsproc.make_loader(clips, similar_length="codes", max_batch_length=300, num_workers=0):
        features, codes = tuple(batch["features"].shape), tuple(batch["codes"].shape)
        print(f"  features {features}, codes {codes}, of lengths {batch['codes_length'].tolist()}")
