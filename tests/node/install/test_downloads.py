"""Files, releases and helper programs are downloaded and verified."""

import os
import platform

import pytest

from gpunode.common.step_errors import StepError
from gpunode.node.install import conda, download, tools
from gpunode.node.install.releases import Release
from gpunode.node.job.context import Job
from gpunode.node.layout import Layout
from gpunode.plan.environment import TOOL_VERSIONS
from tests.support.downloads import Downloads

CONTENT = os.urandom(100_000)


@pytest.fixture
def job(tmp_path, downloads):
    versions = {name: {"version": version} for name, version in TOOL_VERSIONS.items()}
    context = {"github": downloads.url, "hub": downloads.url, "tools": versions}
    return Job(Layout("user", tmp_path, tmp_path), "test", {}, {}, context, {})


def test_a_wrong_checksum_leaves_no_file(tmp_path, job, downloads):
    with pytest.raises(StepError, match="has the checksum"):
        download.fetch(job, downloads.add_file("a", CONTENT)["url"], tmp_path / "a", "0" * 64)
    assert list(tmp_path.iterdir()) == []


def test_a_token_does_not_follow_a_redirect_to_another_server(tmp_path, job, downloads):
    with Downloads() as other:
        downloads.redirects["/a"] = other.add_file("a", CONTENT)["url"]
        download.fetch(job, f"{downloads.url}/a", tmp_path / "a", None, "token")
        sent = [server.fetched("/a")[0]["Authorization"] for server in (downloads, other)]
    assert sent == ["Bearer token", None]


def test_a_release_without_a_published_checksum_is_refused(job, downloads):
    downloads.add_release("a/b", "v1", {"x.tgz": CONTENT, "sums": b"0" * 64 + b"  other.tgz\n"})
    with pytest.raises(StepError, match=r"publishes no checksum for x\.tgz"):
        Release(job, "a/b", "v1", {}).fetch("x.tgz", "sums")
    assert not downloads.fetched("x.tgz")


def test_an_arm_node_asks_for_the_arm_release(job, downloads, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(StepError, match="HTTP 404"):
        conda._from_release(job)
    assert downloads.fetched("/micromamba-linux-aarch64.sha256")


@pytest.mark.slow("downloads")
def test_micromamba_comes_from_its_release_where_nobody_has_it(
    tmp_path, job, downloads, monkeypatch
):
    downloads.add_micromamba()
    monkeypatch.setenv("PATH", str(tmp_path))
    conda.create(job, tmp_path / "env", ["ca-certificates"])
    assert downloads.fetched("/micromamba-linux-64")
    assert (tmp_path / "env/ssl/cacert.pem").exists()


@pytest.mark.slow("downloads")
def test_uv_comes_from_pypi_where_its_release_does_not_answer(job):
    assert job.run([tools.uv(job), "--version"], "")[0].split()[1] == TOOL_VERSIONS["uv"]
