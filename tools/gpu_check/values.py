"""The device's values against the CPU's, also with two workers on it and after it runs out of memory."""

from pathlib import Path

import numpy as np

import wdsproc
from bench.data import captions, mixed_photos, sequences, short_videos, write_samples
from gpu_check.material import Material, clips
from wdsproc.analysis.goal import GoalOptions, make_goal
from wdsproc.format.samples.arrays import encode_npy
from wdsproc.format.samples.selectors import Selector

_N_SAMPLES = 16
_OWN = Path(__file__).with_name("own_steps.py")
FLOAT32, BFLOAT16 = 1e-5, 5e-2  # Of a field's scale.


def check(material: Material) -> bool:
    raw, folder = _write_input(material), material.folder
    make_goal(raw, folder / "goal", Selector("emb.npy"), GoalOptions())
    steps = {name: step | {"precision": "float32"} for name, step in material.steps.items()} | {
        "reward": {"use": "reward", "from": "emb.npy", "goal": folder / "goal"},
        "nearest": {"use": "neighbors", "from": "emb.npy", "reference": raw},
        "own": {"use": f"{_OWN}:Greedy", "from": "emb.npy"},
    }
    steps["photos"] = steps["dinov2"] | {"from": "photo.jpg", "features": "patches"}
    steps["videos"] = steps["dinov2"] | {"from": "mp4", "stride": 4}
    eager = {name: {key: it for key, it in step.items() if key != "compile"} for name, step in steps.items()}
    material.run(raw, "cpu", eager, device="cpu")
    halved = {name: steps[name] | {"precision": "bfloat16"} for name in ("t5", "dinov2")}
    material.run(raw, "bfloat16", halved)
    summary, messages = material.run(raw, "device", steps, workers=2)
    print("Values against the CPU's, as the largest difference over the field's scale")
    verdicts = [_say("two workers on the device", len(summary.workers) == 2 and summary.n_out == _N_SAMPLES)]
    verdicts.append(_say("a step's batch is halved when memory runs out", "own: out of memory" in messages))
    for field in wdsproc.ShardDataset(folder / "cpu").info["fields"]:
        verdicts.append(compare(folder / "device", field, FLOAT32))
    verdicts += [compare(folder / "bfloat16", f"{name}.npy", BFLOAT16) for name in halved]
    if material.device != "cpu" and not material.is_tiny:
        capped = {"cap": {"use": f"{_OWN}:SmallCard", "from": "emb.npy"}, "dinov2": eager["dinov2"]}
        verdicts.append(
            _say("DINOv2 goes on in half a gigabyte", "out of memory" in material.run(raw, "capped", capped)[1])
        )
        verdicts.append(compare(folder / "capped", "dinov2.npy", FLOAT32))
    return all(verdicts)


def _write_input(material: Material) -> Path:
    random, samples = np.random.default_rng(0), []
    for drawn, caption, clip in zip(sequences(), captions(_N_SAMPLES), clips(_N_SAMPLES), strict=True):
        frames = [(field, data) for field, data in drawn.items() if field.endswith(".jpg")]
        arrays = {"motion.npy": clip, "action.npy": random.random((8, 4)), "emb.npy": random.normal(size=(9, 32))}
        members = {field: encode_npy(array) for field, array in arrays.items()} | {"txt": caption.encode()}
        members |= {"photo.jpg": mixed_photos()[len(samples)]["jpg"]} | short_videos()[len(samples)]
        samples.append(dict(frames[: 2 if material.is_tiny else 16]) | members)
    return write_samples(material.folder / "raw", samples, _N_SAMPLES // 2)


def compare(output: Path, field: str, tolerance: float) -> bool:
    found, expected = _beside_the_cpus(output, field)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    return _say(f"{output.name}, {field}: {error:.1e}, allowed {tolerance:.0e}", bool(error <= tolerance))


def compare_codes(output: Path, field: str, allowed_share: float) -> bool:
    found, expected = _beside_the_cpus(output, field)
    share = np.mean(found != expected)
    return _say(
        f"{output.name}, {field}: {share:.2%} differ, allowed {allowed_share:.0%}", bool(share <= allowed_share)
    )


def _beside_the_cpus(output: Path, field: str) -> tuple[np.ndarray, np.ndarray]:
    """With the same field of the output beside it that the CPU wrote, for as many samples as that has."""
    ours, of_cpu = (wdsproc.ShardDataset(folder, {"value": field}) for folder in (output, output.with_name("cpu")))
    found, expected = (
        np.concatenate([dataset[at]["value"].double().numpy().ravel() for at in range(len(of_cpu))])
        for dataset in (ours, of_cpu)
    )
    return found, expected


def _say(what: str, is_right: bool) -> bool:
    print(f"  {what:<60}{'ok' if is_right else 'WRONG'}", flush=True)
    return is_right
