"""`python -m demo FOLDER` draws the demo's input shards, unless they are there already."""

import sys
from pathlib import Path

from demo import motion, robot, sequences, videos
from wdsproc.cli.common import exit_on_error

with exit_on_error():
    sequences.write_demo(Path(sys.argv[1]))
    motion.write_demo(Path(sys.argv[1]))
    robot.write_demo(Path(sys.argv[1]))
    videos.write_demo(Path(sys.argv[1]))
