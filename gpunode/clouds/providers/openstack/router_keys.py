"""Application credentials with which a router on a node reads, starts and shelves one server.

Their names are stored data. A router calls Nova without openstacksdk, which would triple its size.
"""

import secrets
import ssl
from typing import Any

import httpx

from gpunode import web
from gpunode.clouds.errors import BadKey, OutcomeUnknown
from gpunode.clouds.providers.openstack import node_keys
from gpunode.clouds.providers.openstack.api import Api
from gpunode.clouds.providers.openstack.refusals import refusal
from gpunode.clouds.providers.openstack.replies import Service
from gpunode.common import Json
from gpunode.common.node_key import Call, RouterKey
from gpunode.state.rental import PREFIX

_NOVA_VERSION = "compute 2.52"  # the oldest that gpunode takes


def _prefix(token: str) -> str:
    return f"{PREFIX}-router-{token}-"


def make(api: Api, server_id: str, token: str) -> RouterKey:
    compute = api.endpoint("compute")
    server = f"{compute}/servers/{server_id}"
    calls: list[Call] = [
        {"method": "GET", "url": server},
        {"method": "POST", "url": f"{server}/action"},
        {"method": "GET", "url": f"{server}/os-instance-actions"},  # says why a start failed
    ]
    name = _prefix(token) + secrets.token_hex(3)
    made = node_keys.restricted(api, name, f"Lets a router start and shelve {server_id}.", calls)
    proof = made["login"]["body"]["auth"]["identity"]["application_credential"]
    key = {"scope": "own", "name": name, "url": compute, "login": made["login"]["url"]}
    key |= {"id": proof["id"], "secret": proof["secret"]}
    if authority := made.get("authority"):
        key["authority"] = authority
    return key | {"insecure": "insecure"} if made.get("insecure") else key


def revoke(api: Api, token: str, but: str | None) -> None:
    node_keys.revoke_named(api, _prefix(token), but)


class RouterApi(Api):
    """Calls Nova with such a credential, which may not ask for the catalog's other services."""

    def __init__(self, key: RouterKey) -> None:
        trust: ssl.SSLContext | bool = "insecure" not in key
        if authority := key.get("authority"):
            trust = ssl.create_default_context(cadata=authority)
        self._http = web.client(trust, timeout=httpx.Timeout(60, connect=10))
        self._key, self._token = key, ""

    def _send(self, method: str, url: str, **request: Any) -> httpx.Response:
        try:
            return self._http.request(method, url, **request)
        except httpx.HTTPError as error:
            reason = str(error) or type(error).__name__
            raise OutcomeUnknown(f"OpenStack does not answer ({reason}); try again") from None

    def _new_token(self) -> str:
        proof = {"id": self._key["id"], "secret": self._key["secret"]}
        identity = {"methods": ["application_credential"], "application_credential": proof}
        reply = self._send("POST", self._key["login"], json={"auth": {"identity": identity}})
        if reply.status_code == httpx.codes.NOT_FOUND:
            raise BadKey("OpenStack does not know the credential")
        if not (token := reply.headers.get("X-Subject-Token")):
            raise refusal(reply.status_code, reply.text)
        return str(token)

    def _request(self, service: Service, method: str, path: str, request: Json) -> httpx.Response:
        def send() -> httpx.Response:
            headers = {"X-Auth-Token": self._token, "OpenStack-API-Version": _NOVA_VERSION}
            return self._send(method, self._key["url"] + path, headers=headers, **request)

        if self._token and (reply := send()).status_code != httpx.codes.UNAUTHORIZED:
            return reply
        self._token = self._new_token()  # the first, or one in place of an expired one
        return send()
