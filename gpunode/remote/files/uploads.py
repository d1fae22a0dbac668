"""Sends a node what it lacks of an upload. Small files travel many to a call."""

import base64
import functools
import hashlib
import io
import itertools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from gpunode.common import listings
from gpunode.common.params.step import StepRequest
from gpunode.node.rpc.transfer import CHUNK
from gpunode.plan import uploads
from gpunode.plan.steps import kinds
from gpunode.remote.client import NodeFiles
from gpunode.remote.errors import NodeError

_MOST_IN_A_CALL = 1000

_reading = threading.Lock()  # all nodes' threads ask at once


def _changed(path: Path) -> NodeError:
    return NodeError(f"{path} changed after the preview; run pulumi up again")


class Source:
    """The files of an upload as the plan saw them, each by the name that a node asks for."""

    def __init__(self, written: str, digest: str, mode: str | None, project: Path) -> None:
        self._root, self._digest = uploads.source_of(written, project), digest
        if (listing := uploads.planned_listing(written, digest, mode, project)) is None:
            raise _changed(self._root)
        self._list = listings.encoded(listing)
        self._paths = {file["sha256"]: uploads.local_name(name) for name, file in listing.items()}

    def checksum(self, name: str) -> str:
        return self._digest if name == listings.NAME else name

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yields the content, and fails at its end if that is not what was planned."""
        if name != listings.NAME and name not in self._paths:
            raise NodeError(
                f"the node asks for {name}, which is no file of this step; run pulumi up again"
            )
        path, digest = self._root / self._paths.get(name, ""), hashlib.sha256()
        try:
            file: IO[bytes] = io.BytesIO(self._list) if name == listings.NAME else path.open("rb")
            with file:
                while chunk := file.read(CHUNK):
                    digest.update(chunk)
                    yield chunk
        except OSError:
            raise _changed(path) from None
        if digest.hexdigest() != self.checksum(name):
            raise _changed(path)


_sources = functools.lru_cache(maxsize=32)(Source)


def _source_of(step: StepRequest) -> Source:
    upload, written = kinds.CUSTOM.params_of(step)["upload"], kinds.CUSTOM.context_of(step)
    with _reading:
        return _sources(written["upload_from"], upload["digest"], upload.get("mode"), Path.cwd())


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def send(
    step: StepRequest,
    unsent: set[str],
    node: NodeFiles,
    inbox: str,
    progress: Callable[[str], None],
) -> None:
    """Puts files in the node's inbox, and takes each out of `unsent` once it is there."""
    source, prefix = _source_of(step), f"{step['name']}/"
    batch, batch_bytes, sent_bytes = dict[str, str](), 0, 0

    def count(size: int) -> None:
        nonlocal sent_bytes
        sent_bytes += size
        progress(f"uploading: {sent_bytes / 1e6:,.0f} MB sent, files to go: {len(unsent):,}")

    for wanted in (ordered := sorted(unsent)):
        name = wanted.removeprefix(prefix)
        chunks = source.chunks(name)
        if len(first := next(chunks, b"")) < CHUNK:
            batch[name] = _text(first + b"".join(chunks))
            batch_bytes += len(first)
        else:
            path, sha256, offset = f"{inbox}/{prefix}{name}", source.checksum(name), 0
            for chunk in itertools.chain([first], chunks):
                node.write_chunk(path, sha256, offset, _text(chunk))
                offset += len(chunk)
                count(len(chunk))
            node.commit(path, sha256, 0o600)
            unsent.remove(wanted)
        is_due = batch_bytes >= CHUNK or len(batch) == _MOST_IN_A_CALL or wanted == ordered[-1]
        if batch and is_due:
            node.put_files(f"{inbox}/{prefix}", batch)
            unsent.difference_update(prefix + name for name in batch)
            count(batch_bytes)
            batch, batch_bytes = {}, 0
