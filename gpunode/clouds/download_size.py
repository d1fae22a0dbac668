"""How much a new node will download, for clouds that charge for traffic."""

import contextlib
import functools
import json
import urllib.parse

import httpx

from gpunode.node import Json, model_files
from gpunode.node.errors import StepError
from gpunode.node.ollama_names import full_name
from gpunode.plan.rental import Rental

UNKNOWN_GB = 10
_OPTIONS: Json = {"follow_redirects": True, "timeout": 10}


def _bytes(model: Json, hub: str) -> int:
    if "url" in model:
        return int(
            httpx.head(model["url"], **_OPTIONS).raise_for_status().headers["Content-Length"]
        )
    if "hf" in model:
        revision = urllib.parse.quote(model.get("revision", "main"), safe="")
        url = f"{hub}/api/models/{model['hf']}/tree/{revision}?recursive=true"
        sizes = {e["path"]: e["size"] for e in httpx.get(url, **_OPTIONS).raise_for_status().json()}
        chosen = model_files.choose_files(list(sizes), model.get("file"), safetensors=True)
        return sum(sizes[name] for name in chosen)
    host, namespace, name, tag = full_name(model["ollama"])
    scheme = "http" if model["ollama"].startswith("http://") else "https"
    url = f"{scheme}://{host}/v2/{namespace}/{name}/manifests/{tag}"
    layers = httpx.get(url, **_OPTIONS).raise_for_status().json()["layers"]
    return sum(layer["size"] for layer in layers)


@functools.cache
def _gigabytes(model: str, hub: str) -> float:
    with contextlib.suppress(httpx.HTTPError, LookupError, TypeError, ValueError, StepError):
        return _bytes(json.loads(model), hub) / 1e9
    return UNKNOWN_GB


def gigabytes(rental: Rental) -> float:
    return sum(_gigabytes(json.dumps(model, sort_keys=True), rental.hub) for model in rental.models)
