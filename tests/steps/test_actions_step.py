"""The step `actions`, `wdsproc fit actions` and `ActionCodec`."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy.fft import dct
from tokenizers import Tokenizer

from helpers import ROOT, cli, load_step, npy, write_tar
from wdsproc import ActionCodec, SampleError, UsageError
from wdsproc.analysis.fit_actions import FitLimits, fit_actions
from wdsproc.steps.builtin.actions.options import ActionOptions

FITTED = ROOT / "tests/data/actions/tokenizer_fitted"
STEP = {"use": "actions", "from": "action.npy", "tokenizer": str(FITTED)}

_random = np.random.default_rng(0)
UNITS, CENTRES = np.array([1, 10, 100, 0.1]), np.array([0, 50, -300, 2])
STATES = (_random.normal(0, 0.3, (60, 4)) * UNITS + CENTRES).astype(np.float32)
CHUNKS = (STATES[:, None] + _random.normal(0, 0.03, (60, 16, 4)).cumsum(axis=1) * UNITS).astype(np.float32)
ROWS = CHUNKS.reshape(-1, 4).astype(float)
STATS = {name: getattr(ROWS, name)(axis=0).tolist() for name in ("min", "max", "mean", "std")}
STATS |= {"q01": np.quantile(ROWS, 0.01, axis=0).tolist(), "q99": np.quantile(ROWS, 0.99, axis=0).tolist()}


def write_chunks(folder, stats=STATS, more=None):
    for shard, numbers in enumerate((range(25), range(25, 60))):
        fields = (("action", CHUNKS), ("state", STATES))
        members = {f"{n:02d}.{field}.npy": npy(values[n]) for n in numbers for field, values in fields}
        write_tar(folder / f"s{shard}.tar", members | (more or {} if shard else {}))
    (folder / "dataset_info.json").write_text(json.dumps({"stats": {"action": stats}} if stats else {}))


def fit(job, name="fitted", stats_only=False, limits=None, **options):
    fit_actions(job.raw, job.folder / name, "action.npy", ActionOptions(**options), limits or FitLimits(), stats_only)
    return json.loads((job.folder / name / "stats.json").read_text())["action"]


def stored(job):
    return [np.stack(list(job.arrays(field).values())) for field in ("fast.npy", "fast_mask.npy")]


def test_from_fit_to_tokens_and_back_with_the_dataset_alone(job):
    write_chunks(job.raw, stats=None)
    assert "60 chunks" in cli("fit", "actions", job.raw, job.folder / "fitted", "--from", "action.npy").stdout
    printed = job.write({"fast": STEP | {"tokenizer": "fitted"}}).cli().stdout
    tokens, mask = stored(job)
    assert (tokens.dtype, tokens.shape, mask.dtype) == (np.int64, (60, 256), bool) and not tokens[~mask].any()

    config = json.loads((job.folder / "fitted/processor_config.json").read_text())
    plain = Tokenizer.from_file(str(job.folder / "fitted/tokenizer.json"))
    low, high = (np.array(STATS[name], np.float32) for name in ("q01", "q99"))
    rounded = np.around(dct(2 * (CHUNKS - low) / (high - low) - 1, axis=1, norm="ortho") * 10).astype(int)
    assert (config["min_token"], config["time_horizon"], config["action_dim"]) == (rounded.min(), 16, 4)
    for row, codes in enumerate(rounded - rounded.min()):
        assert tokens[row, mask[row]].tolist() == plain.encode("".join(map(chr, codes.ravel()))).ids

    shutil.rmtree(job.folder / "fitted")
    codec = ActionCodec.from_dataset(job.out, "fast")
    decoded = codec.decode(torch.from_numpy(tokens), torch.from_numpy(mask))
    assert (np.abs(decoded - CHUNKS) < 0.1 * (high - low)).all()
    assert all(map(np.array_equal, codec.encode(CHUNKS), (tokens, mask)))
    assert np.array_equal(codec.decode(*codec.encode(CHUNKS[3])), decoded[3])
    lengths = np.sort(mask.sum(axis=1))
    assert job.info()["steps"]["fast"]["counts"] == {
        "tokens_median": lengths[29],
        "tokens_p99": lengths[59],
        "tokens_max": lengths[59],
        "cut_chunks": 0,
        "clamped_chunks": 0,
        "clamped_coefficients": 0,
        "horizon": 16,
        "action_dim": 4,
        "reconstruction_error": pytest.approx(np.abs(decoded - CHUNKS).mean()),
    }
    assert f"tokens median: {lengths[29]}, tokens p99" in printed and "reconstruction error" in printed

    for bad_tokens, bad_mask, message in (
        (tokens, None, "chunk 0: the tokens hold"),
        (tokens[0, mask[0]][:-1], None, "a chunk has 16 x 4"),
        (tokens + 5000, mask, "not in the vocabulary"),
    ):
        with pytest.raises(SampleError, match=message):
            codec.decode(bad_tokens, bad_mask)
    with pytest.raises(UsageError, match="whole numbers"):
        codec.decode(CHUNKS[0])


@pytest.mark.parametrize("normalize", ["quantile", "quantile_clipped", "openpi", "mean_std", "min_max"])
def test_each_normalisation_and_its_inverse(tmp_path, normalize):
    (tmp_path / "norm_stats.json").write_text(json.dumps({"norm_stats": {"actions": STATS, "state": {}}}))
    normalizer = load_step(STEP | {"normalize": normalize, "stats": tmp_path / "norm_stats.json"}).normalizer
    s = {name: np.array(values) for name, values in STATS.items()}
    expected = {
        "mean_std": (CHUNKS - s["mean"]) / s["std"],
        "min_max": (CHUNKS - s["min"]) / (s["max"] - s["min"]) * 2 - 1,
    }.get(normalize, (CHUNKS - s["q01"]) / (s["q99"] - s["q01"]) * 2 - 1)
    limit = 1 if normalize == "quantile_clipped" else np.inf
    np.testing.assert_allclose(normalizer.apply(CHUNKS), expected.clip(-limit, limit), atol=1e-4)
    np.testing.assert_allclose(normalizer.undo(expected), CHUNKS, rtol=1e-5, atol=1e-5)


def test_normalisation_is_bit_for_bit_upstreams(reference):
    expected = np.load(reference / "actions/windows.npz")
    for normalize, name in {"quantile": "lerobot", "quantile_clipped": "clipped", "openpi": "openpi"}.items():
        step = load_step(STEP | {"normalize": normalize, "stats": reference / "actions/lerobot_v30/meta/stats.json"})
        assert np.array_equal(step.normalizer.apply(expected["actions"]), expected[f"norm_{name}"])


def test_dims_and_a_state_with_paligemmas_vocabulary(job):
    write_chunks(job.raw)
    settings = {"dims": "1:4", "relative_to": "state.npy", "relative_dims": "1:3"}
    job.write({"fast": STEP | settings})
    with pytest.raises(UsageError, match=r"--stats-only --from action.npy --dims 1,2,3 --relative-to state.npy"):
        job.run()
    moved = CHUNKS[..., 1:] - STATES[:, None, 1:] * np.array([1, 1, 0], np.float32)
    np.testing.assert_allclose(fit(job, **settings)["q99"], np.quantile(moved, 0.99, axis=(0, 1)), rtol=1e-6)
    for other in ({"dims": "0:4"}, {"normalize": "openpi"}, {"relative_dims": [1]}):
        with pytest.raises(UsageError, match=f"fitted with `{next(iter(other))}: "):
            job.write({"fast": STEP | settings | {"tokenizer": "fitted"} | other}).run()

    job.write({"fast": STEP | settings | {"tokenizer": "fitted", "vocabulary": "paligemma"}})
    job.recipe.write_text(job.recipe.read_text().replace("'1:4'", "1:4"))  # To YAML that is 64.
    job.run()
    (tokens, mask), codec = stored(job), ActionCodec.from_dataset(job.out)
    assert tokens[0, :4].tolist() == [2, 4022, 235292, 235248] and tokens[0, mask[0]][-2:].tolist() == [235371, 1]
    decoded = codec.decode(tokens, mask, STATES)
    assert (np.abs(decoded - CHUNKS[..., 1:]) < 0.1 * UNITS[1:]).all()
    assert np.array_equal(codec.decode(tokens[0], job.arrays("fast_code_mask.npy")["00"], STATES[0]), decoded[0])
    with pytest.raises(UsageError, match="give `state`"):
        codec.decode(tokens, mask)


def test_where_statistics_come_from_and_when_they_make_tokens_stale(job):
    write_chunks(job.raw, {name: STATS[name] for name in ("mean", "std")})
    with pytest.raises(UsageError, match=r"no q01 and q99 .* `wdsproc fit actions SHARDS OUT --stats-only"):
        job.write({"fast": STEP}).run()
    fit(job, "stats", stats_only=True)
    assert [path.name for path in (job.folder / "stats").iterdir()] == ["stats.json"]
    assert job.write({"fast": STEP | {"stats": "stats"}}).run().encoded == {"fast": 60}
    counts = job.info()["steps"]["fast"]["counts"]
    (job.raw / "dataset_info.json").write_text(json.dumps({"stats": {"action": STATS}}))
    assert job.write({"renamed": STEP}).run().encoded == {}  # The same numbers, from another place.
    assert job.info()["steps"]["renamed"]["counts"] == counts
    (job.raw / "dataset_info.json").write_text(json.dumps({"stats": {"action": STATS | {"q99": STATS["max"]}}}))
    assert job.run().encoded == {"renamed": 60}


def test_splits_must_share_their_statistics(job):
    write_chunks(job.raw / "train")
    write_chunks(job.raw / "val", STATS | {"q99": STATS["max"]})
    with pytest.raises(UsageError, match="different statistics"):
        job.write({"fast": STEP}, splits=["train", "val"]).run()


def test_chunks_that_are_bad_or_do_not_fit(job):
    bad = {"nan": CHUNKS[0] * np.nan, "flat": CHUNKS[0, 0], "narrow": CHUNKS[0, :, :3], "huge": CHUNKS[0] + 1e9}
    write_chunks(job.raw, more={f"{key}.action.npy": npy(chunk) for key, chunk in bad.items()})
    job.write({"fast": STEP}, max_rejects="100%").run()
    reasons = {key: note["reason"] for key, note in job.rejected().items()}
    words = {"nan": "NaN", "flat": "(H, D)", "narrow": "3 wide", "huge": "quantile_clipped"}
    assert reasons.keys() == words.keys() and all(words[key] in reasons[key] for key in words)

    whole, mask = stored(job)
    limit = int(np.median(mask.sum(axis=1)))
    too_long = mask.sum(axis=1) > limit
    assert job.write({"fast": STEP | {"max_tokens": limit}}, max_rejects="100%").run().n_rejected == 4 + too_long.sum()
    job.write({"fast": STEP | {"max_tokens": limit, "overflow": "truncate"}}, max_rejects="100%").run()
    (tokens, mask), codec, counts = (
        stored(job),
        ActionCodec.from_dataset(job.out),
        job.info()["steps"]["fast"]["counts"],
    )
    assert np.array_equal(tokens, whole[:, :limit]) and counts["cut_chunks"] == too_long.sum() > 0
    with pytest.raises(SampleError):
        codec.decode(tokens, mask)
    error = np.abs(codec.decode(tokens, mask, relaxed=True) - CHUNKS).mean()
    assert counts["reconstruction_error"] == pytest.approx(error)


def test_cut_chunks_of_varying_length_need_their_horizon(job):
    write_tar(job.raw / "s.tar", {f"{n}.action.npy": npy(np.sin(np.arange(n * 2.0)).reshape(n, 2)) for n in (2, 40)})
    job.write({"fast": STEP | {"normalize": "none", "max_tokens": 12, "overflow": "truncate"}}).run()
    (tokens, mask), codec = stored(job), ActionCodec.from_dataset(job.out)
    assert codec.decode(tokens[0], mask[0]).shape == (2, 2)
    assert codec.decode(tokens[1], mask[1], relaxed=True, horizon=40).shape == (40, 2)
    with pytest.raises(UsageError, match="Give `horizon`"):
        codec.decode(tokens[1], mask[1])


def test_fit_samples_skips_padding_and_refuses_a_wild_range(job):
    padding = {"pad.action.npy": npy(CHUNKS[0] + 1e7), "pad.action_is_pad.npy": npy(np.ones(16, bool))}
    write_chunks(job.raw, more=padding | {"cut.action.npy": b"\x93NUMPY"})
    sampled = fit(job, "sampled", stats_only=True, limits=FitLimits(max_chunks=20))
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(sampled[name], STATS[name])
    assert sampled["q99"] != STATS["q99"] and (np.abs(np.subtract(sampled["q99"], STATS["q99"])) < UNITS).all()
    with pytest.raises(UsageError, match="more than --vocab-size"):
        fit(job)
    with pytest.raises(UsageError, match="already holds"):
        fit(job, "sampled")
    assert not (job.folder / "fitted").exists()


def test_fit_on_upstreams_corpus(job, reference):
    corpus = np.load(reference / "actions/fit_corpus.npz")["actions"]
    write_tar(job.raw / "s.tar", {f"{n}.action.npy": npy(chunk) for n, chunk in enumerate(corpus)})
    fit(job, normalize="none")
    ours, theirs = (json.loads((at / "processor_config.json").read_text()) for at in (job.folder / "fitted", FITTED))
    assert ours == theirs
    unseen = np.load(reference / "actions/vectors.npz")["fitted.all_codes_0_to_511.actions"]
    step = load_step(STEP | {"tokenizer": job.folder / "fitted", "normalize": "none", "max_tokens": 2000})
    assert step([list(unseen)], 1)[0].counts["error"] < 0.05  # Upstream's own fit drops bytes of this one.


def test_the_default_tokenizer_comes_by_its_hub_name(job, monkeypatch):
    """From a hub cache that holds the fitted tokenizer under the published one's name."""
    repository, commit = job.folder / "hub/models--physical-intelligence--fast", "a" * 40
    shutil.copytree(FITTED, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(job.folder / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_chunks(job.raw)
    job.write({"fast": {"use": "actions", "from": "action.npy"}}).cli()
    assert job.info()["steps"]["fast"]["revision"] == commit
    assert job.write({"fast": STEP}).run().encoded == {}
