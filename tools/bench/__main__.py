"""`python -m bench [SUITE ...]`"""

import argparse
import tempfile
from pathlib import Path

from bench import (
    actions,
    audio,
    choosing,
    clips,
    curation,
    device,
    diffusion,
    loader,
    models,
    motion,
    photos,
    remote,
    resize,
    reuse,
    run,
    scale,
    video,
)

SUITES = {
    "photos": photos,
    "device": device,
    "run": run,
    "scale": scale,
    "reuse": reuse,
    "loader": loader,
    "choosing": choosing,
    "remote": remote,
    "models": models,
    "diffusion": diffusion,
    "motion": motion,
    "actions": actions,
    "video": video,
    "curation": curation,
    "audio": audio,
    "clips": clips,
    "resize": resize,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--scratch", help="a folder with 6 GB free; default: the system's temporary folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}")
    for name in arguments.suites or SUITES:
        with tempfile.TemporaryDirectory(prefix="wdsproc-bench-", dir=arguments.scratch) as folder:
            print(f"\n{SUITES[name].__doc__}", flush=True)
            SUITES[name].main(Path(folder))
