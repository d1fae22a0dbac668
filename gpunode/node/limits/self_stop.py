"""Makes the calls by which a node ends its own billing.

A cloud's client describes them in a `Key`, so that the node needs no code for any one cloud.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import ssl
import urllib.error
import urllib.request
from email.message import Message
from pathlib import Path
from typing import Literal, cast

from gpunode.common import Json, files
from gpunode.common.node_key import Call, Key
from gpunode.common.step_errors import StepError, Stopped

SAVED_KEY = Path("/root/.gpunode-instance-key")  # by the container's start script

_SECONDS = 20


class KeyRefused(StepError):
    pass


class OutcomeUnknown(StepError):
    """The call may have taken effect."""


def read_key(path: Path) -> Key:
    return cast(Key, files.read_json(path))


def _own_key(variable: str) -> str:
    with contextlib.suppress(OSError):
        if saved := SAVED_KEY.read_text().strip():
            return saved
    with contextlib.suppress(OSError):
        for entry in Path("/proc/1/environ").read_text(errors="replace").split("\0"):
            name, _, value = entry.partition("=")
            if name == variable and value:
                return value
    raise KeyRefused(f"the container got no {variable}")


def _trust(key: Key) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=key.get("authority"))
    if key.get("insecure"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _is_a_refusal(body: Json) -> bool:
    """Some clouds also refuse under HTTP 200. GraphQL does so with `errors`."""
    return body.get("success") is False or body.get("status") is False or bool(body.get("errors"))


def _reason(body: Json) -> str:
    errors = body.get("errors")
    places = [body, body.get("error"), *(errors if isinstance(errors, list) else ())]
    names = ("msg", "message", "detail")
    texts = (place.get(name) for place in places if isinstance(place, dict) for name in names)
    return str(next(filter(None, texts), ""))


def _send(key: Key, call: Call, headers: dict[str, str]) -> Message:
    data = None if call.get("body") is None else json.dumps(call["body"]).encode()
    request = urllib.request.Request(call["url"], data, method=call["method"])
    usual = {"Content-Type": "application/json", "User-Agent": "gpunode"}
    for name, value in {**usual, **headers}.items():
        request.add_unredirected_header(name, value)
    try:
        try:
            reply = urllib.request.urlopen(request, timeout=_SECONDS, context=_trust(key))
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            status, text = reply.status, reply.read(1 << 20).decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        raise OutcomeUnknown(f"{key['title']} does not answer ({error})") from None
    body: Json = {}
    with contextlib.suppress(ValueError, TypeError):
        body = dict(json.loads(text))
    if status < 300 and not _is_a_refusal(body):
        return reply.headers  # type: ignore[no-any-return]
    said = " ".join((_reason(body) or text).split())
    for value in headers.values():
        said = said.replace(value.split()[-1], "[secret]")
    is_unknown = status == 404 and (call is key.get("login") or body.get("error") == "auth_error")
    # A 403 that is no JSON comes from a proxy in front of the cloud, and may pass.
    is_the_key = status == 401 or is_unknown or (status == 403 and bool(body or key.get("login")))
    kind = KeyRefused if is_the_key else OutcomeUnknown if status >= 500 else StepError
    raise kind(f"{key['title']} answers HTTP {status}: {said[:200]}")


def send(key: Key, request: Call) -> None:
    """Makes any call with the key's authorization."""
    headers = key.get("headers", {})
    if variable := key.get("variable"):
        headers = {"Authorization": f"Bearer {_own_key(variable)}"}
    if login := key.get("login"):
        if not (token := _send(key, login, {})["X-Subject-Token"]):
            raise StepError(f"{key['title']} gave no token")
        headers = {"X-Auth-Token": token}
    try:
        _send(key, request, headers)
    except StepError as first:
        if isinstance(first, Stopped) or "otherwise" not in request:
            raise
        try:
            _send(key, request["otherwise"], headers)
        except StepError as second:
            if isinstance(second, Stopped):
                raise
            # The first way decides whether the key is any good, since the second may have ended.
            kind = OutcomeUnknown if isinstance(second, OutcomeUnknown) else type(first)
            raise kind(f"{first}; then {second}") from None


def call(key: Key, name: Literal["probe", "act"]) -> None:
    send(key, key[name])
