"""Draw motion as a stick figure. The camera follows it, over a floor that stays put."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from wdsproc.models.motion import PARENTS, joint_positions

_TURN, _TILT = np.radians(55), np.radians(14)
_RIGHT = np.array([np.cos(_TURN), 0, np.sin(_TURN)])
_UP = np.array([np.sin(_TURN) * np.sin(_TILT), np.cos(_TILT), -np.cos(_TURN) * np.sin(_TILT)])
_METRES_SHOWN, _OVERSAMPLING = 2.5, 2
_LEFT_JOINTS = {1, 4, 7, 10, 13, 16, 18, 20}
_COLOURS = (((37, 99, 185), (125, 170, 230)), ((214, 96, 30), (242, 175, 120)))  # For each figure, right and left.


def draw_motion(clips: Mapping[str, np.ndarray], times: Sequence[int], side: int) -> list[Image.Image]:
    """These frames of the clips (T, 272), side by side, each under its label. A shorter clip holds its last pose."""
    figures = {label: joint_positions(clip) for label, clip in clips.items()}
    frames = []
    for time in times:
        frames.append(frame := Image.new("RGB", (side * len(figures), side)))
        for place, (label, joints) in enumerate(figures.items()):
            panel = _panel(joints[: time + 1], side * _OVERSAMPLING, _COLOURS[place])
            ImageDraw.Draw(panel).text((12, 8), label, (100, 108, 120), font_size=26)
            frame.paste(panel.reduce(_OVERSAMPLING), (side * place, 0))
    return frames


def _panel(so_far: np.ndarray, side: int, colours: Sequence[tuple[int, int, int]]) -> Image.Image:
    image = Image.new("RGB", (side, side), (248, 249, 251))
    canvas, pose = ImageDraw.Draw(image), so_far[-1]
    centre = np.array([pose[0, 0], 0.98, pose[0, 2]])

    def line(points: np.ndarray, colour: tuple[int, int, int], width: int) -> np.ndarray:
        screen: np.ndarray = side * (0.5 + (points - centre) @ np.stack([_RIGHT, -_UP], axis=1) / _METRES_SHOWN)
        canvas.line((screen := screen.clip(-9 * side, 9 * side)).ravel().tolist(), colour, width, "curve")
        return screen

    x, _, z = np.round(centre * 2) / 2
    for step in np.arange(-1.5, 2, 0.5):
        line(np.array([[x + step, 0, z - 1.5], [x + step, 0, z + 1.5]]), (218, 222, 230), 2)
        line(np.array([[x - 1.5, 0, z + step], [x + 1.5, 0, z + step]]), (218, 222, 230), 2)
    line(so_far[-90:, 0] * [1, 0, 1], colours[1], side // 128)
    width = max(2, side // 56)
    for joint in sorted(range(1, len(PARENTS)), key=lambda joint: joint not in _LEFT_JOINTS):
        colour = colours[joint in _LEFT_JOINTS]
        end = line(pose[[PARENTS[joint], joint]], colour, width)[1]
        canvas.circle(tuple(end), width * (2.4 if joint == 15 else 0.55), colour)
    return image
