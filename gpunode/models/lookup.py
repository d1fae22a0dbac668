"""Asks the Hub, Ollama's registry or a file's server about one model."""

import contextlib
import functools
import io
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

import httpx

from gpunode import web
from gpunode.common import rate_limits
from gpunode.common.models import gguf, hub, model_config, model_files, ollama_names
from gpunode.common.params.models import source_kind
from gpunode.common.step_errors import StepError
from gpunode.models import config_shape, gguf_shape
from gpunode.models.query import READING, ModelFacts, Query
from gpunode.models.shape import Shape

_MOST_HEADER_BYTES = 32 << 20
_OLLAMA_WEIGHTS = ("model", "projector", "adapter", "draft")
_TIMEOUT = httpx.Timeout(20, connect=5)
_PATIENCE_SECONDS = 60
_PAUSES = (1, 3)  # seconds before each further try
# A server that cannot be reached at all is not among these, since it may be for the nodes alone.
_BREAKS = (httpx.ReadTimeout, httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_CONFIGS = ("config.json", "params.json")
_LONGEST_REASON = 400
_REGISTRY_ADVICE = {
    400: "name another tag, or write a Hugging Face repository as {hf: ..., file: ...}",
    404: "check the name and tag",
    **dict.fromkeys((410, 451), "name another model"),
}


class _Refused(Exception):
    """The model surely cannot be served, from whichever machine it is asked for."""


class _Stream(io.RawIOBase):
    """Makes a file of the first bytes of a download."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest, self._left = chunks, b"", _MOST_HEADER_BYTES

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or (next(self._chunks, b"") if self._left > 0 else b"")
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        self._left -= count
        return count


class _Limited(Exception):
    def __init__(self, wait: float) -> None:
        super().__init__(f"its server limits requests; try again in {wait:.0f} s")
        self.wait = wait


def _notice_a_limit(reply: httpx.Response) -> None:
    if wait := rate_limits.asked_wait(reply.status_code, reply.headers.get):
        raise _Limited(wait)


def _ask_patiently(ask: Callable[[], None]) -> None:
    """Outlasts rate limits and passing faults, after which a machine would be rented unchecked."""
    waited, pauses = 0.0, list(_PAUSES)
    while True:
        try:
            return ask()
        except _Limited as limit:
            if (waited := waited + limit.wait) > _PATIENCE_SECONDS:
                raise
            time.sleep(limit.wait)
        except (*_BREAKS, httpx.HTTPStatusError) as error:
            is_final = isinstance(error, httpx.HTTPStatusError) and error.response.status_code < 500
            if is_final or not pauses:
                raise
            time.sleep(pauses.pop(0))


def _gguf_shape(http: httpx.Client, url: str, weights: int) -> Shape:
    with http.stream("GET", url, headers={"Range": f"bytes=0-{_MOST_HEADER_BYTES}"}) as reply:
        file = io.BufferedReader(_Stream(reply.raise_for_status().iter_bytes()))
        return gguf_shape.read(gguf.read(cast(IO[bytes], file), shape_only=True), weights)


def _answer(reply: httpx.Response) -> str:
    """Describes a reply by its status and by the reason that the Hub or a registry gives."""
    reason = reply.headers.get("X-Error-Message", "")
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        reason = reason or reply.json().get("error") or reply.json()["errors"][0]["message"]
    reason = "".join(filter(str.isprintable, " ".join(str(reason).split())))[:_LONGEST_REASON]
    return f"HTTP {reply.status_code}" + (f" ({reason})" if reason else "")


def _checked(reply: httpx.Response) -> httpx.Response:
    if advice := hub.ADVICE.get(reply.status_code):
        raise _Refused(f"the Hub answers {_answer(reply)}; {advice}")
    return reply if reply.is_redirect else reply.raise_for_status()


def _folder_shape(names: list[str], read: model_files.Reader, weights: int) -> Shape:
    if "config.json" not in names:
        return config_shape.read(model_config.of_params(read("params.json")), weights)
    quantization = read("hf_quant_config.json") if "hf_quant_config.json" in names else None
    return config_shape.read(read("config.json"), weights, quantization)


def _on_the_hub(http: httpx.Client, query: Query, facts: ModelFacts) -> None:
    def get(url: str) -> hub.Reply:
        reply = _checked(http.get(url))
        return hub.Reply(reply.json(), reply.headers.get("Link", ""))

    repository = hub.Repository(query.hub, query.source, get, absent=_Refused)
    commit = facts.commit = facts.commit or repository.latest_commit()
    sizes = {name: entry["size"] for name, entry in repository.listing(commit).items()}
    read = functools.partial(repository.read, commit)
    try:
        names = model_files.choose_files(list(sizes), query.source, query.format, read)
    except StepError as error:
        raise _Refused(str(error)) from None
    # Only a file tells if it is gated. A mirror may fetch all of it first, so a small one is asked.
    probed = next((name for name in _CONFIGS if name in names), names[0])
    _checked(http.head(repository.url(commit, probed), follow_redirects=False))
    facts.disk_bytes = sum(sizes[name] for name in names)
    facts.is_in_parts = model_files.is_in_parts(names[0])
    if query.wants_shape and names[0].endswith(".gguf"):
        facts.shape = _gguf_shape(http, repository.url(commit, names[0]), facts.disk_bytes)
    elif query.wants_shape:
        weights = sum(sizes[name] for name in names if name.endswith(".safetensors"))
        facts.shape = _folder_shape(names, read, weights)


def _in_a_registry(http: httpx.Client, query: Query, facts: ModelFacts) -> None:
    written = query.source["ollama"]
    _, namespace, name, tag = ollama_names.full_name(written)
    url = f"{ollama_names.registry_of(written, query.ollama)}/v2/{namespace}/{name}"
    accept = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}
    reply = http.get(f"{url}/manifests/{tag}", headers=accept)
    if advice := _REGISTRY_ADVICE.get(reply.status_code):
        raise _Refused(f"its registry answers {_answer(reply)}; {advice}")
    if reply.is_client_error:  # Ollama itself may get through, with its key or by its version
        facts.problem = f"its registry answers {_answer(reply)}"
        return
    if not (layers := reply.raise_for_status().json()["layers"]):
        raise _Refused("it has no weights, and runs only in Ollama's cloud; name another tag")
    facts.disk_bytes = sum(layer["size"] for layer in layers)
    weights = [layer for layer in layers if layer["mediaType"].endswith(_OLLAMA_WEIGHTS)]
    main, size = max(weights, key=lambda layer: layer["size"]), sum(w["size"] for w in weights)
    if query.wants_shape:
        facts.shape = _gguf_shape(http, f"{url}/blobs/{main['digest']}", size)


def _at_a_url(http: httpx.Client, query: Query, facts: ModelFacts) -> None:
    url = query.source["url"]
    facts.disk_bytes = int(http.head(url).raise_for_status().headers["Content-Length"])
    if query.wants_shape:
        facts.shape = _gguf_shape(http, url, facts.disk_bytes)


def look_up(query: Query, token: str | None = None, commit: str | None = None) -> ModelFacts:
    """Finds a model's commit, size and shape. A given `commit` is kept.

    It never raises, since a node may reach what this machine cannot. The facts say what went wrong.
    """
    facts, kind = ModelFacts(commit=commit, reading=READING), source_kind(query.source)
    ask = {"hf": _on_the_hub, "url": _at_a_url, "ollama": _in_a_registry}[kind]
    headers = {"Authorization": f"Bearer {token.strip()}"} if token and kind == "hf" else {}
    try:
        with web.client(headers=headers, timeout=_TIMEOUT, follow_redirects=True) as http:
            http.event_hooks["response"].append(_notice_a_limit)
            _ask_patiently(lambda: ask(http, query, facts))
    except _Refused as error:
        facts.refusal = str(error)
    except (web.ProxyProblem, _Limited) as error:
        facts.problem = str(error)
    except httpx.HTTPStatusError as error:
        facts.problem = f"its server answers HTTP {error.response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:  # its text may show the token
        facts.problem = f"its server does not answer ({type(error).__name__})"
    except (AttributeError, LookupError, TypeError, ValueError):
        facts.problem = "its description cannot be read"
    return facts
