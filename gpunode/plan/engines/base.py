"""What all engines' rules share."""

import abc
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import ClassVar

from gpunode.common.params.engine import CondaInstall, Install, MakersInstall, PathInstall
from gpunode.common.params.models import FileFormat, Model, source_kind
from gpunode.common.params.serve import ServeParams
from gpunode.common.software.registries import CONDA
from gpunode.common.urls import shown
from gpunode.plan.engines.builds import Build, Builds
from gpunode.plan.environment import Environment, copy_origin
from gpunode.spec.engines import Engine, Installed
from gpunode.spec.engines import Model as WrittenModel
from gpunode.spec.loading.problems import KeyPath
from gpunode.state.host_requirements import Source, Version, origin

OPENAI_ROUTES = (
    "GET /v1/models",
    "GET /v1/models/*",
    "POST /v1/chat/completions",
    "POST /v1/completions",
    "POST /v1/embeddings",
    "POST /v1/responses",
)
ANTHROPIC_ROUTES = ("POST /v1/messages", "POST /v1/messages/count_tokens")

LOOPBACK = "the engine stays on loopback, and engine_port sets its port"
KEYS = "the proxy checks the keys of gpunode:clients"
_FOR_A_SHARE = ("memory_share", "tensor_parallel", "pipeline_parallel", "image")
_PARSERS = ("tool_parser", "reasoning_parser")

Refusals = Iterator[tuple[KeyPath, str]]


def described(written: WrittenModel, name: str) -> Model:
    """Returns a model as the stack file has it, called `name`. Unwritten keys stay absent."""
    model: Model = {"name": name}
    copy_origin(written, model)
    if written.ollama is not None:
        model["ollama"] = written.ollama
    if written.hf is not None:
        model["hf"] = written.hf
    if written.file is not None:
        model["file"] = written.file
    if written.revision is not None:
        model["revision"] = written.revision
    if written.task is not None:
        model["task"] = written.task
    if written.embedding is not None:
        model["embedding"] = written.embedding
    return model


class EngineRules(abc.ABC):
    """Tells the plan what one type of engine accepts, and how it is installed."""

    TITLE: ClassVar[str]
    ROUTES: ClassVar[tuple[str, ...]]
    BUILDS: ClassVar[Builds]
    RESERVED_ENV: ClassVar[dict[str, str]]  # each with what to do instead
    RESERVED_ARGS: ClassVar[dict[str, str]] = {}
    FORMAT: ClassVar[FileFormat]
    CHANGES_THE_NEED: ClassVar[re.Pattern[str]]  # finds arguments and variables that do so
    TAKES_A_SHARE: ClassVar[bool] = False  # a fixed one of each GPU; only these can span nodes
    CAN_SIZE_ITSELF: ClassVar[bool] = False  # better than by a fixed share, when it is alone
    LOADS_MODELS_ON_DEMAND: ClassVar[bool] = False  # so other models need no restart
    TARGET: ClassVar[int]  # requests for each node, as the default of `scale.target`
    USUAL_INSTALL: ClassVar[str] = "release"
    VERSION_ARGUMENTS: ClassVar[tuple[str, ...]] = ("--version",)

    def refusals(self, engine: Engine) -> Refusals:
        """Yields each written key that this engine cannot honour, with the reason."""
        if isinstance(engine.install, Installed):
            unused = ["version", "url", "sha256"]
        else:
            unused = ["url", "sha256"] if engine.install == "conda" else []
            if (engine.install, "gpu") not in self.BUILDS:
                methods = " or ".join(dict.fromkeys(method for method, _ in self.BUILDS))
                how = "built from source" if engine.install == "source" else "installed that way"
                yield ["install"], f"{self.TITLE} is not {how}; use {methods}"
        for key in () if self.TAKES_A_SHARE else (*_FOR_A_SHARE, *_PARSERS):
            if getattr(engine, key):
                yield [key], "is for vLLM and SGLang; remove it"
        for index, argument in enumerate(engine.args):
            # The engines read an underscore in a flag as a hyphen.
            flag = argument.partition("=")[0].replace("_", "-")
            if flag in self.RESERVED_ARGS:
                yield ["args", index], f"{flag} cannot be set; {self.RESERVED_ARGS[flag]}"
        for key in unused:
            if getattr(engine, key):
                yield [key], "has no effect with this install; remove it"
        if engine.device == "cpu" and engine.gpu_ids:
            yield ["gpu_ids"], "has no effect on the CPU; remove it, or write device: gpu"
        for name in sorted(engine.env.keys() & self.RESERVED_ENV):
            yield ["env", name], f"cannot be set; {self.RESERVED_ENV[name]}"

    def metrics_arguments(self, engine: Engine) -> list[str] | None:
        """Returns the arguments that make it serve `/metrics`, or None if it cannot."""
        return None

    def with_media_restricted(self, params: ServeParams) -> ServeParams:
        """Changes the parameters so that no request makes the engine fetch from our networks."""
        return params

    def build(self, engine: Engine) -> Build:
        """Returns the build that the engine's install method and device lead to."""
        if isinstance(engine.install, Installed):
            return Build("", 0)
        return self.BUILDS[str(engine.install), str(engine.device)]

    def version(self, engine: Engine) -> str:
        """Returns the written version, or else the pinned one."""
        return engine.version or self.build(engine).version

    def install(self, engine: Engine) -> Install:
        """Returns the settings by which a node gets the engine."""
        if isinstance(engine.install, Installed):
            return PathInstall(method="path", path=engine.install.path)
        return self.download(engine)

    def why_no_parts(self, engine: Engine) -> str | None:
        """Returns the reason why the engine cannot serve a GGUF in parts, if there is one."""
        return None

    def written_version(self, engine: Engine, environment: Environment) -> Version | None:
        """Returns the version whose existence the preflight should check, if there is one.

        A pinned version is known to exist, and a user's own address need not name any.
        """
        if not engine.version or engine.url or engine.image:
            return None
        url = self.address_of_version(self.install(engine), environment)
        is_public = not url or url == shown(url)  # a login stays out of the needs, which are stored
        return Version(title=self.TITLE, version=engine.version, url=url if is_public else "")

    def address_of_version(self, install: Install, environment: Environment) -> str:
        """Returns the URL of a file that exists only if the version does, or nothing."""
        return ""

    def model(self, written: WrittenModel) -> Model:
        """Gives a model its source and its name. Raises ValueError if it cannot be served."""
        if written.url:
            file = PurePosixPath(urllib.parse.unquote(urllib.parse.urlsplit(written.url).path))
            return described(written, written.name or file.name.removesuffix(".gguf"))
        if written.hf:
            return described(written, written.name or written.hf.partition("/")[2])
        return self.model_by_name(written)

    def sources(
        self, install: Install, models: list[Model], environment: Environment
    ) -> Iterator[Source]:
        """Yields the places from which a node downloads the engine and its models."""
        if install["method"] == "conda":
            yield Source(what=self.TITLE, places=[CONDA])
        elif install["method"] == "release" or install["method"] == "source":
            yield Source(what=self.TITLE, places=[origin(install.get("url", environment.github))])
        for model in models:
            if source_kind(model) != "ollama":
                yield Source(what="models", places=[origin(model.get("url", environment.hub))])

    @abc.abstractmethod
    def download(self, engine: Engine) -> CondaInstall | MakersInstall:
        """Returns the install settings of an engine that is not on the node already."""

    @abc.abstractmethod
    def model_by_name(self, written: WrittenModel) -> Model:
        """Gives a source to a model that has neither `hf` nor `url`."""
