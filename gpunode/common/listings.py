"""Names the list of an upload's files by a digest, which is all that the state holds of it.

The list itself goes from the operator's machine to the node over SSH, when the node asks for it.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict, cast

from gpunode.common.params.custom import Listing, Upload

NAME = "list"  # by which a node asks for the list, as it asks for a file by its checksum


class _FirstReleaseUpload(TypedDict, total=False):
    files: Listing


def encoded(listing: Listing) -> bytes:
    """Returns the bytes that the digest is taken of. Stored digests depend on this form."""
    return json.dumps(listing, sort_keys=True, separators=(",", ":")).encode()


def digest_of(listing: Listing) -> str:
    return hashlib.sha256(encoded(listing)).hexdigest()


def read(path: Path, digest: str) -> Listing | None:
    """Returns the list that a file holds, if it is the one with this digest."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return cast(Listing, json.loads(data)) if hashlib.sha256(data).hexdigest() == digest else None


def within(params: Mapping[str, object]) -> Listing | None:
    """Returns the list that release 0.1.0 kept in an upload's parameters."""
    return cast(_FirstReleaseUpload, params.get("upload", {})).get("files")


def upgraded(params: Mapping[str, object]) -> Mapping[str, object]:
    """Returns any step's stored parameters as they are written today, without such a list."""
    if (listing := within(params)) is None:
        return params
    kept = {key: value for key, value in cast(Upload, params["upload"]).items() if key != "files"}
    return {**params, "upload": {**kept, "digest": digest_of(listing), "count": len(listing)}}
