"""Synthetic episodes: a drawn arm with three joints and a gripper carries a block to a plate."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.interpolate import PchipInterpolator

from demo.lerobot import CAMERA, write_lerobot
from wdsproc.analysis.fit_actions import FitLimits, fit_actions
from wdsproc.convert.lerobot.pack import LeRobotOptions, pack_lerobot
from wdsproc.convert.writer import ShardLimits
from wdsproc.format.dataset.info import read_info
from wdsproc.steps.builtin.actions.options import ActionOptions

FPS, N_EPISODES, _SIDE = 20, 12, 96
_COLOURS = {"red": (214, 69, 65), "green": (62, 158, 96), "blue": (66, 120, 220)}
_LINKS = np.array([34.0, 26.0, 14.0])


def make_episode(number: int, random: np.random.Generator) -> dict:
    colour, side = list(_COLOURS)[number % 3], ("left", "right")[number % 2]
    towards = 1 if side == "left" else -1
    rest, grasp, release = (
        np.array([np.pi / 2 + turn, bend, bend]) + random.normal(0, 0.12, 3)
        for turn, bend in ((0, 0.1), (-0.3 * towards, -0.8 * towards), (0.3 * towards, 0.8 * towards))
    )
    poses = [[*rest, 1], [*grasp, 1], [*grasp, 0], [*release, 0], [*release, 1], [*rest, 1]]
    times = np.cumsum([0, *(np.array([1.0, 0.3, 1.4, 0.3, 0.8]) * random.uniform(0.8, 1.3, 5))])
    clock = np.arange(0, times[-1], 1 / FPS)
    path = PchipInterpolator(times, poses)
    state, action = path(clock), path(np.minimum(clock + 1 / FPS, times[-1]))
    blocks = [_joints(path(np.clip(time, times[2], times[3])))[-1] for time in clock]
    frames = [_draw(pose, block, _joints(release)[-1], colour) for pose, block in zip(state, blocks, strict=True)]
    return {
        "task": f"put the {colour} block on the plate to the {side}",
        "action": action.astype(np.float32),
        "observation.state": state.astype(np.float32),
        CAMERA: np.stack(frames),
    }


def _joints(pose: np.ndarray) -> np.ndarray:
    angles = np.cumsum(pose[:3])
    steps = _LINKS[:, None] * np.stack([np.cos(angles), -np.sin(angles)], axis=1) * 0.8
    return np.cumsum([[_SIDE / 2, _SIDE * 0.85], *steps], axis=0)


def _draw(pose: np.ndarray, block: np.ndarray, plate: np.ndarray, colour: str) -> np.ndarray:
    image = Image.new("RGB", (2 * _SIDE, 2 * _SIDE), (232, 228, 218))
    canvas, joints = ImageDraw.Draw(image), 2 * _joints(pose)
    canvas.circle(tuple(2 * plate), 15, "white", "grey")
    canvas.regular_polygon((*2 * block, 8), 4, fill=_COLOURS[colour])
    canvas.line(joints.ravel().tolist(), (70, 74, 84), 7, "curve")
    canvas.circle(tuple(joints[-1]), 8 + 5 * pose[3], None, (240, 160, 40), 3)
    return np.asarray(image.reduce(2))


def write_demo(shards: Path, n_episodes: int = N_EPISODES) -> None:
    files, packed, tokenizer = shards / "raw/robot-files", shards / "raw/robot", shards / "robot-tokenizer"
    if not read_info(packed).get("complete"):
        random = np.random.default_rng(0)
        write_lerobot(files, [make_episode(number, random) for number in range(n_episodes)], FPS)
        print(pack_lerobot([files], packed, ShardLimits(max_samples=250), LeRobotOptions()))
    if not tokenizer.exists():
        print(fit_actions(packed, tokenizer, "action.npy", ActionOptions(), FitLimits()))
