"""What most people bring to `frames`. The stand-in device and `make gpu-check` run the same cases."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.data import captions, mixed_photos, photos, short_videos


@dataclass(frozen=True)
class Case:
    distinct_samples: Callable[[], list[dict[str, bytes]]]
    field: str = "jpg"
    n_frames: int = 1  # In an average sample.
    features: str = "global"
    has_text_step: bool = False

    def samples(self, count: int) -> Iterator[dict[str, bytes]]:
        """The pictures repeat. The captions do not, because `text` would take a repeated one from its cache."""
        distinct = self.distinct_samples()
        for number, caption in enumerate(captions(count)):
            yield distinct[number % len(distinct)] | {"txt": caption.encode()}

    def steps(self, vision_model: Path, text_model: Path, **options) -> dict[str, dict]:
        frames = {"use": "frames", "from": self.field, "model": vision_model, "features": self.features, **options}
        text = {"use": "text", "from": "txt", "model": text_model, **options}
        return {"image": frames, "caption": text} if self.has_text_step else {"image": frames}


CASES = {
    "mixed photos": Case(mixed_photos),
    "single images": Case(photos),
    "short videos": Case(short_videos, "mp4", n_frames=16),
    "patches": Case(mixed_photos, features="patches"),
    "two steps": Case(mixed_photos, has_text_step=True),
}
