"""From a folder of clips and captions to training batches and exported files."""

import hashlib
import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

from demo import motion as demo
from helpers import ROOT, Job, cli, load, npy, read_tar, write_tar
from wdsproc import Blend, MotionCodec, MotionDataset, SampleError, UsageError, make_loader
from wdsproc.convert.motion.captions import parse_clip_line
from wdsproc.models.tae import TaeDecoder, TaeEncoder, read_checkpoint

DATA = ROOT / "tests/data/motion"
CASES = json.loads((DATA / "caption_cases.json").read_text())
MINI = "sentence-transformers/all-MiniLM-L6-v2"
# Where MotionStreamer crashes, gives rows that are not the caption's, or does not know the id: what is usable.
USABLE = {
    "000005": [(["runs over"], [15, 26], 0)],
    "000006": [(["good span"], [7, 22], 0)],
    "000007": [],
    "000013": [(["a person sits"], [0, 21], 0)],
    "000014": [(["pose #2 is held"], [0, 21], 0)],
    "seq4": [(["jump"], [0, 23], 10)],
}


def write_source(folder, clips, split="train"):
    """From id to frames and caption file. Ids that start with seq make a stream folder."""
    is_stream = next(iter(clips)).startswith("seq")
    names = (f"{split}_stream", f"{split}_stream_text") if is_stream else ("motion_data", "texts", "split")
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for id, (frames, text) in clips.items():
        np.save(folder / names[0] / f"{id}.npy", np.random.default_rng(frames).normal(size=(frames, 272)))
        (folder / names[1] / f"{id}.txt").write_bytes(text.encode())
    if not is_stream:
        (folder / f"split/{split}.txt").write_text("\n".join(clips))
    return folder


def packed(folder):
    members = {name: data for path in sorted(folder.glob("*.tar")) for name, data in read_tar(path).items()}
    return members, json.loads((folder / "dataset_info.json").read_text())["pack_report"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("cases"))
    sources = [
        write_source(
            job.folder / name, {c["id"]: (c["frames"], c["text"]) for c in CASES if c["id"].startswith("seq") == stream}
        )
        for name, stream in (("humanml3d_272", False), ("babel_272_stream", True))
    ]
    cli("pack", "motion", *sources, job.raw, "--max-samples", "5")
    np.save(job.folder / "Mean.npy", np.zeros(272))
    np.save(job.folder / "Std.npy", np.ones(272))
    tae = {
        "use": "motion",
        "from": "motion.npy",
        "checkpoint": str(DATA / "tiny_tae.pth"),
        "mean": "Mean.npy",
        "std": "Std.npy",
    }
    text = {"use": "text", "from": "captions.json:[].caption", "model": MINI}
    job.write({"tae": tae | {"latent": "sample"}, "t5": text}, input="raw/train").run()
    return job


@pytest.fixture(scope="module")
def embed():
    return SentenceTransformer(MINI, device="cpu").encode


@pytest.mark.parametrize(("recipe", "max_rows"), [("t2m_272", None), ("t2m_babel_272", 78)])
def test_every_case_gives_motionstreamers_captions_and_rows(cases, recipe, max_rows):
    dataset, found = MotionDataset(cases.out, max_rows=max_rows), {case["id"]: [] for case in CASES}
    for entry in dataset.entries:
        (sample,) = dataset.samples.read([entry[:2]])
        captions = [sample["captions"][place]["caption"] for place in entry.captions]
        found[sample["__key__"]].append((captions, [entry.rows.start, entry.rows.stop], entry.history))
    for case in CASES:
        if recipe == "t2m_babel_272" or not case["id"].startswith("seq"):
            expected = USABLE.get(case["id"])
            if expected is None:
                expected = [(it["captions"], it["rows"], it.get("history_rows", 0)) for it in case[recipe]]
            assert sorted(found[case["id"]]) == sorted(expected), case["case"]
    assert dataset.left_out["clips over max_rows"] == (max_rows is not None)


def test_pack_keeps_every_caption_and_reports_the_rest(cases):
    members, report = packed(cases.raw / "train")
    assert members["M000003.motion.npy"] == (cases.folder / "humanml3d_272/motion_data/M000003.npy").read_bytes()
    assert json.loads(members["seq_1.meta.json"]) == {"id": "seq_1", "source": "babel_272_stream"}
    assert json.loads(members["seq_1.captions.json"]) == [
        {"caption": "sit down", "start": 0, "end": 0, "history_frames": 37}
    ]
    assert [it["caption"] for it in json.loads(members["000004.captions.json"])] == ["first wording", "second wording"]
    assert {kind: [item.split("/")[1].split(":")[0] for item in items] for kind, items in report.items()} == {
        "unusable spans": ["000005", "000006", "000007"],
        "clips packed without a caption": ["000007", "seq_3"],
        "clips under --min-frames": ["000008"],
        "unusable caption lines": ["seq_3"],
    }


def test_batches_hold_the_rows_and_the_chosen_captions_embedding(cases, embed):
    dataset, stored = MotionDataset(cases.out, caption_dropout=0.25), cases.arrays("tae.npy")
    loader, seen = make_loader(dataset, 5, 0), Counter()
    for batch in loader:
        assert batch["latents"].shape[1:] == (78, 16)
        np.testing.assert_allclose(batch["text"], embed(batch["caption"]), atol=1e-5)
    for _ in range(120):
        for batch in loader:
            seen.update(zip(batch["__key__"], batch["caption"], strict=True))
    assert sum(n for (_, caption), n in seen.items() if not caption) / seen.total() == pytest.approx(0.25, abs=0.04)
    assert (
        25 < seen["000001", "a person walks forward."] < 65 and 25 < seen["000001", "Someone strolls, then stops"] < 65
    )

    items = {item["caption"]: item for item in MotionDataset(cases.out, caption_dropout=0)}
    spin, sit = items["a person spins"], items["sit down"]
    assert (spin["length"], spin["history_length"], sit["length"], sit["history_length"]) == (19, 0, 23, 9)
    assert spin["latents"][:19].tolist() == stored["M000003"][7:26].tolist() and not spin["latents"][19:].any()
    with pytest.raises(UsageError, match=r"no `text` step wrote t6\.npy"):
        MotionDataset(cases.out, text="t6.npy")
    with pytest.raises(SampleError, match="They must be pooled"):
        MotionDataset(cases.out, text="motion.npy", caption_dropout=0)


def test_the_choice_of_captions_resumes_exactly(cases):
    dataset = MotionDataset(cases.out, caption_dropout=0.5)
    expected = [batch["caption"] for batch in make_loader(dataset, 3, 0)]
    stopped, resumed = make_loader(dataset, 3, 2), make_loader(dataset, 3, 1)
    first = [batch["caption"] for batch in islice(stopped, 2)]
    resumed.load_state_dict(stopped.state_dict())
    assert first + [batch["caption"] for batch in resumed] == expected


def test_clips_are_chosen_split_blended_and_grouped(cases):
    def clips(dataset):
        return [(dataset[n]["__key__"], dataset[n]["length"]) for n in range(len(dataset))]

    dataset = MotionDataset(cases.out, max_rows=None)
    babel, other = dataset.where("meta.source LIKE 'babel%'"), dataset.where("meta.source NOT LIKE 'babel%'")
    assert clips(babel) == [clip for clip in clips(dataset) if clip[0].startswith("seq")]
    first, second = (set(dict(clips(part))) for part in dataset.split(0.5, 0.5))
    assert first.isdisjoint(second) and first | second == set(dict(clips(dataset)))
    batches = list(make_loader(Blend([babel, other]), 4, 0, same_shape="latents"))
    assert all(len(set(batch["length"].tolist())) == 1 for batch in batches)
    seen = [clip for batch in batches for clip in zip(batch["__key__"], batch["length"].tolist(), strict=True)]
    assert sorted(seen) == sorted(clips(dataset))


def test_export_latents(cases, tmp_path):
    cli("export", "latents", cases.out, tmp_path / "t2m_272", "--from", "tae.npy")
    stored = cases.arrays("tae.npy")
    assert {path.name: path.read_bytes() for path in (tmp_path / "t2m_272").iterdir()} == {
        f"{key}.npy": npy(rows) for key, rows in stored.items()
    }
    assert np.load(tmp_path / "reference_end_latent_t2m_272.npy").tolist() == stored["000001"][-1:].tolist()
    np.save(tmp_path / "reference_end_latent_other.npy", np.zeros((1, 16)))
    for name, message in (("t2m_272", "already holds"), ("other", "another end latent")):
        assert message in cli("export", "latents", cases.out, tmp_path / name, "--from", "tae.npy", status=2).stderr


def test_export_text_embeddings(cases, tmp_path, embed):
    cli("export", "text-embeddings", cases.out, path := tmp_path / "text_embeddings.npy", "--from", "t5.npy")
    exported = np.load(path, allow_pickle=True).item()
    lists = (json.loads(data) for name, data in cases.members().items() if name.endswith("captions.json"))
    captions = ["", *{entry["caption"] for entries in lists for entry in entries}]
    assert len(exported) == len(captions) and "a person waves at the café " in captions
    rows = [exported[hashlib.sha256(caption.encode()).hexdigest()] for caption in captions]
    np.testing.assert_allclose(rows, embed(captions), atol=1e-5)
    assert rows[0].dtype == np.float32 and rows[0].flags.writeable and b"_core" not in path.read_bytes()
    assert (
        "no pooled `text` step"
        in cli("export", "text-embeddings", cases.out, path, "--from", "tae.npy", status=2).stderr
    )


def test_export_matrix(tmp_path):
    members = {}
    for n, key in enumerate(["a", "b\nc"], 1):
        members |= {f"{key}.x.npy": npy(np.full((2, 3), n, np.float16)), f"{key}.rows.npy": npy(np.full((n, 2), n))}
        members |= {f"{key}.json": json.dumps({"n": [1, 2.5][n - 1], "text": "t"}).encode()}
    shard = write_tar(tmp_path / "s.tar", members)
    for selector, expected, keys in (
        ("x.npy", np.float16([np.full((2, 3), 1), np.full((2, 3), 2)]), "a\nb\\nc\n"),
        ("rows.npy", np.array([[1, 1], [2, 2], [2, 2]]), "a\nb\\nc\nb\\nc\n"),
        ("json:n", np.array([1, 2.5]), "a\nb\\nc\n"),
    ):
        cli("export", "matrix", shard, tmp_path / "m.npy", "--from", selector)
        assert ((tmp_path / "m.npy").read_bytes(), (tmp_path / "m.keys.txt").read_text()) == (npy(expected), keys)
    assert (
        "not an array of numbers"
        in cli("export", "matrix", shard, tmp_path / "n.npy", "--from", "json:text", status=1).stderr
    )
    assert "ends in .npy" in cli("export", "matrix", shard, shard, "--from", "x.npy", status=2).stderr
    assert not (tmp_path / "n.npy").exists()


def test_colliding_ids_get_distinct_keys_and_export_under_their_own(tmp_path):
    line = "a#a/X#0.0#0.0"
    human = write_source(tmp_path / "humanml3d_272", {"1": (40, line), "2.5": (41, line)})
    babel = write_source(write_source(tmp_path / "babel_272", {"1": (8, line)}), {"3": (9, line)}, "val")
    cli("pack", "motion", human, babel, tmp_path / "out")
    assert list(packed(tmp_path / "out/val")[0]) == ["3.captions.json", "3.meta.json", "3.motion.npy"]
    members, _ = packed(train := tmp_path / "out/train")
    lengths = {
        name.removesuffix(".motion.npy"): len(load(data)) for name, data in members.items() if name.endswith(".npy")
    }
    assert lengths == {"1": 40, "humanml3d_272-2-5": 41, "babel_272-1": 8}
    export = ["export", "latents", train, tmp_path / "files", "--from", "motion.npy"]
    assert "would both be 1.npy" in cli(*export, status=2).stderr and not (tmp_path / "files").exists()
    cli(*export, "--source", "humanml3d_272")
    assert sorted(path.name for path in (tmp_path / "files").iterdir()) == ["1.npy", "2.5.npy"]


def test_an_id_stays_a_file_name(tmp_path):
    write_tar(tmp_path / "s.tar", {"k.x.npy": npy([1]), "k.meta.json": b'{"id": "../up"}'})
    cli("export", "latents", tmp_path / "s.tar", tmp_path / "out", "--from", "x.npy")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["%2E.%2Fup.npy"]


def test_untidy_and_broken_sources(tmp_path):
    text = "é one#x/X#0.0#0.0\ntwo#x/X#0.5#1.0\n"
    saved = "\ufeff" + text.replace("\n", "  \r\n\r\n").rstrip()
    source = write_source(tmp_path / "in", {"a": (50, text), "b": (50, saved), "cut": (50, text), "short": (44, text)})
    (source / "split/train.txt").write_bytes("\ufeffa \r\n\r\nb\r\ngone\r\na\r\ncut\r\nshort".encode())
    (source / "motion_data/cut.npy").write_bytes((source / "motion_data/cut.npy").read_bytes()[:-8])
    assert "ids with no clip: 1 (in/gone)" in cli("pack", "motion", source, tmp_path / "out", "--min-frames", 45).stdout
    members, report = packed(tmp_path / "out/train")
    assert members["a.captions.json"] == members["b.captions.json"] and len(members) == 6
    assert sorted(report.values()) == [["in/a"], ["in/cut"], ["in/gone"], ["in/short"]]

    (source / "texts/b.txt").write_bytes(text.encode("latin-1"))
    assert "b.txt is not UTF-8" in cli("pack", "motion", source, tmp_path / "new", status=2).stderr
    np.save(source / "motion_data/a.npy", np.zeros((50, 263)))
    assert "a.npy is 263 wide, not 272" in cli("pack", "motion", source, tmp_path / "new", status=2).stderr
    assert "not a motion dataset" in cli("pack", "motion", tmp_path, tmp_path / "new", status=2).stderr
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("caption", "tokens"),
    [("hold #1", "hold/X #1/X"), ("hold #1", "hold/X 1/X"), ("a/b #1 or #2", "a/X"), ("bare", "")],
)
def test_a_hash_in_a_caption(caption, tokens):
    assert parse_clip_line(f"{caption}#{tokens}#0.0#1.5")["caption"] == caption


def test_a_plain_line_is_a_caption_of_the_whole_clip(tmp_path):
    lines = ["a person walks.", "holds pose #2, then #3.", "spins#spins/X#1.0#2.0", "cut#cut/X", "cut#cut/X#1.0"]
    clips = write_source(tmp_path / "clips", {"1": (80, "\n".join(lines))})
    stream = write_source(tmp_path / "stream", {"seq_1": (80, "sit down\nstand*turn")})
    cli("pack", "motion", clips, stream, tmp_path / "out")
    members, report = packed(tmp_path / "out/train")
    whole = {"start": 0, "end": 0, "history_frames": 0}
    assert json.loads(members["1.captions.json"]) == [
        {"caption": "a person walks."} | whole,
        {"caption": "holds pose #2, then #3."} | whole,
        {"caption": "spins", "start": 1, "end": 2, "history_frames": 0},
    ]
    assert json.loads(members["seq_1.captions.json"]) == [{"caption": "sit down"} | whole]
    assert [line.rpartition(": ")[2] for line in report["unusable caption lines"]] == [*lines[3:], "stand*turn"]


@pytest.mark.slow
def test_the_demos_clips_follow_their_captions_and_its_tae_is_trained(tmp_path):
    random = np.random.default_rng(0)
    walk, jump = (MotionCodec.joints(demo.make_clip(action, 90, random)) for action in ("walk", "jump"))
    assert walk[-1, 0, 2] > 3 and walk[..., 1].min(axis=1).max() < 1e-6
    assert abs(jump[-1, 0, 2]) < 1e-6 and jump[..., 1].min(axis=1).max() > 0.3

    demo.write_demo(tmp_path, n_clips=16)
    files = tmp_path / "raw/motion-files"
    mean, std = (np.load(files / f"mean_std/{name}.npy") for name in ("Mean", "Std"))
    unseen = torch.tensor((demo.make_clip("squat", 60, random) - mean) / std, dtype=torch.float32)[:, None]
    weights = read_checkpoint(files / "tiny_tae.pth")
    decoded = TaeDecoder(weights, 3)(TaeEncoder(weights, 3)(unseen)[0])
    assert (decoded - unseen).square().mean() < 0.3 * unseen.square().mean()
