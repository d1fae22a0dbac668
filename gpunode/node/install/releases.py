"""Fetches files from GitHub releases, and verifies them by the checksums published with them."""

from __future__ import annotations

import platform
import sys
import urllib.parse
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gpunode.common import files
from gpunode.common.checksums import published_digest
from gpunode.common.params.tools import Origin
from gpunode.common.step_errors import SourceUnavailable, StepError
from gpunode.common.urls import is_archive
from gpunode.node.install import download
from gpunode.node.job.context import Job


def for_architecture(x86_64: str, arm64: str) -> str:
    """Returns the word for this node's processor, since each maker spells it differently."""
    return arm64 if platform.machine() in ("aarch64", "arm64") else x86_64


class Asset(NamedTuple):
    url: str
    digest: str
    target: Path  # to which it is downloaded


@dataclass
class Release:
    job: Job
    repository: str
    tag: str
    settings: Origin

    def __post_init__(self) -> None:
        if sys.platform != "linux":
            raise SourceUnavailable("releases are installed on Linux only; use install: conda")

    @property
    def given_archive(self) -> str | None:
        """The archive's name, if `url` is an archive rather than a folder."""
        url: str = self.settings.get("url", "")
        return PurePosixPath(urllib.parse.urlsplit(url).path).name if is_archive(url) else None

    def address(self, name: str) -> str:
        url: str | None = self.settings.get("url")
        if not url:
            tag = urllib.parse.quote(self.tag, safe="")
            url = f"{self.job.context['github']}/{self.repository}/releases/download/{tag}"
        elif name == self.given_archive:
            return url
        elif self.given_archive:  # a signature holds for that one file
            url = url.partition("?")[0].rpartition("/")[0]
        folder, mark, query = url.partition("?")
        return f"{folder.rstrip('/')}/{name}{mark}{query}"

    def asset(self, name: str, checksums: str) -> Asset:
        """Returns the asset `name`, whose checksum the asset `checksums` must list."""
        name = self.given_archive or name
        digest: str | None = self.settings.get("sha256")
        if not digest:
            digest = published_digest(download.read(self.address(checksums))[0], name)
        return self.asset_with(name, digest)

    def asset_with(self, name: str, digest: str | None) -> Asset:
        if not digest:
            raise StepError(
                f"{self.repository} {self.tag} publishes no checksum for {name}; "
                "check the version, or give its sha256"
            )
        target = self.job.layout.cache / files.fingerprint([self.job.name, digest]) / name
        return Asset(self.address(name), digest, target)

    def fetch(self, name: str, checksums: str) -> Path:
        asset = self.asset(name, checksums)
        download.fetch(self.job, asset.url, asset.target, asset.digest)
        return asset.target
