"""Fetches a file, hashes it as it arrives, and gives it its name if it is right."""

from __future__ import annotations

import contextlib
import errno
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from gpunode.common import files
from gpunode.common.background import in_background
from gpunode.common.step_errors import SourceUnavailable, StepError, Stopped
from gpunode.common.urls import shown
from gpunode.node.install.download.partial import Closed, Partial, discard
from gpunode.node.install.download.source import RangesUnusable, Source, StartOver
from gpunode.node.install.download.transfer import Transfer
from gpunode.node.job.context import Job

_ALGORITHMS = {64: "sha256", 128: "sha512"}
_MOST_STARTS = 4
_FULL = (errno.ENOSPC, errno.EDQUOT)

Consumer = Callable[[IO[bytes]], None]


class _Wrong(Exception):
    def __init__(self, problem: str, may_be_mixed: bool) -> None:
        super().__init__(problem)
        self.may_be_mixed = may_be_mixed


def fetch(
    job: Job,
    url: str,
    target: Path,
    digest: str | None,
    token: str | None = None,
    *,
    consume: Consumer | None = None,
) -> str:
    """Makes `target` hold the file at `url`, and returns its checksum.

    `digest` is the file's SHA-256 or SHA-512, if that is known. `consume` reads the file while it
    arrives, so before it is verified. It is called again if the download has to start over.
    """
    digest = digest.lower() if digest else None
    if digest and target.is_file():
        job.progress(f"verifying {target.name}")
        if files.checksum(target, _ALGORITHMS[len(digest)]) == digest:
            discard(target)
            if consume:
                with target.open("rb") as file:
                    consume(file)
            return digest
    source, in_ranges, starts, was_wrong = Source(url, token), True, 0, False
    while True:
        try:
            return _attempt(job, source, target, digest, in_ranges, consume)
        except _Wrong as wrong:
            discard(target)
            if was_wrong or not wrong.may_be_mixed:
                raise StepError(f"{wrong}; check the address and sha256") from None
            was_wrong, reason = True, str(wrong)
        except StartOver as obstacle:
            lacks_ranges, reason = isinstance(obstacle, RangesUnusable), str(obstacle)
            if not (digest and lacks_ranges):
                discard(target)
            if (starts := starts + 1) == _MOST_STARTS:
                advice = "check the server" if digest else "give its sha256"
                raise SourceUnavailable(f"{reason}; try again, or {advice}") from None
            # A file that seems to change each time may be on servers that tag it differently.
            in_ranges = in_ranges and starts < 2 and not lacks_ranges
        job.note(f"{reason}; starting over")
        source.forget_address()


def _checksum(partial: Partial, algorithm: str) -> str:
    """Reads just behind the connections, and so from the page cache."""
    found = hashlib.new(algorithm)
    with partial.stream() as stream:
        while block := stream.read(files.BLOCK):
            found.update(block)
    return found.hexdigest()


def _consumed(partial: Partial, consume: Consumer) -> Exception | None:
    """Returns the consumer's failure, which counts only if the file proves to be right."""
    try:
        with partial.stream() as stream:
            consume(stream)
    except Stopped:
        raise
    except Exception as error:
        return error
    return None


def _attempt(
    job: Job,
    source: Source,
    target: Path,
    digest: str | None,
    in_ranges: bool,
    consume: Consumer | None,
) -> str:
    url, algorithm = shown(source.url), _ALGORITHMS[len(digest)] if digest else "sha256"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = Partial(target, digest or files.fingerprint(source.url), bool(digest))
        with contextlib.closing(partial):
            job.note(f"{'resuming' if partial.held else 'downloading'} {url}")
            transfer = Transfer(job, source, partial, bool(digest), in_ranges)
            try:
                hashed = in_background(lambda: _checksum(partial, algorithm))
                arrived = in_background(transfer.run)
                arrived.add_done_callback(lambda _: partial.stop())
                complaint = _consumed(partial, consume) if consume else None
                arrived.result()
            finally:
                transfer.abort(Closed())
            job.progress(f"verifying {target.name}")
            partial.flush()  # while the checksum catches up
            found = hashed.result()
            if is_right := digest in (None, found):
                partial.finish()
    except OSError as error:
        advice = "free some space or set models_dir" if error.errno in _FULL else "check the disk"
        path = error.filename or target
        raise StepError(f"cannot write {path}: {error.strerror or error}; {advice}") from None
    if not is_right:
        raise _Wrong(f"{url} has the checksum {found}, not {digest}", transfer.may_be_mixed)
    if complaint:
        raise complaint
    return found
