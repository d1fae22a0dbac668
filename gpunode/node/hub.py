"""Fetches a model's files from a Hugging Face repository or a URL.

huggingface_hub is not used because it starts a file again once its process has ended.
"""

from __future__ import annotations

import fnmatch
import json
import re
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from gpunode.node import Json, download
from gpunode.node.errors import StepError
from gpunode.node.job import Job

DEFAULT_QUANTIZATION = "Q4_K_M"
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_PARALLEL_FILES = 4


def is_projector(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()


def choose_files(names: list[str], wanted: str | None, safetensors: bool) -> list[str]:
    """The files of one model, the main one first. `wanted` is a name, pattern or quantization."""
    ggufs = sorted(name for name in names if name.endswith(".gguf"))
    weights = [name for name in ggufs if not is_projector(name)]
    if not weights:
        if not safetensors or wanted:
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


class Repository:
    def __init__(self, job: Job, name: str) -> None:
        self._job = job
        self._name = name
        self._hub = job.context["hub"]
        self._token = job.secrets.get("hf_token")

    def resolve(self, revision: str) -> str:
        quoted = urllib.parse.quote(revision, safe="")
        return str(self._get(f"{self._hub}/api/models/{self._name}/revision/{quoted}")[0]["sha"])

    def listing(self, commit: str) -> dict[str, str | None]:
        """Each file's SHA-256, which the Hub gives for the large ones."""
        found: dict[str, str | None] = {}
        url: str | None = f"{self._hub}/api/models/{self._name}/tree/{commit}?recursive=true"
        while url:
            entries, url = self._get(url)
            for entry in entries:
                path = PurePosixPath(entry["path"])
                if entry["type"] == "file" and not path.is_absolute() and ".." not in path.parts:
                    found[entry["path"]] = (entry.get("lfs") or {}).get("oid")
        return found

    def fetch(self, commit: str, name: str, digest: str | None, folder: Path) -> None:
        url = f"{self._hub}/{self._name}/resolve/{commit}/{urllib.parse.quote(name)}"
        try:
            download.fetch(self._job, url, folder / name, digest, self._token)
        except download.HttpRefusal as error:
            raise self._refusal(error) from None

    def _get(self, url: str) -> tuple[Any, str | None]:
        try:
            text, headers = download.read(url, self._token)
        except download.HttpRefusal as error:
            raise self._refusal(error) from None
        following = re.search(r'<([^>]+)>;\s*rel="next"', headers.get("Link", ""))
        # Only the query is taken, so that the token and the request stay with a mirror.
        query = urllib.parse.urlsplit(following[1]).query if following else None
        return json.loads(text), f"{url.partition('?')[0]}?{query}" if query else None

    def _refusal(self, error: download.HttpRefusal) -> StepError:
        advice = {
            401: "check the name; a gated or private model needs a valid gpunode:hf_token",
            403: "accept the model's terms with the account that gpunode:hf_token belongs to",
            404: "check the name and the revision",
        }.get(error.status, "try again later")
        return StepError(f"the Hub answered HTTP {error.status} for {self._name}; {advice}")


def pin(job: Job, model: Json) -> str | None:
    """The commit that the model's revision stands for now."""
    if "hf" not in model:
        return None
    return Repository(job, model["hf"]).resolve(model.get("revision", "main"))


def fetch_model(
    job: Job, model: Json, commit: str | None, folder: Path, safetensors: bool
) -> dict[str, str | None]:
    """Download into `folder`. Returns the files, the main one first, with any known SHA-256."""
    if commit is None:
        download.fetch(job, model["url"], folder / "model.gguf", model["sha256"])
        return {"model.gguf": model["sha256"]}
    repository = Repository(job, model["hf"])
    listing = repository.listing(commit)
    try:
        names = choose_files(list(listing), model.get("file"), safetensors)
    except StepError as error:
        raise StepError(f"{model['hf']}: {error}") from None
    digests = {name: listing[name] for name in names}
    digests[names[0]] = model.get("sha256") or digests[names[0]]
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        list(pool.map(lambda name: repository.fetch(commit, name, digests[name], folder), names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return digests
