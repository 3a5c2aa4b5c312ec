"""One clip of a video while it is being encoded, as H.264 and AAC in MP4."""

import io
import math
from fractions import Fraction
from typing import Any

import av
from av.video.frame import PictureType

from wdsproc.steps.builtin.clips.footage import Footage
from wdsproc.steps.builtin.clips.packets import add_sound, sound_packets
from wdsproc.steps.builtin.clips.pictures import Converter
from wdsproc.steps.builtin.clips.track import Track

# With B-frames, MP4 misstates the length of a clip whose frame rate varies.
_X264 = {"preset": "veryfast", "x264-params": "bframes=0:cpu-independent=1"}
_AAC = {"aac_coder": "fast", "flags": "+bitexact"}
_AAC_BITS_PER_SAMPLE = 2  # In each channel, which makes 192 kbit/s of stereo at 48 kHz.
_LEAST_TIMESCALE, _MOST_TIMESCALE, _USUAL_TIMESCALE = 10_000, 1_000_000, 90_000


class Mp4Writer:
    """Times are in seconds from the source's first frame. The clip's own time begins at `start`."""

    def __init__(self, start: Fraction, footage: Footage, look: Converter, track: Track | None, quality: float) -> None:
        self.start, self._track, self._file = start, track, io.BytesIO()
        self._timescale = _timescale(footage.time_base)
        self._durations: dict[int, int] = {}  # Of the frames that are still in the encoder, by timestamp.
        self._next_pts = 0
        # The muxer holds the pictures until their sound comes, and then interleaves the two.
        muxer = {"fflags": "+bitexact", "movie_timescale": str(self._timescale), "max_interleave_delta": "0"}
        self._container = av.open(self._file, "w", format="mp4", container_options=muxer)
        self._video: Any = self._container.add_stream("libx264", footage.usual_fps, _X264 | {"crf": str(quality)})
        codec = self._video.codec_context
        codec.height, codec.width, codec.pix_fmt = look.height, look.width, look.format
        codec.colorspace, codec.color_range = look.matrix, look.range
        codec.color_primaries, codec.color_trc = look.primaries, look.transfer
        codec.sample_aspect_ratio = look.pixel_aspect
        codec.time_base = self._video.time_base = Fraction(1, self._timescale)
        codec.thread_count = 1  # The bytes would depend on the number of threads.
        if track:
            self._audio = add_sound(self._container, "aac", "fltp", track, _AAC)
            self._audio.bit_rate = _AAC_BITS_PER_SAMPLE * track.rate * track.n_channels

    def add(self, frame: av.VideoFrame, end: Fraction) -> None:
        """The frame is shown from the end of the one before it until `end`."""
        pts = self._next_pts
        self._next_pts = max(pts + 1, round((end - self.start) * self._timescale))
        self._durations[pts] = self._next_pts - pts
        # The encoder would obey the type that the frame had in the source.
        frame.pts, frame.time_base, frame.pict_type = pts, Fraction(1, self._timescale), PictureType.NONE
        self._mux_pictures(self._video.encode(frame))

    def finish(self, end: Fraction) -> bytes:
        self._mux_pictures(self._video.encode())
        if track := self._track:
            first = round(self.start * track.rate)
            samples = track.read(first, max(first + 1, round(end * track.rate)))
            self._container.mux(list(sound_packets(self._audio, samples)))
        self._container.close()
        return self._file.getvalue()

    def _mux_pictures(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)


def _timescale(time_base: Fraction) -> int:
    """Ticks in a second, such that the source's times are whole numbers of them, unless they would soon overflow."""
    if time_base.denominator > _MOST_TIMESCALE:
        return _USUAL_TIMESCALE
    return time_base.denominator * math.ceil(_LEAST_TIMESCALE / time_base.denominator)
