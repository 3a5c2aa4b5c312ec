"""Read a report without a browser."""

import base64
import html
import io
import json
import re
from dataclasses import dataclass

from PIL import Image

from wdsproc.viewer.report.page import write_report


@dataclass
class Report:
    printed: str
    text: str  # What the page says before its script has run.
    data: dict  # What the script gets.

    @property
    def cards(self):
        return {card["key"]: card for card in self.data["cards"]}

    @property
    def histograms(self):
        return {chart["name"]: chart for chart in self.data["histograms"]}

    @property
    def class_counts(self):
        charts = self.data["classes"]
        return {chart["name"]: {it["name"]: len(it["samples"]) for it in chart["classes"]} for chart in charts}


def read_report(path, printed=""):
    body, rest = path.read_text().partition("<body>")[2].split('<script type="application/json" id="data">')
    text = html.unescape(" ".join(re.sub(r"<[^>]+>", " ", body).split()))
    return Report(printed, text, json.loads(rest.partition("</script>")[0]))


def report_on(shards, folder, **options):
    path = folder / "report.html"
    return read_report(path, write_report(shards, path, **options))


def picture_of(film):
    return Image.open(io.BytesIO(base64.b64decode(film["address"].partition(",")[2])))
