"""Hugging Face `datasets` and `wids` open our output as it is."""

import pytest

from helpers import counting, load, write_numbered


@pytest.fixture
def output(job):
    write_numbered(job.raw, [6, 3])
    job.write({"a": counting("Scale", tag="a"), "b": counting("sieve", tag="b", rejected=[7])}).run()
    return job.out


KEPT = [0, 1, 2, 3, 4, 5, 6, 8]


def test_datasets(output, tmp_path):
    import datasets

    rows = datasets.load_dataset(str(output), split="train", cache_dir=str(tmp_path / "cache"))
    assert [(row["txt"], row["a.npy"]) for row in rows] == [(f"sample {n}", [2 * n] * 3) for n in KEPT]


def test_wids(output, tmp_path):
    import wids

    rows = wids.ShardListDataset(
        str(output / "dataset_info.json"), cache_dir=str(tmp_path / "cache"), transformations=[]
    )
    assert [load(rows[at][".a.npy"].read())[0] for at in range(len(rows))] == [2 * n for n in KEPT]
