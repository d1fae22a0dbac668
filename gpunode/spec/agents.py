"""Programs that join a node to the user's own gateway or swarm."""

import base64
import binascii
import re
import urllib.parse
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from gpunode.spec.base import Section
from gpunode.spec.steps import NamedSecrets
from gpunode.spec.values import (
    Environment,
    Line,
    Mode,
    Name,
    Script,
    Sha256,
    Text,
    Url,
    Version,
    Word,
    also_written_as,
    by_commas,
    by_shell_rules,
    distinct,
    listed,
    matching,
    without_login,
)

ARCHITECTURES = {"amd64": "amd64", "x86_64": "amd64", "arm64": "arm64", "aarch64": "arm64"}
_EXPRESSION = re.compile(r"\{\{.*?\}\}")
_USUAL_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}


def _by_architecture(value: Any) -> Any:
    if not isinstance(value, dict):
        return TypeAdapter(Sha256).validate_python(value)
    if unknown := [name for name in value if name.lower() not in ARCHITECTURES]:
        raise ValueError(f"{unknown[0]} is no architecture; write amd64 or arm64")
    sums = TypeAdapter(dict[str, Sha256]).validate_python(value)
    return {ARCHITECTURES[name.lower()]: digest for name, digest in sums.items()}


def _minisign_key(text: str) -> str:
    """Accepts the key alone, or the text of its file with the comment."""
    key = text.split()[-1]
    try:
        raw = base64.b64decode(key, validate=True)
    except binascii.Error:
        raw = b""
    if len(raw) != 42 or not raw.startswith(b"Ed"):
        raise ValueError("is no public key of minisign's; write its line that starts with RW")
    return key


def _words(text: str) -> list[str]:
    """Splits a command as a shell does, but leaves a template's expression whole."""
    expressions = iter(_EXPRESSION.findall(text))
    words = by_shell_rules(_EXPRESSION.sub("\ue000", text))
    return [re.sub("\ue000", lambda _: next(expressions, ""), word) for word in words]


def split_control_plane(text: str) -> tuple[str, str, int]:
    """Splits a control plane's address into its scheme, which may be empty, host and port."""
    try:
        parts = urllib.parse.urlsplit(text if "://" in text else f"//{text}")
        port = parts.port or _USUAL_PORTS.get(parts.scheme)
    except ValueError:
        port = None
    if not port or not re.fullmatch(r"[\w.:-]+", parts.hostname or "", re.ASCII) or "@" in text:
        raise ValueError("is no control plane; write https://host, host:port or self:port")
    return parts.scheme, str(parts.hostname), port


def _control_plane(text: str) -> str:
    split_control_plane(text)
    return text.rstrip("/")


def _plain_path(text: str) -> str:
    if ".." in text.split("/") or text.endswith("/") or text.startswith("~") or text == ".":
        raise ValueError("must name a file, from / or in the agent's folder, without .. or ~")
    return text


ControlPlane = Annotated[Line, AfterValidator(_control_plane)]
FilePath = Annotated[Line, AfterValidator(_plain_path)]
JsonKey = Annotated[Word, matching(r"[\w.-]+", "write a key, or keys with dots between them")]


class Binary(Section):
    """An agent's program: `url`, `file` or `path`."""

    url: Url | None = None
    """Fetched and checked on your machine, then uploaded. It may be a `.tar.gz` or `.zip`.
    `{version}`, `{arch}` (`amd64` or `arm64`) and `{machine}` (`x86_64` or `aarch64`) are filled
    in."""
    version: Version | None = None
    """The value of `{version}` in the URLs."""
    sha256: Annotated[
        str | dict[Literal["amd64", "arm64"], str] | None, BeforeValidator(_by_architecture)
    ] = None
    """The download's checksum, or one for each of `amd64` and `arm64`."""
    checksums_url: Url | None = None
    """The URL of a file in the format of `sha256sum`, in place of `sha256`."""
    minisign_key: Annotated[Word, AfterValidator(_minisign_key)] | None = None
    """A minisign public key. Either the download or the checksums file must have a `.minisig`
    signature next to it."""
    member: Line | None = None
    """The program's name in an archive; by default the only program there."""
    file: Line | None = None
    """A program on your machine, relative to the project."""
    path: Line | None = None
    """A program that is on the node already."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.url, self.file, self.path))) != 1:
            raise ValueError("needs one of url, file and path; write just one")
        if self.url and not (self.sha256 or self.checksums_url):
            raise ValueError("has a url but no checksum; add sha256 or checksums_url")
        for key in () if self.url else ("sha256", "checksums_url", "minisign_key", "member"):
            if getattr(self, key):
                raise ValueError(f"has {key}, which belongs to url; remove it")
        known = {"arch", "machine", *(["version"] if self.version else [])}
        for name in re.findall(r"\{+\s*(\w*)\s*\}+", f"{self.url} {self.checksums_url}"):
            if name not in known:
                fix = "add version" if name == "version" else "use version, arch or machine"
                raise ValueError(f"has nothing to put in for {{{name}}}; {fix}")
        return self


MOST_TEMPLATE_CHARACTERS = 1_000_000  # of a file that is read with `from`, which the state holds


class AgentFile(Section):
    """A file for an agent: its template alone, or a mapping."""

    SHORT_FOR = "text"

    text: Script | None = None
    """The [template](agents.md#templates)."""
    source: Line | None = Field(None, alias="from")
    """A file on your machine that holds the template."""
    mode: Mode = "600"
    """The file's mode. Its owner is the agent's user."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.text) == bool(self.source):
            raise ValueError("needs either text or from; write one of them")
        return self


class Join(Section):
    """How to learn that the node has joined: a URL or a command that reports its name."""

    url: Annotated[Line, AfterValidator(without_login)] | None = None
    """The URL to ask, as a template. If it contains `{{ control_plane }}`, each control plane is
    asked in turn."""
    run: Script | None = None
    """A script for bash."""
    token: Name | None = None
    """The name of a secret. The agent gets it as `JOIN_TOKEN`, and it is sent to `url` as a bearer
    token."""
    name_key: JsonKey = "name"
    """The key of a JSON answer that holds the node's name."""
    id_key: JsonKey = "id"
    """The key that holds the node's id."""

    @model_validator(mode="after")
    def _asks_one_way(self) -> Self:
        if bool(self.url) == bool(self.run):
            raise ValueError("needs either url or run; write one of them")
        return self


class Agent(Section):
    """A service that joins the node to a control plane of yours; see [agents](agents.md)."""

    binary: Binary
    """Its program."""
    command: Annotated[list[Text], listed(Text, _words)] = []
    """The program's arguments, each a template."""
    env: Environment = {}
    """Environment variables, each a template."""
    secrets: NamedSecrets = {}
    """Names from `gpunode:secrets`, each passed as an environment variable in capitals. Or a
    mapping from a variable's name to a secret's name."""
    files: dict[FilePath, Annotated[AgentFile, also_written_as(AgentFile | str)]] = {}
    """Files to write for it, by path. A path is absolute, or relative to the agent's folder."""
    certificate: bool = True
    """Whether it gets a client certificate in the node's name."""
    trust: Line | None = None
    """A PEM file on your machine with the control planes' authority, if not the stack's."""
    control_planes: Annotated[
        list[ControlPlane], listed(ControlPlane, by_commas), AfterValidator(distinct)
    ] = []
    """URLs or `host:port`, in the order of failover. The host `self` is your machine."""
    verify: Annotated[list[Script], listed(Script)] = []
    """Scripts that must succeed before it is started."""
    join: Join | None = None
    """What to wait for after the start."""
    log_files: Annotated[list[FilePath], listed(FilePath)] = []
    """Log files to show together with its output. A relative path is in its data folder."""
    sudo: bool = False
    """Run as root."""
