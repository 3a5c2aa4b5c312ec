"""`negative_prompt` gives the states that replace a caption when training drops it."""

import numpy as np
import torch

from wdsproc.errors import UsageError
from wdsproc.format.dataset.constant_files import file_of, read_constant_file
from wdsproc.format.dataset.dataset import Dataset, open_dataset
from wdsproc.format.dataset.info import written_name
from wdsproc.format.samples.arrays import decode_npy
from wdsproc.format.storage.addresses import Addresses
from wdsproc.format.storage.filesystem import Folder
from wdsproc.steps.contents import PROMPT_STATES, step_named


def negative_prompt(shards: Addresses, step: str = "prompt") -> dict[str, torch.Tensor]:
    """Return what the pipeline hands to its denoiser when generation is given no negative prompt.

    The keys are the step's fields, such as `prompt.npy` and `prompt_pooled.npy`, and the dtypes are the stored ones.
    """
    dataset = open_dataset(shards)
    entry, found = step_named(dataset.info, step, PROMPT_STATES), {}
    for name, constant in entry["constants"].items():
        array = _read(dataset, file) if (file := file_of(constant)) else np.array(constant)
        stored = array if array.dtype == bool else array.astype(entry["options"]["dtype"])
        found[written_name(entry, f"{step}{name.removeprefix('negative')}.npy")] = torch.from_numpy(stored)
    return found


def _read(dataset: Dataset, name: str) -> np.ndarray:
    for folder in dataset.infos:
        if data := read_constant_file(Folder.at(folder), name):
            return decode_npy(data)
    raise UsageError(
        f"the dataset's {name} is missing or damaged. Run its recipe again, which restores it. "
        "A copy of a dataset must include the folder .wdsproc"
    )
