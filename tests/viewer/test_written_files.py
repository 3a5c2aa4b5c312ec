"""`inspect` and `verify` on fields that are files: those that a step wrote, and recordings."""

import pytest

from helpers import encoded, picture, write_tar
from media import audio_file, tones
from wdsproc.analysis.verify import verify
from wdsproc.viewer.overview import overview, overview_lines


@pytest.mark.usefixtures("worker_in_process")
def test_resized_pictures_and_recordings(job):
    for key, n_frames in (("a", 2), ("b", 3)):
        members = {f"{key}.f_{number}.jpg": encoded(picture(number)) for number in range(n_frames)}
        write_tar(job.raw / f"{key}.tar", members | {f"{key}.wav": audio_file(tones(8000 * n_frames))})
    step = {"use": "resize", "size": 12}
    job.write({"one": step | {"from": "f_0.jpg"}, "all": step | {"from": "f_*.jpg"}}).run()
    assert str(verify(job.out)) == "OK: 2 shards, 2 samples."
    found = overview(job.out)
    assert {name: (spec["dtype"], spec["shape"], spec.get("step")) for name, spec in found["fields"].items()} == {
        "f_*.jpg": ("uint8", [None, 24, 32, 3], None),
        "wav": ("bytes", None, None),
        "one.jpg": ("uint8", [12, 16, 3], "one"),
        "all_*.jpg": ("uint8", [None, 12, 16, 3], "all"),
    }
    assert "1-1.5 s, 16000 Hz, 1 channel" in "\n".join(overview_lines(found))
