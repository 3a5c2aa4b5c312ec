"""The step `clips` on one member, without the engine."""

from collections import Counter
from typing import NamedTuple

from wdsproc.engine.recipe.recipe import load_recipe
from wdsproc.format.samples.sample import Sample
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Upstream
from wdsproc.steps.pins import Pins


class Cut(NamedTuple):
    files: list[bytes]
    spans: list[dict]
    counts: dict

    @property
    def times(self):
        return [(span["start"], span["end"]) for span in self.spans]


def clips_step(source, **options):
    entry = {"use": "clips", "from": source, **options}
    step = load_recipe({"input": "x", "output": "y", "steps": {"clip": entry}}).steps["clip"]
    return step.settled(Pins({})).bound(Upstream())


def results(sample, source, **options):
    step = clips_step(source, **options)
    return step.load(Device("cpu")).prepare_sample([step.selectors[0].fetch(sample)]).results


def cut(data, source, **options):
    field = (source if isinstance(source, str) else source["field"]).partition(":")[0]
    found, counts = list(results(Sample.from_bytes("k", {field: data}), source, **options)), Counter()
    for result in found:
        counts.update(result.counts)
    return Cut([it.outputs[""].data for it in found], [it.outputs["span"] for it in found], dict(counts))
