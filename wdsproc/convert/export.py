"""`wdsproc export`: a field as the files that other people's code reads. Each appears whole or not at all."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np

from wdsproc import terminal
from wdsproc.errors import SampleError, UsageError, name_some
from wdsproc.format.dataset.dataset import Dataset, open_dataset
from wdsproc.format.dataset.info import declared, step_of_field
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.reading import read_samples
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.portable_pickle import encode_object_npy
from wdsproc.format.samples.arrays import decode_npy, encode_npy, npy_header
from wdsproc.format.samples.integers import NO_EXACT_DTYPE, exact_array, exact_dtype
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.addresses import Addresses
from wdsproc.format.storage.atomic import PendingFile, new_folder, write_whole
from wdsproc.format.storage.byte_sources import CHUNK
from wdsproc.steps.base import Contents
from wdsproc.steps.contents import captions_read_by, contents_of
from wdsproc.terminal import count

_Value = TypeVar("_Value")
_META = Selector("meta.json")
_NO_SAMPLES = "there is no sample to export. `wdsproc inspect` shows whether the samples were filtered or rejected"


def export_latents(shards: Addresses, output: Path, selector: Selector, source: str | None = None) -> str:
    """Write `<id>.npy` for each sample.

    The end latent goes beside the folder, because trainers read every file inside.
    """
    dataset = open_dataset(shards)
    OutputFolder(output).require_empty()
    end_latent = (step_of_field(dataset.info, selector.text) or {}).get("constants", {}).get("end_latent")
    end_path = output.with_name(f"reference_end_latent_{output.name}.npy")
    end_row = np.array([end_latent], np.float32)
    if end_latent and end_path.exists() and not np.array_equal(decode_npy(end_path.read_bytes()), end_row):
        raise UsageError(f"{end_path} holds another end latent. Move it, or name another folder")

    owners: dict[str, str] = {}
    with new_folder(output) as staged:
        for key, (meta, latents) in _each(dataset, lambda sample: (_meta(sample), _latents(selector, sample))):
            if source is not None and meta.get("source") != source:
                continue
            name, owner = _file_name(str(meta.get("id", key))), f"{key} from {meta.get('source', 'the shards')}"
            if name.lower() in owners:  # Some file systems ignore case.
                raise UsageError(f"{owners[name.lower()]} and {owner} would both be {name}. Choose one with --source")
            owners[name.lower()] = owner
            (staged / name).write_bytes(encode_npy(latents))
        if not owners and source:
            raise UsageError(f"there is no sample to export whose source is {source}. Check --source against meta.json")
        if not owners:
            raise UsageError(_NO_SAMPLES)
        if end_latent:
            write_whole(end_path, encode_npy(end_row), output.parent)
    return f"{output}: {count(len(owners), 'file')}" + (f"\n{end_path}: the end latent" if end_latent else "")


def export_text_embeddings(shards: Addresses, output: Path, selector: Selector, captions: str | None = None) -> str:
    """Write a pickled dict from the SHA-256 of each caption, including the empty one, to its float32 embedding."""
    dataset = open_dataset(shards)
    step = step_of_field(dataset.info, selector.text)
    if step is None or contents_of(step) != Contents("embedding", "text", is_pooled=True):
        written = [field for step in declared(dataset.info, "steps").values() for field in step["fields"]]
        raise UsageError(
            f"no pooled `text` step wrote {selector.text}. Steps wrote: {name_some(written) or 'nothing'}. "
            "Give --from the field of such a step, or use `export matrix`"
        )
    texts = captions_read_by(step, captions)

    def pairs(sample: Sample) -> list[tuple[str, np.ndarray]]:
        found, rows = texts.read(sample), selector.read(sample)
        if isinstance(found, str) and rows.ndim == 1:
            return [(found, rows)]
        if not (isinstance(found, list) and rows.ndim == 2 and len(found) == len(rows)):
            raise SampleError(f"{texts.text} does not give one caption for each row of {selector.text}")
        return list(zip(found, rows, strict=True))

    embeddings = {_sha256(""): np.array(step["constants"]["empty_embedding"], np.float32)}
    for _, found in _each(dataset, pairs):
        for caption, row in found:
            embeddings.setdefault(_sha256(caption), row.astype(np.float32))
    write_whole(output, encode_object_npy(embeddings), output.parent)
    return f"{output}: {count(len(embeddings), 'caption')}, with the empty one"


def export_matrix(shards: Addresses, output: Path, selector: Selector) -> str:
    """Write one array with a row for each sample. If the first axis varies, the samples are concatenated along it."""
    dataset, keys_path = open_dataset(shards), output.with_suffix(".keys.txt")
    output.parent.mkdir(parents=True, exist_ok=True)
    keys: list[str] = []
    kinds: dict[tuple[np.dtype, tuple[int, ...]], int] = {}  # A number for each distinct dtype and shape.
    kind_of: list[int] = []  # That number for each sample.
    extremes: dict[np.dtype, np.ndarray] = {}
    # The arrays wait in a temporary file, because the header needs a dtype and shape that are known only at the end.
    with tempfile.TemporaryFile(dir=output.parent, buffering=CHUNK) as spool, PendingFile(output.parent) as file:
        for key, array in _each(dataset, lambda sample: _numbers(selector, sample)):
            keys.append(terminal.printable(key).replace("\n", r"\n"))
            kind_of.append(kinds.setdefault((array.dtype, array.shape), len(kinds)))
            extremes[array.dtype] = _extremes(array, extremes.get(array.dtype))
            spool.write(array.tobytes())
        if not keys:
            raise UsageError(_NO_SAMPLES)
        dtypes, shapes = zip(*kinds, strict=True)
        if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
            raise UsageError(
                f"{selector.text} varies in more than its first axis: {name_some(map(str, shapes))}. "
                "`export latents` writes a file for each sample instead"
            )
        declaration = declared(dataset.info, "fields").get(selector.text, {})
        is_ragged = len(set(shapes)) > 1 or None in (declaration.get("shape") or ())[:1]
        rows = [shapes[kind][0] if is_ragged else 1 for kind in kind_of]
        row_shape = shapes[0][1:] if is_ragged else shapes[0]
        dtype, shape = exact_dtype(list(extremes.values())), (sum(rows), *row_shape)
        if dtype is None:
            raise UsageError(f"the samples' {selector.text} hold {NO_EXACT_DTYPE}, so they cannot be one matrix")
        file.write(npy_header(dtype, shape))
        spool.seek(0)
        for kind in kind_of:
            stored = spool.read(int(np.prod(shapes[kind])) * dtypes[kind].itemsize)
            file.write(np.frombuffer(stored, dtypes[kind]).astype(dtype, copy=False).tobytes())
        lines = "".join(f"{key}\n" * n_rows for key, n_rows in zip(keys, rows, strict=True))
        write_whole(keys_path, lines.encode(), output.parent)
        file.publish(output)
    return f"{output}: {dtype} {shape}\n{keys_path}: the key of each row"


def _each(dataset: Dataset, read: Callable[[Sample], _Value]) -> Iterator[tuple[str, _Value]]:
    """Yield each sample's key with what `read` makes of it. An error names the shard and the key."""
    for sample, location in read_samples(dataset, "export"):
        with error_context(f"{location}: key {sample.key}"):
            value = read(sample)
        yield sample.key, value


def _numbers(selector: Selector, sample: Sample) -> np.ndarray:
    value = selector.read(sample)
    try:
        if (array := exact_array(value)).dtype.kind in "biufc":
            return array
    except ValueError:  # Lists of different lengths.
        pass
    raise SampleError(f"{selector.text} is not an array of numbers")


def _latents(selector: Selector, sample: Sample) -> np.ndarray:
    array = _numbers(selector, sample)
    latents = array.astype(np.float32)
    if array.dtype.kind in "iu" and latents.tolist() != array.tolist():
        raise SampleError(f"{selector.text} holds integers that float32 would round. `export matrix` keeps them")
    return latents


def _extremes(array: np.ndarray, so_far: np.ndarray | None) -> np.ndarray:
    """Track the lowest and highest integer, which decide the dtypes that can hold them all. Floats add nothing."""
    so_far = np.empty(0, array.dtype) if so_far is None else so_far
    if array.dtype.kind not in "iu" or not array.size:
        return so_far
    values = np.append(so_far, array)
    return np.array([values.min(), values.max()])


def _meta(sample: Sample) -> dict[str, Any]:
    meta = _META.read(sample) if _META.positions(sample.fields) else {}
    return meta if isinstance(meta, dict) else {}


def _file_name(id: str) -> str:
    """Name a sample's file after its id, escaping only what would make it a path or a hidden file."""
    safe = "".join(
        quote(char, safe="", errors="replace") if char in "/\\" or not char.isprintable() else char for char in id
    )
    if safe.startswith("."):
        safe = "%2E" + safe[1:]
    return f"{safe}.npy"


def _sha256(caption: str) -> str:
    return hashlib.sha256(caption.encode()).hexdigest()
