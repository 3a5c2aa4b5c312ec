"""Put the page together. Text from the data reaches it only through the template's escaping, or as JSON."""

import os
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from wdsproc import terminal
from wdsproc.format.dataset.dataset import Dataset, find_dataset
from wdsproc.format.storage.addresses import Addresses, public
from wdsproc.format.storage.atomic import write_whole
from wdsproc.steps.builtin.vae.step import buckets_among
from wdsproc.steps.contents import PICTURE_LATENTS, steps_that_wrote
from wdsproc.version import __version__
from wdsproc.viewer.overview import maker_of, overview
from wdsproc.viewer.pictures import PreviewRenderer
from wdsproc.viewer.recordings import in_words
from wdsproc.viewer.report.embeddings import maps_and_warnings
from wdsproc.viewer.report.gallery import cards
from wdsproc.viewer.report.sampling import SampleSummary, draw_samples, summarise_sample
from wdsproc.viewer.report.sounds import sounds_for_map

_MOST_REJECTED, _MOST_COLOURS = 200, 12


def write_report(shards: Addresses, path: Path, most_samples: int = 500, seed: int = 0) -> str:
    dataset, summary = find_dataset(shards), overview(shards, _MOST_REJECTED)
    drawn, n_shards = draw_samples(dataset, most_samples, seed)
    renderer, summaries = PreviewRenderer(dataset.info), []
    with terminal.Progress("report") as progress:
        for sample, stem in drawn:
            summaries.append(summarise_sample(sample, stem, dataset.info, renderer))
            progress.update(len(summaries) / len(drawn), len(summaries))
    maps, warnings = maps_and_warnings(summaries)
    if faulty := [it for it in summaries if it.problems]:
        first = f"{faulty[0].key}: {faulty[0].problems[0]}"
        warnings.append(
            f"{terminal.count(len(faulty), 'sampled item')} could not be read in full. The first is {first}"
        )
    if summary["complete"] is False:
        warnings.insert(0, "The dataset is unfinished, or some of its shards are missing.")
    data = {
        "samples": [
            {name: getattr(it, name) for name in ("key", "shard", "captions", "picture", "labels", "rewards")}
            for it in summaries
        ],
        "cards": list(cards([sample for sample, _ in drawn], dataset.info, renderer)),
        "maps": maps,
        "sounds": sounds_for_map([sample for sample, _ in drawn]) if maps else [],
        "colourings": _colourings(summaries),
        "rewards": list(dict.fromkeys(name for it in summaries for name in it.rewards)),
        "histograms": _histograms(summaries),
    }
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "size": terminal.size,
        "shape": terminal.shape,
        "in_words": in_words,
        "tally": terminal.tally,
        "counted": terminal.count,
    }
    template, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    page = environment.from_string(template).render(
        title=", ".join(os.path.basename(public(folder)) for folder in list(dataset.infos)[:4]) or "shards",
        description=dataset.info.get("description"),
        summary=summary,
        maker_of=maker_of,
        warnings=warnings,
        data=data,
        buckets=_buckets(dataset),
        drawn={"samples": len(drawn), "shards": n_shards, "seed": seed},
        version=__version__,
        own={"style": style, "script": script, "plotly": get_plotlyjs()},
    )
    write_whole(path, page.encode(errors="replace"), path.parent)
    return f"{path}: a report on {terminal.count(len(drawn), 'sample')}" + "".join(
        f"\n  warning: {it}" for it in warnings
    )


def _buckets(dataset: Dataset) -> dict[str, Counter[str]]:
    """For each step that has them, the samples in each bucket, summed over the dataset's folders."""
    found: dict[str, Counter[str]] = {}
    for info in dataset.infos.values():
        for name, entry in steps_that_wrote(info, PICTURE_LATENTS).items():
            found.setdefault(name, Counter()).update(buckets_among(entry["counts"]))
    return {name: counts for name, counts in found.items() if counts}


def _colourings(summaries: Sequence[SampleSummary]) -> list[dict[str, Any]]:
    """The labels that tell samples apart, the most telling first: a few named classes, then numbers."""
    found = []
    for name in dict.fromkeys(name for it in summaries for name in it.labels):
        values = Counter(it.labels[name] for it in summaries if name in it.labels)
        is_number = not any(isinstance(value, str) for value in values)
        if len(values) > 1 and (is_number or len(values) < values.total()):
            classes = None if is_number else sorted(str(value) for value, _ in values.most_common(_MOST_COLOURS - 1))
            found.append(((is_number, len(values)), {"name": name, "classes": classes}))
    return [colouring for _, colouring in sorted(found, key=lambda pair: pair[0])]


def _histograms(summaries: Sequence[SampleSummary]) -> list[dict[str, Any]]:
    """Of the lengths that vary, each once, and of all token counts."""
    found: dict[tuple[int, ...], str] = {}
    for name in sorted({name for it in summaries for name in it.lengths}):
        values = tuple(it.lengths[name] for it in summaries if name in it.lengths)
        if len(set(values)) > 1 or name.startswith("tokens"):
            found.setdefault(values, name)
    if len(set(words := tuple(len(caption.split()) for it in summaries for caption in it.captions))) > 1:
        found.setdefault(words, "words in a caption")
    return [{"title": name, "values": values} for values, name in found.items()]
