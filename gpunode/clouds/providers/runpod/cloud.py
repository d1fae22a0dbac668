"""RunPod's client."""

import collections
import contextlib
import socket
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from gpunode.clouds import pace
from gpunode.clouds.base import Configured, Instance, Offer, Report, State, Transition, epoch
from gpunode.clouds.capabilities import (
    Disk,
    SupportsCharges,
    SupportsPrices,
    SupportsRouterKeys,
    SupportsSelfStop,
    SupportsVolumes,
    Then,
)
from gpunode.clouds.errors import CloudError, NoStock, no_key
from gpunode.clouds.providers.runpod import accounts, boot, catalog, prices, storage
from gpunode.clouds.providers.runpod.api import GRAPHQL, REST, Denied, Pod, Rejected, RunPodApi
from gpunode.common import Json
from gpunode.common.node_key import Key, RouterKey
from gpunode.common.software.versions import is_older
from gpunode.models import gpu_names
from gpunode.spec.addresses import in_url
from gpunode.spec.providers.images import DEFAULT_IMAGE
from gpunode.spec.providers.rented import Place
from gpunode.spec.providers.runpod import API_KEY, RunPodMachine
from gpunode.state.rental import PREFIX, Order, Rental, slug

# A pod in ERROR is off without being parked: it bills, and takes only a start.
_STATES: dict[str, State] = {"RUNNING": "running", "EXITED": "stopped", "ERROR": "stopped"}
_GREETING_SECONDS = 3


def _instance(pod: Pod) -> Instance:
    state, status = _STATES.get(pod.status, "starting"), pod.status
    transition: Transition | None = None
    if state == "running" and not (pod.gpu and pod.gpu.count):
        state, status, transition = "stopped", "RUNNING without a GPU", "stranded"
    direct = pod.ssh.direct if state == "running" else None
    return Instance(
        pod.id,
        pod.name,
        state,
        status,
        addresses={"direct": f"{in_url(direct.host)}:{direct.port}"} if direct else {},
        host=pod.data_center_id or "",
        details=pod,
        is_parked=pod.status == "EXITED",
        created=epoch(pod.created_at) if pod.created_at else None,
        transition=transition,
    )


def _name(order: Order) -> str:
    """Only dashes are known to survive. It is never changed, since an edit restarts a pod."""
    words = (order.project, order.stack, order.node, *order.machine.own_labels)
    names = "-".join(filter(None, (slug(word, 20) for word in words)))[:90]
    return f"{PREFIX}-{names}-{order.token}-{order.shape_id}"


def _saved_key() -> str | None:
    """Reads the file of RunPod's own clients. `runpodctl` and the Python one differ in it."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        saved = tomllib.loads((Path.home() / ".runpod/config.toml").read_text())
        profile = saved.get("default")
        found = [saved.get("apikey"), saved.get("apiKey")]
        found.append(profile.get("api_key") if isinstance(profile, dict) else None)
        return next((key for key in found if key and isinstance(key, str)), None)
    return None


class RunPod(
    SupportsRouterKeys,
    SupportsVolumes,
    SupportsPrices,
    SupportsCharges,
    SupportsSelfStop,
    spec=RunPodMachine,
):
    TRIES = 3
    SHARES_HOSTS = True
    RENTS_BESIDE = True  # two pods can have one network volume

    def __init__(self, url: str, key: str) -> None:
        super().__init__()
        self._url, self._key = url, key
        self._api = RunPodApi(url, {"Authorization": f"Bearer {key}"})
        self._accepted: set[str] = set()  # accounts, as the state has them
        self._catalog = catalog.Catalog(self._api)
        self._storage = storage.Storage(
            self._api, lambda: [instance.details for instance in self._instances.get()]
        )

    @staticmethod
    def access(
        environment: Mapping[str, str], configured: Configured, place: Place
    ) -> tuple[str, str]:
        key = environment.get(API_KEY.variable) or configured(API_KEY.name) or _saved_key()
        if not key or not key.isascii():
            raise no_key(RunPodMachine.TITLE, API_KEY)
        url = environment.get("RUNPOD_API_URL") or "https://api.runpod.io"
        return url.rstrip("/").removesuffix(REST), key.strip()

    def find_account(self) -> str:
        if not (account := self._api.account()):
            self.instances()  # raises if the key is no good at all
        return str(accounts.identity(account.id if account else "", self._key))

    def expect_account(self, account: str) -> None:
        # Once is enough, or a `destroy` would refuse the key after deleting the last pod.
        if account and account not in self._accepted:
            accounts.expect_same(account, self.account(), self._marks)
            self._accepted.add(account)

    def _marks(self) -> set[str]:
        pods: list[Pod] = [instance.details for instance in self.instances(60)]
        return {pod.env.account for pod in pods if pod.env}

    # Pods.

    def list_instances(self) -> list[Instance]:
        """It keeps the user's own pods, since one of them may have a volume of ours."""
        return [_instance(pod) for pod in self._api.pods() if pod.status != "TERMINATED"]

    def get(self, instance_id: str) -> Instance | None:
        if pod := self._api.pod(instance_id):
            return None if pod.status == "TERMINATED" else _instance(pod)
        self.instances(60)  # a wrong address and a key that may see no pods get a 404 too
        return None

    def glance(self, instance_id: str, oldest: float = 0) -> Instance | None:
        """One call of the list serves all nodes."""
        listed = (found for found in self._instances.get(oldest) if found.id == instance_id)
        return next(listed, None) or self.get(instance_id)

    def offers(self, rental: Rental, oldest: float = 60) -> list[Offer]:
        return self._catalog.offers(rental, self._storage.existing(rental), oldest)

    def _mounts(self, place: catalog.Placement, order: Order) -> Json:
        path = RunPodMachine.LASTING_FOLDER
        if not place.has_volumes:
            return {"persistent": {"size": storage.size_gb(order), "path": path}}
        try:
            volume_id = self._storage.provide(order, place.data_center)
        except Rejected as error:
            raise NoStock(f"no volume can be had in {place.data_center}: {error}") from None
        return {"network": [{"volumeId": volume_id, "path": path}]}

    def rent(self, offer: Offer, order: Order) -> str:
        machine = order.machine_as(RunPodMachine)
        place: catalog.Placement = offer.details
        gpu = {"id": place.gpu_id, "count": place.gpu_count}
        body: Json = {
            "name": _name(order),
            "image": machine.image or DEFAULT_IMAGE,
            "gpu": gpu | ({"minCudaVersion": place.oldest_cuda} if place.oldest_cuda else {}),
            "cloud": "SECURE",  # elsewhere a pod may get no public address
            **({"dataCenterIds": [place.data_center]} if place.data_center else {}),
            "disk": machine.container_disk_gb,
            "ports": ["22/tcp"],
            "startSsh": True,  # the documentation demands it; it keeps our `PUBLIC_KEY`
            **boot.fields(order, place.gpu_count, self._url + REST, self._url + GRAPHQL),
            "mounts": self._mounts(place, order),
        }
        body["env"][accounts.MARK] = order.account
        try:
            return self._api.create_pod(body)
        except (Denied, Rejected) as error:  # as for GPUs that are closed to this account
            raise NoStock(f"{offer.text} cannot be had: {error}") from None

    def _meets(self, pod: Pod, rental: Rental) -> dict[str, bool]:
        machine = rental.machine_as(RunPodMachine)
        gpu_id, count = (pod.gpu.id, pod.gpu.count) if pod.gpu else ("", 0)
        memory = kind.memory if (kind := self._catalog.gpu_type(gpu_id)) else 0
        is_named = any(gpu_names.matches(name, gpu_id, memory) for name in machine.gpu)
        return {
            "gpu": is_named or not machine.gpu,
            "gpu_count": count in rental.gpu_counts,
            "min_vram_gb": memory >= machine.min_vram_gb,
            "region": pod.data_center_id in machine.region or not machine.region,
            "container_disk_gb": pod.disk >= machine.container_disk_gb,
        }

    def satisfied_keys(self, instance: Instance | None, before: Rental, rental: Rental) -> set[str]:
        if not instance:
            return set()
        pod: Pod = instance.details
        met = self._meets(pod, rental)
        mount_gb = pod.persistent_gb + self._volume_gb(pod)
        met["disk_gb"] = bool(rental.volume) or mount_gb >= storage.size_gb(rental)
        return {key for key in met if met[key]}

    def offer_mismatch(self, instance: Instance, order: Order) -> str | None:
        pod: Pod = instance.details
        if unmet := [key for key, is_met in self._meets(pod, order).items() if not is_met]:
            return f"it does not have the {' and '.join(unmet)} that was asked for"
        needed = catalog.oldest_cuda(order, pod.gpu.id if pod.gpu else "")
        if is_older(pod.cuda_version or "", needed):
            return f"its driver is for CUDA {pod.cuda_version}, and the engines need {needed}"
        if pod.volume_id and not self._storage.by_id(pod.volume_id):
            return "its volume has been deleted"
        if self.price(instance) > order.cap + 1e-6:
            return "it costs more than max_usd_per_hour"
        return None

    def destroy(self, instance_id: str) -> None:
        self._api.delete_pod(instance_id)

    # Parking.

    def start(self, instance: Instance) -> None:
        self._api.act(instance.id, "start")

    def park(self, instance: Instance, keeps_address: bool) -> None:
        if instance.details.status == "ERROR":
            try:
                self._api.act(instance.id, "start")
            except (NoStock, Rejected) as error:
                raise CloudError(
                    f"the pod is in ERROR, and takes no stop until it starts ({error}); "
                    "it bills until it is destroyed"
                ) from None
        self._api.act(instance.id, "stop")

    def parking_obstacle(self, instance: Instance) -> str | None:
        return "the pod is locked in RunPod's console" if instance.details.locked else None

    def answers(self, instance: Instance) -> bool:
        """After a start, RunPod may report the old port, or a pod whose image it still pulls."""
        if not (direct := instance.details.ssh.direct):
            return False
        try:
            with socket.create_connection((direct.host, direct.port), _GREETING_SECONDS) as line:
                return line.recv(4, socket.MSG_WAITALL) == b"SSH-"
        except OSError:
            return False

    def node_key(self, instance_id: str, token: str, then: Then, keeps_address: bool) -> Key:
        return boot.own_key(instance_id, then, self._url + REST, self._url + GRAPHQL)

    def account_key(self) -> RouterKey:
        return {"scope": "account", "url": self._url, "secret": self._key}

    @classmethod
    def with_router_key(cls, key: RouterKey) -> Self:
        return cls(key["url"], key["secret"])

    # Prices.

    def _volume_gb(self, pod: Pod) -> int:
        volume = self._storage.by_id(pod.volume_id, oldest=60) if pod.volume_id else None
        return volume.size if volume else 0

    def _price(self, pod: Pod, is_parked: bool) -> float:
        disks = prices.pod_disks(pod.disk, pod.persistent_gb, is_parked)
        storage_price = disks + prices.network_volume(self._volume_gb(pod))
        if is_parked:
            return storage_price
        kind = self._catalog.gpu_type(pod.gpu.id) if pod.gpu else None
        listed = (kind.price.secure or 0) * pod.gpu.count if kind and pod.gpu else 0
        # `cost` is 0 while the pod is stopped. It is not documented whether it includes the disks.
        is_all_in = listed <= pod.cost <= listed + storage_price + 0.005
        return (listed if is_all_in or not pod.cost else pod.cost) + storage_price

    def price(self, instance: Instance) -> float:
        return self._price(instance.details, instance.is_parked)

    def price_if(self, instance: Instance, rental: Rental, is_parked: bool) -> float:
        return self._price(instance.details, is_parked)

    def balance(self) -> float | None:
        account = self._api.account()
        return account.client_balance if account else None

    def charges(self, since: float, until: float) -> dict[str, float]:
        found: dict[str, float] = collections.defaultdict(float)
        for charge in self._api.charges(since, until):
            found[charge.pod_id] += charge.total_amount
        return dict(found)

    # Volumes.

    def disks(self) -> list[Disk]:
        return self._storage.as_disks(self._storage.ours())

    def disk_of(self, rental: Rental, known_id: str | None = None) -> Disk | None:
        volume = self._storage.written(rental, known_id, pace.POLL_SECONDS / 2)
        return self._storage.as_disks([volume])[0] if volume else None

    def has_made(self, disk: Disk) -> bool:
        return disk.id in self._storage.made

    def is_in_reach(self, disk: Disk, rental: Rental) -> bool:
        regions = rental.machine_as(RunPodMachine).region
        return disk.region in regions or not regions

    def attach_disk(self, instance_id: str, order: Order, report: Report) -> str:
        """The pod was created with it, and has it mounted."""
        return str(RunPodMachine.LASTING_FOLDER)

    def delete_disk(self, disk_id: str, report: Report) -> None:
        self._storage.delete(disk_id, report)

    def lasting_disk(self, rental: Rental, token: str) -> str | None:
        volume = self._storage.lasting(token)
        return f"{volume.name} in {volume.data_center}" if volume else None

    def settle(self, order: Order, instance: Instance | None, report: Report) -> None:
        volume_id = instance.details.volume_id if instance else None
        if volume_id:
            self._storage.keep(order, volume_id)
        has_moved_on = bool(instance) and order.machine.disposable
        try:
            self._storage.discard(order.token, with_data=has_moved_on, but=volume_id)
        except CloudError as error:
            report.warn(
                f"a volume that the node does not use may bill ({error}); see gpunode audit"
            )

    def drift(self, instance: Instance, order: Order) -> list[str]:
        spare = self._storage.spare(order.token, pace.POLL_SECONDS)
        unused = (volume for volume in spare if volume.id != instance.details.volume_id)
        return [f"an earlier try left the empty volume {volume.id}" for volume in unused]

    def cleanup(self, rental: Rental, token: str | None) -> None:
        if token:
            adopted = rental.volume.name if rental.volume else None
            self._storage.discard(token, with_data=True, but=adopted)


CLOUD = RunPod
