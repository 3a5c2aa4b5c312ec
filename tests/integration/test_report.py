"""The HTML report in headless Chromium, on a phone's width and on a laptop's."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from commands import command
from helpers import Job, counting, encoded, npy, picture, write_tar
from media import audio_file, tones
from wdsproc.viewer.report.page import write_report

NASTY = '</script><script>window.ran = true</script><img src="x" onerror="window.ran = true">'
at_both_widths = pytest.mark.parametrize("width", [390, 1366])


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def opened(browser, path, width=1366):
    """The page must ask for nothing, report no error, run none of the data's text, and never scroll sideways."""
    page, complaints, requests = browser.new_page(viewport={"width": width, "height": 768}), [], []
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    assert complaints == [] and requests == [path.as_uri()] and page.evaluate("window.ran") is None
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()


def report_on(shards, folder, **options):
    write_report(shards, folder / "report.html", **options)
    return folder / "report.html"


def points_of(page):
    return page.locator(".map .trace").first.locator(".point")


def click_point(page, point):
    point.evaluate("(it) => it.closest('figure').scrollIntoView()")
    point.click(force=True, delay=100)
    page.mouse.move(0, 0)


def click_outermost_point(page):
    place = page.evaluate("(xs = document.querySelector('.map').data[0].x.map(Math.abs)).indexOf(Math.max(...xs))")
    click_point(page, points_of(page).nth(place))


def keys_in(page):
    return page.locator("#gallery h3").all_inner_texts()


@pytest.fixture(scope="module")
def animals(tmp_path_factory):
    """A report on 30 samples. The last ten share one embedding, and that of sample 17 is an outlier."""
    job = Job(tmp_path_factory.mktemp("animals"))
    vectors = np.random.default_rng(0).normal(size=(30, 32)).astype(np.float32)
    vectors[17] *= 5
    vectors[20:] = -vectors[17] / 2
    members = {}
    for number, vector in enumerate(vectors):
        fields = {
            "txt": f"{'A striped zebra' if number == 25 else 'An animal'} {NASTY}".encode(),
            "jpg": encoded(picture(number)),
            "json": json.dumps(
                {NASTY: [NASTY, "plain"][number % 2], "kind": ["cat", "wildcat", "dog"][number % 3]}
            ).encode(),
            "x.npy": npy(np.full(20, number)),
            "emb.npy": npy(vector),
        }
        members |= {f"<b>{number:02d}.{field}": data for field, data in fields.items()}
    write_tar(job.raw / "s.tar", members | {"<b>30.x.npy": npy(np.full(20, 30))})
    job.write({"flat": counting("Scale", tag=NASTY, factor=0.0), "s": counting("sieve", tag="s", rejected=[30])}).run()
    return report_on(job.out, job.folder)


@at_both_widths
def test_paging_and_search(browser, animals, width):
    with opened(browser, animals, width) as page:
        pager, seen = page.locator("#gallery .pager").last, keys_in(page)
        expect(pager.get_by_text("Previous")).to_be_disabled()
        while pager.get_by_text("Next").is_enabled():
            pager.get_by_text("Next").click()
            expect(page.locator("#gallery .card").first).to_be_in_viewport()
            seen += keys_in(page)
        assert seen == [f"<b>{number:02d}" for number in range(30)] and "of 30 samples" in pager.inner_text()
        pager.get_by_text("Previous").click()
        assert keys_in(page) == seen[12:24]

        searches = {"b>29": [29], "ZEBRA striped": [25], "wildcat": range(1, 30, 3), "json.kind=cat": range(0, 30, 3)}
        for query, numbers in (searches | {"unicorn": []}).items():
            page.fill("#search", query)
            assert keys_in(page) == [seen[number] for number in numbers]
        expect(page.locator("#no-match")).to_contain_text("No sample matches")

        page.locator(".class-row", has_text="dog").click()
        assert keys_in(page) == seen[2::3]
        page.get_by_text("Only json.kind = dog").click()
        assert keys_in(page) == seen[:12]


@at_both_widths
def test_the_map(browser, animals, width):
    with opened(browser, animals, width) as page:
        figure, title = page.locator(".of-map").first, page.locator("#chosen h3")
        click_outermost_point(page)
        expect(title).to_have_text("<b>17")
        ring = figure.locator(".trace").nth(1).locator(".point")
        for element in (title, page.locator("#chosen img"), ring):
            expect(element).to_be_in_viewport(ratio=0.99)
        marked, panel = ring.bounding_box(), page.locator("#chosen").bounding_box()
        assert marked["y"] + marked["height"] < panel["y"] or marked["x"] + marked["width"] < panel["x"]
        assert page.evaluate("(it = document.querySelector('.map').data, it[1].x[0] === data.maps[0].x[17])")

        def shown_span():
            low, high = figure.locator(".map").evaluate("(it) => it.layout.xaxis.range")
            return high - low

        whole = shown_span()
        figure.get_by_text("Zoom in").click()
        assert shown_span() == pytest.approx(whole / 2)
        figure.get_by_text("Reset zoom").click()
        assert shown_span() == whole
        if width > 800:
            box = figure.locator(".map").bounding_box()
            page.mouse.move(box["x"] + 100, box["y"] + 100)
            page.mouse.down()
            page.mouse.move(box["x"] + 200, box["y"] + 200, steps=4)
            page.mouse.up()
            expect(figure.get_by_text("Reset zoom")).to_be_enabled()
            assert shown_span() < whole / 2
            figure.get_by_text("Reset zoom").click()
            assert shown_span() == whole

        expect(figure).to_contain_text("30 samples on")
        click_point(page, figure.locator(".textpoint", has_text="10"))
        expect(page.locator("#chosen")).to_contain_text("1 of 10 here")
        page.get_by_label("Next sample on this point").click()
        expect(title).to_have_text("<b>21")
        page.get_by_text("See all").click()
        assert keys_in(page) == [f"<b>{number}" for number in range(20, 30)]


def test_text_stays_text_a_phone_can_read_the_tables_and_dark_mode_reaches_the_charts(browser, animals):
    with opened(browser, animals, 390) as page:
        expect(page.locator(".caption").first).to_have_text(f"An animal {NASTY}")
        page.select_option("#colouring", label=f"json.{NASTY}")
        assert page.locator("#legend span").all_inner_texts() == [f"{NASTY} (15)", "plain (15)"]
        assert "flat.npy: constant" in page.inner_text("header") and "<b>30" in page.inner_text("#rejected")
        assert page.locator("#fields td:visible").evaluate_all("(cells) => cells.every((it) => it.offsetWidth > 300)")

        expect(page.locator(".map .main-svg").first).to_have_css("background-color", "rgb(255, 255, 255)")
        page.emulate_media(color_scheme="dark")
        for selector in (".card", ".map .main-svg"):
            expect(page.locator(selector).first).to_have_css("background-color", "rgb(28, 34, 44)")


@pytest.mark.usefixtures("worker_in_process")
def test_every_reward_curve_is_drawn_and_an_outlier_can_be_clicked(browser, job):
    videos = {number: np.linspace(1, 0, 5, dtype=np.float32)[:, None] * np.ones(4, np.float32) for number in range(130)}
    videos[77][2] = 9
    write_tar(job.raw / "s.tar", {f"{number}.emb.npy": npy(rows) for number, rows in videos.items()})
    command("goal", job.raw, job.folder / "goal", "--from", "emb.npy")
    job.write({"reward": {"use": "reward", "from": "emb.npy", "goal": "goal"}}).run()
    with opened(browser, report_on(job.out, job.folder)) as page:
        chart = page.locator(".rewards")
        assert chart.locator(".js-line").count() == 130
        chart.scroll_into_view_if_needed()
        spike = page.evaluate(
            "[...document.querySelectorAll('.rewards .js-line')].map((it) => it.getBoundingClientRect().toJSON())"
            ".sort((a, b) => b.height - a.height)[0]"
        )
        page.mouse.click(spike["x"] + spike["width"] / 2, spike["y"] + spike["height"] - 2, delay=100)
        page.mouse.move(0, 0)
        expect(page.locator("#chosen h3")).to_have_text("77")
        assert page.locator("#chosen .reward").locator(".xtitle, .ytitle").all_text_contents() == [
            "time step",
            "reward",
        ]


@at_both_widths
def test_a_removed_duplicate_stands_beside_its_original(browser, job, width):
    write_tar(job.raw / "s.tar", {f"{number:02d}.jpg": encoded(picture(number % 2)) for number in range(16)})
    command("dedup", job.raw, job.out, "--from", "jpg")
    with opened(browser, report_on(job.raw, job.folder, dedup=job.out), width) as page:
        page.locator("#duplicates").get_by_text("Next").first.click()
        assert page.locator(".pair h3").all_inner_texts() == ["14", "00", "15", "01"]
        removed, original = (image.bounding_box() for image in page.locator(".pair").first.locator("img").all())
        assert removed["y"] == original["y"] and removed["x"] < original["x"]


@pytest.mark.parametrize(
    ("name", "charts"), [("train", ".map"), ("motion", ".histogram"), ("robot", ".actions"), ("demos", ".rewards")]
)
def test_every_demo(browser, checkout, tmp_path, name, charts):
    with opened(browser, report_on(checkout / "shards" / name, tmp_path)) as page:
        assert page.locator(f"{charts} .main-svg").count() and not page.locator(".warning").count()
        assert page.evaluate("document.images.length > 4 && [...document.images].every((it) => it.naturalWidth)")
        if name == "robot":
            card = page.locator("#gallery .card").first
            assert card.locator(".xtitle, .ytitle").all_text_contents() == ["time step", "action"]
            assert card.locator(".js-line").count() == card.locator(".legend button").count() > 1
            card.locator(".legend button").last.click()
            expect(card.locator(".js-line")).to_have_count(1)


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
    with opened(browser, report_on(job.raw, job.folder)) as page:
        click_outermost_point(page)
        for place in ("#chosen", "#gallery"):
            expect(page.locator(place)).to_contain_text("aiff: only the first 30 s")
        players = page.locator("audio").all()
        for player, seconds in zip(players, (2, 30, 3, 30), strict=True):
            player.evaluate("(it) => it.play().then(() => new Promise((done) => { it.ontimeupdate = done; }))")
            assert player.evaluate("(it) => it.duration") == pytest.approx(seconds, abs=0.1)
            assert [it.evaluate("(it) => !it.paused") for it in players] == [it is player for it in players]
        assert not page.locator(".warning").count()
