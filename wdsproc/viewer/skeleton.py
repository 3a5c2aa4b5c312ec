"""Draw motion as a stick figure. The camera follows it, over a floor that stays put."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from wdsproc.models.motion import PARENTS, joint_positions

Colour = tuple[int, int, int]

# The camera looks from the side and a little from above. These are the screen's axes in the world, where y is up.
_TURN, _TILT = np.radians(55), np.radians(14)
_RIGHT = np.array([np.cos(_TURN), 0, np.sin(_TURN)])
_UP = np.array([np.sin(_TURN) * np.sin(_TILT), np.cos(_TILT), -np.cos(_TURN) * np.sin(_TILT)])
_METRES_SHOWN, _CENTRE_HEIGHT = 2.5, 0.98
_FLOOR_REACH, _TILE = 1.5, 0.5  # In metres.
_TRAIL_FRAMES = 90
_OVERSAMPLING = 2  # Pillow does not smooth lines, so they are drawn larger and then reduced.
_PELVIS, _HEAD = 0, 15
_LEFT_JOINTS = {1, 4, 7, 10, 13, 16, 18, 20}
_FIGURE_COLOURS = (((37, 99, 185), (125, 170, 230)), ((214, 96, 30), (242, 175, 120)))  # Each has a dark and a light.
_BACKGROUND, _FLOOR_COLOUR, LABEL_COLOUR = (248, 249, 251), (218, 222, 230), (100, 108, 120)


def draw_motion(clips: Mapping[str, np.ndarray], times: Sequence[int], side: int) -> list[Image.Image]:
    """These frames of the clips (T, 272), side by side, each under its label. A shorter clip holds its last pose."""
    figures = {label: joint_positions(clip) for label, clip in clips.items()}
    frames = []
    for time in times:
        frame = Image.new("RGB", (side * len(figures), side))
        for place, (label, joints) in enumerate(figures.items()):
            panel = _panel(joints[: time + 1], side * _OVERSAMPLING, *_FIGURE_COLOURS[place])
            ImageDraw.Draw(panel).text((12, 8), label, LABEL_COLOUR, font_size=26)
            frame.paste(panel.reduce(_OVERSAMPLING), (side * place, 0))
        frames.append(frame)
    return frames


def _panel(poses: np.ndarray, side: int, dark: Colour, light: Colour) -> Image.Image:
    """The last of the poses (T, joints, 3), with the trail that the earlier ones left on the floor."""
    image = Image.new("RGB", (side, side), _BACKGROUND)
    canvas, pose = ImageDraw.Draw(image), poses[-1]
    centre = np.array([pose[_PELVIS, 0], _CENTRE_HEIGHT, pose[_PELVIS, 2]])

    def on_screen(points: np.ndarray) -> np.ndarray:
        pixels: np.ndarray = side * (0.5 + (points - centre) @ np.stack([_RIGHT, -_UP], axis=1) / _METRES_SHOWN)
        return pixels.clip(-9 * side, 9 * side)  # A wild pose must not give Pillow an endless line.

    def line(points: np.ndarray, colour: Colour, width: int) -> None:
        canvas.line(on_screen(points).ravel().tolist(), colour, width, "curve")

    x, _, z = np.round(centre / _TILE) * _TILE
    for step in np.arange(-_FLOOR_REACH, _FLOOR_REACH + _TILE, _TILE):
        line(np.array([[x + step, 0, z - _FLOOR_REACH], [x + step, 0, z + _FLOOR_REACH]]), _FLOOR_COLOUR, 2)
        line(np.array([[x - _FLOOR_REACH, 0, z + step], [x + _FLOOR_REACH, 0, z + step]]), _FLOOR_COLOUR, 2)
    line(poses[-_TRAIL_FRAMES:, _PELVIS] * [1, 0, 1], light, side // 128)

    width = max(2, side // 56)
    left_side_first = sorted(range(1, len(PARENTS)), key=lambda joint: joint not in _LEFT_JOINTS)
    for joint in left_side_first:
        colour = light if joint in _LEFT_JOINTS else dark
        line(pose[[PARENTS[joint], joint]], colour, width)
        canvas.circle(tuple(on_screen(pose[joint])), width * (2.4 if joint == _HEAD else 0.55), colour)
    return image
