"""The folder that `wdsproc goal` writes."""

import io
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.info import FORMAT_VERSION, check_format_version
from wdsproc.format.portable_pickle import encode_pickle
from wdsproc.format.samples import codecs
from wdsproc.format.storage.atomic import write_whole


@dataclass(frozen=True)
class StoredGoal:
    goal_emb: np.ndarray
    distance_scale: float
    mean_trajectory: np.ndarray
    about: dict[str, Any]  # Its key "step" has the entry of the step that made the embeddings, or None.

    @property
    def is_classifier(self) -> bool:
        return bool((self.about["step"] or {}).get("xirl", {}).get("model_type") == "resnet18_classifier")

    def write(self, folder: Path) -> None:
        """Write the folder. Only goal.npz is read back, so the values and their description change together."""
        about = json.dumps({"format_version": FORMAT_VERSION} | self.about, indent=2) + "\n"
        arrays = io.BytesIO()
        np.savez(
            arrays,
            goal_emb=self.goal_emb,
            distance_scale=self.distance_scale,
            mean_trajectory=self.mean_trajectory,
            about=np.frombuffer(about.encode(), np.uint8),
        )
        # A pickle that wdsproc did not write is kept as `.old`. XIRL's own is random, so it cannot be made again.
        ours: dict[str, bytes] = {}
        with suppress(UsageError):
            ours = self.read(folder)._pickles()
        for name, data in self._pickles().items():
            if (folder / name).exists() and (folder / name).read_bytes() not in (data, ours.get(name)):
                (folder / name).replace(folder / f"{name}.old")
            write_whole(folder / name, data, folder)
        write_whole(folder / "goal.json", about.encode(), folder)
        write_whole(folder / "goal.npz", arrays.getvalue(), folder)

    def _pickles(self) -> dict[str, bytes]:
        return {"goal_emb.pkl": encode_pickle(self.goal_emb), "distance_scale.pkl": encode_pickle(self.distance_scale)}

    @classmethod
    def read(cls, folder: Path) -> "StoredGoal":
        if not (path := folder / "goal.npz").is_file():
            raise UsageError(f"there is no {path}. `wdsproc goal SHARDS OUT --from FIELD` writes it")
        try:
            arrays = codecs.decode("npz", path.read_bytes())
            about = codecs.decode("json", arrays["about"].tobytes())
            check_format_version(about["format_version"], path)
            return cls(arrays["goal_emb"], float(arrays["distance_scale"]), arrays["mean_trajectory"], about)
        except (SampleError, KeyError):
            raise UsageError(f"{path} is damaged, or was not written by `wdsproc goal`. Run that again") from None
