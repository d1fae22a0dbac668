"""A typed reader of a stack's outputs."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, field_validator

from gpunode.common.errors import GpunodeError, suggestion

SCHEMA = 1
_CONCEALED = "[secret]"  # what `pulumi stack output` prints without --show-secrets


class _Shape(BaseModel):
    # Unknown keys are let through, so that a stack may be newer than its readers.
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)


class Endpoint(_Shape):
    url: str | None = None
    urls: dict[str, str] = {}
    access: str
    models: list[str] = []


class Ssh(_Shape):
    port: int
    user: str
    host_key: str


class Gpu(_Shape):
    index: int
    uuid: str
    name: str
    memory_mib: int | None = None
    compute_capability: str
    driver: str


class Node(_Shape):
    group: str
    role: str
    provider: str
    machine_id: str | None = None
    status: Literal["ready", "parked", "failed"]
    scaled: bool = False  # the router parks and wakes it, and `status` does not follow that
    hostname: str | None = None
    address: str | None = None
    ssh: Ssh | None = None
    gpus: list[Gpu] = []
    agents: dict[str, Any] = {}
    usd_per_hour: float = 0


class Outputs(_Shape):
    schema_version: int = Field(alias="schema")
    url: str | None = None  # the router's
    endpoints: dict[str, dict[str, Endpoint]] = {}
    nodes: dict[str, Node] = {}
    usd_per_hour: float = 0
    api_keys: dict[str, SecretStr] = {}
    ssh_private_key: SecretStr | None = None
    ca_certificate: str = ""
    client_certificates: dict[str, Any] = Field({}, repr=False)
    wireguard_peers: dict[str, Any] = Field({}, repr=False)
    prometheus: SecretStr | None = None

    @classmethod
    def read(cls, outputs: Mapping[str, Any]) -> Self:
        """Reads what `pulumi stack output --json` prints, or a `StackReference`'s `outputs`."""
        if "schema" not in outputs:
            raise GpunodeError("the stack has no gpunode outputs; run pulumi up in it")
        try:
            return cls.model_validate({k: v for k, v in outputs.items() if v != _CONCEALED})
        except ValidationError as error:
            raise GpunodeError(f"the stack's outputs cannot be read: {error}") from None

    @field_validator("schema_version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > SCHEMA:
            raise GpunodeError(f"the outputs have schema {version}; upgrade gpunode to read them")
        return version

    def endpoint(self, group: str | None = None, engine: str | None = None) -> Endpoint:
        """Returns one endpoint. A name may be left out if only one endpoint fits without it."""
        found = {
            f"{group_name}/{engine_name}": endpoint
            for group_name, engines in self.endpoints.items()
            for engine_name, endpoint in engines.items()
            if group in (None, group_name) and engine in (None, engine_name)
        }
        if len(found) == 1:
            return next(iter(found.values()))
        if found:
            raise GpunodeError(f"several endpoints fit; name one of: {', '.join(found)}")
        known = [f"{name}/{inner}" for name, engines in self.endpoints.items() for inner in engines]
        wanted = "/".join(filter(None, (group, engine)))
        raise GpunodeError(f"no endpoint fits {wanted!r}; {suggestion(wanted, known)}")

    def api_key(self, client: str = "default") -> str:
        if not self.api_keys:
            raise GpunodeError("the keys are concealed; read the outputs with --show-secrets")
        if client not in self.api_keys:
            raise GpunodeError(f"there is no client {client}; {suggestion(client, self.api_keys)}")
        return self.api_keys[client].get_secret_value()
