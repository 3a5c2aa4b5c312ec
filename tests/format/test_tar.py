"""The scanner and the writer, against tarfile, GNU tar and webdataset."""

import io
import random
import subprocess
import tarfile

import pytest
import webdataset
import xxhash

from helpers import read_tar, special, tar_bytes, write_tar
from wdsproc import ShardError
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import FileSource, MemorySource
from wdsproc.format.tar import scan
from wdsproc.format.tar.grouping import scan_index
from wdsproc.format.tar.write import TarWriter, member_header, stored_size

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
NESTED_TAR = tar_bytes({"inner.txt": b"looks like a member"})[:2048]


def samples_of(data):
    source = MemorySource(data)
    index = scan_index(source)
    samples = (index.sample(position, source) for position in range(len(index)))
    return [(one.key, list(zip(one.fields, one.read(range(len(one.fields))), strict=True))) for one in samples]


def random_tar(seed):
    rng = random.Random(seed)
    format = FORMATS[seed % 3]
    members = []
    for number in range(rng.randrange(1, 30)):
        folder = rng.choice(["", "", "", "./", "a.b/", "é 日本/", "d" * 70 + "/" + "e" * 60 + "/"])
        stem = rng.choice(["k", "K k", "ü", "n" * 80] + ["l" * 130] * (format != tarfile.USTAR_FORMAT))
        if rng.random() < 0.2:
            members.append(special(f"folder{number}", tarfile.DIRTYPE))
        for field in rng.sample(["jpg", "txt", "Left.JPG", "1.png", "a.b.c"], rng.randrange(1, 5)):
            info = tarfile.TarInfo(f"{folder}{stem}{number}.{field}")
            info.mtime = rng.choice([0, 1_700_000_000, 1_700_000_000.123])
            info.pax_headers = rng.choice([{}, {}, {"atime": "1.5", "comment": "path=x"}])
            size = rng.choice([0, 1, 511, 512, 513, 5000])
            members.append((info, rng.choice([rng.randbytes(size), bytes(size), b"0" * size, NESTED_TAR])))
    headers = {"comment": "global"} if format == tarfile.PAX_FORMAT and seed % 2 else None
    return tar_bytes(members, format=format, pax_headers=headers)


@pytest.fixture(params=[1 << 20, 4096, 512])
def any_window(request, monkeypatch):
    monkeypatch.setattr(scan, "_WINDOW", request.param)


def test_members_equal_tarfiles(any_window):
    for seed in range(45):
        data = random_tar(seed)
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            expected = [(member.name, tar.extractfile(member).read()) for member in tar if member.isfile()]
        assert [(f"{key}.{field}", value) for key, fields in samples_of(data) for field, value in fields] == expected


def test_grouping_equals_webdatasets(tmp_path):
    for seed in range(45):
        (path := tmp_path / "a.tar").write_bytes(random_tar(seed))
        expected = [
            (sample["__key__"], {field: value for field, value in sample.items() if not field.startswith("__")})
            for sample in webdataset.WebDataset([str(path)], shardshuffle=False)
        ]
        found = samples_of(path.read_bytes())
        assert [(key, {field.lower(): value for field, value in fields}) for key, fields in found] == expected


def test_what_we_write_reads_back_everywhere(tmp_path):
    for seed in range(15):
        source = MemorySource(data := random_tar(seed))
        index, pieces = scan_index(source), []
        writer, expected, sizes = TarWriter(pieces.append), {}, 0
        for position, (key, fields) in enumerate(samples_of(data)):
            sample = index.sample(position, source).pick(range(position % 2, len(fields)))
            sample += Sample.from_bytes(key, {"new.npy": b"n" * position})
            writer.add(sample)
            sizes += stored_size(sample)
            expected |= {f"{key}.{field}": value for field, value in fields[position % 2 :]}
            expected[f"{key}.new.npy"] = b"n" * position
        digest, written_index = writer.finish()
        (path := tmp_path / "a.tar").write_bytes(written := b"".join(pieces))

        assert list(read_tar(path).items()) == list(expected.items())
        assert subprocess.check_output(["tar", "-xOf", path]) == b"".join(expected.values())
        assert (digest, writer.size, sizes + 1024) == (xxhash.xxh3_128_hexdigest(written), len(written), len(written))
        assert written_index.spans.tolist() == scan_index(MemorySource(written)).spans.tolist()


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar", "v7"])
def test_gnu_tars_own_archives_with_a_hard_link(tmp_path, format):
    (tmp_path / "a.txt").write_bytes(b"shared")
    (tmp_path / "b.txt").hardlink_to(tmp_path / "a.txt")
    (tmp_path / "c.txt").symlink_to("a.txt")
    data = subprocess.check_output(["tar", f"--format={format}", "-cf-", "a.txt", "b.txt", "c.txt"], cwd=tmp_path)
    assert samples_of(data) == [("a", [("txt", b"shared")]), ("b", [("txt", b"shared")])]
    assert scan_index(MemorySource(data)).skipped == {"symbolic links and special files": 1}


def test_a_cut_anywhere_before_the_end_marker_is_refused(any_window):
    timed = tarfile.TarInfo("b.txt")
    timed.mtime = 0.5
    data = tar_bytes([("a.txt", b"x" * 600), (timed, bytes(1024)), ("l" * 120 + ".txt", b"z")])
    end = len(data.rstrip(b"\0")) + 511
    for cut in sorted({*range(0, end + 1, 512), *range(1, end + 512, 97)}):
        with pytest.raises(ShardError, match=r"cut|empty|not a tar"):
            samples_of(data[:cut])
    assert len(samples_of(data[: end + 512])) == 3


def test_any_changed_header_byte_is_refused():
    timed = tarfile.TarInfo("b.txt")
    timed.mtime = 0.5
    data = tar_bytes([("a.txt", b"x"), (timed, b"y"), ("c.txt", b"z")])
    for header in (0, 1024, 2048, 3072):
        for byte in [*range(154), *range(156, 512, 7)]:
            damaged = bytearray(data)
            damaged[header + byte] ^= 0x01
            with pytest.raises(ShardError):
                samples_of(bytes(damaged))


def test_a_wiped_header_does_not_pass_for_the_end():
    data = tar_bytes({"a.txt": b"", "b.txt": b"", "c.txt": b""})
    with pytest.raises(ShardError, match="byte 512 is damaged"):
        samples_of(data[:512] + bytes(512) + data[1024:])


def test_sparse_files_and_dangling_links_are_refused(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(1 << 20)
    for format in ("gnu", "posix"):
        with pytest.raises(ShardError, match="sparse"):
            samples_of(subprocess.check_output(["tar", f"--format={format}", "-Scf-", "a.bin"], cwd=tmp_path))
    with pytest.raises(ShardError, match=r"b\.txt is a hard link to a\.txt"):
        samples_of(tar_bytes([special("b.txt", tarfile.LNKTYPE, "a.txt")]))


def test_the_advice_on_a_sparse_member_of_bsdtars_works(tmp_path):
    info = tarfile.TarInfo("GNUSparseFile.0/a.bin")
    records = {"major": "1", "minor": "0", "name": "a.bin", "realsize": "4096"}
    info.pax_headers = {f"GNU.sparse.{keyword}": value for keyword, value in records.items()}
    path = write_tar(tmp_path / "s.tar", [(info, b"2\n0\n512\n4096\n0\n".ljust(512, b"\0") + b"x" * 512)])
    with pytest.raises(ShardError, match=r"^a\.bin is stored as a sparse file.*bsdtar --no-read-sparse") as refusal:
        samples_of(path.read_bytes())
    subprocess.check_call(["tar", "-xf", path], cwd=tmp_path)
    advised = str(refusal.value).split("`")[1].split()
    repacked = subprocess.check_output([*advised, "-cf-", "a.bin"], cwd=tmp_path)
    assert samples_of(repacked) == [("a", [("bin", b"x" * 512 + bytes(3584))])]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_over_eight_gigabytes(tmp_path, format):
    huge = tarfile.TarInfo("a.bin")
    huge.size = 9 << 30
    with (path := tmp_path / "a.tar").open("wb") as file:
        file.write(huge.tobuf(format))
        file.seek(huge.size, io.SEEK_CUR)
        file.write(tar_bytes({"b.txt": b"after"}))
    index = scan_index(source := FileSource(path))
    assert (index.sample(0, source).size, index.sample(1, source).read([0])) == (huge.size, [b"after"])
    assert tarfile.TarInfo.frombuf(member_header("a.bin", huge.size), "utf-8", "strict").size == huge.size


def test_an_oversized_extended_header_is_refused(tmp_path):
    info = tarfile.TarInfo("a.txt")
    info.pax_headers = {"comment": "x" * (2 << 20)}
    with pytest.raises(ShardError, match="WDSPROC_MAX_HEADER_BYTES"):
        scan_index(FileSource(write_tar(tmp_path / "a.tar", [(info, b"")])))
