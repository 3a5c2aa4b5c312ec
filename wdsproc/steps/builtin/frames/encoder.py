"""The step `frames` at work."""

import io
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from typing import Any, Protocol

import numpy as np
import torch

from wdsproc.errors import SampleError
from wdsproc.format.samples.pixels import concatenate
from wdsproc.format.samples.video import video_pieces
from wdsproc.format.storage import limits
from wdsproc.models.device import compiled, to_device, to_numpy
from wdsproc.steps.base import Encoder, Outcome, Result, describe_value

_MOST_VIDEO_DECODERS = 8


class Preprocessor(Protocol):
    def resized_size(self, height: int, width: int) -> tuple[int, int]: ...
    def output_size(self, height: int, width: int) -> tuple[int, int]: ...
    def __call__(self, frames: torch.Tensor) -> torch.Tensor: ...


class FramesEncoder(Encoder):
    """`batch_size` counts frames, whichever samples they belong to. Only videos have yet to be strided."""

    def __init__(
        self,
        model: Callable[[torch.Tensor, bool], torch.Tensor],
        preprocessing: Preprocessor,
        patches: bool,
        pools: bool,
        stride: int,
        device: str,
        compile: bool,
    ) -> None:
        super().__init__()
        self._model, self._preprocessing, self._device = compiled(model, compile), preprocessing, device
        self._patches, self._pools, self._stride = patches, pools, stride

    @torch.inference_mode()
    def __call__(self, columns: Sequence[list[Any]], batch_size: int) -> list[Outcome]:
        (values,) = columns
        found = self._embed_videos({at: it for at, it in enumerate(values) if isinstance(it, bytes)}, batch_size)
        by_output_size: defaultdict[tuple[int, int], dict[int, np.ndarray]] = defaultdict(dict)
        for place, value in enumerate(values):
            try:
                if place not in found:
                    clip = self._clip(value)
                    by_output_size[self._preprocessing.output_size(*clip.shape[1:3])][place] = clip
            except SampleError as error:
                found[place] = error
        for clips in by_output_size.values():
            found.update(zip(clips, self._embed(list(clips.values()), batch_size), strict=True))
        return [self._outcome(found[place], getattr(value, "ndim", 0) == 3) for place, value in enumerate(values)]

    def _outcome(self, rows: np.ndarray | SampleError, is_image: bool) -> Outcome:
        if isinstance(rows, SampleError):
            return rows
        return Result({"": rows[0] if is_image else rows.mean(axis=0, dtype=np.float64) if self._pools else rows})

    def _clip(self, value: Any) -> np.ndarray:
        is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (3, 4)
        if not (is_pixels and value.shape[-1] == 3 and value.size):
            raise SampleError(f"it is {describe_value(value)}, not images, a video or a uint8 array (T, H, W, 3)")
        height, width = self._preprocessing.resized_size(*value.shape[-3:-1])
        limits.IMAGE_PIXELS.check(height * width, f"the image, once resized to {width} x {height},")
        clip: np.ndarray = value[None] if value.ndim == 3 else value
        return clip

    def _embed_videos(self, videos: Mapping[int, bytes], batch_size: int) -> dict[int, np.ndarray | SampleError]:
        """Each of a few threads decodes the next piece of its video, while the device has the last one."""
        found: dict[int, np.ndarray | SampleError] = {}
        parts = defaultdict[int, list[np.ndarray]](list)
        waiting = ((at, video_pieces(io.BytesIO(data), self._stride, batch_size)) for at, data in videos.items())
        n_threads = min(torch.get_num_threads(), _MOST_VIDEO_DECODERS)
        with ThreadPoolExecutor(n_threads) as pool:

            def begin(count: int) -> list[Any]:
                return [(place, pieces, pool.submit(next, pieces, None)) for place, pieces in islice(waiting, count)]

            under_way = deque(begin(n_threads + 1))
            while under_way:
                place, pieces, piece = under_way.popleft()
                try:
                    if (frames := piece.result()) is not None:
                        clip = self._clip(frames)
                        under_way.append((place, pieces, pool.submit(next, pieces, None)))
                        parts[place] += self._embed([clip], batch_size)
                        continue
                    found[place] = np.concatenate(parts.pop(place))
                except SampleError as error:
                    found[place] = error
                under_way += begin(1)
        return found

    def _embed(self, clips: list[np.ndarray], batch_size: int) -> list[np.ndarray]:
        features = []
        for pieces in _batches(clips, batch_size):
            alike = (concatenate(list(run)) for _, run in groupby(pieces, lambda piece: piece.shape[1:]))
            pixels = [self._preprocessing(to_device(frames, self._device)) for frames in alike]
            features.append(self._model(pixels[0] if len(pixels) == 1 else torch.cat(pixels), self._patches))
        # One copy to the host for the whole call, so the device never waits between batches.
        return np.split(to_numpy(torch.cat(features)), np.cumsum([len(clip) for clip in clips])[:-1])


def _batches(clips: list[np.ndarray], batch_size: int) -> Iterator[list[np.ndarray]]:
    """The frames in order, as pieces of clips that add up to `batch_size`."""
    pieces, room = [], batch_size
    for rest in clips:
        while len(rest):
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(pieces[-1])
            if not room:
                yield pieces
                pieces, room = [], batch_size
    if pieces:
        yield pieces
