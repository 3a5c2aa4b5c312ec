"""What a step returns is stored exactly, or its sample is rejected. Only a sample's own errors reject it."""

import errno

import numpy as np
import pytest

import wdsproc
from helpers import encoded, load, npy, picture, write_numbered, write_tar
from wdsproc import RunFailed, UsageError
from wdsproc.convert.export import export_latents, export_matrix
from wdsproc.engine.worker.values import to_members
from wdsproc.errors import SampleError
from wdsproc.format.samples.selectors import Selector
from wdsproc.steps.encoder import Encoder, Prepared, Result
from wdsproc.steps.user.step import UserStep

pytestmark = pytest.mark.usefixtures("worker_in_process")
HASHES = [5, 2**64 - 1, 2**62 + 1, 2**63 + 3]


def stored(value):
    return load(to_members("f", {"": value}, "float32")["f.npy"])


def test_lists_of_64_bit_integers_are_exact():
    for value in (HASHES, [HASHES[:2], HASHES[2:]], [-1, 2**62 + 1]):
        assert stored(value).tolist() == value
    assert stored([np.uint64(2**62 + 1), -1]).tolist() == [2**62 + 1, -1]
    assert stored([np.array([1]), np.array([2**64 - 1], np.uint64)]).tolist() == [[1], [2**64 - 1]]
    assert stored([1, 0.5]).dtype == np.float32


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([-1, 2**63], "no single dtype"),
        ([0.5, 2**60 + 1], "no single dtype"),
        (2**64, "more than 64 bits"),
        ([1, 2**100], "more than 64 bits"),
    ],
)
def test_integers_that_cannot_be_exact_are_rejected(value, message):
    with pytest.raises(SampleError, match=message):
        stored(value)


def test_hashes_are_exact_in_export_and_in_batches(job):
    write_numbered(job.raw, [2, 2])
    source = f"""
        def step(batch):
            hashes = [{HASHES}[int(x[0])] for x in batch]
            return {{"": hashes, "many": [[value] * (1 + int(x[0])) for value, x in zip(hashes, batch)]}}
    """
    job.own(source).run()
    export_matrix(job.out, job.folder / "hashes.npy", Selector("new.npy"))
    assert np.load(job.folder / "hashes.npy").tolist() == HASHES
    with pytest.raises(SampleError, match="float32 would round"):
        export_latents(job.out, job.folder / "latents", Selector("new.npy"))
    dataset = wdsproc.ShardDataset(job.out, fields={"one": "new.npy", "many": "new_many.npy"})
    (batch,) = wdsproc.make_loader(dataset, batch_size=4, shuffle=False, num_workers=0)
    assert batch["one"].tolist() == HASHES
    assert batch["many"].tolist() == [[value] * n + [0] * (4 - n) for n, value in enumerate(HASHES, 1)]


@pytest.mark.parametrize("values", [[-1, 2**63], [0.5, 2**60 + 1]])
def test_values_that_share_no_dtype_are_never_rounded(job, values):
    write_tar(job.raw / "s.tar", {f"{key}.h.npy": npy(value) for key, value in enumerate(values)})
    with pytest.raises(UsageError, match="no single dtype"):
        export_matrix(job.raw, job.folder / "h.npy", Selector("h.npy"))
    (batch,) = wdsproc.make_loader(wdsproc.ShardDataset(job.raw), batch_size=2, shuffle=False, num_workers=0)
    assert [value.item() for value in batch["h.npy"]] == values


def test_hashes_in_json_are_exported_exactly(job):
    write_tar(job.raw / "s.tar", {"a.json": str(HASHES).encode()})
    export_matrix(job.raw, job.folder / "h.npy", Selector("json"))
    assert np.load(job.folder / "h.npy").tolist() == [HASHES]


@pytest.mark.parametrize("result", ["masked", "list(masked)", "masked[:, 0]", "[[row] for row in masked]"])
def test_a_masked_value_rejects_its_sample(job, result):
    write_numbered(job.raw, [3])
    job.own(f"def step(batch):\n    masked = np.ma.masked_equal(batch, 1)\n    return {result}").run()
    assert list(job.arrays()) == ["0000", "0002"] and ".filled(value)" in job.rejected()["0001"]["reason"]


def test_pillows_error_in_a_step_rejects_one_sample(job):
    whole = encoded(picture(0, 64, 64))
    write_tar(job.raw / "s.tar", {"a.bin": whole, "cut.bin": whole[:-200], "junk.bin": b"junk", "z.bin": whole})
    source = """
        import io
        from PIL import Image
        def step(batch): return [np.asarray(Image.open(io.BytesIO(data))).mean() for data in batch]
    """
    job.own(source, "bin", max_rejects=2).run()
    assert list(job.arrays()) == ["a", "z"]
    assert "truncated" in job.rejected()["cut"]["reason"] and "cannot identify" in job.rejected()["junk"]["reason"]


def test_a_format_that_ffmpeg_cannot_convert_rejects_one_sample(job):
    write_numbered(job.raw, [2])
    source = """
        import av
        def step(batch):
            frame = av.VideoFrame(16, 16, "yuv420p")
            frame.colorspace = 8 if batch[0][0] else 1  # YCgCo, or BT.709.
            return [frame.to_ndarray(format="rgb24").shape]
    """
    job.own(source, options={"batch_size": 1}).run()
    assert list(job.arrays()) == ["0000"] and "not supported" in job.rejected()["0001"]["reason"]


@pytest.mark.parametrize("cause", ["TimeoutError('timed out')", "ConnectionRefusedError(111, 'refused')"])
def test_a_network_error_that_a_client_has_wrapped_fails_the_shard(job, cause):
    write_numbered(job.raw, [1])
    source = f"""
        import urllib.error
        def step(batch):
            try:
                raise {cause}
            except OSError as error:
                raise urllib.error.URLError(error)
    """
    with pytest.raises(RunFailed, match="URLError"):
        job.own(source, max_rejects="100%").run()


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_decoders_error_is_the_samples_unless_it_has_an_errno(job, monkeypatch, is_lazy):
    def failing_rows():
        raise error
        yield

    class Decoding(Encoder):
        def prepare_sample(self, values):
            if values[0][0] == 1:
                return Prepared(failing_rows() if is_lazy else list(failing_rows()))
            return Result({"": 1})

    monkeypatch.setattr(UserStep, "load", lambda *_: Decoding())
    write_numbered(job.raw, [3])
    error = OSError(errno.EIO, "Input/output error")
    with pytest.raises(RunFailed, match="Input/output error"):
        job.own("step = None").run()
    error = OSError("broken data stream")
    assert job.run().n_out == 2 and "broken data stream" in job.rejected()["0001"]["reason"]
