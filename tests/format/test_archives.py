"""zstd shards, and the archives that are not read."""

import struct

import pytest

from helpers import counting, numbered, tar_bytes, write_numbered
from wdsproc import ShardDataset, ShardError, UsageError
from wdsproc.format.dataset.discovery import find_shards
from wdsproc.format.dataset.shard import zstd

SKIPPABLE_FRAME = struct.pack("<II", 0x184D2A50, 4) + b"note"


def frame(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


def with_long_window(data):
    """A frame as `zstd --long=31` begins one, with a window of 2 GiB, and the data in one raw block."""
    return b"\x28\xb5\x2f\xfd\x00\xa8" + (len(data) << 3 | 1).to_bytes(3, "little") + data


def in_pieces(data):
    """As pzstd writes: a skippable frame before each frame."""
    return b"".join(SKIPPABLE_FRAME + frame(data[start : start + 1000]) for start in range(0, len(data), 1000))


def texts(address):
    return [sample["txt"] for sample in ShardDataset(address).stream(shuffle=0)]


def test_zstd_shards_join_an_existing_output(job):
    write_numbered(job.raw, [1])
    job.write({"a": counting("Scale", tag="a")}).run()
    kinds = {"s1.tar.zst": frame, "s2.tzst": in_pieces, "s3.TAR.ZSTD": with_long_window, "s4.tar": frame}
    for number, (name, compress) in enumerate(kinds.items(), 1):
        (job.raw / name).write_bytes(compress(tar_bytes(numbered([number]))))
    assert job.run().encoded == {"a": 4}
    assert list(job.shard_bytes()) == [f"s{number}.tar" for number in range(5)]
    assert numbered(range(5)).items() <= job.members().items()
    assert [ShardDataset(job.raw)[number]["txt"] for number in range(5)] == [f"sample {n}" for n in range(5)]


def test_a_cut_or_damaged_zstd_shard_is_refused(tmp_path):
    first, second = (frame(tar_bytes(numbered([number]))) for number in range(2))
    (path := tmp_path / "s.tar.zst").write_bytes(first + second)
    assert texts(path) == ["sample 0", "sample 1"]
    cuts = [(first + second)[:end] for end in (4, 20, len(first) - 1, len(first) + 2, len(first) + 20, -1)]
    for data in [
        *cuts,
        first + b"?" + second[1:],
        first + second[:-4] + bytes(4),
        frame(tar_bytes(numbered([0]))[:1024]),
    ]:
        path.write_bytes(data)
        with pytest.raises(ShardError, match=r"s\.tar\.zst: the (compressed file|tar) is cut"):
            texts(path)


@pytest.mark.parametrize("scheme", ["", "local://"])
@pytest.mark.parametrize("pattern", ["", "/*", "/**"])
def test_every_archive_that_is_passed_over_is_named_once(job, capsys, scheme, pattern):
    write_numbered(job.raw, [1])
    (job.raw / "s0.tar.zst").write_bytes(frame((job.raw / "s0.tar").read_bytes()))
    (job.raw / "s1.tar.zst").write_bytes(frame(tar_bytes(numbered([1]))))
    archives = ["a.zip", "b.7z", "c.RAR", "d.tar.lz4", "e.tar.gz.001", "f.zst"]
    others = ["s0.tar.idx", "s0.tar.sha256", "s0.parquet", "stats.json.gz", "README.md", ".hidden.zip"]
    for name in archives + others:
        (job.raw / name).write_bytes(b"not read")
    assert texts(f"{scheme}{job.raw}{pattern}") == ["sample 0", "sample 1"]
    unreadable, copies = capsys.readouterr().err.splitlines()
    assert f"passed over {', '.join(f'{scheme}{job.raw}/{name}' for name in archives)}. A shard is" in unreadable
    assert f"passed over {scheme}{job.raw}/s0.tar.zst. A zstd file counts as a copy" in copies


def test_a_folder_of_other_archives_alone_is_named(job, capsys):
    write_numbered(job.raw / "train", [1])
    (job.raw / "val").mkdir()
    (job.raw / "val/a.zip").touch()
    assert texts(job.raw / "*") == ["sample 0"] and "val/a.zip" in capsys.readouterr().err
    with pytest.raises(UsageError, match="no shards"):
        texts(job.raw / "val")
    assert "val/a.zip" in capsys.readouterr().err
    assert texts(job.raw / "*/*.tar") == ["sample 0"] and not capsys.readouterr().err


def test_a_pipe_keeps_the_stem_that_existing_outputs_have():
    stems = [find_shards(f"pipe:zstd -dc {name}")[0].stem for name in ("b.tar.zst", "b.tzst")]
    assert stems[0] == "b" and stems[1].startswith("pipe-")
