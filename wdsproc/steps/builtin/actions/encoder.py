"""The encoder of the step `actions`. It needs only what a dataset records, so `ActionCodec` uses it too."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples import codecs
from wdsproc.models.actions import Normalizer, wrap
from wdsproc.models.bpe import Bpe
from wdsproc.models.fast import FastTokenizer
from wdsproc.steps.builtin.actions.options import ActionOptions
from wdsproc.steps.encoder import Encoder, Outcome, Result


class ActionsEncoder(Encoder):
    def __init__(self, options: Mapping[str, Any], constants: dict[str, Any]) -> None:
        super().__init__()
        self.constants, self.vocabulary = constants, options["vocabulary"]
        self._max_tokens, self._may_cut = options["max_tokens"], options["overflow"] == "truncate"
        self.selection = ActionOptions.model_validate(options).selection(constants["statistics"].get("width"))
        self.normalizer = Normalizer(options["normalize"], constants["statistics"])
        description = codecs.decode("txt.gz", base64.b64decode(constants["tokenizer_json_gzip_base64"]))
        self.tokenizer = FastTokenizer(Bpe(description), constants["scale"], constants["min_token"])

    def prepare(self, samples: Sequence[Sequence[Any]]) -> list[Outcome]:
        """Tokenise the chunks, those of one shape together. This needs no device, so it gives the outcomes."""
        outcomes: list[Outcome] = [None] * len(samples)
        alike: defaultdict[object, dict[int, np.ndarray]] = defaultdict(dict)
        for place, values in enumerate(samples):
            try:
                chunk = self.selection.apply(*values)
                alike[chunk.shape, chunk.dtype][place] = chunk
            except SampleError as error:
                outcomes[place] = error
        for chunks in alike.values():
            for place, outcome in zip(chunks, self._encode(np.stack(list(chunks.values()))), strict=True):
                outcomes[place] = outcome
        return outcomes

    def _encode(self, chunks: np.ndarray) -> list[Outcome]:
        count, horizon, width = chunks.shape
        encoded = self.tokenizer.encode(self.normalizer.apply(chunks))
        tokens = np.zeros((count, self._max_tokens), np.int64)
        mask, code_mask = np.zeros((2, *tokens.shape), bool)
        outputs = {"": tokens, "mask": mask} | ({"code_mask": code_mask} if self.vocabulary == "paligemma" else {})
        outcomes: list[Outcome] = []
        for row, (ids, n_clamped) in enumerate(zip(encoded.ids, encoded.n_clamped.tolist(), strict=True)):
            if isinstance(ids, SampleError):
                outcomes.append(ids)
                continue
            sequence, own = wrap(ids, self.vocabulary)
            # Counts are summed over all samples, so these names make the histograms that `summarise` reads.
            counts: dict[str, float] = {f"length {len(sequence)}": 1, f"horizon {horizon}": 1, f"width {width}": 1}
            if len(sequence) > self._max_tokens:
                if not self._may_cut:
                    problem = f"the chunk takes {len(sequence)} tokens, and max_tokens is {self._max_tokens}"
                    outcomes.append(SampleError(f"{problem}. Raise that, or set `overflow: truncate`"))
                    continue
                kept = ids[: max(0, self._max_tokens - own.start)]
                encoded.coefficients[row] = self.tokenizer.coefficients(kept, horizon, width, relaxed=True)
                counts["cut_chunks"] = 1
            if n_clamped:
                counts |= {"clamped_chunks": 1, "clamped_coefficients": n_clamped}
            tokens[row, : len(sequence)] = sequence[: self._max_tokens]
            mask[row, : len(sequence)] = code_mask[row, own] = True
            outcomes.append(Result({name: output[row] for name, output in outputs.items()}, counts))
        errors = np.abs(self.normalizer.undo(self.tokenizer.restore(encoded.coefficients)) - chunks).mean(axis=(1, 2))
        for outcome, error in zip(outcomes, errors.tolist(), strict=True):
            if isinstance(outcome, Result):
                outcome.counts["error"] = error
        return outcomes
