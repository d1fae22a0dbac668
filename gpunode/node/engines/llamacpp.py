"""llama.cpp's server."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gpunode.node import Json, files, gguf, hub, model_files
from gpunode.node.engines import llamacpp_install
from gpunode.node.engines.base import Engine
from gpunode.node.engines.ledger import source_id
from gpunode.node.errors import StepError
from gpunode.node.job import output_of
from gpunode.node.services import Service

_ALL_LAYERS = "999"  # older builds do not know "all"
_GPU_DEVICE = re.compile(r"\s+(CUDA|ROCm|Vulkan|SYCL|MTL|Metal)\d*:")


def offloaded_share(log: list[str]) -> float | None:
    """What the log says of the last model loaded. Newer builds say it only when verbose."""
    for line in reversed(log):
        if match := re.search(r"offloaded (\d+)/([1-9]\d*) layers", line):
            return int(match[1]) / int(match[2])
    return None


class LlamaCpp(Engine):
    PROGRAM = "llama-server"
    READY_PATH = "/health"

    def install_from_makers(self, settings: Json) -> Path:
        source = settings["method"] == "source"
        install = llamacpp_install.from_source if source else llamacpp_install.from_release
        return install(self.job, settings, self.installation)

    def has(self, model: Json) -> bool:
        folder, stamps = (
            self.download_folder(source_id(model)),
            self.ledger.entry(model).get("files"),
        )
        return stamps is not None and all(files.stamp(folder / n) == s for n, s in stamps.items())

    def add_models(self) -> None:
        for model in self.models:
            if self.has(model):
                continue
            folder = self.download_folder(source_id(model))
            commit = self.ledger.commit_of(self.job, model)
            names = list(hub.fetch_model(self.job, model, commit, folder, safetensors=False))
            self.ledger.update(
                model,
                files={name: files.stamp(folder / name) for name in names},
                main=names[0],
                embedding=gguf.is_embedding_model(folder / names[0]),
            )

    def _options(self, model: Json) -> dict[str, str]:
        """A model's own options, with paths relative to the service's folder."""
        entry = self.ledger.entry(model)
        if "main" not in entry:
            raise StepError(f"the model {model['name']} is missing; run pulumi up, with a refresh")
        folder = self.download_folder(source_id(model)).relative_to(self.folder)
        options = {"model": str(folder / entry["main"])}
        for projector in filter(model_files.is_projector, entry["files"]):
            options["mmproj"] = str(folder / projector)
        return options

    def service(self, name: str) -> Service:
        command = [str(self.ensure_installed()), "--offline", "--no-webui", "--no-slots"]
        command += ["--ctx-size", str(self.params["context"])]
        if self.params["device"] == "cpu":
            command += ["--n-gpu-layers", "0"]
        elif not self.params.get("partial_offload"):
            command += ["--n-gpu-layers", _ALL_LAYERS]
        settings = {}
        if len(self.models) == 1:
            model = self.models[0]
            command += [word for k, v in self._options(model).items() for word in (f"--{k}", v)]
            command += ["--alias", model["name"], *(["--embeddings"] if self.embeds(model) else [])]
        else:
            presets = self.job.layout.services / name / "models.ini"
            settings[presets] = "\n".join(map(self._preset, self.models))
            command += ["--models-preset", str(presets)]
        command += self.params["args"]
        command += ["--host", "127.0.0.1", "--port", str(self.params["engine_port"])]
        return Service(name, command, self.environment(), self.folder, settings)

    def _preset(self, model: Json) -> str:
        options = self._options(model)
        if self.embeds(model):
            options["embeddings"] = "true"
        # The format has no quoting.
        if any(re.search(r"[;#\r\n]", value) for value in options.values()):
            raise StepError(f"the file of {model['name']} cannot be listed; give it its own engine")
        return f"[{model['name']}]\n" + "".join(f"{k} = {v}\n" for k, v in options.items())

    def embeds(self, model: Json) -> bool:
        return bool(model.get("embedding", self.ledger.entry(model).get("embedding")))

    def gpu_share(self, model: Json, log: list[str]) -> float:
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
