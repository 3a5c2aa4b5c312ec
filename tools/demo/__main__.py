"""Draw the demo's input shards, unless they are there already."""

import argparse
from pathlib import Path

from demo import motion, pictures, robot, sequences, speech, videos
from wdsproc.cli.common import exit_on_error

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--diffusion", action="store_true", help="instead, captioned pictures and a tiny pipeline for them")
parser.add_argument("--speech", action="store_true", help="instead, recordings of synthetic voices")
arguments = parser.parse_args()

demos = [sequences, motion, robot, videos]
if arguments.diffusion:
    demos = [pictures]
elif arguments.speech:
    demos = [speech]

with exit_on_error():
    for demo in demos:
        demo.write_demo(arguments.folder)
