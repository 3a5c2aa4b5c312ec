"""The manual's first page, block by block in an empty folder. It must print what the page shows."""

import re

from helpers import ROOT
from manual import EXAMPLES, blocks_in, follow


def stable_lines(text):
    """The lines without what depends on the machine: decimals, column widths, and all from a run's time onwards."""
    text = re.sub(r"\d+\.\d+", "N", text.partition("\nTook ")[0])
    return "\n".join(" ".join(line.split()) for line in text.splitlines()) + "\n"


def test_from_a_folder_of_pictures_to_a_training_loop(tmp_path):
    outputs = []
    for block in blocks_in(ROOT / "docs/first-job.md"):
        if block.language in EXAMPLES:
            outputs.append(follow(block, tmp_path).replace(str(tmp_path), "/data"))
        else:
            assert stable_lines(block.text) in stable_lines(outputs[-1])

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", "".join(outputs))]
    assert len(losses) == 3 and losses[-1] < losses[0] / 2
    assert "a red triangle" in (tmp_path / "report.html").read_text()

    # The page on commands shows the whole summary of the last of these runs.
    (summary,) = (block for block in blocks_in(ROOT / "docs/commands.md") if block.language == "text")
    assert stable_lines(summary.text) in stable_lines(outputs[-1])
