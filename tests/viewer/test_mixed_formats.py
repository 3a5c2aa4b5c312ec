"""`init` and `inspect` on samples that differ from each other."""

import yaml

from helpers import encoded, picture, write_tar
from media import audio_file, tones
from wdsproc.viewer.overview import overview, overview_lines
from wdsproc.viewer.starter import starter_recipe


def test_formats_that_stand_in_for_each_other_share_a_step(job):
    jpeg, png, sound = encoded(picture(0)), encoded(picture(1), "PNG"), tones(1600)
    pictures = {"a.jpg": jpeg, "b.JPG": jpeg, "c.png": png, "d.jpeg": jpeg}
    wav, flac = audio_file(sound), audio_file(sound, "flac", "flac")
    sounds = {"a.wav": wav, "b.flac": flac, "c.wav": wav, "d.flac": flac}
    write_tar(job.raw / "s.tar", dict(sorted((pictures | sounds).items())))
    steps = yaml.safe_load(starter_recipe(str(job.raw)))["steps"]
    assert {step["use"]: step["from"] for step in steps.values()} == {"frames": "jpg;png;jpeg", "audio": "wav;flac"}


def test_inspect_says_when_it_has_seen_only_a_few_large_samples(job):
    write_tar(job.raw / "s.tar", {f"{key}.bin": bytes(9 << 20) for key in "abcd"})
    assert "Only the first 2 samples could be read quickly" in "\n".join(overview_lines(overview(job.raw)))
    write_tar(job.raw / "s.tar", {f"{key}.bin": b"small" for key in "abcd"})
    assert "Only the first" not in "\n".join(overview_lines(overview(job.raw)))
