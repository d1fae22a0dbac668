"""The rules of vLLM and SGLang."""

import re
from collections.abc import Iterator
from typing import ClassVar

from gpunode.common.params.engine import Install, PackageInstall
from gpunode.common.params.models import Model
from gpunode.common.params.serve import ServeParams
from gpunode.common.software.registries import PYPI
from gpunode.common.software.versions import numbers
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
from gpunode.plan.environment import Environment
from gpunode.spec.engines import HUB_PAGE_PATTERN, REPOSITORY_PATTERN, Engine, Installed
from gpunode.spec.engines import Model as WrittenModel
from gpunode.state.host_requirements import Source, Version, origin

_CLUSTER = "use the group's cluster"
_MEDIA = "--allowed-media-domains"
_NO_DOMAIN = "media.invalid"  # an empty list would allow all


def _instead(key: str, *flags: str) -> dict[str, str]:
    return dict.fromkeys(flags, f"use {key}")


class TorchServer(EngineRules):
    NAME: ClassVar[str]
    IMAGE: ClassVar[str]
    LATER_BUILDS: ClassVar[tuple[builds.Builds, ...]] = ()
    METRICS_ARGUMENTS: ClassVar[tuple[str, ...]] = ()
    MEDIA_ENV: ClassVar[dict[str, str]] = {}
    FORMAT = "folder"
    TAKES_A_SHARE = True
    TARGET = 32  # a batch that one GPU still answers briskly
    USUAL_INSTALL = "auto"
    ROUTES: ClassVar[tuple[str, ...]] = (*OPENAI_ROUTES, *ANTHROPIC_ROUTES, "POST /v1/rerank")
    RESERVED_ARGS: ClassVar = {
        **dict.fromkeys(("--host", "--port", "--uds", "--grpc", "--grpc-mode"), LOOPBACK),
        **dict.fromkeys(("--api-key", "--admin-api-key"), KEYS),
        **dict.fromkeys(("--nnodes", "--node-rank", "--headless", "--dist-init-addr"), _CLUSTER),
        **dict.fromkeys(("--master-addr", "--master-port"), _CLUSTER),
        "--config": "write its settings here, where they are checked",
        **_instead("model", "--model", "--model-path"),
        **_instead("revision", "--revision"),
        **_instead("served_name", "--served-model-name"),
        **_instead("context", "--max-model-len", "--context-length"),
        **_instead("memory_share", "--gpu-memory-utilization", "--mem-fraction-static"),
        **_instead("tensor_parallel", "--tensor-parallel-size", "--tp-size", "--tp", "-tp"),
        **_instead("pipeline_parallel", "--pipeline-parallel-size", "--pp-size", "-pp"),
        **_instead("tool_parser", "--tool-call-parser"),
        **_instead("reasoning_parser", "--reasoning-parser"),
    }
    RESERVED_ENV: ClassVar = {
        "VLLM_API_KEY": KEYS,
        "VLLM_SERVER_DEV_MODE": "it would let local users run code in the engine",
        "CUDA_VISIBLE_DEVICES": "use gpu_ids",
        **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "use discovery.address"),
    }
    CHANGES_THE_NEED = re.compile(
        r"quantiz|^-q\b|offload|cache.dtype|overrid|load.format|ALLOW_LONG|ALLOW_OVERWRITE|"
        r"language.(model.)?only|data.parallel|--dp|-dp\b|context.parallel|rope"
    )

    def refusals(self, engine: Engine) -> Refusals:
        yield from super().refusals(engine)
        if len(engine.all_models) != 1:
            yield (
                ["model"],
                f"{self.TITLE} serves one model; name one, and add an engine for each other",
            )
        for key in ("url", "sha256", "partial_offload"):
            if getattr(engine, key) and not isinstance(engine.install, Installed):
                yield [key], f"has no effect with {self.TITLE}; remove it"
        if engine.device == "cpu" and not (engine.image or isinstance(engine.install, Installed)):
            fix = "write device: gpu, or bring a build of your own as image or install.path"
            yield ["device"], f"is cpu, and the makers' {self.TITLE} needs a GPU; {fix}"
        if engine.image and engine.install not in ("auto", "container"):
            yield ["image"], "has no effect with this install; remove it"

    def with_media_restricted(self, params: ServeParams) -> ServeParams:
        """Allows media from no domain, unless the user lists some or writes `*`.

        Neither engine can tell public addresses from private ones.
        """
        args = params["args"]
        for index, argument in enumerate(args):
            flag, _, value = argument.partition("=")
            if flag.replace("_", "-") == _MEDIA:
                end = index + (1 if value else 2)
                if [value, *args[index + 1 : end]][-1] == "*":
                    return {**params, "args": args[:index] + args[end:]}
                return {**params, "env": self.MEDIA_ENV | params["env"]}
        return {**params, "args": [*args, _MEDIA, _NO_DOMAIN]}

    def build(self, engine: Engine) -> builds.Build:
        """Returns the last known build up to the version, since a later one needs no less."""
        if engine.device == "cpu" or isinstance(engine.install, Installed):
            return builds.Build("", 0)
        known = [table[str(engine.install), "gpu"] for table in (self.BUILDS, *self.LATER_BUILDS)]
        wanted = numbers(engine.version or known[0].version)
        earlier = [build for build in known if numbers(build.version) <= wanted]
        return earlier[-1] if earlier and not engine.image else builds.UNKNOWN

    def download(self, engine: Engine) -> PackageInstall:
        version = (engine.version or self.BUILDS["pip", "gpu"].version).removeprefix("v")
        install: PackageInstall = {
            "method": "auto",
            "package": f"{self.NAME}=={version}",
            "image": engine.image or f"{self.IMAGE}:v{version}",
            "cuda": engine.device == "gpu",
        }
        if engine.image or engine.install == "container":
            install["method"] = "container"
        elif engine.install == "pip":
            install["method"] = "pip"
        if self.build(engine).needs_nvcc:
            install["nvcc"] = True
        return install

    def written_version(self, engine: Engine, environment: Environment) -> Version | None:
        if not engine.version or engine.image:
            return None
        return Version(
            title=self.TITLE,
            version=engine.version.removeprefix("v"),
            package="" if engine.install == "container" else self.NAME,
            may_be_an_image=engine.install == "auto",
        )

    def metrics_arguments(self, engine: Engine) -> list[str] | None:
        return list(self.METRICS_ARGUMENTS)

    def model(self, written: WrittenModel) -> Model:
        if written.url or written.ollama or written.file or written.sha256:
            raise ValueError(f"{self.TITLE} serves a whole repository; write owner/repository")
        if written.hf:
            return described(written, written.name or written.hf)
        return super().model(written)

    def model_by_name(self, written: WrittenModel) -> Model:
        name = re.sub(f"^{HUB_PAGE_PATTERN}", "", written.name or "")
        if not re.fullmatch(REPOSITORY_PATTERN, name):
            raise ValueError(f"{name!r} is no repository on Hugging Face; write owner/repository")
        return {**described(written, name), "hf": name}

    def sources(
        self, install: Install, models: list[Model], environment: Environment
    ) -> Iterator[Source]:
        if install["method"] in ("auto", "pip"):
            unless = "docker" if install["method"] == "auto" else None
            yield Source(what=self.TITLE, places=[PYPI], unless=unless)
        yield Source(what="models", places=[origin(environment.hub)])


class Vllm(TorchServer):
    TITLE, NAME, IMAGE = "vLLM", "vllm", "vllm/vllm-openai"
    BUILDS, LATER_BUILDS = builds.VLLM, (builds.VLLM_LATER,)
    # It does not check where an allowed domain redirects to, as SGLang does.
    MEDIA_ENV: ClassVar = {"VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0"}


class Sglang(TorchServer):
    TITLE, NAME, IMAGE = "SGLang", "sglang", "lmsysorg/sglang"
    BUILDS = builds.SGLANG
    CAN_SIZE_ITSELF = True
    ROUTES = (*TorchServer.ROUTES, "POST /generate")
    VERSION_ARGUMENTS = ("version",)
    METRICS_ARGUMENTS = ("--enable-metrics",)
