"""Kind `raw`: a picture's or a grey video's own values, such as 16-bit or float depth."""

from typing import TYPE_CHECKING

import numpy as np

from wdsproc.errors import SampleError, require_extra
from wdsproc.format.samples import codecs, jpeg, picture_files, text
from wdsproc.format.samples.appearance import NO_TURN
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.options import Options, Size
from wdsproc.format.samples.pending import Pending, as_sample_error
from wdsproc.format.samples.video import PendingVideo
from wdsproc.format.samples.video_files import to_grey

if TYPE_CHECKING:
    from av import VideoFrame
    from PIL.Image import Image

_BITS_TAG, _SAMPLE_FORMAT_TAG, _SIGNED = 258, 339, 2  # Of a TIFF.
_PNG_BITS_AT, _PNG_COLOUR_TYPE_AT, _PNG_GREY_WITH_ALPHA = 24, 25, 4
_FFMPEG_CODECS = {"PNG": "png", "TIFF": "tiff"}


def open_raw(field: str, member: StoredMember, options: Options) -> Pending:
    if picture_files.is_picture(member.head()):
        return _RawPicture(field, member.read(), options)
    if codecs.extension(field) in codecs.DECODERS.keys() | codecs.JSON_EXTENSIONS | text.EXTENSIONS:
        raise SampleError("`as: raw` is for pictures and videos. Leave it out to read this field")
    return _RawVideo(field, member, options)


class _RawVideo(PendingVideo):
    """A grey video, which decodes to its stored values as (T, H, W)."""

    def decode_channels_first(self) -> np.ndarray:
        return self.decode()

    def _pixels(self, frame: "VideoFrame", size: Size) -> np.ndarray:
        if (frame.height, frame.width) != size:
            raise SampleError("the video's frames differ in size, and `as: raw` changes no value. Use `as: video`")
        return to_grey(frame)


class _RawPicture(Pending):
    """A picture that decodes to its stored values as (H, W) or (H, W, C). One with a palette gives its indices."""

    def __init__(self, field: str, data: bytes, options: Options) -> None:
        self._field, self._data, self._orientation = field, data, options.orientation
        image = picture_files.open_picture(data)
        if image.format in ("AVIF", "HEIF", "JPEG2000"):
            raise SampleError(f"`as: raw` cannot read {image.format} exactly. Use `as: image`, or store PNG or TIFF")
        super().__init__(image.height * image.width * 4)

    def decode(self) -> np.ndarray:
        try:
            return np.array(self._view(), order="C")
        except Exception as error:
            raise as_sample_error(self._field, error) from None

    def decode_channels_first(self) -> np.ndarray:
        values = self.decode()
        return values if values.ndim == 2 else np.ascontiguousarray(values.transpose(2, 0, 1))

    def _view(self) -> np.ndarray:
        data = self._data
        image = picture_files.open_picture(data)
        if picture_files.is_animated(image):
            self.notices.add("animations_read_as_pictures")
        turn = picture_files.turn_for(image, data, self._orientation)
        if header := jpeg.read_header(data):
            pixels = np.empty((header.height, header.width, 3), np.uint8)
            jpeg.decode_into(data, pixels, self.notices)
            return turn.view(pixels[..., 0] if image.mode == "L" else pixels)
        if len(image.getbands()) == 1 or _bits(image, data) <= 8:
            return turn.view(_pillows_values(image))
        if image.format == "TIFF":  # FFmpeg leaves it as it is stored, which Pillow does not.
            upright = picture_files.turn_for(image, data, "stored").inverse
            turn = upright if self._orientation == "upright" else NO_TURN
        return turn.view(_deep_colour(image, data))


def _bits(image: "Image", data: bytes) -> int:
    if image.format == "TIFF":
        return int(image.tag_v2.get(_BITS_TAG, (1,))[0])  # type: ignore[attr-defined]
    if image.format == "PPM":
        return _ppm_maximum(image).bit_length()
    return data[_PNG_BITS_AT] if image.format == "PNG" else 8


def _ppm_maximum(image: "Image") -> int:
    """Return the maximum value that a PPM header states. Pillow stretches the values from it to the dtype's."""
    tile = image.tile[0]  # type: ignore[attr-defined]
    if tile.codec_name != "raw" and image.mode != "1":
        return int(tile.args[-1])
    return 0xFFFF if image.mode == "I" else 0xFF


def _pillows_values(image: "Image") -> np.ndarray:
    """Return the stored values of a picture that Pillow can read exactly, undoing its conversions."""
    if image.format == "PPM" and image.mode not in ("1", "F"):
        maximum, largest = _ppm_maximum(image), 0xFFFF if image.mode == "I" else 0xFF
        return np.asarray(np.rint(np.asarray(image) * (maximum / largest)), np.min_scalar_type(largest))
    values = np.asarray(image)
    if image.mode == "1":  # Pillow's true is the byte 255, which torch would not take for one.
        return np.asarray(values.view(np.uint8) != 0)
    if image.format == "TIFF" and image.mode in ("I", "L"):  # Pillow has one mode for signed and unsigned values.
        is_signed = image.tag_v2.get(_SAMPLE_FORMAT_TAG, (1,))[0] == _SIGNED  # type: ignore[attr-defined]
        return values.astype(f"{'i' if is_signed else 'u'}{max(1, _bits(image, b'') // 8)}")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _deep_colour(image: "Image", data: bytes) -> np.ndarray:
    """Decode a 16-bit picture of several channels with FFmpeg, because Pillow would keep only the high bytes."""
    if image.format not in _FFMPEG_CODECS or image.mode not in ("RGB", "RGBA"):
        raise SampleError(f"`as: raw` cannot read a 16-bit {image.mode} {image.format} exactly. Store it as PNG")
    require_extra("video", "av")
    import av

    image.load()  # Pillow refuses damage that FFmpeg would paint over.
    decoder = av.CodecContext.create(_FFMPEG_CODECS[image.format], "r")
    (frame,) = decoder.decode(av.Packet(data)) + decoder.decode(None)  # type: ignore[attr-defined]
    if image.format == "PNG" and data[_PNG_COLOUR_TYPE_AT] == _PNG_GREY_WITH_ALPHA:
        rows = np.frombuffer(frame.planes[0], ">u2").reshape(frame.height, -1)
        return rows[:, : 2 * frame.width].reshape(frame.height, frame.width, 2).astype(np.uint16)
    return np.asarray(frame.to_ndarray())[..., : len(image.getbands())]
