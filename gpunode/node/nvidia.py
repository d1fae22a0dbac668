"""Installs NVIDIA's driver and container toolkit from NVIDIA's own packages."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gpunode.node import Json, download, facts, files, packages
from gpunode.node.errors import StepError
from gpunode.node.job import Job, output_of
from gpunode.node.releases import for_architecture

_DRIVERS = "https://developer.download.nvidia.com/compute/cuda/repos"
_TOOLKIT = "https://nvidia.github.io/libnvidia-container"
_SYSTEMS = ("ubuntu2204", "ubuntu2404", "debian12")
_KEYRING = "cuda-keyring_1.1-1_all.deb"
_FIRST_TURING = 0x1E00  # the open modules drive these and newer; Blackwell has no others
_SOURCES = Path("/etc/apt/sources.list.d")
_DRIVER_PACKAGE = re.compile(
    r"(?!.*(container|docker))((lib)?nvidia-|libcuda1|cuda-drivers|linux-\w+-nvidia-|.*-video-nvidia)"
)


def _system() -> str:
    release = facts.os_release()
    name = f"{release['id']}{release['version'].replace('.', '')}"
    if name not in _SYSTEMS:
        raise StepError(
            f"gpunode installs NVIDIA's software only on Ubuntu 22.04, 24.04 and Debian 12, not on "
            f"{release['id']} {release['version']}; install it yourself, or choose another image"
        )
    return name


def _driver_packages() -> list[str]:
    lines = output_of("dpkg-query", "-Wf", "${db:Status-Status} ${Package}\\n").tail
    names = (line.split()[1] for line in lines if line.startswith("installed "))
    return list(filter(_DRIVER_PACKAGE.match, names))


def _add_contrib() -> None:
    """NVIDIA's packages for Debian need a few from there."""
    form = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    lines = output_of("apt-get", "indextargets", "--format", form, "Label: Debian").tail
    targets = [line.split() for line in lines if len(line.split()) == 3]
    if targets and not any(component == "contrib" for _, _, component in targets):
        key = "/usr/share/keyrings/debian-archive-keyring.gpg"
        # apt refuses two entries of one place that disagree on this option.
        is_named = any(key in path.read_text() for path in _SOURCES.glob("*.sources"))
        option = f"[signed-by={key}] " if is_named else ""
        url, release, _ = targets[0]
        files.write(_SOURCES / "gpunode-contrib.list", f"deb {option}{url} {release} contrib\n")


def install_driver(job: Job, settings: Json, replaces: bool) -> None:
    system, devices = _system(), facts.nvidia_devices()
    url = (
        f"{settings.get('url', _DRIVERS).rstrip('/')}/{system}/{for_architecture('x86_64', 'sbsa')}"
    )
    keyring = job.layout.cache / _KEYRING
    download.fetch(job, f"{url}/{_KEYRING}", keyring, settings.get("sha256"))
    packages.install(job, [str(keyring)])
    keyring.unlink()
    if system.startswith("debian"):
        _add_contrib()
    # The pin comes first: without it the packages follow the newest branch.
    headers = f"linux-headers-{os.uname().release}"
    pin = f"nvidia-driver-pinning-{settings['version']}"
    if replaces and (old := _driver_packages()):
        packages.install(job, [headers])  # so that a broken source is met before the old one goes
        packages.purge(job, old)
    packages.install(job, [pin, headers, "build-essential"])
    is_recent = all(device >= _FIRST_TURING for device in devices["gpus"])
    manager = ["nvidia-fabricmanager"] if devices["switches"] else []
    packages.install(job, ["nvidia-open" if is_recent else "cuda-drivers", *manager])
    # An unattended upgrade would change the libraries under the loaded module.
    job.run(["apt-mark", "hold", *_driver_packages()], "could not hold the driver's packages")
    job.attempt(["modprobe", "nvidia"])
    if manager:
        job.run(["systemctl", "enable", *manager], "could not enable the fabric manager")
        job.attempt(["systemctl", "start", *manager])  # not before a reboot, if one is needed


def install_toolkit(job: Job, settings: Json) -> None:
    _system()
    url, key = (
        settings.get("url", _TOOLKIT).rstrip("/"),
        Path("/etc/apt/keyrings/gpunode-nvidia.asc"),
    )
    if re.search(r"[\s#\[\]]", url):
        raise StepError("tools.nvidia_toolkit.url cannot be in a list of apt's; encode its spaces")
    download.fetch(job, f"{url}/gpgkey", key, settings.get("sha256"))
    line = f"deb [signed-by={key}] {url}/stable/deb/$(ARCH) /\n"
    files.write(_SOURCES / "nvidia-container-toolkit.list", line)
    version = f"={settings['version']}" if "version" in settings else ""
    names = ["nvidia-container-toolkit", "nvidia-container-toolkit-base"]
    names += ["libnvidia-container-tools", "libnvidia-container1"]
    packages.install(job, [name + version for name in names])
    job.run(["nvidia-ctk", "runtime", "configure", "--runtime=docker"], "nvidia-ctk failed")
    job.run(["systemctl", "restart", "docker"], "Docker did not start with NVIDIA's runtime")
