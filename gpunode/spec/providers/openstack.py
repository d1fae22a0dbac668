"""The keys of a server on OpenStack."""

import ipaddress
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from gpunode.spec.addresses import Jumps
from gpunode.spec.base import is_blank
from gpunode.spec.hosts import Host
from gpunode.spec.providers.rented import Amount, CloudMachine
from gpunode.spec.providers.traits import BootVolume, CredentialsFile, Holding, NodeKey, Plugin
from gpunode.spec.values import Line, Whole, Word, by_commas, listed, one_of

DNS = ("1.1.1.1", "8.8.8.8")


def _address(text: str, advice: str = "write an address such as 192.0.2.53") -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise ValueError(f"{text!r} is no IPv4 address; {advice}") from None


def _public_ip(value: Any) -> Any:
    try:
        return is_blank(value) or TypeAdapter(bool).validate_python(value)
    except ValueError:
        return _address(str(value).strip(), "write true, false, or a floating IP of yours")


Address = Annotated[Word, AfterValidator(_address)]


class OpenStackMachine(CloudMachine):
    """Servers on any OpenStack cloud."""

    TITLE = "OpenStack"
    HAS_OWN_KERNEL = CAN_PARK = HAS_FIREWALL = HAS_VOLUMES = HAS_LASTING_ADDRESS = True
    PRICES = "from_user"
    NODE_KEY = NodeKey(
        "own", "an application credential for that one server, if the cloud takes one"
    )
    CREDENTIALS_FILE = CredentialsFile("clouds.yaml", "OPENSTACK_CLOUDS", "OS_CLIENT_CONFIG_FILE")
    PLUGIN = Plugin(
        "openstack",
        secrets=("password", "applicationCredentialSecret", "token"),
        firewall_rule="openstack:networking/secGroupRule:SecGroupRule",
        volume="openstack:blockstorage/volume:Volume",
    )
    TO_FILL_IN = "your cloud and flavor"
    PLACE: ClassVar = {"cloud", "region"}
    SHAPE: ClassVar = {"flavor", "image", "zone", "spot", "user"}
    NAMING_KEYS: ClassVar = {"flavor", "image", "zone"}
    NARROWING_KEYS: ClassVar = {"zone"}
    BOOT_VOLUME_KEYS: ClassVar = {"provider", "cloud", "region", "image", "zone", "volume"}
    NEVER_BLANK: ClassVar = {
        "usd_per_hour": "1.50",
        "keep_disk": "true",
        "public_ip": "false",
        "port_security": "true",
    }

    provider: Annotated[Literal["openstack"], one_of("openstack")]
    spot: bool = False
    """Sets Selectel's `preemptible` tag. The next `up` resumes a preempted server."""
    cloud: Line | None = None
    """An entry of `clouds.yaml`; see [credentials](openstack.md#credentials)."""
    region: Line | None = None
    """The region; by default that of the credentials."""
    zone: Line | None = None
    """The availability zone of the server and its volumes."""
    flavor: Line
    """The flavor's name or id."""
    image: Line | None = None
    """The image's name or id. By default an [Ubuntu 24.04 that suits the
    GPU](openstack.md#the-image)."""
    snapshot: Line | None = None
    """A volume snapshot that new boot volumes come from, if it exists."""
    disk_gb: Annotated[Whole, Field(ge=1, le=102_400)] = 60
    """The size of the boot volume."""
    keep_disk: bool = False
    """Whether the boot volume stays after `destroy`, for the next `up` to adopt."""
    volume_type: Line | None = None
    """The type of new volumes. With `zone: ru-9a`, `fast` also finds `fast.ru-9a`."""
    network: Line | None = None
    """An existing network, which is never deleted. By default the stack makes its own."""
    external_network: Line | None = None
    """The network for the router and the floating IPs. Needed only if there are several."""
    dns: Annotated[list[Address], listed(Address, by_commas)] = list(DNS)
    """The name servers of the stack's own network. `[]` leaves them to the cloud."""
    port_security: bool = True
    """`false` does not ask for port security, for a cloud that forbids the setting. The security
    group may then have no effect."""
    public_ip: Annotated[bool | str, BeforeValidator(_public_ip)] = True
    """`true` for a new floating IP, the address of one that you have, or `false` to reach the
    server at its private address."""
    jump: Jumps | None = None
    """A jump host, or several with commas between them."""
    usd_per_hour: Amount | None = None
    """What a node costs you. OpenStack reports no prices, so the price caps need this."""

    def nodes(self, group: str, count: int | None) -> dict[str, Host]:
        if isinstance(self.public_ip, str) and (count or 1) > 1:
            raise ValueError("is above 1, and public_ip names one address; make a group for each")
        return super().nodes(group, count)

    def holdings(self, node: str) -> Iterator[Holding]:
        if isinstance(self.public_ip, str):
            refusal = "is also the address of {node}; choose another"
            yield Holding("public_ip", self.public_ip, node, refusal)
        if not self.network:
            own_network = (self.cloud, self.region, self.external_network)
            refusal = "must equal that of {group}, on the same network"
            yield Holding("dns", own_network, self.dns, refusal)

    @property
    def boot_volume(self) -> BootVolume:
        return BootVolume(self.disk_gb, self.keep_disk, (self.image, self.zone))

    @property
    def sees_public_addresses(self) -> bool:
        return bool(self.public_ip) and not self.jump

    @property
    def has_price(self) -> bool:
        return self.usd_per_hour is not None

    @property
    def disk_size_gb(self) -> int:
        return self.disk_gb

    @property
    def jump_hosts(self) -> str | None:
        return self.jump


MACHINE = OpenStackMachine
