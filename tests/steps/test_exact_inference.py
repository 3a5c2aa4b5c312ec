"""TF32 is off for our models, whichever way a user's program has set it, and is as it was afterwards."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from helpers import load_step, picture
from small_models import saved

# The settings belong to the process, and torch has no way to unset them.
PROGRAM = """
import torch
from wdsproc.models.device import exact_inference

backends = torch.backends
def settings():
    return [it.fp32_precision for it in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends)]

for setting in (
    "pass",
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.allow_tf32 = True; torch.set_float32_matmul_precision('medium')",
):
    exec(setting)
    before = settings()
    with exact_inference():
        assert settings() == ["ieee"] * 4, (setting, settings())
    assert settings() == before, (setting, before, settings())
"""


def test_tf32_is_set_and_restored():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


@pytest.mark.slow
def test_a_compiled_model_gives_the_eager_values(tmp_path):
    saved("registers", tmp_path)
    pictures = [np.array(picture(seed, 40, 56)) for seed in range(3)]
    eager, compiled = (
        [
            outcome.outputs[""]
            for outcome in load_step({"use": "frames", "model": tmp_path, "compile": it})([pictures], 3)
        ]
        for it in (False, True)
    )
    torch.testing.assert_close(np.array(compiled), np.array(eager), atol=1e-5 * np.abs(eager).max(), rtol=0)
