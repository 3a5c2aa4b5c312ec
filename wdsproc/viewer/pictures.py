"""A sample as moving pictures: its frames, its video or its motion, beside any reconstruction from latents."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.info import Info, written_name
from wdsproc.format.samples import codecs, images, video, video_files
from wdsproc.format.samples.arrays import NPY_HEADER_BYTES, describe_npy
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector, group_fields
from wdsproc.models import motion
from wdsproc.steps.contents import MOTION_LATENTS, PICTURE_LATENTS, steps_that_wrote
from wdsproc.terminal import warn
from wdsproc.viewer.reconstruction import Reconstructor
from wdsproc.viewer.recordings import is_sound_only, recordings_in
from wdsproc.viewer.skeleton import draw_motion

if TYPE_CHECKING:
    from av import VideoFrame

    from wdsproc.inference.motion_codec import MotionCodec

_DEFAULT_FPS = 12
_LABEL_WIDTH, _LABEL_HEIGHT = 96, 16
_VIDEO_FRAMES = 300  # A video's length is unknown until its end, so its beginning is shown.


@dataclass
class Film:
    field: str
    frames: list[Image.Image]
    fps: float

    def save(self, target: Path | io.BytesIO, format: str, **options: int) -> None:
        """Looping. GIF counts in hundredths of a second, so the delays vary to keep the rate."""
        delays = np.diff(np.round(np.arange(len(self.frames) + 1) * 100 / self.fps).astype(int)).clip(2) * 10
        first, *others = self.frames
        duration = delays.tolist() if others else 0
        first.save(target, format, save_all=True, append_images=others, duration=duration, loop=0, **options)


class PreviewRenderer:
    def __init__(self, info: Info) -> None:
        self._fps = info["fps"] if isinstance(info.get("fps"), int | float) and info["fps"] > 0 else _DEFAULT_FPS
        self._latents = next(iter(steps_that_wrote(info, MOTION_LATENTS).items()), None)
        vaes = steps_that_wrote(info, PICTURE_LATENTS).items()
        self._reconstructor = next((Reconstructor(name, entry) for name, entry in vaes), None)

    def films(self, sample: Sample, most_frames: int, side: int) -> Iterator[Film]:
        """A reconstruction first, then sequences. Long ones are thinned out, and pictures are shrunk to `side`."""
        shown: set[str] = set()
        if most_frames > 1 and self._reconstructor and (clips := self._reconstructor.clips(sample)):
            times, stride = _thinned(min(map(len, clips.values())), most_frames)
            frames = [_side_by_side({label: clip[time] for label, clip in clips.items()}, side) for time in times]
            yield Film(self._reconstructor.field, frames, self._fps / stride)
            shown = self._reconstructor.source_fields(sample)
        recordings = recordings_in(sample)
        for field in sorted(
            group_fields(tuple(field for field in sample.fields if field not in shown)),
            key=lambda field: codecs.extension(field) in images.EXTENSIONS and "*" not in field,
        ):
            selector, kind = Selector.of_field(field), codecs.extension(field)
            if kind in images.EXTENSIONS:
                positions = selector.positions(sample.fields)
                times, stride = _thinned(len(positions), most_frames)
                pixels = (selector.read(sample.pick([positions[time]])) for time in times)
                yield _film(field, (it.reshape(it.shape[-3:]) for it in pixels), side, self._fps / stride)
            elif field in recordings and is_sound_only(field, recordings[field]):
                continue
            elif kind in video.EXTENSIONS:
                stride = min(3, max(1, _VIDEO_FRAMES // most_frames))
                decoded = video_files.video_frames(io.BytesIO(selector.read(sample)))
                chosen = islice(decoded, 0, most_frames * stride, stride)
                timed = [(frame.time or 0, _shrunk(_as_shown(frame), side)) for frame in chosen]
                if timed:
                    seconds = timed[-1][0] - timed[0][0]
                    fps = (len(timed) - 1) / seconds if seconds > 0 else _DEFAULT_FPS
                    yield Film(field, [picture.resize(timed[0][1].size) for _, picture in timed], fps)
            elif field.lower().endswith("npy") and is_motion(sample, selector):
                yield self._motion_film(sample, selector, most_frames, min(side, 320))

    def _motion_film(self, sample: Sample, selector: Selector, most_frames: int, side: int) -> Film:
        clips = {"": selector.read(sample)}
        if most_frames > 1 and self._latents and self._codec:
            latents = Selector.of_field(written_name(self._latents[1], f"{self._latents[0]}.npy")).read(sample)
            if len(decoded := self._codec.decode(latents)):
                clips = {"original": clips[""], "from its latents": decoded}
        if not all(np.isfinite(clip).all() for clip in clips.values()):
            raise SampleError(f"{selector.text} holds NaN or infinity")
        times, stride = _thinned(len(next(iter(clips.values()))), most_frames)
        return Film(selector.text, draw_motion(clips, times, side), motion.FPS / stride)

    @cached_property
    def _codec(self) -> "MotionCodec | None":
        from wdsproc.inference.motion_codec import MotionCodec

        assert self._latents is not None
        try:
            return MotionCodec.from_entry(self._latents[1])
        except UsageError as error:
            warn(f"note: there is no reconstruction from the latents: {str(error).partition('. Say')[0]}")
            return None


def is_motion(sample: Sample, selector: Selector) -> bool:
    (at, *_) = selector.positions(sample.fields)
    try:
        dtype, shape, _ = describe_npy(
            sample.sources[at].read(sample.offsets[at], min(sample.sizes[at], NPY_HEADER_BYTES))
        )
    except (SampleError, ValueError, IndexError):
        return False
    return dtype.startswith("float") and shape[1:] == (motion.WIDTH,) and shape[0] > 0


def write_gif(path: Path, sample: Sample, info: Info) -> str:
    film = next(PreviewRenderer(info).films(sample, most_frames=300, side=512), None)
    if film is None:
        raise UsageError(f"the sample {sample.key} has no frames, video or motion clip")
    path.parent.mkdir(parents=True, exist_ok=True)
    film.save(path, "GIF")
    return f"{path}: {film.field} of {sample.key}"


def _thinned(length: int, most: int) -> tuple[range, int]:
    """Evenly spaced times and their stride. A single one is the middle."""
    stride = -(-length // most)
    return range(length // 2 if most == 1 else 0, length, stride), stride


def _film(field: str, frames: Iterator[np.ndarray], side: int, fps: float) -> Film:
    first, *others = (_shrunk(pixels, side) for pixels in frames)
    return Film(field, [first, *(picture.resize(first.size) for picture in others)], fps)


def _side_by_side(pictures: dict[str, np.ndarray], side: int) -> Image.Image:
    """Each under its label. They have one size."""
    panels = [_shrunk(pixels, side) for pixels in pictures.values()]
    width = max(panels[0].width, _LABEL_WIDTH)
    frame = Image.new("RGB", (width * len(panels), _LABEL_HEIGHT + panels[0].height), "white")
    for place, (label, panel) in enumerate(zip(pictures, panels, strict=True)):
        frame.paste(panel, (place * width, _LABEL_HEIGHT))
        ImageDraw.Draw(frame).text((place * width + 2, 1), label, (100, 108, 120), font_size=12)
    return frame


def _as_shown(frame: "VideoFrame") -> np.ndarray:
    return video_files.turn_of(frame).view(video_files.to_rgb(frame, background="white"))


def _shrunk(pixels: np.ndarray, side: int) -> Image.Image:
    picture = Image.fromarray(pixels)
    picture.thumbnail((side, side))
    return picture
