"""Downloads the blobs of a model in an Ollama registry, ahead of Ollama's own pull.

The pull would have to wait for Ollama's installation, and would read each blob a second time to
verify it. It now finds the blobs in its store, and fetches only what this could not.
"""

from __future__ import annotations

import json
import re
from pathlib import Path

from gpunode.common.models.ollama_names import full_name, registry_of
from gpunode.common.step_errors import SourceUnavailable
from gpunode.node.engines.ollama_store import Store
from gpunode.node.install import download
from gpunode.node.job.context import Job

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


def _sizes(job: Job, url: str) -> dict[str, int]:
    """Returns each blob's size by its digest, or nothing if the registry does not tell us."""
    try:
        layers = json.loads(download.read(url, None, job)[0])["layers"]
        return {one["digest"]: one["size"] for one in layers if _DIGEST.fullmatch(one["digest"])}
    except (SourceUnavailable, ValueError, LookupError, TypeError):
        return {}  # Ollama may get through with its key, and otherwise says why not


def _is_needed(blob: Path, size: int) -> bool:
    if blob.with_name(f"{blob.name}-partial").exists():
        return False  # Ollama resumes what it has begun
    return not blob.is_file() or blob.stat().st_size != size


def fetch_blobs(job: Job, name: str, store: Store, folder: Path) -> dict[str, str]:
    """Downloads what the store lacks into `folder`, and returns each file with its SHA-256."""
    _, namespace, model, tag = full_name(name)
    registry = registry_of(name, job.context.get("mirror", {}).get("ollama"))
    url, fetched = f"{registry}/v2/{namespace}/{model}", {}
    for digest, size in _sizes(job, f"{url}/manifests/{tag}").items():
        if not _is_needed(blob := store.blob(digest), size):
            continue
        if any(other.parent != folder for other in folder.parent.glob(f"*/{blob.name}")):
            continue  # it has just come with another model
        checksum = digest.partition(":")[2]
        try:
            download.fetch(job, f"{url}/blobs/{digest}", folder / blob.name, checksum)
        except download.HttpRefusal as error:
            if error.status >= 500 or error.wait:
                raise
            break
        blob.unlink(missing_ok=True)
        fetched[blob.name] = checksum
    return fetched
