"""How clients reach a group, and who else may."""

import ipaddress
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpunode.spec.addresses import SELF, Source
from gpunode.spec.base import Section
from gpunode.spec.values import (
    Port,
    Url,
    Whole,
    Word,
    by_commas,
    distinct,
    listed,
    matching,
    one_of,
)

_ROUTE = re.compile(
    r"(?:(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS)\s+)?(/[\w./~-]*\*?)", re.IGNORECASE | re.ASCII
)
_PORTS = re.compile(r"(\d{1,5})(?:\s*[-:]\s*(\d{1,5}))?(?:\s*/\s*(tcp|udp))?", re.ASCII)
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?", re.ASCII)
_LABEL = r"(?:[a-z0-9-]|\{node\}){1,63}"
_ONLY_FOR = {
    "https": ("domain", "mutual_tls", "challenge_from", "acme_url", "acme_email"),
    "wireguard": ("subnet",),
}


def _route(text: str) -> str:
    if not (found := _ROUTE.fullmatch(text)):
        raise ValueError(f"{text!r} is no route; write /path, POST /path or /folder/*")
    return f"{(found[1] or '').upper()} {found[2]}".strip()


def _origin(text: str) -> str:
    """Returns an origin as a browser sends it: in lower case, and without its usual port."""
    if text == "*":
        return text
    if not (found := _ORIGIN.fullmatch(text.lower())):
        raise ValueError(f"{text!r} is no origin; write one such as https://chat.example.com")
    scheme, host, port = found.groups("")
    is_usual = (scheme, port) in (("http", ":80"), ("https", ":443"))
    return f"{scheme}://{host}{'' if is_usual else port}"


def _subnet(text: str) -> str:
    try:
        network = ipaddress.IPv4Network(text)
    except ValueError:
        raise ValueError(f"{text!r} is no IPv4 network; write one such as 10.8.0.0/24") from None
    if network.is_global or network.is_loopback or network.prefixlen < 8:
        raise ValueError("is not a private network; write one such as 10.8.0.0/24")
    return str(network)


def _ports(value: Any) -> str:
    found = _PORTS.fullmatch(str(value).strip().lower())
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]) < 65536:
        raise ValueError(f"{value!r} is no port; write 8080, 9000-9010 or 53/udp")
    return f"{int(found[1])}-{int(found[2] or found[1])}/{found[3] or 'tcp'}"


Route = Annotated[Word, AfterValidator(_route)]
Origin = Annotated[Word, AfterValidator(_origin)]
Sources = Annotated[list[Source], Field(min_length=1), listed(Source, by_commas)]
Ports = Annotated[str, BeforeValidator(_ports, json_schema_input_type=int | str)]
Domain = Annotated[
    Word,
    AfterValidator(lambda text: text.lower().removeprefix("https://").rstrip("./")),
    matching(rf"({_LABEL}\.)+[a-z][a-z0-9-]*", "write a name such as llm.example.com"),
]


class Access(Section):
    """How clients reach the endpoints."""

    SHORT_FOR = "mode"

    mode: Annotated[
        Literal["tunnel", "wireguard", "https"], one_of("tunnel", "wireguard", "https")
    ] = "tunnel"
    """`tunnel` is over SSH, with `gpunode tunnel`. See [access](access.md)."""
    allow_from: Sources | None = None
    """Who may reach the endpoints and `firewall.ports`; `gpunode:allow_from` by default."""
    local_port: Port | None = None
    """The tunnel's port on your machine. A group's further endpoints count up from it, in the
    order of their node's and engine's names. By default each has a fixed port from 20000 to
    29999."""
    port: Annotated[Whole, Field(ge=1, le=65535)] | None = None
    """The port on the node. `https`: 8443, or 443 with `domain`. `wireguard`: UDP 51820.
    `tunnel`: the proxy's on loopback, from which further engines count up."""
    routes: Annotated[list[Route], listed(Route)] = []
    """More routes for the proxy to allow, such as `POST /tokenize`. A final `*` matches any
    ending."""
    cors: Annotated[list[Origin], listed(Origin, by_commas), AfterValidator(distinct)] = []
    """The web pages that may call the endpoints from a browser, such as
    `https://chat.example.com`. `*` allows any page. Each still needs an API key."""
    mutual_tls: bool = False
    """`https`: each client must also show its certificate."""
    domain: Domain | None = None
    """`https`: a name to get a public certificate for. `{node}` in it is the node's name."""
    challenge_from: Sources | None = None
    """With `domain`: the addresses from which the certificate authority may reach port 80. Let's
    Encrypt needs `0.0.0.0/0`."""
    acme_url: Url | None = None
    """With `domain`: the authority's ACME directory; Let's Encrypt's by default."""
    acme_email: Annotated[Word, matching(r"[\w.+-]+@[\w.-]+", "write an address")] | None = None
    """With `domain`: the contact for the authority."""
    subnet: Annotated[Word, AfterValidator(_subnet)] = "10.231.0.0/16"
    """`wireguard`: the network from which nodes and clients get their addresses. All groups must
    use the same one."""

    @model_validator(mode="after")
    def _suits_the_mode(self) -> Self:
        for mode, keys in _ONLY_FOR.items():
            for key in keys if mode != self.mode else ():
                if key in self.model_fields_set and getattr(self, key):
                    raise ValueError(f"has {key}, which is for mode: {mode}; write that mode")
        for key in () if self.domain else ("challenge_from", "acme_url", "acme_email"):
            if getattr(self, key):
                raise ValueError(f"has {key}, which is for a domain; add one, or remove it")
        if SELF in (self.challenge_from or ()):
            raise ValueError("has self in challenge_from; write the authority's network")
        if self.mode == "tunnel" and (self.port or 1024) < 1024:
            raise ValueError("has a port that the proxy cannot take; write 1024 or more")
        return self

    @property
    def proxy_port(self) -> int | None:
        return self.port if self.mode == "tunnel" else None


class Firewall(Section):
    """The node's own firewall. It protects the listed ports and gpunode's, and filters no other."""

    ports: Annotated[list[Ports], listed(Ports, by_commas), AfterValidator(distinct)] = []
    """More ports to guard, such as `8080`, `9000-9010` or `53/udp`. A cloud's firewall opens them
    to the same sources."""


def _firewall_or_false(value: Any) -> Any:
    word = str(value).strip().lower()
    if word in ("false", "no", "off"):
        return False
    return Firewall.model_validate({} if word in ("true", "yes", "on") else value)


FirewallEntry = Annotated[
    Firewall | Literal[False],
    BeforeValidator(_firewall_or_false, json_schema_input_type=Firewall | bool),
]
