"""Files on the Hugging Face Hub, read through their download URLs.

The Hub's own file system lists the folder for every read, and the Hub allows far fewer API calls than downloads.
`system` is that file system, which knows the endpoint and the token.
"""

import hashlib
from typing import Any
from urllib.parse import quote

from wdsproc.format.storage import limits
from wdsproc.format.storage.atomic import Stamp

_SHA256_DIGITS = 64


def read(system: Any, path: str, span: tuple[int, int] | None = None) -> bytes:
    """Download the whole file, or the bytes from the start to the end of `span`."""
    from huggingface_hub import errors, get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers(token=system.token)
    if span:
        headers |= {"Range": f"bytes={span[0]}-{span[1] - 1}", "Accept-Encoding": "identity"}
    response = get_session().get(_download_url(system, path), headers=headers, timeout=limits.read_timeout())
    try:
        hf_raise_for_status(response)
    except errors.GatedRepoError:
        raise
    except errors.RepositoryNotFoundError:  # Its status is 401, because the repository might be a private one.
        raise FileNotFoundError(path) from None
    return response.content


def confirms(system: Any, path: str, stamp: Stamp) -> bool:
    """Whether the download's headers show that the file has this stamp. If they do not, only the API can tell."""
    from huggingface_hub import get_hf_file_metadata

    if path.startswith("buckets/"):  # A bucket is no Git repository, so its files have no blob ID.
        return False
    url = _download_url(system, path)
    found = get_hf_file_metadata(url, token=system.token, timeout=limits.read_timeout(), endpoint=system.endpoint)
    return found.size == stamp.size and _blob_id(found.etag or "", stamp.size) == stamp.version


def _download_url(system: Any, path: str) -> str:
    from huggingface_hub import hf_hub_url, parse_hf_uri

    uri = parse_hf_uri(f"hf://{path}")
    if uri.is_bucket:
        return f"{system.endpoint}/buckets/{uri.id}/resolve/{quote(uri.path_in_repo)}"
    return hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision, endpoint=system.endpoint)


def _blob_id(etag: str, size: int) -> str:
    """Convert a download's ETag to the Git blob ID, which is the version that a listing gives.

    A small file's ETag is that ID already. A large file's is the SHA-256 of its content. Git holds only an LFS pointer
    to a large file, and the pointer's text follows from that hash and the size.
    """
    if len(etag) != _SHA256_DIGITS:
        return etag
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{etag}\nsize {size}\n"
    return hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode(), usedforsecurity=False).hexdigest()
