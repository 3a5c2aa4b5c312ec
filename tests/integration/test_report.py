"""The HTML report in headless Chromium."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from helpers import counting, encoded, npy, picture, write_tar
from media import audio_file, tones
from wdsproc.viewer.report.page import write_report

NASTY = '</script><script>window.ran = true</script><img src="x" onerror="window.ran = true">'


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def opened(browser, shards, path, **options):
    write_report(shards, path, **options)
    page, complaints, requests = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    assert complaints == [] and requests == [path.as_uri()] and page.evaluate("window.ran") is None
    page.close()


def click_outermost_point(page):
    """Its place among the samples."""
    number = page.evaluate("(xs = data.maps[0].x.map(Math.abs)).indexOf(Math.max(...xs))")
    point = page.locator(".map").first.locator(".point").nth(number)
    point.scroll_into_view_if_needed()
    point.click(force=True, delay=100)
    page.mouse.move(0, 0)
    return number


@pytest.mark.parametrize(
    ("name", "charts"), [("train", ".map"), ("motion", ".histogram"), ("robot", ".actions"), ("demos", ".rewards")]
)
def test_every_demo(browser, checkout, name, charts):
    with opened(browser, checkout / "shards" / name, checkout / f"{name}.html") as page:
        assert page.locator(f"{charts} .main-svg").count() and not page.locator(".warning").count()
        assert page.evaluate("document.images.length > 4 && [...document.images].every((it) => it.naturalWidth)")


def test_a_click_shows_its_sample_and_text_stays_text(browser, job):
    vectors = np.random.default_rng(0).normal(size=(30, 32)).astype(np.float32)
    vectors[17] *= 50
    members = {}
    for number, vector in enumerate(vectors):
        fields = {
            "txt": f"{number} {NASTY}".encode(),
            "jpg": encoded(picture(number)),
            "x.npy": npy(np.full(20, number)),
        }
        fields |= {"json": json.dumps({NASTY: [NASTY, "plain"][number % 2]}).encode(), "emb.npy": npy(vector)}
        members |= {f"<b>{number}.{field}": data for field, data in sorted(fields.items())}
    write_tar(job.raw / "s.tar", members)
    job.write({"flat": counting("Scale", tag=NASTY, factor=0.0), "s": counting("sieve", tag="s", rejected=[29])}).run()
    with opened(browser, job.out, job.folder / "report.html") as page:
        number = click_outermost_point(page)
        expect(page.locator("#chosen h3")).to_have_text(f"<b>{number}")
        expect(page.locator("#chosen p").first).to_have_text(f"{number} {NASTY}")
        assert number == 17 and page.locator("#chosen img").count() == 1
        assert page.locator("#legend span").all_inner_texts()[1] == "plain"
        assert "flat.npy: constant" in page.inner_text("header") and "<b>29" in page.inner_text("#rejected")
    with opened(browser, job.out, job.folder / "few.html", most_samples=10, seed=3) as page:
        assert "a random sample of 10, from 1 of 1 shard, with seed 3" in page.inner_text("#drawn")


def test_sounds_play_one_at_a_time_in_the_gallery_and_on_the_map(browser, job):
    """Browsers play neither AIFF nor ALAC, and a page cannot hold long recordings."""
    files = {
        "wav": audio_file(tones(32000, channels=2)),
        "aiff": audio_file(tones(16000 * 100), "aiff", "pcm_s16be"),
        "m4a": audio_file(tones(48000), "mp4", "alac"),
    }
    vectors, members = np.random.default_rng(0).normal(size=(3, 32)) * [[1], [50], [1]], {}
    for number, (field, data) in enumerate(files.items()):
        members |= {f"{number}.{field}": data, f"{number}.emb.npy": npy(vectors[number])}
    write_tar(job.raw / "s.tar", members)
    with opened(browser, job.raw, job.folder / "report.html") as page:
        assert click_outermost_point(page) == 1
        expect(page.locator("#chosen")).to_contain_text("aiff: only the first 10 s")
        expect(page.locator(".gallery")).to_contain_text("aiff: only the first 30 s")
        players = page.locator("audio").all()
        for player, seconds in zip(players, (2, 30, 3, 10), strict=True):
            player.evaluate("(it) => it.play().then(() => new Promise((done) => { it.ontimeupdate = done; }))")
            assert player.evaluate("(it) => it.duration") == pytest.approx(seconds, abs=0.1)
            assert [it.evaluate("(it) => !it.paused") for it in players] == [it is player for it in players]
        assert not page.locator(".warning").count()
