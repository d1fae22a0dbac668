"""What the random operator has written in the stack file."""

from dataclasses import dataclass, field

from tests.support.nodes import MACHINES

DATA, UPLOADED, SERVED = "db", "notes.txt", "chat"
GOOD_MODELS = ("test/first", "test/second")
ABSENT, WITHOUT_WEIGHTS, FATAL = "test/absent", "test/without-weights", "test/fatal"
VAST_GPUS, DEAR_GPU = ("RTX 4090", "RTX A6000"), "H100 SXM"
TARGET, DOWN_AFTER = 4, 5  # of a pool
_HOSTS = ("gpu", "spare")
_FLAVORS = (("n3-L40x1", "L40"), ("n3-RTX-A6000x1", "RTX-A6000"))
# The first of each is the default.
_IMAGES = {
    "vast": ("ubuntu:24.04", "ubuntu:22.04"),
    "hyperstack": (
        "Ubuntu Server 24.04 LTS R570 CUDA 12.8 with Docker",
        "Ubuntu Server 24.04 LTS (Noble Numbat)",
    ),
}


@dataclass
class Group:
    """A stack has at most one for each provider, so `provider` tells it through all renames."""

    provider: str
    name: str
    keeps_volume: bool = False
    is_pool: bool = False
    renamed_from: str = ""
    count: int = 1
    is_parked: bool = False

    is_disposable: bool = False
    has_other_gpu: bool = False
    has_other_image: bool = False
    respells_gpu: bool = False
    allows_second_gpu: bool = False
    writes_image: bool = False

    max_uptime: int = 36000
    idle: int | None = 7200
    engine: str = "llm"
    model: str = GOOD_MODELS[0]
    step: str = "db"
    upload: str = "notes"
    bad_model: str = ""
    has_bad_step: bool = False

    @property
    def is_rented(self):
        return self.provider != "ssh"

    @property
    def may_be_parked(self):
        return self.is_parked or self.is_pool

    @property
    def is_broken(self):
        return bool(self.bad_model or self.has_bad_step)

    @property
    def limits(self):
        """Those that its watchdogs must have."""
        return self._written_limits | ({"idle": 2 * DOWN_AFTER} if self.is_pool else {})

    @property
    def _written_limits(self):
        return {"max_uptime": self.max_uptime} | ({"idle": self.idle} if self.idle else {})

    @property
    def nodes(self):
        """Each node's name, by a key that no rename changes."""
        return {
            (self.provider, index): f"{self.name}-{index}" if self.is_rented else _HOSTS[index]
            for index in range(self.count)
        }

    def _rented_machine(self):
        machine = {k: v for k, v in MACHINES[self.provider].items() if k in ("provider", "region")}
        if self.provider == "vast":
            gpu = VAST_GPUS[self.has_other_gpu]
            gpu = gpu.lower().replace(" ", "_") if self.respells_gpu else gpu
            machine["gpu"] = [gpu, DEAR_GPU] if self.allows_second_gpu else gpu
        else:
            flavor, gpu = _FLAVORS[self.has_other_gpu]
            machine |= {"gpu": gpu.lower()} if self.respells_gpu else {"flavor": flavor}
        if self.has_other_image or self.writes_image:
            machine["image"] = _IMAGES[self.provider][self.has_other_image]
        return machine | ({"disposable": True} if self.is_disposable else {})

    def written(self, owned_machine):
        engine = {"type": "vllm", "install": {"path": "/usr/local/bin/vllm"}, "device": "cpu"}
        engine |= {"model": self.bad_model or self.model, "served_name": SERVED}
        data = {"run": f"mkdir ~/{DATA}", "check": f"test -d ~/{DATA}", "remove": f"rm -r ~/{DATA}"}
        steps = {self.step: data, self.upload: {"upload": {"from": UPLOADED, "to": UPLOADED}}}
        limits = {name: f"{seconds}s" for name, seconds in self._written_limits.items()}
        keys = {
            "machine": self._rented_machine() if self.is_rented else owned_machine,
            "state": "parked" if self.is_parked else "running",
            "limits": limits | {"enforced_by": "node"},
            "engines": {self.engine: engine},
            "steps": steps | ({"bad": "exit 1"} if self.has_bad_step else {}),
        }
        if self.is_rented:  # the simulators' clocks run fast, and real hosts boot no faster
            keys |= {"count": self.count, "timeouts": {"boot": "10h", "ssh": "20m"}}
        if self.is_pool:
            keys["scale"] = {"target": TARGET, "up_after": "2s", "down_after": f"{DOWN_AFTER}s"}
        if self.provider == "hyperstack":
            keys["volume"] = {"size_gb": 1, "keep": self.keeps_volume}
        return keys | ({"renamed_from": self.renamed_from} if self.renamed_from else {})


@dataclass
class StackFile:
    groups: list[Group]
    stack: str = "test"
    clients: list[str] = field(default_factory=lambda: ["default"])

    @property
    def has_pool(self):
        return any(group.is_pool for group in self.groups)

    @property
    def nodes(self):
        """Each node's name and group, by its lasting key."""
        return {key: (name, g) for g in self.groups for key, name in g.nodes.items()}


def _pool(provider, count):
    return [Group(provider, "chat", is_pool=True, count=count, idle=None)]


def first_file(seed):
    """The fleets are small, since each node makes every move slower."""
    fleets = [
        _pool("vast", 1),
        [Group("hyperstack", "chat")],
        [Group("vast", "chat")],
        [Group("ssh", "lab")],
        [Group("hyperstack", "chat", keeps_volume=True)],
        [Group("vast", "chat"), Group("ssh", "lab")],
        [Group("hyperstack", "chat"), Group("vast", "batch")],
        _pool("vast", 2),
        _pool("hyperstack", 2),
        _pool("ssh", 2),
    ]
    file = StackFile(fleets[seed % len(fleets)])
    file.clients += ["ci"] * file.has_pool  # so that there is a key to revoke
    return file
