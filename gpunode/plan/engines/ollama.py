"""Ollama's rules."""

import re
import urllib.parse
from collections.abc import Iterator
from typing import ClassVar

from gpunode.common.models import ollama_names
from gpunode.common.params.engine import ArchiveInstall, CondaInstall, Install
from gpunode.common.params.models import Model, source_kind
from gpunode.common.software import ollama
from gpunode.common.software.registries import PYPI
from gpunode.plan.engines import builds
from gpunode.plan.engines.base import (
    ANTHROPIC_ROUTES,
    LOOPBACK,
    OPENAI_ROUTES,
    EngineRules,
    Refusals,
    described,
)
from gpunode.plan.environment import Environment, copy_origin
from gpunode.spec.engines import Engine, Installed
from gpunode.spec.engines import Model as WrittenModel
from gpunode.state.host_requirements import Source


def _expect_valid(name: str) -> None:
    if not ollama_names.is_valid(name):
        raise ValueError(
            f"Ollama cannot have a model called {name!r}; write model:tag, or a mapping with "
            "name and its hf, or its url and sha256"
        )


class Ollama(EngineRules):
    TITLE = "Ollama"
    TARGET = 2  # it answers one at a time, and the next waits
    FORMAT = "either"
    LOADS_MODELS_ON_DEMAND = True
    CHANGES_THE_NEED = re.compile(r"KV_CACHE_TYPE|CONTEXT_LENGTH|UNIFIED_MEMORY")
    ROUTES = (
        *OPENAI_ROUTES,
        *ANTHROPIC_ROUTES,
        "POST /api/chat",
        "POST /api/generate",
        "POST /api/embed",
        "POST /api/embeddings",
        "POST /api/show",
        "GET /api/ps",
        "GET /api/tags",
        "GET /api/version",
    )
    BUILDS = builds.OLLAMA
    RESERVED_ENV: ClassVar = {
        "OLLAMA_HOST": LOOPBACK,
        "OLLAMA_MODELS": "use the group's models_dir",
    }

    def refusals(self, engine: Engine) -> Refusals:
        yield from super().refusals(engine)
        if engine.args:
            yield ["args"], "Ollama takes no arguments; set its OLLAMA_ variables in env"
        is_installed = isinstance(engine.install, Installed)  # then `version` is refused anyway
        if engine.version and not is_installed and (reason := ollama.why_too_old(engine.version)):
            yield ["version"], f"{reason}; write a later one, or remove version"

    def why_no_parts(self, engine: Engine) -> str | None:
        return ollama.why_no_parts(self.version(engine))

    def download(self, engine: Engine) -> CondaInstall | ArchiveInstall:
        version, cuda = self.version(engine).removeprefix("v"), engine.device == "gpu"
        if engine.install != "conda":
            install = ArchiveInstall(method="release", version=version)
            copy_origin(engine, install)
            return install
        # Left to choose, the solver takes the CPU build. The CUDA one does not ask for cuBLAS.
        packages = [f"ollama={version}=cuda*", "libcublas"] if cuda else [f"ollama={version}=cpu*"]
        return CondaInstall(method="conda", packages=packages)

    def address_of_version(self, install: Install, environment: Environment) -> str:
        if install["method"] != "release":
            return ""
        checksum: str | None = install.get("sha256")
        if checksum:  # then the list of checksums is not fetched
            return ""
        tag = urllib.parse.quote(f"v{install['version']}", safe="")
        return f"{environment.github}/ollama/ollama/releases/download/{tag}/sha256sum.txt"

    def model(self, written: WrittenModel) -> Model:
        if written.task == "rerank":
            raise ValueError("Ollama does not rerank; use llama.cpp, vLLM or SGLang")
        model = super().model(written)
        _expect_valid(model["name"])
        return model

    def model_by_name(self, written: WrittenModel) -> Model:
        source = written.ollama or written.name or ""
        _expect_valid(source)
        if source.endswith(".gguf"):
            raise ValueError("a file needs a checksum; write {url: ..., sha256: ...}")
        model = described(written, ollama_names.without_scheme(written.name or source))
        model["ollama"] = source
        return model

    def sources(
        self, install: Install, models: list[Model], environment: Environment
    ) -> Iterator[Source]:
        yield from super().sources(install, models, environment)
        if install["method"] == "release":
            yield Source(what="zstandard", places=[PYPI], unless="zstd")
        for model in models:
            if source_kind(model) == "ollama":
                registry = ollama_names.registry_of(model["ollama"], environment.mirror.ollama)
                yield Source(what="models", places=[registry])
