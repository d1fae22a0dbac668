"""What a plan depends on besides the stack file."""

import contextlib
import functools
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpunode.common.errors import GpunodeError
from gpunode.common.models import ollama_names
from gpunode.common.params.tools import Origin, ToolSettings, WrittenTool
from gpunode.plan.uploads import Reader
from gpunode.spec.engines import Engine, Model
from gpunode.spec.mirror import Mirror
from gpunode.spec.stack import Tool
from gpunode.state.past import Past

GITHUB = "https://github.com"
TOOL_VERSIONS = {
    "caddy": "2.11.2",
    "uv": "0.12.21",
    "micromamba": "2.9.0-0",
    "node_exporter": "1.9.1",
    "nvidia_driver": "580",
}


@dataclass(frozen=True)
class Environment:
    project: str  # like `stack`, as it was called before any rename
    stack: str
    folder: Path
    variables: Mapping[str, str] = field(repr=False)
    mirror: Mirror = field(default_factory=Mirror)
    past: Past = field(default_factory=Past, repr=False)
    file: Path | None = None  # the stack file, which shows how a value was written

    @functools.cached_property
    def uploads(self) -> Reader:
        return Reader(self.folder)

    def _address(self, variable: str, default: str) -> str:
        url = (self.variables.get(variable) or default).strip().rstrip("/")
        with contextlib.suppress(ValueError):
            parts = urllib.parse.urlsplit(url)
            is_base = "@" not in parts.path and not {"?", "#"} & set(url)  # paths are added to it
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_base:
                return url
        # It is not shown: a password with such a character could not be told from the rest.
        raise GpunodeError(
            f"{variable} is no address; write https://HOST with no query, and in a password "
            "%2F for /, %3F for ? and %23 for #"
        )

    @property
    def github(self) -> str:
        return self.mirror.downloads or self._address("GPUNODE_GITHUB_URL", GITHUB)

    @property
    def github_api(self) -> str:
        if self.mirror.downloads:
            return f"{self.mirror.downloads}/api"
        return self._address("GPUNODE_GITHUB_API_URL", "https://api.github.com")

    @property
    def names_github_api(self) -> bool:
        """Whether the user names GitHub's API. It is then asked even for built-in checksums."""
        return bool(self.variables.get("GPUNODE_GITHUB_API_URL"))

    @property
    def hub(self) -> str:
        return self.mirror.hf or self._address("HF_ENDPOINT", "https://huggingface.co")

    @property
    def ollama(self) -> str:
        usual = self._address("GPUNODE_OLLAMA_URL", ollama_names.REGISTRY)
        return self.mirror.ollama or usual

    @property
    def is_ci(self) -> bool:
        return self.variables.get("CI", "").lower() not in ("", "0", "false")


def copy_origin(spec: Tool | Engine | Model, origin: Origin) -> None:
    """Copies the `url` and `sha256` that the stack file gives for a download to its settings."""
    if spec.url is not None:
        origin["url"] = spec.url
    if spec.sha256 is not None:
        origin["sha256"] = spec.sha256


def written_tool(tool: Tool) -> WrittenTool:
    """Returns what the stack file says of a helper program, with no default filled in."""
    written: WrittenTool = {}
    copy_origin(tool, written)
    if tool.version is not None:
        written["version"] = tool.version
    return written


def tool_settings(name: str, tool: Tool) -> ToolSettings:
    """Returns a helper program's settings, with the pinned version unless another is written."""
    version = (tool.version or TOOL_VERSIONS[name]).removeprefix("v")
    settings: ToolSettings = {"version": version}
    copy_origin(tool, settings)
    return settings
