"""Engines and their models. What differs between engines is in `gpunode.plan.engines`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpunode.spec.base import Section
from gpunode.spec.values import (
    Environment,
    Line,
    Port,
    Revision,
    Sha256,
    Text,
    Url,
    Version,
    Word,
    also_written_as,
    by_commas,
    by_shell_rules,
    choose,
    distinct,
    listed,
    matching,
    one_of,
)

ENGINE_TYPES = ("ollama", "llamacpp")
_METHODS = ("release", "conda", "source")

REPOSITORY_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
_HUB_PAGE = re.compile(r"(https?://)?(huggingface|hf)\.co/")

Repository = Annotated[
    Word,
    AfterValidator(lambda text: _HUB_PAGE.sub("", text).strip("/")),
    matching(REPOSITORY_PATTERN, "write a repository as owner/name"),
]
ModelName = Annotated[
    Word, matching(r"\w[\w.:/-]*", "a model's name has letters, digits and . : / - _")
]
GpuId = Annotated[
    str,
    BeforeValidator(lambda value: str(value).strip(), json_schema_input_type=int | str),
    matching(r"\d+|(GPU|MIG)-[\w/-]+", "write an index or a UUID that nvidia-smi -L shows"),
]


class Model(Section):
    """A model: a name alone, or a mapping with its source."""

    SHORT_FOR = "name"

    name: ModelName | None = None
    """What clients ask for; by default the last part of `hf` or `url`. Without a source it is
    also the source: a name in Ollama's registry, or `owner/repository:quantization` for
    llama.cpp."""
    ollama: ModelName | None = None
    """A name in Ollama's registry, or `host/namespace/model` in another. Ollama only."""
    hf: Repository | None = None
    """A Hugging Face repository: GGUF for both engines, or safetensors for Ollama."""
    file: Line | None = None
    """Which GGUF file of `hf`: a name, a pattern or a quantization. By default the only one,
    else `Q4_K_M`."""
    revision: Revision | None = None
    """A branch, tag or commit of `hf`; `main` by default. A node resolves it once."""
    url: Url | None = None
    """The address of a GGUF file. It needs `sha256`."""
    sha256: Sha256 | None = None
    """The checksum of the file."""
    embedding: bool | None = None
    """Whether it is an embedding model; by default the model's own metadata says."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        sources = [key for key in ("ollama", "hf", "url") if getattr(self, key)]
        if len(sources) > 1:
            raise ValueError(f"has both {sources[0]} and {sources[1]}; keep one")
        if not sources and not self.name:
            raise ValueError("names no model; write a name, hf or url")
        if self.url and not self.sha256:
            raise ValueError("has a url but no sha256; add the file's checksum")
        if not self.hf and (self.file or self.revision):
            raise ValueError("has file or revision, which belong to hf; add hf or remove them")
        if self.sha256 and not (self.hf or self.url):
            raise ValueError("has a sha256, which belongs to hf or url; remove it")
        return self


class Installed(Section):
    """An engine that is on the node already."""

    path: Line
    """The program: a path, or a name on the node's `PATH`."""


def _install(value: Any) -> Any:
    if isinstance(value, dict | Installed):
        return Installed.model_validate(value)
    return choose(value, _METHODS)


ModelEntry = Annotated[Model, also_written_as(Model | str)]


class Engine(Section):
    """An inference engine, keyed by a name of your own."""

    type: Annotated[Literal["ollama", "llamacpp"] | None, one_of(*ENGINE_TYPES)] = None
    """By default the engine's name."""
    install: Annotated[
        Literal["release", "conda", "source"] | Installed, BeforeValidator(_install)
    ] = "release"
    """The makers' release, conda-forge, a build from source (llama.cpp only), or `{path}`."""
    version: Version | None = None
    """Pinned by default; see [engines](engines.md#versions)."""
    url: Url | None = None
    """Where the release is: the folder with its files, or the archive itself."""
    sha256: Sha256 | None = None
    """The archive's checksum, in place of the published one."""
    model: ModelEntry | None = None
    """The one model to serve."""
    models: Annotated[list[ModelEntry], listed(ModelEntry)] = []
    """Several models."""
    context: Annotated[int, Field(ge=128, le=100_000_000)] = 8192
    """The context length in tokens."""
    device: Annotated[Literal["gpu", "cpu"] | None, one_of("gpu", "cpu")] = None
    """`gpu` by default, but `cpu` on `local`. With `gpu`, a model on the CPU fails the test."""
    gpu_ids: Annotated[list[GpuId], listed(GpuId, by_commas), AfterValidator(distinct)] = []
    """The GPUs to use; all by default."""
    partial_offload: bool = False
    """Accept a model that is only partly on the GPU."""
    args: Annotated[list[Text], listed(Text, by_shell_rules)] = []
    """More command-line arguments. llama.cpp only."""
    env: Environment = {}
    """More environment variables."""
    engine_port: Port | None = None
    """The engine's own loopback port, behind the proxy."""

    @model_validator(mode="after")
    def _has_one_list(self) -> Self:
        if self.model and self.models:
            raise ValueError("has both model and models; keep one")
        return self

    @property
    def all_models(self) -> list[Model]:
        return [self.model] if self.model else self.models

    def overridden_by(self, other: "Engine") -> "Engine":
        changes = {key: getattr(other, key) for key in other.model_fields_set}
        if changes.keys() & {"model", "models"}:
            changes |= {"model": None, "models": other.all_models}
        return self.model_copy(update={**changes, "env": {**self.env, **other.env}})
