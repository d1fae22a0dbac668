"""Groups, and the keys at the top of a stack file."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    WithJsonSchema,
    create_model,
    field_validator,
)

from gpunode.common.params.engine import EngineType
from gpunode.spec.access import Access, Firewall, FirewallEntry, Sources
from gpunode.spec.agents import Agent
from gpunode.spec.base import Section, is_blank
from gpunode.spec.engines import ENGINE_TYPES, Engine, Installed
from gpunode.spec.hosts import Discovery, Fabrics
from gpunode.spec.limits import Limits, WrittenLimits
from gpunode.spec.machines import AnyMachine, Machines
from gpunode.spec.mirror import Mirror
from gpunode.spec.providers import registry
from gpunode.spec.providers.rented import Price, Volume
from gpunode.spec.router import Client, Clients, RouterEntry
from gpunode.spec.scaling.scale import ScaleEntry
from gpunode.spec.steps import Steps
from gpunode.spec.values import (
    Duration,
    Environment,
    Line,
    Name,
    NodePath,
    Port,
    Sha256,
    Text,
    Url,
    Version,
    Whole,
    also_written_as,
    by_commas,
    listed,
    one_of,
    without_query,
)

MOST_NODES = 250
CHECKS = (
    "system",
    "architecture",
    "sudo",
    "owner",
    "disk",
    "gpu",
    "engines",
    "fit",
    "network",
    "ports",
    "guard",
    "clock",
    "access",
    "tunnel",
    "mirror",
    "sources",
    "control_planes",
    "boot",
)

Check = Annotated[str, one_of(*CHECKS), WithJsonSchema({"enum": list(CHECKS)})]
Secret = Annotated[
    Text,
    WithJsonSchema({"type": ["string", "object"], "format": "secret", "required": ["secure"]}),
]


class Timeouts(Section):
    """How long to wait for each stage, such as `90s`, `20m` or `1h30m`."""

    boot: Duration = Field("20m", validate_default=True)
    """For a machine to start and its first boot to end, and for installing Python."""
    ssh: Duration | None = None
    """For a login, also after a lost connection: `1m` by default, and `5m` on a new machine."""
    step: Duration = Field("60m", validate_default=True)
    """For each step."""
    join: Duration = Field("5m", validate_default=True)
    """For an agent to join."""
    confirm: Duration = Field("1m", validate_default=True)
    """For the new SSH login that confirms a change of the node's firewall. Without that login, the
    change is undone."""


def _version_or_path(value: Any) -> Any:
    if isinstance(value, dict):
        return Installed.model_validate(value)
    return None if is_blank(value) else TypeAdapter(Version).validate_python(value)


def _named_engines(value: Any) -> Any:
    if isinstance(value, str):
        value = by_commas(value)
    is_names = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return dict.fromkeys(value) if is_names else value


def _switch(value: Any) -> Any:
    return {"install": value} if isinstance(value, bool) else value


class Driver(Section):
    """Whether gpunode may install the NVIDIA driver, and reboot for it. One that works is left
    alone."""

    SHORT_FOR = "install"

    install: bool | None = None
    """Whether gpunode may install the driver if it is missing or too old, and the NVIDIA Container
    Toolkit. By default it may do so only on rented virtual machines."""
    reboot: bool | None = None
    """Whether gpunode may reboot the node for that. By default it may do so only on rented virtual
    machines."""


class Cluster(Section):
    """The group's nodes serve one model together, behind one endpoint."""

    SHORT_FOR = "engine"

    engine: Name | None = None
    """A vLLM or SGLang engine of the group; by default the only one."""
    port: Port = 29501
    """The port on which the other nodes connect to the head, at its private address."""


def _cluster(value: Any) -> Any:
    return {"true": {}, "false": None}.get(str(value).lower(), value)


class Preflight(Section):
    """The checks that run before a host is changed."""

    ignore: Annotated[list[Check], listed(Check, by_commas)] = []
    """The checks to skip."""
    engines: Annotated[
        dict[
            Annotated[EngineType, one_of(*ENGINE_TYPES)],
            Annotated[str | Installed | None, BeforeValidator(_version_or_path)],
        ],
        BeforeValidator(_named_engines),
    ] = {}
    """Engines that you install by other means, and that the node must be able to run. It maps each
    type to a version, or to `{path}`."""


class Rollout(Section):
    """How the nodes switch to an engine's new settings."""

    SHORT_FOR = "order"

    order: Annotated[
        Literal["one_at_a_time", "all_at_once"], one_of("one_at_a_time", "all_at_once")
    ] = "one_at_a_time"
    """Whether the nodes switch one after another or together. First installations always run in
    parallel."""
    drain: Duration = Field("2m", validate_default=True)
    """How long running answers may take to finish before their engine is changed or removed."""


class Group(Section):
    """Nodes that are set up alike."""

    _entry: int = 0

    entries: Machines = Field(alias="machine")
    """Where the nodes run. A list holds [alternatives](alternatives.md), which are tried in
    order."""
    count: Annotated[Whole, Field(ge=0, le=MOST_NODES)] | None = None
    """How many nodes, named `<group>-0` and so on; 1 by default. `ssh` has one for each host."""
    renamed_from: Name | None = None
    """The group's former name. Its nodes [keep their machines](renting.md#renaming). The key can
    go after one `up`."""
    role: Line = "inference"
    """A label for the outputs."""
    state: Annotated[Literal["running", "parked"], one_of("running", "parked")] = "running"
    """`parked` gives up the GPUs and keeps the models; see [limits](limits.md#parking)."""
    limits: WrittenLimits = Limits()
    """When a node parks or destroys itself. `false` turns off the warning that it has no limit."""
    scale: ScaleEntry = None
    """The router wakes the nodes for requests and parks them afterwards; see
    [scaling](scaling.md). `{}` is enough."""
    engines: Annotated[
        dict[Name, Engine],
        BeforeValidator(_named_engines, json_schema_input_type=dict[Name, Engine | None]),
    ] = {}
    """The engines on each node."""
    models_dir: NodePath | None = None
    """Where the models are kept; see [hosts](hosts.md#files)."""
    volume: Volume | None = None
    """A disk for each node's models, which outlives the machine. Not on Docker or Vast.ai."""
    access: Annotated[Access, also_written_as(Access | str)] = Access()
    """How clients reach the endpoints."""
    firewall: FirewallEntry = Firewall()
    """`false` turns the node's own firewall off."""
    metrics: bool = False
    """Serves the node's and the engines' [metrics](metrics.md)."""
    agents: dict[Name, Agent] = {}
    """Services that join each node to a control plane of yours."""
    steps: Steps = {}
    """Steps of your own."""
    vars: Environment = {}
    """Environment variables for all of your steps, and values for agents' templates."""
    timeouts: Timeouts = Timeouts()
    """How long to wait for each stage."""
    preflight: Preflight = Preflight()
    """The checks that run before a host is changed."""
    discovery: Discovery = Discovery()
    """Where to find a node's GPUs, private address and RDMA adapters."""
    driver: Annotated[Driver, BeforeValidator(_switch, json_schema_input_type=Driver | bool)] = (
        Driver()
    )
    """Whether gpunode may install the NVIDIA driver, and reboot for it."""
    rollout: Annotated[Rollout, also_written_as(Rollout | str)] = Rollout()
    """How the nodes switch to an engine's new settings."""
    cluster: Annotated[
        Cluster | None, BeforeValidator(_cluster, json_schema_input_type=Cluster | bool | str)
    ] = None
    """The group's nodes serve one model together, behind one endpoint."""
    fabrics: Fabrics = {}
    """The InfiniBand and RoCE adapters for vLLM and SGLang to use, in lists with names of your
    choice."""

    @property
    def machine(self) -> AnyMachine:
        """The entry that is being planned, which at first is the first."""
        return self.entries[self._entry]

    def with_entry(self, index: int) -> Self:
        """Returns the group with that entry as its machine, or with its last if it has fewer."""
        group = self.model_copy()
        group._entry = min(index, len(self.entries) - 1)
        return group


class Tool(Section):
    """Where a helper program comes from."""

    version: Version | None = None
    """Pinned by default; see [engines](engines.md#versions-and-what-runs-where)."""
    url: Url | None = None
    """Where the release is: the folder with its files, or the archive itself."""
    sha256: Sha256 | None = None
    """The archive's checksum, in place of the published one."""


class Tools(Section):
    """The helper programs on a node."""

    caddy: Tool = Tool()
    """The proxy."""
    uv: Tool = Tool()
    """Installs Python packages, where a node needs any."""
    micromamba: Tool = Tool()
    """Installs from conda-forge, where neither the node nor your machine has it."""
    node_exporter: Tool = Tool()
    """Prometheus' exporter of a machine's metrics."""
    nvidia_driver: Tool = Tool()
    """The NVIDIA driver. `version` is its branch, usually 580. `url` is the folder of NVIDIA's
    repositories, and `sha256` the checksum of their keyring package."""
    nvidia_toolkit: Tool = Tool()
    """The NVIDIA Container Toolkit. `url` is the folder of its repository, and `sha256` the
    checksum of its signing key."""

    @field_validator("nvidia_driver", "nvidia_toolkit")
    @classmethod
    def _suits_apt(cls, tool: Tool) -> Tool:
        without_query(tool.url or "")
        return tool


class _Stack(Section):
    """The keys under `config`, each written with `gpunode:` before it."""

    groups: dict[Name, Group]
    """The groups of nodes, by name. `{}` removes all nodes, but keeps the stack's SSH and API
    keys."""
    presets: dict[Name, Engine] = {}
    """Engine settings by name, for an engine's `preset`."""
    clients: Clients = Field(default_factory=lambda: {"default": Client()})
    """The clients, as a list of names or with limits under each name; `[default]` by default. Each
    gets an API key and, depending on the access mode, a tunnel key, a certificate or a WireGuard
    peer."""
    router: RouterEntry = None
    """One URL for the whole stack; see [the router](router.md). `{}` is enough."""
    allow_from: Sources = ["self"]
    """The addresses and networks that may reach SSH through a cloud's firewall. They may also reach
    the endpoints, unless a group sets `access.allow_from`. `self` is your own address. It must be
    set if the variable `CI` is."""
    mirror: Mirror = Mirror()
    """Where nodes download from."""
    max_usd_per_hour: Price | None = None
    """Nothing is rented that would take the whole stack above this."""
    secrets: dict[Name, Secret] = Field({}, repr=False)
    """Values that other keys refer to by name. Set one with
    `pulumi config set --secret --path gpunode:secrets.NAME`."""
    hf_token: Secret | None = Field(None, repr=False)
    """A Hugging Face token for gated and private models. It wins over `HF_TOKEN`."""
    ca_certificate: Text | None = None
    """The certificate of your own authority, to use with `ca_key` in place of the stack's. It is
    PEM, followed by the certificates of any authorities above it."""
    ca_key: Secret | None = Field(None, repr=False)
    """Its private key, as PEM without a passphrase. It never reaches a node."""
    tools: Tools = Tools()
    """The helper programs on a node."""

    @property
    def node_clients(self) -> list[str]:
        """The clients that the nodes admit themselves, which are those without limits."""
        return sorted(name for name, client in self.clients.items() if not client.has_limits)

    def clients_of(self, group: Group) -> list[str]:
        """Names the clients that a group's engines admit. A pool's admit only the router."""
        return [] if group.scale else self.node_clients


API_KEYS = [spec.API_KEY for spec in registry.specs().values() if spec.API_KEY]


def _cloud_fields() -> Iterator[tuple[str, object]]:
    """Yields the key under which the stack file holds each cloud's API key."""
    for spec in registry.specs().values():
        if key := spec.API_KEY:
            text = f"{spec.TITLE}'s API key. `{key.variable}` overrides it. {key.note}".strip()
            yield key.name, (Secret | None, Field(None, repr=False, description=text))


if TYPE_CHECKING:
    Stack = _Stack
else:
    Stack = create_model("Stack", __base__=_Stack, __doc__=_Stack.__doc__, **dict(_cloud_fields()))
