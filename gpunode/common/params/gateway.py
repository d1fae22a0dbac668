"""The `gateway` step, which runs the one Caddy that listens beyond loopback."""

from __future__ import annotations

from typing import TypedDict

from gpunode.common.params.firewall import Admission
from gpunode.common.params.step import Secrets
from gpunode.common.params.tools import ToolSettings


class Acme(TypedDict, total=False):
    """Asks for a certificate from a public authority."""

    domain: str
    url: str | None
    email: str | None


class _Exposed(Admission, total=False):
    """A gateway that only serves metrics through a tunnel has none of these."""

    port: int
    router: int  # the port of the node's router, which gets all that is no engine's
    acme: Acme
    origin: str  # late: the start of the clients' URLs
    address: str  # late: the only one to listen on
    points_at: str  # late: the address that the domain must have
    certificate: str  # late, in PEM
    authority: str  # late: that of the clients' certificates
    client_keys: dict[str, str]  # late: under mutual TLS, the hash of each client's public key


class GatewayParams(_Exposed):
    caddy: ToolSettings
    inner_port: int  # on loopback
    metrics: dict[str, int]  # the port behind each path


class GatewaySecrets(Secrets, total=False):
    key: str  # late: that of its certificate


class GatewayMemory(TypedDict, total=False):
    revision: str  # which the running gateway names on its inner port
    admitted: list[str]
    files: dict[str, str]  # the checksum of each file that it wrote, by path
