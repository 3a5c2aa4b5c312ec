"""Chooses how a value is cut. All the work happens while the engine takes the clips, one at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wdsproc.errors import SampleError, require_extra
from wdsproc.format.samples.audio import PendingAudio
from wdsproc.format.samples.pending import Pending, PendingGlob, as_sample_error
from wdsproc.format.samples.video import PendingVideo
from wdsproc.steps.base import describe_value
from wdsproc.steps.builtin.clips.rows import PendingRows, array_clips
from wdsproc.steps.builtin.clips.windows import Counts, Windows
from wdsproc.steps.encoder import Clips, Encoder, Result


class ClipsEncoder(Encoder):
    takes_pending = (Pending,)

    def __init__(self, windows: Windows, quality: float, video_options: dict[str, Any]) -> None:
        """`video_options` take the place of the selector's."""
        super().__init__()
        self._windows, self._quality, self._video_options = windows, quality, video_options

    def prepare_sample(self, values: Sequence[Any]) -> Clips:
        (value,) = values
        counts: Counts = {}
        if isinstance(value, PendingRows | np.ndarray):
            clips = array_clips(value, self._windows, counts)
        elif isinstance(value, PendingAudio):
            clips = self._audio_clips(value, counts)
        elif isinstance(value, PendingVideo):
            clips = self._video_clips(value, counts)
        elif isinstance(value, PendingGlob):
            raise SampleError("only one file of a sample can be cut, so name it without `*`")
        elif isinstance(value, Pending):
            raise SampleError("pictures cannot be cut into clips. For an animation, add `as: video`")
        else:
            raise SampleError(f"only a video, a recording or an array can be cut, not {describe_value(value)}")
        return Clips(_with_counts(clips, counts))

    def _audio_clips(self, audio: PendingAudio, counts: Counts) -> Iterator[Result]:
        require_extra("audio", "av")
        from wdsproc.steps.builtin.clips.sound import audio_clips

        return audio_clips(audio, self._windows, counts)

    def _video_clips(self, video: PendingVideo, counts: Counts) -> Iterator[Result]:
        require_extra("video", "av")
        import av

        from wdsproc.steps.builtin.clips.video import VideoCutter

        options = video.options.model_copy(update=self._video_options)
        try:
            yield from VideoCutter(video, options, self._windows, self._quality).clips(counts)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise SampleError(f"{video.field}: FFmpeg cannot write its clips ({error})") from None
        except Exception as error:
            raise as_sample_error(video.field, error) from None


def _with_counts(clips: Iterator[Result], counts: Counts) -> Iterator[Result]:
    """The last clip carries what is counted about the whole source, which is known only at its end."""
    if (latest := next(clips, None)) is None:
        return
    for clip in clips:
        yield latest
        latest = clip
    latest.counts.update(counts)
    yield latest
