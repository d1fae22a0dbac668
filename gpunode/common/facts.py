"""What a node reports about its host. `gpunode.node.rpc.facts` gathers it."""

from __future__ import annotations

from typing import Literal, TypedDict

from gpunode.common.host import LayoutRecord, Owner

# Why nvidia-smi fails. Only `driver` is mended by installing one.
GpuFault = Literal["mismatch", "lost", "driver", "other"]


class Gpu(TypedDict):
    index: int
    uuid: str
    name: str
    memory_mib: int | None  # None if it shares the host's memory
    compute_capability: str  # empty with a driver before 510
    driver: str


class GpuReport(TypedDict):
    """The answer of nvidia-smi. A host without that program has no GPUs and no error."""

    gpus: list[Gpu]
    gpu_error: str | None  # in the program's own words
    gpu_fault: GpuFault | None


class Address(TypedDict):
    """An IPv4 address of the host."""

    interface: str
    address: str
    prefix: int


class PrivateAddress(Address, total=False):
    """The address at which other nodes reach this one."""

    is_written: bool  # `discovery` names it, so it is no guess


class Adapter(TypedDict):
    """One port of an InfiniBand or RoCE adapter."""

    name: str  # as in `mlx5_0:1`
    is_active: bool
    rate: str
    fabric: str  # the same text for ports that seem to be on one network


class Network(TypedDict):
    private: PrivateAddress | None
    adapters: list[Adapter]


class Hardware(GpuReport, Network):
    """The facts that a refresh reads again."""

    models_disk_bytes: int


class OsRelease(TypedDict):
    id: str
    version: str


class DiskSpace(TypedDict):
    path: str
    bytes: int  # that are free
    total: int


class FreeSpace(TypedDict):
    software: DiskSpace
    models: DiskSpace


class Server(TypedDict):
    """A server that the node must be able to connect to."""

    host: str
    port: int
    has_tls: bool


class Handshake(TypedDict, total=False):
    """How connecting to a server went. At most one key is set, and none for a plain success."""

    unreachable: str  # why there was no connection
    no_tls: str  # why the handshake failed
    wants_certificate: str  # the alert by which the server demanded a client's certificate
    certificate: str  # the server's, in PEM and unverified


class TriedServer(Server, Handshake):
    """A server, and how connecting to it went."""


class Nobody(TypedDict):
    """The empty record that stands for the owner of a free host."""


class Facts(Hardware):
    """All that the preflight knows about a host."""

    time: float
    layout: LayoutRecord
    owner: Owner | Nobody
    hostname: str
    system: str
    architecture: str
    release: OsRelease
    package_manager: str | None
    programs: list[str]  # those of the helper programs that are installed
    program_errors: dict[str, str | None]  # for each `install.path`, why it does not run
    versions_exist: list[bool | None]  # in the request's order; None if it cannot be told
    glibc: str
    free_bytes: FreeSpace
    busy_ports: list[int]
    nvidia_devices: int  # how many GPUs are on the PCI bus, with or without a driver
    unreachable: dict[str, str | None]  # for each place that was tried, why it does not answer
    spared_sources: list[str]  # the keys of sources from which nothing is left to fetch
    proxy_problem: str | None
    control_planes: list[TriedServer]
    networks: list[str]


class HardwareSummary(Network):
    """The part of a `HostSummary` that a refresh renews."""

    gpus: list[Gpu]
    models_disk_bytes: int


class SshSummary(TypedDict):
    port: int
    user: str
    host_key: str


class InnerSsh(TypedDict):
    """The node's own end of the operator's login, from which other nodes learn their way in."""

    address: str  # empty if sshd does not tell
    port: int  # sshd's own
    is_relayed: bool  # the operator comes through a jump host or a proxy command
    tunnel_user: str


class ForTheRouter(TypedDict, total=False):
    inner: InnerSsh  # on the node that runs the router, and on those that it logs in to


class HostSummary(HardwareSummary, ForTheRouter):
    """What the state keeps of a host's facts, as the output `facts` of its Host resource."""

    hostname: str
    address: str
    ssh: SshSummary
    operator: str | None  # the operator's address as the node sees it, if `self` is used
