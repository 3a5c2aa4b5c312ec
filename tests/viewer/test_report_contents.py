"""What the report holds, and that it says so wherever it leaves something out."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageSequence
from report_page import picture_of, read_report, report_on

from commands import command, refusal
from helpers import counting, encoded, npy, numbered, picture, write_numbered, write_tar
from media import animation, video_file
from wdsproc.format.dataset import dataset as datasets
from wdsproc.format.samples.member import StoredMember
from wdsproc.viewer import video_preview
from wdsproc.viewer.overview import overview
from wdsproc.viewer.report import cards, page
from wdsproc.viewer.report.curves import outline

pytestmark = pytest.mark.usefixtures("worker_in_process")


def test_labels_are_shown_and_counted(job):
    members = {}
    for number in range(40):
        about = {"score": "n/a" if number == 7 else number / 2, "source": "web", "id": f"x{number}"}
        fields = {"cls": b"%d" % (number % 3), "json": json.dumps(about).encode(), "bin": bytes(1500)}
        members |= {f"{number:02d}.{field}": data for field, data in fields.items()}
        members[f"{number:02d}.weight.npy"] = npy(np.float32(0.7 if number else np.nan))
    write_tar(job.raw / "s.tar", members | {"39.late.txt": b"only here"})
    report = report_on(job.raw, job.folder)
    card = report.cards["38"]
    assert dict(card["labels"]) == {
        "cls": "2",
        "json.score": "19.0",
        "json.source": "web",
        "json.id": "x38",
        "weight": "0.7",
    }
    assert card["descriptions"] == [["bin", "1.5 kB, not decoded"]]
    assert report.class_counts == {"cls": {"0": 14, "1": 13, "2": 13}, "late": {"only here": 1}}
    scores = report.histograms["json.score"]
    assert sum(scores["counts"]) == 39 and "from 0 to 19.5" in scores["note"]
    assert "It is not a number in 1 sample." in scores["note"]
    assert "same in every sample: json.source = web" in report.text and "has them: json.id" in report.text
    assert "late.txt str 1 of 40" in report.text and "weight.npy holds NaN" in report.printed


@pytest.mark.slow
def test_a_field_that_no_drawn_sample_has_is_listed_and_the_total_is_known(job, monkeypatch):
    monkeypatch.setattr("wdsproc.viewer.peek._BYTES_TO_COUNT", 1)
    write_tar(job.raw / "s0.tar", numbered(range(100)) | {"0099.rare.bin": b"x"})
    report = report_on(job.raw, job.folder, most_samples=3)
    assert "0099" not in report.cards and "rare.bin not read 0 of 3" in report.text and "100 samples" in report.text
    write_numbered(job.raw, [10] * 10)
    assert "80 samples, and the others were not counted. Going by their sizes, there are about 100 in all" in (
        report_on(job.raw, job.folder).text
    )


def test_captions_are_all_there_and_their_words_are_counted_whole_and_once(job):
    long, six = "word " * 399 + "end", [f"caption {number}" for number in range(6)]
    members = {"a.txt": long.encode(), "a.json": json.dumps({"caption": long}).encode()}
    write_tar(job.raw / "s.tar", members | {"b.json": json.dumps({"captions": six}).encode()})
    report = report_on(job.raw, job.folder)
    assert report.cards["a"]["captions"] == [long] and report.cards["b"]["captions"] == six
    assert report.histograms["words in a caption"]["note"].startswith("7 captions, from 2 to 400,")


def test_huge_texts_are_cut_with_a_word(job):
    about = {"captions": [f"{number} " * 200 for number in range(1000)]} | {f"v{n}": "x" * 9000 for n in range(300)}
    write_tar(job.raw / "s.tar", {"a.json": json.dumps(about).encode()})
    card = report_on(job.raw, job.folder).cards["a"]
    assert len(json.dumps(card)) < 60_000 and card["captions"][0].endswith("[299 more characters]")
    assert f"leaves out {1000 - len(card['captions'])} more captions" in card["notes"][0]
    assert "more values" in card["notes"][1]
    assert ["json", "101 more values that the report leaves out"] in card["descriptions"]


def test_every_camera_is_shown_or_named(job):
    members = {f"a.cam{number}.jpg": encoded(picture(number)) for number in range(10)} | {"a.cam1.jpg": b"junk"}
    members |= {f"b.f_{time}.png": encoded(picture(time), "PNG") for time in range(50)}
    write_tar(job.raw / "s.tar", members | {"c.webp": animation("WEBP")})
    found = report_on(job.raw, job.folder).cards
    assert [film["field"] for film in found["a"]["films"]] == [f"cam{n}.jpg" for n in (0, 2, 3, 4, 5, 6, 7, 8)]
    assert found["a"]["notes"] == ["To stay small, this page leaves out the pictures of cam9.jpg."]
    assert len(found["a"]["problems"]) == 1 and "cam1.jpg" in found["a"]["problems"][0]
    assert found["b"]["films"][0]["note"] == "25 of 50 frames, evenly spaced"
    assert found["c"]["films"][0]["note"] == "only the first frame of an animation"


def test_spent_budgets_are_named_on_the_cards(job, monkeypatch):
    frames = {f"f_{time}.png": encoded(picture(time), "PNG") for time in range(3)}
    write_tar(job.raw / "s.tar", {f"{key}.{field}": data for key in "abc" for field, data in frames.items()})
    size = len(report_on(job.raw, job.folder).cards["a"]["films"][0]["address"])
    monkeypatch.setattr(cards, "_MOVING_BYTES", size)
    monkeypatch.setattr(cards, "_STILL_BYTES", size // 2)
    moving, still, neither = report_on(job.raw, job.folder).data["cards"]
    assert picture_of(moving["films"][0]).n_frames == 3 and picture_of(still["films"][0]).n_frames == 1
    assert "only the first frame" in still["films"][0]["note"]
    assert not neither["films"] and "the pictures of f_*.png" in neither["notes"][0]


@pytest.mark.slow
def test_a_video_is_shown_from_its_beginning_to_its_end(job, monkeypatch):
    """Each frame's brightness tells its time."""
    frames = [np.full((16, 16, 3), time, np.uint8) for time in range(250)]
    videos = {"short.mp4": video_file(frames), "long.mp4": video_file(frames, rate=1, options={"g": "10"})}
    write_tar(job.raw / "s.tar", videos)
    found = report_on(job.raw, job.folder).cards
    for key, note in (("short", "32 of 250 frames, evenly spaced"), ("long", "s of 250 s, played faster")):
        (film,) = found[key]["films"]
        greys = [frame.convert("L").getpixel((8, 8)) for frame in ImageSequence.Iterator(picture_of(film))]
        assert greys[0] < 5 and greys[-1] > 230 and len(greys) > 20 and film["note"].endswith(note)
    monkeypatch.setattr(video_preview, "_MOST_DECODED", 90)
    film = video_preview.video_film("mp4", StoredMember.of(videos["short.mp4"]), 48, 16)
    assert film.note == "45 of the first 90 frames, and nothing after 3 s"


def test_a_long_curve_keeps_its_spikes():
    values = np.zeros(10_000)
    values[[1234, 7777]] = 9, -9
    curve = outline(values, 200)
    points = dict(zip(curve["x"], curve["y"], strict=True))
    assert len(points) <= 200 and (points[1234], points[7777], points[9999]) == (9, -9, 0)


def test_maps_name_the_samples_and_fields_that_they_leave_out(job):
    random = np.random.default_rng(0)
    members = {f"{key}.e{field}.npy": npy(random.normal(size=16)) for key in "abc" for field in range(9)}
    write_tar(job.raw / "s.tar", members | {"d.e0.npy": npy(np.ones(20)), "e.txt": b"none"})
    report = report_on(job.raw, job.folder)
    assert "these fields have none: e8.npy" in report.text
    assert report.data["maps"][0]["notes"] == [
        "It leaves out 1 sample in which the field is not 16 wide.",
        "It leaves out 1 sample in which the field is missing or unreadable.",
    ]


@pytest.mark.slow
def test_key_and_where(job, monkeypatch):
    write_numbered(job.raw, [5] * 12)
    opened, find_shards = [], datasets.find_shards
    monkeypatch.setattr(datasets, "find_shards", lambda *a, **k: opened.append(a) or find_shards(*a, **k))
    inspect = ("inspect", job.raw, "--html", path := job.folder / "report.html")
    command(*inspect, "--key", "0058", "--samples", 4)
    report = read_report(path)
    assert len(opened) == 1 and next(iter(report.cards)) == "0058" and len(report.cards) == 4

    command(*inspect, "--where", "txt LIKE '%7'", "--key", "0037")
    report = read_report(path)
    assert [card["key"] for card in report.data["cards"]] == ["0037", "0007", "0017", "0027", "0047", "0057"]
    assert "6 of 60 samples meet the condition `txt LIKE '%7'`. This page shows all of those" in report.text
    assert "a random sample of 2 of those" in report_on(job.raw, job.folder, most_samples=2, where="txt LIKE '%7'").text
    assert "0 of 60 samples meet" in report_on(job.raw, job.folder, where="txt = 'nothing'").text
    assert "0036 does not meet" in refusal(*inspect, "--where", "txt LIKE '%7'", "--key", "0036")
    assert "no sample has colour" in refusal(*inspect, "--where", "colour = 1")
    assert "Add --html" in refusal("inspect", job.raw, "--where", "txt = ''")


@pytest.mark.slow
def test_one_shard_has_its_own_counts_and_a_cut_list_says_so(job, monkeypatch):
    write_numbered(job.raw, [5, 5])
    job.write({"s": counting("sieve", tag="s", filtered=[0, 1, 5], rejected=[2, 6, 7])}, max_rejects=5).run()
    found = overview(job.out / "s1.tar")
    assert (found["n_filtered"], found["n_rejected"]) == (1, 2)
    assert [note["key"] for note in found["rejected"]] == ["0006", "0007"]
    monkeypatch.setattr(page, "_MOST_REJECTED", 2)
    assert "only the first 2 of 3" in report_on(job.out, job.folder).text

    shutil.rmtree(job.out / ".wdsproc")
    assert "are the whole folder's" in command("inspect", job.out / "s1.tar").stdout
    assert "only the first 0 of 3" in report_on(job.out, job.folder).text


@pytest.mark.slow
def test_removed_duplicates_stand_beside_what_they_repeat(job):
    def write_colours(path, colours):
        files = {key: encoded(Image.new("RGB", (8, 8), colour), "PNG") for key, colour in colours.items()}
        return write_tar(path, {f"{key}.png": data for key, data in files.items()})

    def colour_of(side):
        return side["card"] and int(np.asarray(picture_of(side["card"]["films"][0])).mean(axis=(0, 1)).argmax())

    write_colours(job.raw / "s0.tar", {"a": "red", "b": "lime"})
    write_colours(job.raw / "s1.tar", {"a": "lime", "c": "blue"})
    other = write_colours(job.folder / "other/s0.tar", {"a": "blue"})
    command("dedup", job.raw, job.out, "--from", "png", "--against", other)
    inspect = ("inspect", job.raw, "--html", path := job.folder / "report.html", "--dedup")
    for arguments, blue in ((("--against", other), 2), ((), None)):
        assert "warning" not in command(*inspect, job.out, *arguments).stderr
        report = read_report(path)
        sides = [(it["removed"], it["original"]) for it in report.data["pairs"]]
        assert [(a["key"], colour_of(a), b["key"], colour_of(b)) for a, b in sides] == [
            ("a", 1, "b", 1),
            ("c", 2, "a", blue),
        ]
    assert report.class_counts["(dedup)"] == {"kept": 2, "removed": 2}
    assert ["removed" in card for card in report.data["cards"]] == [False, False, True, True]

    alone = report_on(job.out, job.folder)
    assert "--dedup THIS_FOLDER" in alone.text and len(alone.data["pairs"]) == 2
    assert "c was removed by dedup" in command("inspect", job.out, "--key", "c").stdout
    assert "another sample has this key too" in command("inspect", job.out, "--key", "a").stderr
    assert overview(job.out / "s0.tar")["n_removed"] == 2
    assert "is not an output of `wdsproc dedup`" in refusal(*inspect, job.raw)
    write_colours(job.raw / "s1.tar", {"a": "white", "c": "blue"})
    assert "dedup did not read these very shards: s1" in command(*inspect, job.out).stderr


@pytest.mark.slow
def test_no_card_of_other_peoples_shards_is_blank(reference, tmp_path):
    for shard in sorted((reference / "shards").glob("*.t*")):
        report = report_on(shard, tmp_path)
        assert "warning" not in report.printed and "This page shows every sample." in report.text
        assert all(card["films"] or card["captions"] or card["labels"] for card in report.data["cards"]), shard
