"""The manual's page on storage, against a real S3 server."""

import numpy as np

from helpers import ROOT, counting, npy, write_numbered, write_tar
from manual import examples_in, follow
from wdsproc import ShardDataset


def test_the_examples_on_storage(job, bucket):
    _, s3 = bucket
    s3.mkdir("bucket")
    s3.put(str(write_numbered(job.folder / "numbered", [2, 2])), "s3://bucket/raw", recursive=True)
    job.write({"double": counting("Scale", tag="double")}).recipe.rename(job.folder / "job.yaml")
    write_tar(job.folder / "shards/train/0.tar", {"first.dino.npy": npy(np.zeros(384, np.float32))})

    printed = "".join(follow(block, job.folder) for block in examples_in(ROOT / "docs/storage.md"))

    encoded = ShardDataset("s3://bucket/encoded", ["double.npy"])
    assert [encoded[position]["double.npy"][0] for position in range(4)] == [0, 2, 4, 6]
    assert "first torch.Size([384])" in printed
