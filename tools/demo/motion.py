"""Synthetic captioned clips in HumanML3D-272's layout: a stick figure that follows a few simple rules."""

from pathlib import Path

import numpy as np

from demo.tae import train_tiny_tae
from wdsproc.convert.motion.pack import pack_motion
from wdsproc.convert.writer import ShardLimits
from wdsproc.format.dataset.info import read_info
from wdsproc.models.motion import FPS, N_JOINTS, PARENTS, WIDTH

N_CLIPS = 48

# Where each joint stands from its parent. y is up, and the figure faces +z.
_BONES = np.zeros((N_JOINTS, 3))
_BONES[[3, 6, 9, 12, 15], 1] = [0.12, 0.13, 0.08, 0.2, 0.1]
for _left, _bone in {1: (0.09, -0.08, 0), 4: (0, -0.4, 0), 7: (0, -0.4, 0), 10: (0, -0.05, 0.12)}.items():
    _BONES[[_left, _left + 1]] = _bone, np.multiply(_bone, [-1, 1, 1])
for _left, _bone in {13: (0.08, 0.12, 0), 16: (0.11, 0, 0), 18: (0.02, -0.27, 0), 20: (0, -0.25, 0)}.items():
    _BONES[[_left, _left + 1]] = _bone, np.multiply(_bone, [-1, 1, 1])

CAPTIONS = {
    "walk": ("a person walks forward", "someone takes steps straight ahead"),
    "run": ("a person runs forward quickly", "someone sprints ahead"),
    "circle": ("a person walks in a circle", "someone walks around a loop"),
    "jump": ("a person jumps up and down", "someone hops on the spot"),
    "wave": ("a person waves with the right hand", "someone raises an arm and waves"),
    "squat": ("a person does squats", "someone bends the knees and stands up again"),
    "kick": ("a person kicks with the left leg", "someone swings a leg in a kick"),
    "bow": ("a person bows", "someone bends forward at the waist"),
}


def make_clip(action: str, n_frames: int, random: np.random.Generator) -> np.ndarray:
    """Float64 (T, 272). Joint rotations, which nothing in the demo reads, are left at the identity."""
    phase = 2 * np.pi * random.uniform(0.6, 1.0) * np.arange(n_frames) / FPS
    swing, pulse = np.sin(phase), 0.5 - 0.5 * np.cos(phase)
    bends = np.zeros((N_JOINTS, n_frames))  # Forwards, in radians, of all that hangs from a joint.
    speed, turn, lift = 0.0, 0.0, np.zeros(n_frames)
    if action in ("walk", "run", "circle"):
        reach, speed = (0.8, 3.0) if action == "run" else (0.4, 1.1)
        turn = random.choice([-1.2, 1.2]) if action == "circle" else 0.0
        bends[[1, 2, 16, 17]] = reach * swing * np.array([1, -1, -1, 1])[:, None]
        bends[[4, 5]] = -reach * (1 + np.cos(phase) * np.array([1, -1])[:, None])
    elif action in ("jump", "squat"):
        crouch = 0.5 * np.maximum(swing, 0) if action == "jump" else 1.2 * pulse
        bends[[1, 2, 4, 5, 7, 8, 16, 17]] = crouch * np.array([1, 1, -2, -2, 1, 1, 1, 1])[:, None]
        lift = 0.35 * np.maximum(-swing, 0) * (action == "jump")
    elif action == "wave":
        bends[17], bends[19] = 2.2, 0.6 + 0.6 * np.sin(2 * phase)
    else:
        bends[1 if action == "kick" else 3] = (1.4 if action == "kick" else -1.0) * pulse

    joints = np.zeros((N_JOINTS, n_frames, 3))
    for joint, parent in list(enumerate(PARENTS))[1:]:
        (x, y, z), cos, sin = _BONES[joint], np.cos(bends[parent]), np.sin(bends[parent])
        joints[joint] = joints[parent] + np.stack([np.full(n_frames, x), y * cos + z * sin, z * cos - y * sin], 1)
        bends[joint] += bends[parent]
    joints[..., 1] += lift - joints[..., 1].min(axis=0)

    clip = np.zeros((n_frames, WIDTH))
    clip[1:, 1] = speed / FPS
    clip[:, 2:8] = [np.cos(turn / FPS), 0, np.sin(turn / FPS), 0, 1, 0]
    clip[0, 2:8] = [1, 0, 0, 0, 1, 0]
    clip[:, 8:74] = joints.transpose(1, 0, 2).reshape(n_frames, -1)
    clip[1:, 74:140] = np.diff(clip[:, 8:74], axis=0)
    clip[:, 140:] = np.tile([1, 0, 0, 0, 1, 0], N_JOINTS)
    return clip


def write_files(folder: Path, n_clips: int) -> list[np.ndarray]:
    """Every third clip is two actions, with a caption for each part and one for the whole."""
    random, clips, actions = np.random.default_rng(0), [], list(CAPTIONS)
    for name in ("motion_data", "texts", "split", "mean_std"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(n_clips):
        action, seconds = actions[number % len(actions)], int(random.integers(2, 5))
        clip, spans = make_clip(action, seconds * FPS, random), [(text, 0, 0) for text in CAPTIONS[action]]
        if number % 3 == 2:
            after = random.choice([other for other in actions if other != action])
            clip = np.concatenate([clip, make_clip(after, 2 * FPS, random)])
            first, second = CAPTIONS[action][0], CAPTIONS[after][0]
            whole = f"{first}, then {second.removeprefix('a person ')}"
            spans = [(whole, 0, 0), (first, 0, seconds), (second, seconds, seconds + 2)]
        np.save(folder / f"motion_data/{number:06d}.npy", clip)
        lines = (f"{text}#{'/X '.join(text.split())}/X#{start:.1f}#{end:.1f}\n" for text, start, end in spans)
        (folder / f"texts/{number:06d}.txt").write_text("".join(lines))
        clips.append(clip)
    (folder / "split/train.txt").write_text("".join(f"{number:06d}\n" for number in range(n_clips)))
    return clips


def write_demo(shards: Path, n_clips: int = N_CLIPS) -> None:
    files, packed = shards / "raw/motion-files", shards / "raw/motion"
    if read_info(packed / "train").get("complete"):
        return
    clips = write_files(files, n_clips)
    frames = np.concatenate(clips)
    mean, std = frames.mean(axis=0), frames.std(axis=0).clip(0.01)
    np.save(files / "mean_std/Mean.npy", mean)
    np.save(files / "mean_std/Std.npy", std)
    error = train_tiny_tae([(clip - mean) / std for clip in clips], files / "tiny_tae.pth")
    print(f"{files / 'tiny_tae.pth'}: trained on the synthetic clips; it explains {1 - error:.0%} of their variance")
    for split in pack_motion([files], packed, ShardLimits(max_samples=16)):
        print(split)
