"""llama.cpp's server."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from gpunode.common.models import model_files
from gpunode.common.models.model_files import source_id
from gpunode.common.params.engine import MakersInstall
from gpunode.common.params.models import Model, Task
from gpunode.common.step_errors import StepError
from gpunode.node.engines import llamacpp_install, tasks
from gpunode.node.engines.on_files import OnFiles
from gpunode.node.job.context import output_of
from gpunode.node.services import Service
from gpunode.node.system import processes

_ALL_LAYERS = "999"  # older builds do not know "all"
_SWITCHES: dict[Task, str] = {tasks.EMBEDDING: "embeddings", tasks.RERANK: "reranking"}
_GPU_DEVICE = re.compile(r"\s+(CUDA|ROCm|Vulkan|SYCL|MTL|Metal)\d*:")
_GPU_FILE = re.compile(r"/dev/(nvidia|dxg|dri/)")  # dxg is WSL's


def offloaded_share(log: list[str]) -> float | None:
    """Reads from the log how much of the last model loaded is on the GPU.

    Newer builds say it only when they are verbose.
    """
    for line in reversed(log):
        if match := re.search(r"offloaded (\d+)/([1-9]\d*) layers", line):
            return int(match[1]) / int(match[2])
    return None


class LlamaCpp(OnFiles):
    FORMAT = "gguf"
    PROGRAM = "llama-server"
    READY_PATH = "/health"

    def takes_a_key(self) -> bool:
        return True

    def install_from_makers(self, settings: MakersInstall) -> Path:
        assert settings["method"] == "release" or settings["method"] == "source"
        source = settings["method"] == "source"
        install = llamacpp_install.from_source if source else llamacpp_install.from_release
        return install(self.job, settings, self.installation)

    def install_system_packages(self, installation: Path) -> None:
        llamacpp_install.ensure_openmp(self.job, installation)

    def task_of(self, folder: Path, main: str) -> Task:
        return tasks.of_gguf(folder / main)

    def _options(self, model: Model) -> dict[str, str]:
        """Returns a model's own options, with paths relative to the service's folder."""
        entry = self.entry(model)
        folder = self.download_folder(source_id(model)).relative_to(self.folder)
        options = {"model": str(folder / entry["main"])}
        for projector in filter(model_files.is_projector, entry["files"]):
            options["mmproj"] = str(folder / projector)
        drafter: str | None = model.get("drafter")
        for name in entry["files"]:
            is_its_part = model_files.whole_name(name) == model_files.whole_name(entry["main"])
            if drafter and model_files.is_drafter(name, drafter) and not is_its_part:
                options["model-draft"] = str(folder / name)
        return options

    def service(self, name: str) -> Service:
        command = [str(self.ensure_installed()), "--offline", "--no-webui", "--no-slots"]
        command += ["--ctx-size", str(self.params["context"])]
        if self.params["device"] == "cpu":
            command += ["--n-gpu-layers", "0"]
        elif not self.params["partial_offload"]:
            command += ["--n-gpu-layers", _ALL_LAYERS]
        settings = {}
        if len(self.models) == 1:
            model = self.models[0]
            command += [word for k, v in self._options(model).items() for word in (f"--{k}", v)]
            command += ["--alias", model["name"]]
            command += [f"--{switch}"] if (switch := _SWITCHES.get(self.task(model))) else []
        else:
            presets = self.job.layout.services / name / "models.ini"
            settings[presets] = "\n".join(map(self._preset, self.models))
            command += ["--models-preset", str(presets)]
        command += self.params["args"]
        command += ["--host", "127.0.0.1", "--port", str(self.params["engine_port"])]
        # From the environment, the key also reaches the process of each of several models.
        env = self.environment() | ({"LLAMA_API_KEY": key} if (key := self.key()) else {})
        return Service(name, command, env, self.folder, settings)

    def _preset(self, model: Model) -> str:
        options = self._options(model)
        if switch := _SWITCHES.get(self.task(model)):
            options[switch] = "true"
        # The format has no quoting.
        if any(re.search(r"[;#\r\n]", value) for value in options.values()):
            raise StepError(f"the file of {model['name']} cannot be listed; give it its own engine")
        return f"[{model['name']}]\n" + "".join(f"{k} = {v}\n" for k, v in options.items())

    def has_left_the_gpu(self, name: str) -> bool:
        """Says whether a process has a model loaded without having a GPU's device open."""
        for pid in processes.of_service(self.job.layout, name):
            with contextlib.suppress(OSError):  # in a container, even root may not look
                words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
                opened = [os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()]
                if b"--model" in words and not any(map(_GPU_FILE.match, opened)):
                    return True
        return False

    def gpu_share(self, model: Model, log: list[str]) -> float:
        # A build without a usable GPU still claims to have offloaded the layers asked for.
        env = [f"{name}={value}" for name, value in self.environment().items()]
        command = ["env", *env, os.fspath(self.ensure_installed()), "--list-devices"]
        if any("no usable GPU" in line for line in log):
            return 0
        if not any(map(_GPU_DEVICE.match, output_of(*command, timeout=120).tail)):
            return 0
        share = offloaded_share(log)
        return 1 if share is None else share


ENGINE = LlamaCpp
