"""Picks the endpoint that a command means."""

from dataclasses import dataclass

from gpunode.cli.state import Node, State
from gpunode.errors import GpunodeError, suggestion
from gpunode.node import Json
from gpunode.plan.nodes import endpoint_url


@dataclass(frozen=True)
class Endpoint:
    node: Node
    engine: str
    step: Json

    @property
    def port(self) -> int:
        return int(self.step["params"]["port"])

    @property
    def needs_tunnel(self) -> bool:
        return not self.node.connection.local_folder

    @property
    def local_port(self) -> int:
        return self.node.local_ports[self.engine] if self.needs_tunnel else self.port

    @property
    def url(self) -> str:
        return endpoint_url(self.local_port)

    @property
    def models(self) -> list[str]:
        """Chat models come first."""
        tests = self.step["result"]["tests"]
        names = [model["name"] for model in self.step["params"]["models"]]
        return sorted(names, key=lambda name: "dimensions" in tests.get(name, {}))

    @property
    def names(self) -> list[str]:
        owners = [self.node.group, self.node.name]
        return [*(f"{owner}/{self.engine}" for owner in owners), *owners, self.engine]


def matching(state: State, name: str | None) -> list[Endpoint]:
    served = [
        Endpoint(node, engine, node.steps[f"serve.{engine}"])
        for node in state.select([])
        for engine in node.local_ports
        if f"serve.{engine}" in node.steps
    ]
    if not served:
        raise GpunodeError("the stack serves nothing yet; see gpunode status")
    if found := [endpoint for endpoint in served if name is None or name in endpoint.names]:
        return found
    known = [other for endpoint in served for other in endpoint.names]
    raise GpunodeError(f"no endpoint {name} is served; {suggestion(str(name), known)}")


def choose(state: State, name: str | None, model: str | None) -> Endpoint:
    """Of a group's nodes, the first one that answered at the last `up`."""
    found = matching(state, name)
    # A model that was put there by hand is not in the state, and may still be asked for.
    found = [endpoint for endpoint in found if model in endpoint.models] or found
    if len(choices := dict.fromkeys(endpoint.names[0] for endpoint in found)) > 1:
        raise GpunodeError(f"several endpoints fit; name one of: {', '.join(choices)}")
    return min(found, key=lambda endpoint: bool(endpoint.node.host.get("problem")))
