"""Receives what an upload consists of: the list of its files, and then those that differ.

Each upload has a folder in the node's inbox, where a file is named by its checksum.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import IO

from gpunode.common import files, listings
from gpunode.common.params.custom import Listing
from gpunode.common.step_errors import NeedsFiles, StepError
from gpunode.node.job.context import Job


class Damaged(StepError):
    """A file in the inbox is not what was sent."""


def _folder(job: Job) -> Path:
    return job.layout.inbox / job.name


def _lists(job: Job) -> Path:
    return job.layout.steps / job.name / "lists"


def known_listing(job: Job, digest: str) -> Listing | None:
    """Returns the list with this digest, if the node has it."""
    if (kept := listings.read(_lists(job) / digest, digest)) is not None:
        return kept
    recorded = listings.within(job.record.get("params", {}))
    return recorded if recorded is not None and listings.digest_of(recorded) == digest else None


def listing(job: Job, digest: str) -> Listing:
    """Returns the list with this digest and keeps it for later checks, or asks for it."""
    if (found := known_listing(job, digest)) is None:
        found = listings.read(_folder(job) / listings.NAME, digest)
    if found is None:
        raise NeedsFiles([f"{job.name}/{listings.NAME}"])
    files.write(_lists(job) / digest, listings.encoded(found).decode(), 0o600)
    return found


def forget_lists(job: Job, but: str | None) -> None:
    """Drops earlier lists. They are needed until the run that replaces them is on record."""
    for path in files.children(_lists(job)):
        if path.name != but:
            path.unlink()


def demand(job: Job, checksums: Collection[str]) -> None:
    """Asks the operator for those of the files that have not arrived."""
    arrived = os.listdir(_folder(job)) if _folder(job).is_dir() else ()
    if missing := set(checksums).difference(arrived):
        raise NeedsFiles([f"{job.name}/{sha256}" for sha256 in sorted(missing)])


def copy(job: Job, sha256: str, target: IO[bytes]) -> None:
    """Writes out a file that has arrived. It is verified, since a power cut may have torn it."""
    source, digest = _folder(job) / sha256, hashlib.sha256()
    with source.open("rb") as sent:
        while block := sent.read(files.BLOCK):
            digest.update(block)
            target.write(block)
    if digest.hexdigest() != sha256:
        raise Damaged("a file was damaged on the node's disk; run pulumi up again")


def clear(job: Job) -> None:
    files.remove(_folder(job))
