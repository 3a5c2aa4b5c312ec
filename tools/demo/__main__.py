"""Draw the demo's input shards, unless they are there already."""

import argparse
from pathlib import Path

from demo import motion, pictures, robot, sequences, videos
from wdsproc.cli.common import exit_on_error

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--diffusion", action="store_true", help="instead, captioned pictures and a tiny pipeline for them")
arguments = parser.parse_args()

with exit_on_error():
    for demo in [pictures] if arguments.diffusion else [sequences, motion, robot, videos]:
        demo.write_demo(arguments.folder)
