"""The lists that OpenStack's services keep, and the fields that gpunode reads of their entries."""

from dataclasses import dataclass
from typing import Generic, Literal, NotRequired, TypedDict, TypeVar

Service = Literal["compute", "network", "block_storage", "image", "identity"]

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Collection(Generic[T_co]):
    """Says where a service lists one kind of thing. Its type argument is that of an entry."""

    service: Service
    path: str
    key: str  # under which a reply has the list
    suffix: str = ""  # of the path, where the plain list has too few fields


class Named(TypedDict):
    id: str
    name: str


# Nova.


class Size(TypedDict):
    vcpus: int
    ram: int  # in MB


class Flavor(Named, Size):
    extra_specs: NotRequired[dict[str, str]]


class ServersFlavor(Size):
    original_name: NotRequired[str]


class Fault(TypedDict, total=False):
    message: str


class AttachedVolume(TypedDict):
    id: str


Server = TypedDict(
    "Server",
    {
        "id": str,
        "name": str,
        "status": str,
        "created": str,
        "flavor": ServersFlavor,
        "tags": list[str],
        "metadata": dict[str, str],
        "fault": NotRequired[Fault],
        "OS-EXT-STS:task_state": NotRequired[str | None],
        "OS-EXT-AZ:availability_zone": NotRequired[str],
        "os-extended-volumes:volumes_attached": list[AttachedVolume],
    },
)


class Action(TypedDict):
    action: str
    start_time: str
    message: str | None  # set if it failed


class Zone(TypedDict):
    zoneName: str


class Keypair(TypedDict):
    keypair: Named


SERVERS = Collection[Server]("compute", "/servers", "servers", "/detail")
FLAVORS = Collection[Flavor]("compute", "/flavors", "flavors", "/detail")
KEYPAIRS = Collection[Keypair]("compute", "/os-keypairs", "keypairs")

# Glance and Cinder.


class Dated(Named):
    created_at: str


class Image(Dated, total=False):
    visibility: str
    architecture: str
    min_disk: int | None  # in GB
    virtual_size: int | None  # in bytes


class Snapshot(Dated):
    status: str
    size: int
    volume_id: str


class Attachment(TypedDict):
    server_id: str


class Volume(Named):
    status: str
    size: int
    availability_zone: str
    volume_type: str
    metadata: dict[str, str]
    attachments: list[Attachment]
    volume_image_metadata: NotRequired[dict[str, str]]


IMAGES = Collection[Image]("image", "/images", "images")
SNAPSHOTS = Collection[Snapshot]("block_storage", "/snapshots", "snapshots", "/detail")
VOLUMES = Collection[Volume]("block_storage", "/volumes", "volumes", "/detail")
VOLUME_TYPES = Collection[Named]("block_storage", "/types", "volume_types")

# Neutron.


class Described(TypedDict):
    """Anything of Neutron's. Its description carries our mark."""

    id: str
    description: NotRequired[str | None]


_NetworkFlags = TypedDict(
    "_NetworkFlags", {"router:external": bool, "port_security_enabled": bool}, total=False
)


class Network(Described, _NetworkFlags):
    name: str
    project_id: str


class Port(Described):
    network_id: str
    device_id: str
    device_owner: str


class Gateway(TypedDict, total=False):
    network_id: str


class Router(Described):
    external_gateway_info: Gateway | None


class FloatingIp(Described):
    floating_ip_address: str
    floating_network_id: str
    port_id: str | None


class SecurityRule(Described):
    security_group_id: str
    ethertype: str
    protocol: str | None
    remote_group_id: str | None
    remote_ip_prefix: str | None
    port_range_min: int | None
    port_range_max: int | None


class Extension(TypedDict):
    alias: str


NETWORKS = Collection[Network]("network", "/networks", "networks")
SUBNETS = Collection[Described]("network", "/subnets", "subnets")
PORTS = Collection[Port]("network", "/ports", "ports")
ROUTERS = Collection[Router]("network", "/routers", "routers")
FLOATING_IPS = Collection[FloatingIp]("network", "/floatingips", "floatingips")
SECURITY_GROUPS = Collection[Described]("network", "/security-groups", "security_groups")
SECURITY_RULES = Collection[SecurityRule](
    "network", "/security-group-rules", "security_group_rules"
)
EXTENSIONS = Collection[Extension]("network", "/extensions", "extensions")
