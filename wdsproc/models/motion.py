"""The 272 numbers of a motion frame, and how a caption's span maps to latent rows. No torch here."""

import numpy as np

WIDTH = 272
FPS = 30
FRAMES_PER_LATENT = 4
N_JOINTS = 22
PARENTS = [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19]  # Of each joint, in SMPL's order.


def joint_positions(motion: np.ndarray) -> np.ndarray:
    """Convert motion in its own units (T, 272) to joint positions (T, 22, 3) in metres, with y up.

    A frame begins with the root's step on the ground (2 numbers), its turn as the first two rows of a rotation matrix
    (6), and the joints' positions relative to the root's heading (66).
    """
    motion = np.asarray(motion, np.float64)
    first = _unit(motion[:, 2:5])
    second = _unit(motion[:, 5:8] - first * np.sum(first * motion[:, 5:8], axis=1, keepdims=True))
    headings = [np.eye(3)]
    for turn in np.stack([first, second, np.cross(first, second)], axis=1):
        headings.append(turn @ headings[-1])
    # A row vector times a matrix is that matrix's transpose times the column.
    steps = np.insert(motion[:, None, 0:2], 1, 0, axis=2) @ np.array(headings)[:-1]
    local = motion[:, 8 : 8 + 3 * N_JOINTS].reshape(-1, N_JOINTS, 3)
    positions: np.ndarray = local @ np.array(headings)[1:] + steps.cumsum(axis=0) * [1, 0, 1]
    return positions


def latent_rows(start: float, end: float, n_rows: int) -> range:
    """The rows of a clip's latents, end row included, for a span in seconds. Both 0 means the whole clip."""
    if start == end == 0:
        return range(n_rows)
    if not (0 <= start < end < float("inf")):
        return range(0)
    return range(n_rows)[int(start * FPS / FRAMES_PER_LATENT) : int(end * FPS / FRAMES_PER_LATENT)]


def wrong_width(width: int) -> str:
    hint = ". The original HumanML3D is 263 wide; this needs its 272 release" if width == 263 else ""
    return f"is {width} wide, not {WIDTH}{hint}"


def _unit(vectors: np.ndarray) -> np.ndarray:
    unit: np.ndarray = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return unit
