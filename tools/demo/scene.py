"""Draw a plain solid under a coloured spotlight, from TLT12's ten factors."""

import colorsys
from math import cos, pi, sin

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation


def _ring(corners: int, radius: float, height: float) -> list[tuple[float, float, float]]:
    return [(radius * cos(2 * pi * n / corners), radius * sin(2 * pi * n / corners), height) for n in range(corners)]


SOLIDS = {
    "cube": ConvexHull([*_ring(4, 0.7, -0.5), *_ring(4, 0.7, 0.5)]),
    "pyramid": ConvexHull([*_ring(4, 0.8, -0.5), (0, 0, 0.7)]),
    "prism": ConvexHull([*_ring(3, 0.6, -0.65), *_ring(3, 0.6, 0.65)]),
    "diamond": ConvexHull([*_ring(6, 0.7, 0.2), *_ring(6, 0.4, 0.5), (0, 0, -0.7)]),
}
_CAMERA = Rotation.from_euler("x", -65, degrees=True)  # Afterwards x is right, y is up and z is towards us.
_CAMERA_DISTANCE = 4.0
_OVERSAMPLING = 2


def draw(solid: str, factors: np.ndarray, size: int) -> Image.Image:
    rot_x, rot_y, rot_z, floor_hue, theta, phi, spot_hue, *position = factors.tolist()
    light = np.array([sin(theta) * cos(phi), sin(theta) * sin(phi), cos(theta)])
    light_colour = np.array(colorsys.hsv_to_rgb(spot_hue, 0.7, 1))
    floor_colour = np.array(colorsys.hsv_to_rgb(floor_hue, 0.6, 0.55))
    side = size * _OVERSAMPLING

    y, x = np.mgrid[1 : -1 : size * 1j, -1 : 1 : size * 1j]
    glow = np.exp(-((x - light[0]) ** 2 + 3 * (y + 0.3 - 0.6 * light[1]) ** 2) / 0.25)[..., None]
    floor = (255 * (floor_colour + 0.45 * glow * light_colour)).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(floor).resize((side, side))

    hull, turn = SOLIDS[solid], Rotation.from_euler("xyz", [rot_x, rot_y, rot_z])
    seen = _CAMERA.apply(turn.apply(hull.points) + position) - [0, 0, _CAMERA_DISTANCE]
    screen = side * (0.5 + 1.3 * seen[:, :2] / -seen[:, 2:] * [1, -1])
    canvas = ImageDraw.Draw(image)
    for corners, normal in zip(hull.simplices, turn.apply(hull.equations[:, :3]), strict=True):
        if _CAMERA.apply(normal) @ seen[corners[0]] < 0:
            shade = 0.45 + 0.2 * normal[0] + 0.55 * (0.5 + 0.5 * normal @ light) * light_colour
            canvas.polygon(screen[corners].ravel().tolist(), fill=tuple(int(255 * min(1, part)) for part in shade))
    return image.reduce(_OVERSAMPLING)
