"""llama.cpp's rules."""

import re
import urllib.parse
from collections.abc import Iterator
from typing import ClassVar

from gpunode.common.params.engine import ArchiveInstall, CondaInstall, Install
from gpunode.common.params.models import Model
from gpunode.common.software import llamacpp_checksums
from gpunode.common.urls import is_archive
from gpunode.plan.engines import builds
from gpunode.plan.engines.base import (
    ANTHROPIC_ROUTES,
    KEYS,
    LOOPBACK,
    OPENAI_ROUTES,
    EngineRules,
    Refusals,
    described,
)
from gpunode.plan.environment import Environment, copy_origin
from gpunode.spec.engines import REPOSITORY_PATTERN, Engine
from gpunode.spec.engines import Model as WrittenModel
from gpunode.state.host_requirements import Source, origin

_MODELS = "use model or models"
_TOOLS = "it would give clients the node's files and shell"
_RESERVED_ARGS = {
    **dict.fromkeys(("--host", "--port"), LOOPBACK),
    **dict.fromkeys(("--api-key", "--api-key-file"), KEYS),
    **dict.fromkeys(("-m", "--model", "-hf", "--hf-repo", "-a", "--alias"), _MODELS),
    **dict.fromkeys(("--models-dir", "--models-preset"), _MODELS),
    "--tools": _TOOLS,
}


class LlamaCpp(EngineRules):
    TITLE = "llama.cpp"
    TARGET = 4  # its number of slots
    FORMAT = "gguf"
    RESERVED_ARGS: ClassVar = _RESERVED_ARGS
    CHANGES_THE_NEED = re.compile(
        r"cache.type|^-ct[kv]|moe|override|^-ot\b|gpu.layers|^-ngl|kv.offload|^-nkvo|rope|yarn|"
        r"ctx.size|^-c$|rpc|UNIFIED_MEMORY",
        re.IGNORECASE,
    )
    ROUTES = (
        *OPENAI_ROUTES,
        *ANTHROPIC_ROUTES,
        "POST /v1/rerank",
        "GET /models",
        "POST /chat/completions",
        "POST /completion",
        "POST /completions",
        "POST /embedding",
        "POST /embeddings",
        "POST /infill",
    )
    BUILDS = builds.LLAMACPP
    RESERVED_ENV: ClassVar = {
        "LLAMA_ARG_HOST": LOOPBACK,
        "LLAMA_ARG_PORT": LOOPBACK,
        "LLAMA_API_KEY": KEYS,
        "LLAMA_ARG_TOOLS": _TOOLS,
    }

    def refusals(self, engine: Engine) -> Refusals:
        yield from super().refusals(engine)
        if not engine.all_models:
            yield ["model"], "is missing; llama.cpp needs a model to start"

    def build(self, engine: Engine) -> builds.Build:
        """Returns the build, with only the needs that are known to hold for it.

        The pinned build says little of a user's own archive, or of conda-forge's other versions.
        """
        build = super().build(engine)
        is_own = engine.url and is_archive(engine.url)
        is_other = engine.install == "conda" and engine.version not in (None, build.version)
        if not (is_own or is_other):
            return build
        drivers = builds.UNKNOWN.drivers if build.drivers else {}
        return builds.Build(build.version, build.gigabytes, drivers)

    def metrics_arguments(self, engine: Engine) -> list[str] | None:
        # With several models a scrape would load each in turn.
        return ["--metrics"] if len(engine.all_models) == 1 else None

    def download(self, engine: Engine) -> CondaInstall | ArchiveInstall:
        version, cuda = self.version(engine), engine.device == "gpu"
        number = re.fullmatch(r"b?(\d{1,6})", version)
        if engine.install == "conda":
            package = f"llama.cpp={number[1] if number else version}={'cuda*' if cuda else 'cpu*'}"
            return CondaInstall(method="conda", packages=[package])
        install: ArchiveInstall = {
            "method": "source" if engine.install == "source" else "release",
            "version": f"b{number[1]}" if number else version,
            "cuda": cuda,
        }
        copy_origin(engine, install)
        if cuda and (toolkit := self.BUILDS[install["method"], "gpu"].toolkit):
            install["toolkit"] = toolkit
        return install

    def _asks_the_api(self, install: Install, environment: Environment) -> bool:
        if install["method"] != "release":
            return False
        if install["version"] == llamacpp_checksums.TAG and not environment.names_github_api:
            return False
        chooses_a_build = install["cuda"] and not is_archive(install.get("url", ""))
        checksum: str | None = install.get("sha256")
        return not checksum or chooses_a_build

    def address_of_version(self, install: Install, environment: Environment) -> str:
        if install["method"] != "release" and install["method"] != "source":
            return ""
        tag = urllib.parse.quote(install["version"], safe="")
        if install["method"] == "source":
            return f"{environment.github}/ggml-org/llama.cpp/archive/{tag}.tar.gz"
        url = f"{environment.github_api}/repos/ggml-org/llama.cpp/releases/tags/{tag}"
        return url if self._asks_the_api(install, environment) else ""

    def model_by_name(self, written: WrittenModel) -> Model:
        found = re.fullmatch(rf"({REPOSITORY_PATTERN})(?::([\w.-]+))?", written.name or "")
        if not found or written.ollama:
            raise ValueError(
                "llama.cpp needs a GGUF file; write owner/repository:quantization, "
                "or {url: ..., sha256: ...}"
            )
        model = described(written, found[1])
        model["hf"] = found[1]
        if found[2]:
            model["file"] = found[2]
        return model

    def sources(
        self, install: Install, models: list[Model], environment: Environment
    ) -> Iterator[Source]:
        yield from super().sources(install, models, environment)
        if self._asks_the_api(install, environment):
            yield Source(what="llama.cpp's checksums", places=[origin(environment.github_api)])
