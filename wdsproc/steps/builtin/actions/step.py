"""Step `actions`: a chunk of robot actions (H, D) to FAST tokens."""

import base64
import gzip
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import PrivateAttr

from wdsproc.errors import UsageError
from wdsproc.format.dataset.info import Info
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.atomic import read_json_object, read_text
from wdsproc.models.actions import Vocabulary
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Contents, Count, Step, Upstream
from wdsproc.steps.builtin.actions.options import FIT_KEY, STATS_NAME, ActionOptions
from wdsproc.steps.encoder import Encoder
from wdsproc.steps.files import FileOption, FolderOrHubName, file_in, local_file, pinned
from wdsproc.steps.pins import Pins, digest_of_json


class ActionsStep(Step, ActionOptions):
    not_identifying: ClassVar[set[str]] = Step.not_identifying | {"tokenizer", "revision", "stats"}
    read_as_text: ClassVar[tuple[str, ...]] = ("dims", "relative_dims")

    tokenizer: FolderOrHubName = "physical-intelligence/fast"
    revision: str | None = None
    stats: FileOption | None = None
    max_tokens: Count = 256
    vocabulary: Vocabulary = "plain"
    overflow: Literal["reject", "truncate"] = "reject"
    precision: Literal["float32"] | None = None  # The chunk's own dtype decides, as it does in FAST.
    _statistics: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def contents(cls, options: Mapping[str, Any]) -> Contents:
        return Contents("tokens", "actions")

    @property
    def title(self) -> str:
        return self.tokenizer

    @property
    def selectors(self) -> list[Selector]:
        return super().selectors + ([Selector(self.relative_to)] if self.relative_to else [])

    @property
    def suffixes(self) -> list[str]:
        if self.vocabulary == "paligemma":
            return [".npy", "_mask.npy", "_code_mask.npy"]
        return [".npy", "_mask.npy"]

    def settled(self, pins: Pins) -> Self:
        revision = None if os.path.isabs(self.tokenizer) else pins.revision(self.tokenizer, self.revision)
        stats = pinned(self.stats, pins) if self.stats else None
        return super().settled(pins).model_copy(update={"revision": revision, "stats": stats})

    def bound(self, upstream: Upstream) -> Self:
        beside_tokenizer = file_in(self.tokenizer, self.revision, STATS_NAME)
        fitted = read_json_object(beside_tokenizer) if beside_tokenizer else None
        if fitted and FIT_KEY in fitted:
            self.require_fitted_alike(fitted[FIT_KEY], self.tokenizer)
        step, source = self.model_copy(), self.source
        if self.normalize == "none":
            return step
        if self.stats:
            path = local_file(os.path.join(self.stats, STATS_NAME) if os.path.isdir(self.stats) else self.stats)
            step._statistics = self.statistics_in(read_json_object(path), source, self.stats)
        elif fitted:
            step._statistics = self.statistics_in(fitted, source, self.tokenizer)
        else:
            step._statistics = self._statistics_of_input(upstream)
        return step

    def identity(self, pins: Pins) -> dict[str, Any]:
        config, description = self._read_tokenizer()
        tokenizer = digest_of_json([config["scale"], config["min_token"], description])
        return super().identity(pins) | {"tokenizer": tokenizer, "statistics": digest_of_json(self._statistics)}

    def provenance(self, pins: Pins) -> dict[str, Any]:
        revision = {"revision": self.revision} if self.revision else {}
        return super().provenance(pins) | revision | {"weights_xxh3_128": self.identity(pins)["tokenizer"]}

    def summarise(self, counts: Mapping[str, float]) -> dict[str, Any]:
        tallies = {name: Counter[int]() for name in ("length", "horizon", "width")}
        for name, times in counts.items():
            kind, _, number = name.partition(" ")
            if kind in tallies:
                tallies[kind][int(number)] = int(times)
        if not (n_chunks := tallies["length"].total()):
            return {}
        lengths, times_each = zip(*tallies["length"].items(), strict=True)
        median, p99 = np.quantile(lengths, [0.5, 0.99], weights=times_each, method="inverted_cdf").tolist()
        horizon, width = (min(tally) if len(tally) == 1 else None for tally in (tallies["horizon"], tallies["width"]))
        return {
            "tokens_median": median,
            "tokens_p99": p99,
            "tokens_max": max(lengths),
            **{name: counts.get(name, 0) for name in ("cut_chunks", "clamped_chunks", "clamped_coefficients")},
            "reconstruction_error": counts.get("error", 0.0) / n_chunks,
            "horizon": horizon,
            "action_dim": width,
        }

    def load(self, device: Device) -> Encoder:
        from wdsproc.steps.builtin.actions.encoder import ActionsEncoder

        config, description = self._read_tokenizer()
        packed = base64.b64encode(gzip.compress(description.encode(), mtime=0)).decode()
        constants = {"scale": config["scale"], "min_token": config["min_token"], "statistics": self._statistics}
        return ActionsEncoder(self.model_dump(), constants | {"tokenizer_json_gzip_base64": packed})

    def _statistics_of_input(self, upstream: Upstream) -> dict[str, Any]:
        source, where = self.source, "the input's dataset_info.json"
        if self.relative_to:
            raise self.lacking("a dataset's own statistics are not of actions less the state", source)
        contents: list[Info] = [
            info["stats"] if isinstance(info.get("stats"), dict) else {} for info in upstream.infos or [{}]
        ]
        first, *others = (self.statistics_in(content, source, where) for content in contents)
        if any(other != first for other in others):
            raise self.lacking("the input's folders have different statistics, and one set must serve all", source)
        return first

    def _read_tokenizer(self) -> tuple[dict[str, Any], str]:
        """Return the processor's config and the text of tokenizer.json. A folder's Python file is never run."""

        def find(*names: str) -> Path:
            for name in names:
                if path := file_in(self.tokenizer, self.revision, name):
                    return path
            raise UsageError(
                f"{self.tokenizer} has no {names[0]}, so it is not a FAST tokenizer. `wdsproc fit actions` makes one"
            )

        path = find("processor_config.json")
        config = read_json_object(path)
        scale, min_token = config.get("scale"), config.get("min_token")
        if not (isinstance(scale, int | float) and scale > 0 and isinstance(min_token, int)):
            raise UsageError(f"{path} must give a `scale` above 0 and a whole `min_token`")
        return config, read_text(find("tokenizer.json", "bpe_tokenizer/tokenizer.json"))
