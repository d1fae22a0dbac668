"""What a node's plan asks of its host. The preflight compares the host's facts with it."""

import urllib.parse

from pydantic import BaseModel, Field

from gpunode.common.host import Discovery, Mirror
from gpunode.common.params.goods import Good
from gpunode.common.protocol import WantedVersion, WhereToLook
from gpunode.models.fit import Demand
from gpunode.spec.plain_dict import PlainDict
from gpunode.state.requirements import Requirements

MODELS = "models"  # the `what` of their sources


def origin(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


class Source(BaseModel):
    """Something that the node must download, and the places that have it."""

    what: str
    places: list[str]  # any one of them will do
    unless: str | None = None  # not needed on a host that has this
    # What is fetched there. It is not stored here; the `Load` carries it to the host.
    goods: list[PlainDict[Good]] = Field([], exclude=True)

    @property
    def key(self) -> str:
        return " ".join([self.what, *self.places])


class Version(BaseModel):
    """An engine's version from the stack file. Without `url` or `package` it is not looked up."""

    title: str
    version: str
    url: str = ""  # of a file that is there if it exists
    package: str = ""  # on PyPI
    may_be_an_image: bool = False  # whose tags need not be on PyPI

    def to_json(self) -> WantedVersion:
        return {
            "title": self.title,
            "version": self.version,
            "url": self.url,
            "package": self.package,
            "may_be_an_image": self.may_be_an_image,
        }


class ControlPlane(BaseModel):
    host: str  # or `self`
    port: int
    has_tls: bool


class HostRequirements(BaseModel):
    sudo: bool = False
    gpu: bool = False
    gpu_ids: list[str] = []
    requirements: Requirements = Requirements()
    versions: list[Version] = []
    installs_driver: bool = False
    programs: dict[str, list[str]] = {}  # each with the arguments that make it say its version
    in_cluster: bool = False
    guard: bool = False  # whether an engine's own processes listen on all addresses
    adapters: list[str] = []
    discovery: PlainDict[Discovery] = {}
    nvidia_smi: str = "nvidia-smi"
    ports: list[int] = []
    tunnel_ports: list[int] = []  # those of them that clients reach through sshd
    software_gb: float = 0
    models_dir: str | None = None
    sources: list[Source] = []
    start_at_boot: bool = False
    ignore: list[str] = []
    systemd_for: dict[str, str] = {}  # what takes root and systemd, and what to do without them
    subnet: str | None = None  # WireGuard's
    operator: bool = False  # whether `self` stands for the address that the node sees
    inner_ssh: bool = False  # whether a router on a node needs the fact `inner`
    mirror: PlainDict[Mirror] = {}
    control_planes: list[ControlPlane] = []
    agent_architectures: dict[str, str] = {}  # of local files, by their paths

    @property
    def where_to_look(self) -> WhereToLook:
        return {
            "models_dir": self.models_dir,
            "nvidia_smi": self.nvidia_smi,
            "discovery": self.discovery,
        }

    @property
    def places(self) -> set[str]:
        return {place for source in self.sources for place in source.places}


class Load(BaseModel):
    """What a node's models ask of its host.

    It stands apart from `HostRequirements`, so that another model is no reason for a new preflight.
    """

    demands: list[Demand] = []
    model_bytes: int = 0
    goods: dict[str, list[PlainDict[Good]]] = {}  # by the key of their source
    has_volume: bool = False
