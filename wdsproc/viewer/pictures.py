"""A sample as pictures: its frames, its videos or its motion, beside any reconstruction from latents."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from wdsproc.errors import SampleError, UsageError, name_some
from wdsproc.format.dataset.info import Info, written_name
from wdsproc.format.samples import codecs, images, video
from wdsproc.format.samples.arrays import NPY_HEADER_BYTES, describe_npy
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.pending import decoded
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector, group_fields
from wdsproc.models import motion
from wdsproc.steps.contents import MOTION_LATENTS, PICTURE_LATENTS, steps_that_wrote
from wdsproc.terminal import warn
from wdsproc.viewer.film import DEFAULT_FPS, Film, evenly_spaced, note_on_thinning, shrunk
from wdsproc.viewer.reconstruction import Reconstructor
from wdsproc.viewer.recordings import is_sound_only, recordings_in
from wdsproc.viewer.skeleton import LABEL_COLOUR, draw_motion
from wdsproc.viewer.video_preview import video_film

if TYPE_CHECKING:
    from wdsproc.inference.motion_codec import MotionCodec

_LABEL_WIDTH, _LABEL_HEIGHT = 96, 16
_LARGEST_SKELETON = 320
_GIF_FRAMES, _GIF_SIDE = 300, 512


class PreviewRenderer:
    """It draws the samples of one dataset. `notes` collects the reasons why a reconstruction is missing."""

    def __init__(self, info: Info) -> None:
        fps = info.get("fps")
        self._fps = fps if isinstance(fps, int | float) and fps > 0 else DEFAULT_FPS
        self.notes: list[str] = []
        motion_steps = list(steps_that_wrote(info, MOTION_LATENTS).items())
        vae_steps = list(steps_that_wrote(info, PICTURE_LATENTS).items())
        self._motion_step = motion_steps[0] if motion_steps else None
        self._reconstructor = Reconstructor(*vae_steps[0], self._note) if vae_steps else None
        for names in ([name for name, _ in steps] for steps in (motion_steps, vae_steps)):
            if len(names) > 1:
                self.notes.append(f"only the latents of {names[0]} are decoded, not those of {name_some(names[1:])}")

    def films(self, sample: Sample, most_frames: int, side: int) -> Iterator[Film]:
        """Long sequences are thinned out to `most_frames`, and pictures are shrunk to `side` pixels."""
        for draw in self.film_makers(sample, most_frames, side).values():
            yield draw()

    def film_makers(self, sample: Sample, most_frames: int, side: int) -> dict[str, Callable[[], Film]]:
        """For each field that can be shown, a function that draws it. One that fails leaves the others usable.

        A reconstruction comes first, then sequences, then single pictures. A still has no reconstruction.
        """
        makers: dict[str, Callable[[], Film]] = {}
        fields = sample.fields
        if most_frames > 1 and self._reconstructor and self._reconstructor.can_decode(sample):
            makers[self._reconstructor.field] = partial(
                _reconstruction, self._reconstructor, sample, most_frames, side, self._fps
            )
            originals = self._reconstructor.source_fields(sample)
            fields = tuple(field for field in fields if field not in originals)
        recordings = recordings_in(sample)
        for field in sorted(group_fields(fields), key=_is_one_picture):
            selector, extension = Selector.of_field(field), codecs.extension(field)
            if extension in images.EXTENSIONS:
                makers[field] = partial(self._picture_film, sample, selector, most_frames, side)
            elif extension in video.EXTENSIONS:
                if not (field in recordings and is_sound_only(field, recordings[field])):
                    makers[field] = partial(_video_film, sample, selector, recordings.get(field), most_frames, side)
            elif field.lower().endswith("npy") and is_motion(sample, selector):
                makers[field] = partial(self._motion_film, sample, selector, most_frames, min(side, _LARGEST_SKELETON))
        return makers

    def _picture_film(self, sample: Sample, selector: Selector, most_frames: int, side: int) -> Film:
        """Each frame is read alone, so the frames may differ in size."""
        positions = selector.positions(sample.fields)
        times = evenly_spaced(len(positions), most_frames)
        pictures, note = [], note_on_thinning(times, len(positions))
        for time in times:
            pending = selector.fetch(sample.pick([positions[time]]))
            pixels = decoded(pending)
            pictures.append(shrunk(pixels.reshape(pixels.shape[-3:]), side))
            if "animations_read_as_pictures" in pending.notices:
                note = note or "only the first frame of an animation"
        return Film.of_pictures(selector.text, pictures, self._fps / times.step, note)

    def _motion_film(self, sample: Sample, selector: Selector, most_frames: int, side: int) -> Film:
        original = selector.read(sample)
        clips = {"": original}
        if most_frames > 1 and self._motion_step and self._motion_codec:
            name, entry = self._motion_step
            latents = Selector.of_field(written_name(entry, f"{name}.npy")).read(sample)
            if len(reconstruction := self._motion_codec.decode(latents)):
                clips = {"original": original, "from its latents": reconstruction}
        if not all(np.isfinite(clip).all() for clip in clips.values()):
            raise SampleError(f"{selector.text} holds NaN or infinity")
        times = evenly_spaced(len(original), most_frames)
        frames = draw_motion(clips, times, side)
        return Film(selector.text, frames, motion.FPS / times.step, note_on_thinning(times, len(original)))

    @cached_property
    def _motion_codec(self) -> "MotionCodec | None":
        from wdsproc.inference.motion_codec import MotionCodec

        assert self._motion_step is not None
        try:
            return MotionCodec.from_entry(self._motion_step[1])
        except UsageError as error:
            # The message goes on with advice on an argument of `MotionCodec`, which `inspect` does not have.
            cause = str(error).partition(". Say")[0]
            self._note(f"there is no reconstruction from the latents: {cause}")
            return None

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            warn(f"note: {text}")


def is_motion(sample: Sample, selector: Selector) -> bool:
    """Whether an array's header has the type and the width of a motion clip."""
    position = selector.positions(sample.fields)[0]
    member = StoredMember(sample.sources[position], sample.offsets[position], sample.sizes[position])
    try:
        dtype, shape, _ = describe_npy(member.read_part(0, NPY_HEADER_BYTES))
    except (SampleError, ValueError, IndexError):
        return False
    return dtype.startswith("float") and shape[1:] == (motion.WIDTH,) and shape[0] > 0


def write_gif(path: Path, sample: Sample, info: Info) -> str:
    """Draw the sample's first film, and return a line that says what was drawn."""
    makers = PreviewRenderer(info).film_makers(sample, _GIF_FRAMES, _GIF_SIDE)
    if not makers:
        raise UsageError(f"the sample {sample.key} has no frames, video or motion clip")
    first, *others = makers
    film = makers[first]()
    path.parent.mkdir(parents=True, exist_ok=True)
    film.save(path, "GIF")
    line = f"{path}: {film.field} of {sample.key}"
    if film.note:
        line += f" ({film.note})"
    if others:
        line += f". It does not show {name_some(others)}"
    return line


def _is_one_picture(field: str) -> bool:
    return codecs.extension(field) in images.EXTENSIONS and "*" not in field


def _video_film(sample: Sample, selector: Selector, member: StoredMember | None, most_frames: int, side: int) -> Film:
    """There is no `member` for a gzipped video, which has to be unpacked in memory."""
    return video_film(selector.text, member or StoredMember.of(selector.read(sample)), most_frames, side)


def _reconstruction(reconstructor: Reconstructor, sample: Sample, most_frames: int, side: int, fps: float) -> Film:
    clips, is_whole = reconstructor.clips(sample)
    length = min(map(len, clips.values()))
    times = evenly_spaced(length, most_frames)
    frames = [_side_by_side({label: clip[time] for label, clip in clips.items()}, side) for time in times]
    note = note_on_thinning(times, length)
    if not is_whole:
        note = f"only the first {length:,} frames are decoded" + (f", and it shows {len(times):,}" if note else "")
    return Film(reconstructor.field, frames, fps / times.step, note)


def _side_by_side(pictures: dict[str, np.ndarray], side: int) -> Image.Image:
    """Pictures of one size, each under its label."""
    panels = [shrunk(pixels, side) for pixels in pictures.values()]
    width = max(panels[0].width, _LABEL_WIDTH)
    frame = Image.new("RGB", (width * len(panels), _LABEL_HEIGHT + panels[0].height), "white")
    for place, (label, panel) in enumerate(zip(pictures, panels, strict=True)):
        frame.paste(panel, (place * width, _LABEL_HEIGHT))
        ImageDraw.Draw(frame).text((place * width + 2, 1), label, LABEL_COLOUR, font_size=12)
    return frame
