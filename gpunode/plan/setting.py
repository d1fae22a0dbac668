"""What a plan depends on besides the stack file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpunode.node import Json
from gpunode.spec.stack import Tool

TOOL_VERSIONS = {
    "caddy": "2.11.2",
    "uv": "0.12.21",
    "micromamba": "2.9.0-0",
    "nvidia_driver": "580",
}


@dataclass(frozen=True)
class Setting:
    project: str
    stack: str
    folder: Path
    environment: Mapping[str, str] = field(repr=False)

    def _address(self, variable: str, default: str) -> str:
        return (self.environment.get(variable) or default).rstrip("/")

    @property
    def github(self) -> str:
        return self._address("GPUNODE_GITHUB_URL", "https://github.com")

    @property
    def github_api(self) -> str:
        return self._address("GPUNODE_GITHUB_API_URL", "https://api.github.com")

    @property
    def hub(self) -> str:
        return self._address("HF_ENDPOINT", "https://huggingface.co")

    @property
    def ollama(self) -> str:
        return self._address("GPUNODE_OLLAMA_URL", "https://registry.ollama.ai")


def tool_settings(name: str, tool: Tool) -> Json:
    version = (tool.version or TOOL_VERSIONS[name]).removeprefix("v")
    return {**tool.model_dump(exclude_none=True), "version": version}
