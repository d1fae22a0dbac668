"""An engine is installed on the volume if there is room, and the next machine finds it there."""

import os
import shutil
from pathlib import Path

import pytest

from gpunode.node import engines
from gpunode.node.engines import llamacpp_install
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from tests.support import assets, gpus
from tests.support.assets import packed
from tests.support.model_nodes import engine_on_a_node
from tests.support.plans import params, plan


class Machine:
    """Its volume is a folder that passes for a mount point."""

    def __init__(self, folder, downloads):
        self.layout, self._downloads = Layout("user", folder / "own", folder / "volume"), downloads
        self._smi = folder / "nvidia-smi"
        self.layout.default_models.mkdir()
        self.replace()

    def replace(self, capability="8.0"):
        shutil.rmtree(self.layout.root, ignore_errors=True)
        self._smi.write_text(gpus.nvidia_smi(1, "580.95.05", capability=capability))
        self._smi.chmod(0o755)

    def mount(self, sizes=(0.1, 0.1), **volume):
        context = {"models_and_software_gb": list(sizes)} if sizes else {}
        step = {"node": "g-0", "kind": "volume", "revision": 1}
        StepFiles(self.layout, "volume").save(step | {"params": volume, "context": context}, "done")

    def install(self, version=1):
        program = b"#!/bin/sh\necho %d" % version
        content = self._downloads.files.get(f"/files/{version}.tgz")
        file = self._downloads.add_file(
            f"{version}.tgz", content or packed([("top/llama-server", program)])
        )
        settings = {"llamacpp": {"model": "a/b", "device": "cpu", **file}}
        node = plan({"g": {"machine": "local", "engines": settings}}).nodes[0]
        context = {"nvidia_smi": str(self._smi), "engines": ["llamacpp"]}
        given = params(node, "serve.llamacpp")
        self.engine = engines.of(Job(self.layout, "engine", given, {}, context, {}), given)
        return self.engine.ensure_installed(in_doubt=True)

    def copies(self):
        return sorted(self.layout.default_models.rglob("llama-server"))


@pytest.fixture
def machine(tmp_path, downloads, monkeypatch):
    made = Machine(tmp_path, downloads)
    made.prepared = []
    monkeypatch.setattr(os.path, "ismount", os.path.isdir)
    monkeypatch.setattr(llamacpp_install, "ensure_openmp", lambda _, at: made.prepared.append(at))
    return made


def test_the_next_machine_installs_only_the_systems_packages(machine, downloads):
    machine.mount()
    first = machine.install()
    machine.engine.uninstall_all()
    assert machine.copies() == [first] and not os.listdir(machine.layout.engines)
    machine.replace()
    machine.mount(sizes=None)
    assert machine.install() == first and downloads.times_fetched("1.tgz") == 1
    assert machine.prepared == [first.parent] * 2


def test_another_gpu_or_version_gets_its_own_and_the_former_is_pruned(machine):
    machine.mount()
    first = machine.install()
    machine.replace(capability="12.0")
    machine.mount()
    second, third = machine.install(), machine.install(version=2)
    assert machine.copies() == sorted([first, second, third])
    machine.engine.prune()
    assert machine.copies() == [third]


@pytest.mark.parametrize("sizes", [None, (1e6, 0.1), (0.1, 1e6)])
def test_the_models_keep_their_room(machine, sizes):
    machine.mount(sizes)
    assert machine.install().is_relative_to(machine.layout.root) and not machine.copies()


def test_an_installation_on_the_own_disk_stays_there(machine, downloads):
    first = machine.install()
    machine.mount()
    assert machine.install() == first and downloads.times_fetched("1.tgz") == 1
    machine.engine.prune()
    assert first.exists() and not machine.copies()


def test_a_damaged_copy_is_installed_again(machine):
    machine.mount()
    machine.install().write_text("")
    machine.replace()
    machine.mount()
    assert "echo 1" in machine.install().read_text()


def test_it_follows_the_volume_to_another_folder(machine, tmp_path):
    machine.mount()
    machine.install()
    machine.layout.default_models.rename(tmp_path / "moved")
    machine.mount(models_dir=str(tmp_path / "moved"))
    assert machine.install().is_relative_to(tmp_path / "moved")


@pytest.mark.slow("downloads")
@pytest.mark.parametrize("kind", ["ollama", "llamacpp"])
def test_the_drivers_compiled_kernels_lie_beside_the_models(tmp_path, downloads, kind):
    model = downloads.add_file("a.gguf", assets.embedding_model())
    install = {"path": str(assets.conda(kind) / "bin/ollama") if kind == "ollama" else "/bin/true"}
    engine = engine_on_a_node(tmp_path, downloads, kind, model=model, install=install, device="gpu")
    service = engine.service("engine")
    cache = Path(service.env["CUDA_CACHE_PATH"]).parent
    assert cache.is_dir() and cache.is_relative_to(service.folder), "the service may write there"
    assert any(map(cache.is_relative_to, engine.writable_folders))
