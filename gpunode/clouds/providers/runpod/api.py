"""RunPod's REST API v2, and the one question that only its GraphQL API answers."""

import datetime
import re
from typing import Literal, TypeVar

import httpx
from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from gpunode.clouds.errors import (
    CloudError,
    Gone,
    InvalidRequest,
    NoMoney,
    NoStock,
    OutcomeUnknown,
    Retryable,
    bad_key,
)
from gpunode.clouds.http import Api, Reply
from gpunode.clouds.providers.runpod import accounts
from gpunode.common import Json
from gpunode.spec.providers.runpod import API_KEY, RunPodMachine

REST, GRAPHQL = "/v2", "/graphql"
_PODS, _VOLUMES = f"{REST}/pods", f"{REST}/network-volumes"
_GAP_SECONDS = 1.25  # an account may make 60 calls a minute, and 3,000 an hour
_READS, _CHANGES = "reads", "changes"
_LONGEST_HOLD_SECONDS = 60  # a spent hour or day shows as an error, and not as a hang
# Its errors have no code, so only these words tell a lack of stock from a broken rule.
_NO_STOCK = re.compile(
    "no (longer any )?instances|does not have the resources|not enough free gpus", re.IGNORECASE
)


class _Row(Reply):
    model_config = ConfigDict(alias_generator=to_camel)


class _PodGpus(_Row):
    id: str = ""
    count: int = 1


class _Persistent(_Row):
    size: int


class _Network(_Row):
    volume_id: str


class _Mounts(_Row):
    persistent: _Persistent | None = None
    network: list[_Network] | None = None


class _Endpoint(_Row):
    host: str
    port: int


class _Ssh(_Row):
    direct: _Endpoint | None = None  # the proxy beside it runs no commands


class _Env(_Row):
    """It leaves out the other variables, of which one is a secret."""

    account: str = Field("", alias=accounts.MARK)


class Pod(_Row):
    id: str
    name: str
    status: str
    gpu: _PodGpus | None = None
    disk: int = 0
    mounts: _Mounts = _Mounts()
    env: _Env | None = None
    ssh: _Ssh = _Ssh()
    data_center_id: str | None = None
    cuda_version: str | None = None
    cost: float = 0
    locked: bool = False
    created_at: datetime.datetime | None = None

    @property
    def volume_id(self) -> str | None:
        return self.mounts.network[0].volume_id if self.mounts.network else None

    @property
    def persistent_gb(self) -> int:
        return self.mounts.persistent.size if self.mounts.persistent else 0


class Volume(_Row):
    id: str
    name: str
    size: int
    data_center: str


class _Secure(_Row):
    secure: float | None = None


class Stock(_Row):
    id: str  # of a data center
    availability: str


class _Cuda(_Row):
    version: str
    available: bool


class GpuType(_Row):
    id: str
    manufacturer: str
    memory: float
    secure: bool
    price: _Secure  # for one GPU, without disks
    max_count: _Secure
    availability: str | None = None
    data_centers: list[Stock] | None = None
    cuda_versions: list[_Cuda] | None = None


class DataCenter(_Row):
    id: str
    network_volume_types: tuple[str, ...] = ()


class Charge(_Row):
    pod_id: str
    total_amount: float


class Account(_Row):
    id: str
    client_balance: float | None = None


class _Paging(_Row):
    next_cursor: str | None = None
    has_next_page: bool = False


class _Page(_Row):
    pagination: _Paging = _Paging()


class _PodPage(_Page):
    pods: list[Pod]


class _VolumePage(_Page):
    network_volumes: list[Volume]


P = TypeVar("P", bound=_Page)


class Denied(CloudError):
    """The key is good, and may not do this one thing."""


class Rejected(CloudError):
    """The request breaks a rule, or it lacks stock and says so in new words."""


def _iso(moment: float) -> str:
    return datetime.datetime.fromtimestamp(moment, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class RunPodApi(Api):
    TITLE = RunPodMachine.TITLE

    def limit(self, method: str, path: str) -> tuple[str, float]:
        if path == GRAPHQL:
            return GRAPHQL, 0
        # A start has a turn of its own, so that it does not wait behind those who poll.
        return _READS if method == "GET" else _CHANGES, _GAP_SECONDS

    def observe(self, headers: httpx.Headers) -> None:
        """Waits for a spent window to end, since routers and nodes share the account's calls."""
        for window in headers.get("RateLimit", "").split(","):
            told = dict(re.findall(r";\s*([rt])=(\d{1,9})", window))
            if told.get("r") == "0":
                for name in (_READS, _CHANGES):
                    self.hold_back(name, min(int(told.get("t", 0)), _LONGEST_HOLD_SECONDS))

    def refusal(self, status: int, body: Json) -> CloudError | None:
        if status < 300 or status == 429:
            return None
        said = str(body.get("detail") or body.get("message") or status).rstrip(".")
        if isinstance(errors := body.get("errors"), list) and "detail" in body:
            said += f" ({', '.join(map(str, errors))[:300]})"
        if status == 401:
            return bad_key(self.TITLE, said, API_KEY)
        if "detail" not in body:  # a proxy's page says nothing of a key or a pod
            return CloudError(f"the way to RunPod's API is barred (HTTP {status}): {said}")
        if status == 402:
            return NoMoney(f"RunPod: {said}; add credit to the account")
        if re.search(r"spend(ing)? limit", said, re.IGNORECASE):
            return NoMoney(f"RunPod: {said}; ask RunPod to raise it, or stop other pods")
        if _NO_STOCK.search(said):
            return NoStock(f"RunPod: {said.partition('. Please')[0]}")
        if status == 403:
            return Denied(f"RunPod's API key may not do that ({said}); give it all permissions")
        kind = {400: Rejected, 404: Gone, 409: Retryable, 422: InvalidRequest}.get(status)
        return (kind or CloudError)(f"RunPod refuses the request (HTTP {status}): {said}")

    def _list(self, path: str, params: Json) -> Json:
        try:
            return self.parse(Json, self.call("GET", path, safe=True, params=params))
        except Denied:
            raise bad_key(self.TITLE, f"it may not read {path}", API_KEY) from None
        except (Gone, InvalidRequest) as error:  # neither the list nor the stack file is at fault
            raise CloudError(f"{error.message}, for GET {path}") from None

    def _pages(self, shape: type[P], path: str) -> list[P]:
        pages, cursors = list[P](), list[str]()
        while True:
            params = {"cursor": cursors[-1]} if cursors else {}
            pages.append(page := self.parse(shape, self._list(path, params)))
            if not page.pagination.has_next_page:  # a short page need not be the last
                return pages
            if not (cursor := page.pagination.next_cursor) or cursor in cursors:
                raise OutcomeUnknown(f"RunPod's list {path} does not end; try again")
            cursors.append(cursor)

    def account(self) -> Account | None:
        """Asks GraphQL, which RunPod is retiring. No failure of it is therefore an error."""
        query = {"query": "{ myself { id clientBalance } }"}
        try:
            reply = self.call("POST", GRAPHQL, safe=True, json=query)
            return self.parse(Account, reply, "data", "myself")
        except CloudError:
            return None

    def gpu_types(self, count: int = 0, oldest_cuda: str = "") -> list[GpuType]:
        """Lists all GPUs. With a `count`, each has its stock of pods with that many."""
        params: Json = {}
        if count:
            params = {"include": "AVAILABILITY", "product": "POD", "cloud": "SECURE"}
            params |= {"count": count} | ({"minCudaVersion": oldest_cuda} if oldest_cuda else {})
        return self.parse(list[GpuType], self._list(f"{REST}/catalog/gpus", params), "gpus")

    def data_centers(self) -> list[DataCenter]:
        body = self._list(f"{REST}/catalog/datacenters", {})
        return self.parse(list[DataCenter], body, "dataCenters")

    def charges(self, since: float, until: float) -> list[Charge]:
        params = {"startTime": _iso(since), "endTime": _iso(until), "bucketSize": "day"}
        return self.parse(list[Charge], self._list(f"{REST}/billing/pods", params), "records")

    def pods(self) -> list[Pod]:
        return [pod for page in self._pages(_PodPage, _PODS) for pod in page.pods]

    def pod(self, pod_id: str) -> Pod | None:
        try:
            return self.parse(Pod, self.call("GET", f"{_PODS}/{pod_id}", safe=True))
        except Gone:
            return None

    def create_pod(self, body: Json) -> str:
        return self.parse(str, self.call("POST", _PODS, safe=False, json=body), "id")

    def act(self, pod_id: str, action: Literal["start", "stop"]) -> None:
        path = f"{_PODS}/{pod_id}/action"
        self.call("POST", path, safe=action == "stop", json={"action": action})

    def delete_pod(self, pod_id: str) -> None:
        self.call("DELETE", f"{_PODS}/{pod_id}", safe=True)

    def volumes(self) -> list[Volume]:
        return [v for page in self._pages(_VolumePage, _VOLUMES) for v in page.network_volumes]

    def volume(self, volume_id: str) -> Volume | None:
        try:
            return self.parse(Volume, self.call("GET", f"{_VOLUMES}/{volume_id}", safe=True))
        except Gone:
            return None

    def create_volume(self, name: str, size_gb: int, data_center: str) -> Volume:
        # A data center's own default may be a dearer type.
        body = {"name": name, "size": size_gb, "dataCenter": data_center, "type": "STANDARD"}
        return self.parse(Volume, self.call("POST", _VOLUMES, safe=False, json=body))

    def change_volume(self, volume_id: str, **changes: str | int) -> None:
        self.call("PATCH", f"{_VOLUMES}/{volume_id}", safe=True, json=changes)

    def delete_volume(self, volume_id: str) -> None:
        self.call("DELETE", f"{_VOLUMES}/{volume_id}", safe=True)
