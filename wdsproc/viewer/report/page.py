"""Put the report together. Text from the data reaches it only through the template's escaping, or as JSON."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from wdsproc import terminal
from wdsproc.errors import name_some
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.samples.fetching import fetch_together
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.addresses import Addresses, public
from wdsproc.format.storage.atomic import write_whole
from wdsproc.steps.builtin.vae.step import buckets_among
from wdsproc.steps.contents import PICTURE_LATENTS, steps_that_wrote
from wdsproc.terminal import count
from wdsproc.version import __version__
from wdsproc.viewer.left_out import how_it_matched
from wdsproc.viewer.overview import Overview, as_dataset, describe_fields, maker_of, overview, shape_in_words
from wdsproc.viewer.peek import Peek
from wdsproc.viewer.report.cards import CARDS_PER_PAGE, FULL, Card, CardMaker, Detail, brief_detail
from wdsproc.viewer.report.columns import charts_of
from wdsproc.viewer.report.curves import points_per_curve
from wdsproc.viewer.report.duplicates import MOST_PAIRS, DuplicateFinder, Duplicates
from wdsproc.viewer.report.embeddings import maps_and_warnings
from wdsproc.viewer.report.limits import shortened
from wdsproc.viewer.report.sampling import Draw, Located, OpenedShards, draw_matching, draw_samples
from wdsproc.viewer.report.summary import SampleSummary, summarise_sample

_MOST_REJECTED, _MOST_MAPS, _MOST_FIELDS = 200, 8, 200
_SCRIPTS = ("page.common.js", "page.cards.js", "page.gallery.js", "page.explorer.js", "page.columns.js")


@dataclass
class _Samples:
    """What was learnt from reading the drawn samples. The lists are in the order of the draw."""

    summaries: list[SampleSummary] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)
    fields: Peek = field(default_factory=Peek)


def write_report(
    shards: Addresses | Dataset,
    path: Path,
    most_samples: int = 500,
    seed: int = 0,
    *,
    first: tuple[Sample, ShardLocation] | None = None,
    where: str | None = None,
    dedup: Addresses | None = None,
    against: Addresses | None = None,
) -> str:
    """Write the page, and return a line about it, followed by its warnings.

    `first` is a result of `find_sample` to show first, and `where` is an SQL condition that the drawn samples meet.
    `dedup` is what `wdsproc dedup` made of these shards, and `against` has the shards that it compared them with.
    """
    dataset = as_dataset(shards)
    whole, opener = overview(dataset, _MOST_REJECTED, most_removed=0), OpenedShards(dataset)
    finder = None
    if dedup is not None:
        finder = DuplicateFinder(as_dataset(dedup), opener, as_dataset(against) if against else None)
    elif "n_removed" in whole:
        finder = DuplicateFinder(dataset, samples=None, against=None)

    asked_for = Located(*first) if first else None
    key = asked_for.sample.key if asked_for else None
    if where is None:
        draw = draw_samples(opener, most_samples, seed, asked_for)
    else:
        draw = draw_matching(dataset, where, most_samples, seed, asked_for)
    if draw.n_shards == len(dataset.shards):
        whole["n_samples"] = draw.n_in_shards

    maker = CardMaker(dataset.info)
    brief = brief_detail(len(draw.samples) + (2 * MOST_PAIRS if dedup is not None else 0))
    samples = _read(draw.samples, dataset, maker, brief)
    duplicates = None
    if finder:
        drawn = {(summary.shard, summary.key) for summary in samples.summaries}
        duplicates = finder.find(drawn, key, seed, lambda located: _brief_card(located, dataset, maker, brief))
        if dedup is not None:
            _mark_removed(samples, duplicates)

    maps, map_warnings = maps_and_warnings(samples.summaries)
    warnings = [*_warnings(whole, samples.summaries), *map_warnings, *(duplicates.warnings if duplicates else ())]
    charts = charts_of(samples.summaries)
    fields = _field_rows(samples.fields, draw, dataset)
    page = _render(
        title=name_some((os.path.basename(public(folder)) for folder in dataset.infos), 4) or "shards",
        description=dataset.info.get("description"),
        whole=whole,
        scope=_scope(whole, draw, where, key, seed),
        warnings=warnings,
        preview_notes=maker.renderer.notes,
        charts=charts,
        unmapped=[it["field"] for it in maps[_MOST_MAPS:]],
        fields=fields[:_MOST_FIELDS],
        unlisted_fields=[row["name"] for row in fields[_MOST_FIELDS:]],
        buckets=_buckets(dataset),
        duplicates=duplicates,
        has_originals=dedup is not None,
        is_subset=where is not None,
        data={
            "cards": samples.cards,
            "cards_per_page": CARDS_PER_PAGE,
            "is_every_sample": len(draw.samples) == whole["n_samples"],
            "maps": maps[:_MOST_MAPS],
            "rewards": list(dict.fromkeys(name for summary in samples.summaries for name in summary.rewards)),
            "classes": charts.classes,
            "histograms": charts.histograms,
            "pairs": duplicates.pairs if duplicates else [],
        },
    )
    write_whole(path, page.encode(errors="replace"), path.parent)
    line = f"{path}: a report on {count(len(draw.samples), 'sample')}"
    if where is not None:
        line += f", of the {draw.n_candidates:,} that meet the condition"
    return "\n".join([line, *(f"  warning: {warning}" for warning in warnings)])


def _read(drawn: Sequence[Located], dataset: Dataset, maker: CardMaker, brief: Detail) -> _Samples:
    found = _Samples()
    with terminal.Progress("report") as progress:
        for number, (stored, shard) in enumerate(drawn):
            (sample,) = fetch_together([stored])
            summary = summarise_sample(sample, shard.stem, dataset.info, points_per_curve(len(drawn)))
            found.summaries.append(summary)
            found.cards.append(maker.card(sample, summary, FULL if number < CARDS_PER_PAGE else brief))
            found.fields.add(sample)
            progress.update((number + 1) / len(drawn), number + 1)
    return found


def _brief_card(located: Located, dataset: Dataset, maker: CardMaker, brief: Detail) -> Card:
    (sample,) = fetch_together([located.sample])
    summary = summarise_sample(sample, located.shard.stem, dataset.info, points_per_curve(2 * MOST_PAIRS))
    return maker.card(sample, summary, brief)


def _mark_removed(samples: _Samples, duplicates: Duplicates) -> None:
    """What `dedup` did with a sample becomes one of its labels, so that it is counted and can colour the maps."""
    for summary, card in zip(samples.summaries, samples.cards, strict=True):
        verdict = "kept" if summary.shard in duplicates.compared else "not compared"
        if duplicate := duplicates.of_drawn.get((summary.shard, summary.key)):
            verdict = "removed"
            original = f"{duplicate['repeats_key']} in {duplicate['repeats_shard']}"
            card["removed"] = f"Removed by dedup: it repeats {original} ({how_it_matched(duplicate)})."
        summary.labels["(dedup)"] = verdict


def _scope(whole: Overview, draw: Draw, where: str | None, key: str | None, seed: int) -> list[str]:
    """Sentences that say which samples the page is about."""
    n_drawn, n_shards, sentences = len(draw.samples), whole["n_shards"], []
    if where is not None:
        sentences.append(f"{draw.n_candidates:,} of {count(draw.n_in_shards, 'sample')} meet the condition `{where}`.")
        if n_drawn < draw.n_candidates:
            sentences.append(f"This page shows a random sample of {n_drawn:,} of those, with seed {seed}.")
        elif n_drawn:
            sentences.append("This page shows all of those.")
    elif n_drawn == whole["n_samples"]:
        sentences.append("This page shows every sample.")
    else:
        sentences.append(
            f"This page shows a random sample of {n_drawn:,}, "
            f"from {draw.n_shards:,} of {count(n_shards, 'shard')}, with seed {seed}."
        )
    if whole["n_samples"] is None:
        sentences.append(f"Those shards have {count(draw.n_in_shards, 'sample')}, and the others were not counted.")
        if draw.shard_bytes:
            estimate = float(f"{draw.n_in_shards * whole['size'] / draw.shard_bytes:.2g}")
            sentences.append(f"Going by their sizes, there are about {estimate:,.0f} in all.")
    if key is not None:
        sentences.append(f"The sample {key} was asked for by its key, and comes first.")
    return sentences


def _warnings(whole: Overview, summaries: Sequence[SampleSummary]) -> Iterator[str]:
    if whole["missing_shards"]:
        yield f"These shards are missing: {name_some(whole['missing_shards'])}. Restore them, or run the recipe again."
    elif whole["complete"] is False:
        yield "The dataset is unfinished. Run the command that writes it again."
    if failed := [stem for progress in whole["progress"] for stem in progress["failures"]]:
        yield f"These shards failed: {name_some(failed)}. `wdsproc inspect` says why."
    if faulty := [summary for summary in summaries if summary.problems]:
        first = shortened(f"{faulty[0].key}: {faulty[0].problems[0]}", 500)
        yield f"{count(len(faulty), 'drawn sample')} could not be read in full. The first is {first}"


def _field_rows(seen: Peek, draw: Draw, dataset: Dataset) -> list[dict[str, Any]]:
    """The fields of the drawn samples, and any others that the dataset declares or that an opened shard lists."""
    specs = describe_fields(seen, dataset.info)
    for name in draw.fields:
        specs.setdefault(name, {"dtype": "not read", "shape": None, "share": 0.0})
    return [
        {
            "name": name,
            "dtype": spec["dtype"] or "mixed",
            "shape": shape_in_words(spec),
            "n_samples": seen.specs[name].count if name in seen.specs else 0,
            "share": spec["share"],
            "maker": maker_of(spec, dataset.info.get("steps", {})),
        }
        for name, spec in specs.items()
    ]


def _buckets(dataset: Dataset) -> dict[str, Counter[str]]:
    """For each step that has them, the samples in each bucket, summed over the dataset's folders."""
    found: dict[str, Counter[str]] = {}
    for info in dataset.infos.values():
        for name, entry in steps_that_wrote(info, PICTURE_LATENTS).items():
            found.setdefault(name, Counter()).update(buckets_among(entry["counts"]))
    return {name: counts for name, counts in found.items() if counts}


def _render(**context: Any) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters |= {
        "size": terminal.size,
        "counted": count,
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "shortened": shortened,
        "name_some": name_some,
        "setting": _setting,
    }
    script = "\n".join(map(_own_file, _SCRIPTS))
    own = {"style": _own_file("page.css"), "script": script, "plotly": get_plotlyjs(), "version": __version__}
    return environment.from_string(_own_file("page.html")).render(own=own, **context)


def _setting(value: Any) -> str:
    """One of a step's options or counts."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _own_file(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
