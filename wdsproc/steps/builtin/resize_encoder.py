"""The step `resize` at work. It needs no device, so all of it happens on the decoding threads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsproc.format.samples.images import EncodedImage, PendingPixels
from wdsproc.format.samples.options import Size
from wdsproc.format.samples.pending import PendingFrames, as_sample_error
from wdsproc.format.samples.picture_writing import FORMATS, encode_picture
from wdsproc.format.storage import limits
from wdsproc.models.preprocess import Preprocessing
from wdsproc.steps.builtin.resize import ResizeStep
from wdsproc.steps.encoder import Encoder, Outcome, Result
from wdsproc.steps.member import Member
from wdsproc.steps.pictures import frames_of

_File = tuple[bytes, str]  # With what was done to the picture: "kept", "converted" or "resized".


class ResizeEncoder(Encoder):
    takes_pending = (PendingFrames,)

    def __init__(self, step: ResizeStep) -> None:
        super().__init__()
        self._step = step

    def prepare_sample(self, values: Sequence[Any]) -> Outcome:
        (value,) = values
        frames, is_one_picture = frames_of(value, self._step.size_for)
        if isinstance(value, PendingPixels):
            files = (self._from_file(image, value.notices) for image in value.images)
        else:
            files = (self._from_pixels(frame, (frame.shape[0], frame.shape[1])) for frame in frames)
        result, nbytes = Result({}), 0
        for number, (data, treatment) in enumerate(files):
            result.outputs["" if is_one_picture else f"{number:04d}"] = Member(self._step.format, data)
            result.counts[treatment] = result.counts.get(treatment, 0) + 1
            nbytes += len(data)
            limits.SEQUENCE_BYTES.check(nbytes, "the resized sequence, which `frames` or `fps` would cut,")
        return result

    def _from_file(self, image: EncodedImage, notices: set[str]) -> _File:
        height, width, _ = image.shape
        size = self._step.size_for(height, width)
        try:
            if size == (height, width) and image.is_plain(FORMATS[self._step.format].name):
                return image.checked_bytes(notices), "kept"
            pixels, profile = image.decode(notices, size), image.colour_profile()
        except Exception as error:
            raise as_sample_error(image.field, error) from None
        return self._from_pixels(pixels, (height, width), profile)

    def _from_pixels(self, pixels: np.ndarray, whole_size: Size, profile: bytes = b"") -> _File:
        """With `fast: true` the pixels are already fewer than the picture's, which has `whole_size`."""
        height, width = size = self._step.size_for(*whole_size)
        limits.IMAGE_PIXELS.check(height * width, f"the image, once resized to {width} x {height},")
        resized = Preprocessing(size, None, "bicubic").shrink(pixels)
        data = encode_picture(resized, self._step.format, self._step.quality, profile)
        return data, "converted" if size == whole_size else "resized"
