"""What vLLM and SGLang share: both are Python servers that take a share of whole GPUs."""

from __future__ import annotations

import abc
import contextlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Union, cast

from gpunode.common import Json, files
from gpunode.common.host import ENGINE_USER
from gpunode.common.models import model_config
from gpunode.common.models.model_files import source_id
from gpunode.common.params.engine import MakersInstall, PackageInstall
from gpunode.common.params.models import Model, Task
from gpunode.common.params.serve import ClusterRank
from gpunode.common.step_errors import StepError
from gpunode.node.engines import tasks, torch_install
from gpunode.node.engines.on_files import OnFiles
from gpunode.node.services import Service
from gpunode.node.system import docker, explain, nvidia_smi

_QUIET = ("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE")
_CACHES = {
    "HF_HOME": "huggingface",
    "XDG_CACHE_HOME": "",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUDA_CACHE_PATH": "cuda",
    "FLASHINFER_WORKSPACE_BASE": "",
    # These ignore the variables above, and would use a home folder that a container loses.
    "TILELANG_CACHE_DIR": "tilelang",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "CUTE_DSL_CACHE_DIR": "cute",
    "SGLANG_JIT_CACHE_DIR": "sglang-jit",
}

Flags = dict[str, Union[str, int, float, Path, None]]


class TorchServer(OnFiles):
    FORMAT = "folder"
    CACHE_VARIABLE: ClassVar[str]
    ADDRESS_VARIABLE: ClassVar[str]

    @property
    def cluster(self) -> ClusterRank | None:
        return self.params.get("cluster")

    @property
    def _adapters(self) -> list[str]:
        """The RDMA adapters that it uses. Trying a new installation takes none."""
        return self._serving.get("adapters", []) if self._serving else []

    @property
    def _package(self) -> PackageInstall:
        """Its install settings, unless it was on the node already."""
        return cast(PackageInstall, self.setup["install"])

    def install_from_makers(self, settings: MakersInstall) -> Path:
        return torch_install.install(self.job, self._package, self.installation, self.PROGRAM)

    def can_travel(self) -> bool:
        """Docker keeps an image on the node's own disk."""
        return super().can_travel() and torch_install.takes_the_package(self.job, self._package)

    def install_system_packages(self, installation: Path) -> None:
        torch_install.choose_python(self.job)

    def is_whole(self, main: Path) -> bool:
        return not (image := torch_install.image_of(main)) or docker.has_image(image)

    def runs_in_docker(self) -> bool:
        return torch_install.is_an_image(self.installation)

    def trial_run(self, main: Path) -> None:
        if not (image := torch_install.image_of(main)):
            super().trial_run(main)
            return
        command = self._launcher(main, list(self.VERSION_ARGUMENTS), {}, None)
        explain.trial_run(self.job, command, image)

    def uninstall(self, installation: Path) -> None:
        torch_install.drop_image(self.job, installation)
        super().uninstall(installation)

    def prune(self) -> None:
        super().prune()
        torch_install.drop_cache(self.job)

    def task_of(self, folder: Path, main: str) -> Task:
        return tasks.of_folder(folder)

    def context_limit(self, folder: Path, config: Json) -> int:
        return model_config.context_limit(config)

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """Starts one engine at a time, since each measures the free memory as it starts."""
        return self.job.exclusively("gpu-memory")

    def gpu_share(self, model: Model, log: list[str]) -> float:
        return 1  # neither falls back to the CPU

    def _gpu_ids(self) -> list[str]:
        """Returns its GPUs, as indexes where possible, since vLLM reads them as numbers."""
        if self.params["device"] == "cpu":
            return ["-1"]
        found = nvidia_smi.query(self.job.context["nvidia_smi"])
        gpus, error = found["gpus"], found["gpu_error"]
        written = self.params["gpu_ids"] or [str(gpu["index"]) for gpu in gpus]
        if not written:
            said = f"fails: {error}" if error else "shows no GPU"
            raise StepError(f"nvidia-smi {said}; see gpunode doctor")
        return [
            next((str(g["index"]) for g in gpus if g["uuid"].startswith(w)), w) for w in written
        ]

    def _environment(self, gpu_ids: list[str]) -> dict[str, str]:
        cluster = self.cluster
        interface = cluster["interface"] if cluster else "lo"
        env = {
            **dict.fromkeys(_QUIET, "1"),
            **{name: str(self.compile_cache / inner) for name, inner in _CACHES.items()},
            self.CACHE_VARIABLE: str(self.compile_cache / self.PROGRAM),
            self.ADDRESS_VARIABLE: cluster["address"] if cluster else "127.0.0.1",
            "NCCL_SOCKET_IFNAME": f"={interface}",
            "GLOO_SOCKET_IFNAME": interface,
            "PYTHONUNBUFFERED": "1",
        }
        if adapters := self._adapters:
            env["NCCL_IB_HCA"] = f"={','.join(adapters)}"
        visible = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)}
        return {**env, **self.params["env"], **visible}

    def command_line(self, folder: Path, config: Json, gpus: int) -> list[str]:
        """Returns the words after the program's name."""
        params, context = self.params, self.params["context"]
        may_shrink: bool = params.get("context_may_shrink", False)
        if may_shrink:
            context = min(context, self.context_limit(folder, config) or context)
        sizes = model_config.parallelism(
            gpus,
            self.cluster["size"] if self.cluster else 1,
            model_config.heads(config),
            params.get("tensor_parallel"),
            params.get("pipeline_parallel"),
        )
        words = ["serve", *self.options(folder, context, *sizes), *params["args"]]
        return [*words, "--host", "127.0.0.1", "--port", str(params["engine_port"])]

    def measured_options(self, gpu_ids: list[str]) -> dict[str, list[list[str]]]:
        """Returns the options whose values are measured at each start; see `Service.measured`."""
        return {}

    def cuda_home(self, path: str) -> Path | None:
        """Returns the toolkit to compile with, or None for the one that it finds on `path`."""
        return torch_install.toolkit_of(self.installation)

    @abc.abstractmethod
    def protect(self, service: Service) -> list[Path]:
        """Gives it a key or a socket, and returns what a container must mount for that."""

    def _launcher(
        self,
        main: Path,
        words: list[str],
        env: dict[str, str],
        container: str | None,
        mounts: Sequence[Path] = (),
    ) -> list[str]:
        if not (image := torch_install.image_of(main)):
            return [str(main), *words]
        gpu, rdma = self._package["cuda"], bool(self._adapters)
        options = docker.run_options(self.job.layout, self.folder if container else None, gpu, rdma)
        options += map(docker.mount, mounts)
        # The image knows no user of that number, and Python would ask.
        env = {"HOME": "/tmp", "USER": ENGINE_USER, **env}
        options += [f"--env={name}={value}" for name, value in sorted(env.items())]
        options += [f"--entrypoint={self.PROGRAM}", *([f"--name={container}"] if container else [])]
        return [shutil.which("docker") or "docker", "run", *options, image, *words]

    def service(self, name: str) -> Service:
        [model], main, gpu_ids = self.models, self.ensure_installed(), self._gpu_ids()
        self.entry(model)
        folder, env = self.download_folder(source_id(model)), self._environment(gpu_ids)
        config = files.read_json(folder / "config.json")
        config = config or model_config.of_params(files.read_json(folder / "params.json"))
        words = self.command_line(folder, config, len(gpu_ids))
        service, container = Service(name, words, folder=self.folder), f"gpunode-{name}"
        mounts = self.protect(service) if self.protects_itself else []
        service.measured = self.measured_options(gpu_ids)
        service.command = self._launcher(main, service.command, env, container, mounts)
        if torch_install.image_of(main):
            return replace(service, container=container)
        # They compile with the ninja of their own environment, and with nvcc if there is one.
        env.setdefault("PATH", f"{main.parent}:/usr/local/cuda/bin:/usr/local/bin:{os.defpath}")
        if not env.keys() & {"CUDA_HOME", "CUDA_PATH"} and (home := self.cuda_home(env["PATH"])):
            env["CUDA_HOME"] = str(home)
        locks_memory = bool(self._adapters)
        return replace(service, env=env, needs_tmp=True, locks_memory=locks_memory)

    @abc.abstractmethod
    def options(self, folder: Path, context: int, tensor: int, pipeline: int) -> list[str]: ...


def flags(values: Flags) -> list[str]:
    """Turns options into words. True is a flag without a value; None and False are left out."""
    given = {
        flag: value for flag, value in values.items() if value is not None and value is not False
    }
    return [w for flag, v in given.items() for w in ([flag] if v is True else [flag, str(v)])]
