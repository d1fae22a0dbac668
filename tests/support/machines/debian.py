"""Debian's builds of the programs that stand on the other side: minisign and Prometheus."""

import contextlib
import shutil
import subprocess
import tarfile

import httpx

from gpunode.node.serving import loopback
from gpunode.plan.environment import TOOL_VERSIONS
from tests.support import assets
from tests.support.downloads import digest
from tests.support.ports import free_port
from tests.support.stacks import eventually


def installed(name):
    with assets.alone("apt"):
        if not shutil.which(name):
            options = ["-qq", "-o", "DPkg::Lock::Timeout=600", "--no-install-recommends"]
            assets.run("apt-get", *options, "install", name)
    return name


@assets.cached("debian/{}")
def _unpacked(name, path):
    """Not installed, which would start its service."""
    path.mkdir()
    with assets.alone("apt"):
        assets.run("apt-get", "-qq", "download", name, cwd=path)
    assets.run("dpkg", "-x", next(path.glob("*.deb")), path)


def unpacked(name):
    return _unpacked(name) / "usr/bin" / name


@assets.cached("node_exporter.tar.gz")
def _exporter_release(path):
    with tarfile.open(path, "w:gz", compresslevel=1) as tar:
        tar.add(unpacked("prometheus-node-exporter"), "release/node_exporter")


def add_exporter(downloads):
    version, archive = TOOL_VERSIONS["node_exporter"], _exporter_release()
    name = f"node_exporter-{version}.linux-amd64.tar.gz"
    sums = {"sha256sums.txt": f"{digest(archive)}  {name}\n".encode()}
    downloads.add_release("prometheus/node_exporter", f"v{version}", {name: archive, **sums})


@contextlib.contextmanager
def prometheus(configuration):
    """Yields a function that gives the series of a query."""
    port, folder = free_port(), configuration.parent
    with configuration.open("r+") as file:  # only so that the test need not wait a minute
        text = file.read().replace("{", '{"global": {"scrape_interval": "2s"},', 1)
        file.seek(0)
        file.write(text)
    command = [unpacked("prometheus"), f"--config.file={configuration}"]
    command += [f"--web.listen-address=127.0.0.1:{port}", f"--storage.tsdb.path={folder}/data"]

    def series(query):
        reply = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query})
        return [entry["metric"] for entry in reply.json()["data"]["result"]]

    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: process.poll() or loopback.status_of(port, "/-/ready") == 200)
            yield series
        finally:
            process.kill()
