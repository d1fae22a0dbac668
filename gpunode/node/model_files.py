"""Picks a model's files from a repository's. The operator's side uses this too."""

from __future__ import annotations

import fnmatch
import re
from pathlib import PurePosixPath

from gpunode.node import Json, files
from gpunode.node.errors import StepError

DEFAULT_QUANTIZATION = "Q4_K_M"
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_SOURCE_KEYS = ("ollama", "hf", "file", "revision", "sha256")
HUB_ADVICE = {
    401: "check the name; a gated or private model needs a valid gpunode:hf_token",
    403: "accept the model's terms with the account that gpunode:hf_token belongs to",
    404: "check the name and the revision",
}


def source_id(model: Json) -> str:
    """Names a model's content. A URL is only one way to the file that its checksum names."""
    return files.fingerprint({key: model[key] for key in _SOURCE_KEYS if key in model})


def is_projector(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()


def choose_files(names: list[str], wanted: str | None, form: str) -> list[str]:
    """The files of one model, the main one first. `wanted` is a name, pattern or quantization.

    `form` is `gguf`, `either` for safetensors where there is none of that, or `folder` for
    safetensors with all that Transformers reads.
    """
    if form == "folder":
        if "config.json" not in names or not any(name.endswith(".safetensors") for name in names):
            raise StepError("it lacks config.json or safetensors files; for GGUF, use llama.cpp")
        others = re.compile(r"[^/]+\.(txt|py|tiktoken)")
        return _safetensors_files(names) + sorted(filter(others.fullmatch, names))
    ggufs = sorted(name for name in names if name.endswith(".gguf"))
    weights = [name for name in ggufs if not is_projector(name)]
    if not weights:
        if form == "gguf" or wanted:
            raise StepError("it has no GGUF file; name a GGUF repository")
        return _safetensors_files(names)
    models = sorted({_PART.sub("", name) for name in weights})
    matching = _matching(weights, wanted or DEFAULT_QUANTIZATION)
    if not wanted and len(models) == 1:
        matching = models
    if len(matching) != 1:
        raise StepError(f"set the model's file to one of: {', '.join(matching or models)}")
    projectors = [name for name in ggufs if is_projector(name)]
    projectors.sort(key=lambda name: not re.search(r"(?<!b)f16", name.lower()))
    return [name for name in weights if _PART.sub("", name) == matching[0]] + projectors[:1]


def _matching(weights: list[str], wanted: str) -> list[str]:
    ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
    found = (
        [name for name in weights if wanted in (name, _PART.sub("", name))]
        or [name for name in weights if fnmatch.fnmatch(name, wanted)]
        or [name for name in weights if ending.search(_PART.sub("", name))]
    )
    return sorted({_PART.sub("", name) for name in found})


def _safetensors_files(names: list[str]) -> list[str]:
    weights = sorted(n for n in names if "/" not in n and n.endswith(".safetensors"))
    # Some repositories hold the same weights twice.
    weights = [name for name in weights if not name.startswith("consolidated")] or weights
    if not weights:
        raise StepError("it has neither GGUF nor safetensors files; name another repository")
    settings = re.compile(r"[^/]+\.(json|model|jinja)|\d+_\w+/[^/]+\.(json|safetensors)")
    return weights + sorted(name for name in names if settings.fullmatch(name))
