"""LeRobot's depth cameras. Their values are measurements, so they are stored losslessly, with their units."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from wdsproc.format.samples.video_files import to_rgb

if TYPE_CHECKING:
    from av import VideoFrame

# A depth video holds quantised codes. These parameters map them to distances, with LeRobot's names and defaults.
_QUANTISATION = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_TOP_CODE = 4095


def describe_depth(feature: Mapping[str, Any]) -> dict[str, Any] | None:
    """The feature's entry under `depth` in dataset_info.json, or None if it is not a depth map."""
    declared = (feature.get("video_info") or {}) | (feature.get("info") or {})
    if not (declared.get("is_depth_map") or declared.get("video.is_depth_map")):
        return None
    if feature["dtype"] != "video":
        return {"values": "distances", "unit": declared.get("depth_unit")}
    if not (declared.get("is_depth_map") or "video.depth_min" in declared):
        # Older datasets have only the flag, and each has its own way to put depth into a video.
        return {"values": "unknown"}
    parameters = {name: declared.get(f"video.{name}", default) for name, default in _QUANTISATION.items()}
    return {"values": "codes", "top_code": _TOP_CODE, **parameters}


def is_deep_grey(frame: "VideoFrame") -> bool:
    return frame.format.name.startswith("gray") and frame.format.components[0].bits > 8


def lossless_png(frame: "VideoFrame") -> bytes:
    """Encode a frame as PNG. Above 8 bits, its first plane becomes 16-bit grey. Any other frame becomes RGB."""
    if frame.format.components[0].bits > 8 and not frame.format.is_rgb:
        plane, dtype = frame.planes[0], ">u2" if frame.format.is_big_endian else "<u2"
        rows = np.frombuffer(memoryview(plane), dtype).reshape(-1, plane.line_size // 2)
        pixels = rows[: frame.height, : frame.width].astype(np.uint16)
    else:
        pixels = to_rgb(frame)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
