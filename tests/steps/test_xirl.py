"""XIRL's embeddings, goal, rewards and tau, against values from its own code."""

import json
import pickle
import re
import shutil

import cv2
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file

from helpers import ROOT, Job, cli, load_step
from wdsproc import Goal, SampleError, UsageError
from wdsproc.analysis.goal import GoalOptions, make_goal
from wdsproc.format.samples.selectors import Selector
from wdsproc.models.xirl import Stretch

DATA = ROOT / "tests/data/video"
EXPECTED, VARIANTS, HEAD = (np.load(DATA / f"{name}.npz") for name in ("expected", "variants", "head"))
FACTS = json.loads((DATA / "expected.json").read_text())
CLIPS = {
    video: np.stack([np.asarray(Image.open(DATA / f"demos/train/{video}/{n}.png")) for n in range(length)])
    for video, length in FACTS["videos"].items()
}
CONFIG = """\
data: {{downstream_action_class: !!python/tuple [], max_vids_per_class: {most}}}
data_augmentation:
  eval_transforms: [global_resize]
  image_size: !!python/tuple [112, 112]
frame_sampler: {{all_sampler: {{stride: {stride}}}}}
model: {{model_type: resnet18_{kind}, embedding_size: 32, normalize_embeddings: {unit}, learnable_temp: {unit}}}
"""
STEP = {"use": "frames", "from": "frame_*.png"}


def close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def write_experiment(folder, kind="linear", unit=False, stride=1, most=-1):
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    rows = 1 if kind == "classifier" else 32
    weights |= {f"fc.{name}": torch.tensor(HEAD[name][:rows]) for name in ("weight", "bias")}
    if kind != "linear_ae":
        tops = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
        new = {top: f"backbone.{number}" for top, number in tops.items()} | {"fc": "encoder"}
        weights = {re.sub(r"^\w+", lambda top: new[top[0]], name): value for name, value in weights.items()}
    weights = {name: value for name, value in weights.items() if not (kind == "features" and "encoder" in name)}
    weights |= {"logit_scale": torch.tensor(HEAD["logit_scale"])} if unit else {}
    (folder / "checkpoints").mkdir(parents=True)
    torch.save({"model": weights, "optimizer": {}}, folder / "checkpoints/1000.ckpt")
    (folder / "checkpoints/200.ckpt").write_text("an older one, cut")
    (folder / "config.yaml").write_text(CONFIG.format(kind=kind, unit=unit, stride=stride, most=most))
    return weights


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("xirl"))
    weights = write_experiment(job.folder / "experiment")
    shapes = {name: list(value.shape) for name, value in weights.items()}
    assert shapes == json.loads((DATA / "state_dict_keys.json").read_text())
    cli("pack", "videos", DATA / "demos", job.raw, "--max-samples", 3)
    job.write({"emb": STEP | {"model": "experiment"}}, input="raw/train").run()
    return job


def goal_of(job, folder, **options):
    make_goal(job.out, folder, Selector("emb.npy"), GoalOptions(**options))
    return np.load(folder / "goal.npz")


def test_the_resize_is_opencvs():
    assert np.array_equal(
        Stretch((112, 112)).resize(torch.tensor(CLIPS["disc/0"]))[0].permute(1, 2, 0), EXPECTED["resized_first_frame"]
    )


def test_a_large_frame_is_shrunk_on_the_host_to_opencvs_bytes():
    frame = np.random.default_rng(0).integers(0, 256, (271, 483, 3), np.uint8)
    assert Stretch((112, 96)).shrinks_on_host(271, 483)
    np.testing.assert_array_equal(Stretch((112, 96)).shrink(frame), cv2.resize(frame, (96, 112)))


def test_embeddings_goal_rewards_and_neighbours(embedded, job):
    found, experiment = embedded.arrays("emb.npy"), embedded.folder / "experiment"
    assert list(found) == list(CLIPS)
    (experiment / "goal_emb.pkl").write_text("XIRL's own")
    assert "Kendall's tau 0.877" in cli("goal", embedded.out, experiment, "--from", "emb.npy", "--length", 9).stdout
    assert (experiment / "goal_emb.pkl.old").read_text() == "XIRL's own" and not embedded.run().workers
    arrays = np.load(experiment / "goal.npz")
    for name in ("goal_emb", "distance_scale", "mean_trajectory"):
        close(arrays[name], EXPECTED[name])
    for name in ("goal_emb", "distance_scale"):
        data = (experiment / f"{name}.pkl").read_bytes()
        assert np.array_equal(pickle.loads(data), arrays[name]) and b"_core" not in data
    assert arrays["goal_emb"].dtype == np.float32

    steps = {"reward": {"goal": str(experiment)}, "neighbors": {"reference": str(embedded.out)}}
    job.write(
        {use: {"use": use, "from": "emb.npy"} | more for use, more in steps.items()}, input=str(embedded.out)
    ).run()
    for video in CLIPS:
        close(found[video], EXPECTED[f"emb/{video}"])
        close(job.arrays("reward.npy")[video], EXPECTED[f"reward/{video}"])
        close(job.arrays("neighbors.npy")[video], EXPECTED[f"nn_average/{video}"])
        assert np.array_equal(job.arrays("neighbors_index.npy")[video], EXPECTED[f"nn_index/{video}"])
    assert job.info()["steps"]["neighbors"]["constants"]["videos"] == list(CLIPS)

    goal = Goal.load(shutil.copytree(experiment, job.folder / "moved"))
    assert goal.reward(CLIPS["disc/0"][0]) == pytest.approx(EXPECTED["reward/disc/0"][0], abs=1e-4)
    close(pickle.loads(pickle.dumps(goal)).reward(CLIPS["stick/2"]), EXPECTED["reward/stick/2"])
    with torch.backends.flags(fp32_precision="ieee"):  # After this, torch refuses to read its older TF32 flags.
        close(goal.reward(CLIPS["stick/2"]), EXPECTED["reward/stick/2"])
    close(goal.subgoal([0, 1 / 16, 1]), EXPECTED["mean_trajectory"][[[0, 0], [0, 1], [8, 8]]].mean(axis=1))
    close(goal.sample_subgoal(np.random.default_rng(1)), goal.subgoal(np.random.default_rng(1).random()))
    with pytest.raises(SampleError, match="uint8"):
        goal.reward(CLIPS["disc/0"][0] / 255)
    (job.folder / "moved/checkpoints/1000.ckpt").write_text("retrained")
    with pytest.raises(UsageError, match="does not have the weights"):
        Goal.load(job.folder / "moved").reward(CLIPS["disc/0"][0])


def test_kendalls_tau_and_the_choice_of_videos(embedded, tmp_path):
    for case in FACTS["kendalls_tau"]:
        arrays = goal_of(embedded, tmp_path, tau_stride=case["stride"], distance=case["distance"])
        tau = json.loads((tmp_path / "goal.json").read_text())["kendalls_tau"]
        assert (tau["mean"], tau["per_class"]) == (pytest.approx(case["mean"]), pytest.approx(case["per_class"]))
    assert len(arrays["mean_trajectory"]) == 7
    close(goal_of(embedded, tmp_path, max_per_class=2)["goal_emb"], VARIANTS["first2/goal_emb"])
    discs = (EXPECTED["emb/disc/0"][-1:] + EXPECTED["emb/disc/1"][-1:]) / 2
    close(goal_of(embedded, tmp_path, classes=["disc"])["goal_emb"], discs)
    with pytest.raises(UsageError, match="The classes are disc, stick"):
        goal_of(embedded, tmp_path, classes=["disk"])


@pytest.mark.parametrize(
    ("variant", "settings"),
    [("normalized/", {"unit": True}), ("features/", {"kind": "features"}), ("", {"kind": "linear_ae"})],
)
def test_other_model_types(tmp_path, variant, settings):
    write_experiment(tmp_path, **settings)
    outcomes = load_step(STEP | {"model": tmp_path})([list(CLIPS.values())], 16)
    for video, outcome in zip(CLIPS, outcomes, strict=True):
        close(outcome.outputs[""], (VARIANTS if variant else EXPECTED)[f"{variant}emb/{video}"])


@pytest.mark.parametrize(
    ("variant", "settings"),
    [("stride2", {"stride": 2}), ("first2", {"most": 2}), ("classifier", {"kind": "classifier"})],
)
def test_the_experiments_config_gives_the_defaults(embedded, job, variant, settings):
    write_experiment(job.folder / "experiment", **settings)
    steps, raw = {"emb": STEP | {"model": "experiment"}}, str(embedded.raw / "train")
    job.write(steps, input=raw).run()
    arrays = goal_of(job, job.folder / "goal")
    for name in ("goal_emb", "distance_scale"):
        close(arrays[name], VARIANTS[f"{variant}/{name}"])
    close(job.arrays("emb.npy")["stick/2"], VARIANTS[f"{variant}/emb/stick/2"])

    # Another stride is the same model, and another head is not.
    goal_of(embedded, job.folder / "linear")
    steps["reward"] = {"use": "reward", "from": "emb.npy", "goal": "linear"}
    if variant == "classifier":
        for name, options in ("the goal", {}), ("the reference", {"use": "neighbors", "reference": str(embedded.out)}):
            with pytest.raises(UsageError, match=f"{name} .* is from other weights"):
                job.write(steps | {"reward": {"from": "emb.npy"} | (options or steps["reward"])}, input=raw).run()
        with pytest.raises(UsageError, match="not made with a checkpoint of"):
            goal_of(job, embedded.folder / "experiment")
        steps["reward"]["goal"] = "goal"
    assert job.write(steps, input=raw).run().encoded == {"reward": 5}
    if variant == "classifier":
        close(job.arrays("reward.npy")["disc/0"], 1 / (1 + np.exp(-VARIANTS["classifier/emb/disc/0"][:, 0])))


def test_missing_and_broken_checkpoints_are_errors(tmp_path):
    write_experiment(tmp_path)
    step, config = STEP | {"model": tmp_path}, (tmp_path / "config.yaml").read_text()
    for options, edit, message in (
        ({"checkpoint": 200}, ("", ""), r"200\.ckpt is cut"),
        ({"checkpoint": "7.ckpt"}, ("", ""), "It has: 200, 1000"),
        ({}, ("size: 32", "size: 16"), r"encoder\.weight of shape \(32, 512\)"),
        ({}, ("_linear", "_features"), r"has encoder\.weight"),
        ({}, ("_linear", "_huge"), r"model\.model_type"),
        ({}, ("[global_resize]", "['normalize::exit()']"), "only global_resize"),
        ({}, ("!!python/tuple []", "!!python/name:os.system ''"), "cannot be read"),
    ):
        (tmp_path / "config.yaml").write_text(config.replace(*edit))
        with pytest.raises(UsageError, match=message):
            load_step(step | options)
    (tmp_path / "config.yaml").write_text(config)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UsageError, match="untrained: true"):
        load_step(step)
    first, second = (load_step(step | {"untrained": True})([[CLIPS["disc/0"]]], 8)[0].outputs[""] for _ in range(2))
    assert np.array_equal(first, second) and first.std(axis=0).min() > 0


def test_xirls_own_config(reference):
    (outcome,) = load_step(STEP | {"model": reference / "video", "untrained": True})([[CLIPS["disc/0"]]], 8)
    assert outcome.outputs[""].shape == (5, 32)
