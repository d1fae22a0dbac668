"""A node's network volume. It must exist before its pod, and only its name can say whose it is.

    gpunode-NODE-TOKEN-new   No pod on it has let us in, so it is empty and ties the node nowhere.
    gpunode-NODE-TOKEN       It is the node's own, and goes with the node.
    gpunode_NAME             It is the written `volume`. A default name has `gpunode-` already.

Each volume begins with the first name, and gets one of the others before anything is written on it.
"""

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

from gpunode.clouds import pace
from gpunode.clouds.base import Report
from gpunode.clouds.capabilities import Disk
from gpunode.clouds.errors import CloudError, Gone, InvalidRequest, Retryable
from gpunode.clouds.providers.runpod import prices
from gpunode.clouds.providers.runpod.api import Pod, Rejected, RunPodApi, Volume
from gpunode.spec.providers.runpod import RunPodMachine
from gpunode.state.rental import PREFIX, Order, Rental, read_label, slug

_NEW, _WRITTEN = "-new", f"{PREFIX}_"
_OF_A_NODE = re.compile(rf"{PREFIX}-\S*-([0-9a-f]{{12}})({_NEW})?")
_DELETE_SECONDS = 300  # a deleted pod may hold its volume for a while


class _Owner(NamedTuple):
    token: str
    is_new: bool


def _owner(volume: Volume) -> _Owner | None:
    found = _OF_A_NODE.fullmatch(volume.name)
    return _Owner(found[1], bool(found[2])) if found else None


def _own_name(order: Order) -> str:
    names = slug(f"{order.stack}-{order.node}", 200)[-24:].strip("-")
    return f"{PREFIX}-{names}-{order.token}"


def _final_name(order: Order) -> str:
    if not order.volume:
        return _own_name(order)
    name = order.volume.name
    is_plainly_ours = name.startswith(f"{PREFIX}-") and not _OF_A_NODE.fullmatch(name)
    return name if is_plainly_ours else _WRITTEN + name


def size_gb(rental: Rental) -> int:
    """Returns the size that the stack file asks of the pod's mount."""
    return rental.volume.size_gb if rental.volume else rental.machine_as(RunPodMachine).disk_gb


class Storage:
    def __init__(self, api: RunPodApi, pods: Callable[[], list[Pod]]) -> None:
        self._api, self._pods = api, pods
        self._listed = pace.SingleFlightCache(api.volumes)
        self._unlisted: dict[str, Volume] = {}  # by id: made here, and in no list so far
        self.made: set[str] = set()  # the ids of all that were made here

    def _all(self, oldest: float = 0) -> list[Volume]:
        listed = self._listed.get(oldest)
        for volume in listed:
            self._unlisted.pop(volume.id, None)
        return [*listed, *self._unlisted.copy().values()]

    def by_id(self, volume_id: str, oldest: float = 0) -> Volume | None:
        listed = (volume for volume in self._all(oldest) if volume.id == volume_id)
        return next(listed, None) or self._api.volume(volume_id)

    def _owned(self, owner: _Owner, oldest: float = 0) -> list[Volume]:
        return [volume for volume in self._all(oldest) if _owner(volume) == owner]

    def lasting(self, token: str, oldest: float = 0) -> Volume | None:
        """Finds the node's own volume, if one may hold data."""
        return next(iter(self._owned(_Owner(token, is_new=False), oldest)), None)

    def spare(self, token: str, oldest: float = 0) -> list[Volume]:
        """Lists the node's volumes that are still empty."""
        return self._owned(_Owner(token, is_new=True), oldest)

    def written(
        self, rental: Rental, known_id: str | None = None, oldest: float = 0
    ) -> Volume | None:
        """Finds the rental's `volume`, which the user may also have made in the console."""
        assert rental.volume
        name, found = rental.volume.name, {volume.id: volume for volume in self._all(oldest)}
        if known_id and known_id not in found and (unlisted := self._api.volume(known_id)):
            found[known_id] = unlisted
        named = [volume for volume in found.values() if volume.name in (name, _WRITTEN + name)]
        if len(named) > 1:
            twins = ", ".join(volume.id for volume in named)
            raise InvalidRequest(f"the volumes {twins} are all called {name}; delete all but one")
        return named[0] if named else None

    def existing(self, rental: Rental, oldest: float = 0) -> Volume | None:
        """Finds the volume with the node's data. Only an order has the token of an unnamed one."""
        if rental.volume:
            return self.written(rental, oldest=oldest)
        return self.lasting(rental.token, oldest) if isinstance(rental, Order) else None

    def as_disks(self, volumes: list[Volume]) -> list[Disk]:
        users = {pod.volume_id: pod.id for pod in self._pods()} if volumes else {}
        return [
            Disk(
                volume.id,
                volume.name.removeprefix(_WRITTEN),
                volume.size,
                prices.network_volume(volume.size),
                users.get(volume.id),
                token=owner.token if (owner := _owner(volume)) else "",
                region=volume.data_center,
            )
            for volume in volumes
        ]

    def ours(self) -> list[Volume]:
        return [v for v in self._all() if v.name.startswith((f"{PREFIX}-", _WRITTEN))]

    def provide(self, order: Order, data_center: str) -> str:
        """Returns the id of the volume for a pod in that data center, which it makes if need be.

        After a lost reply, the next call finds the volume by its token.
        """
        size = size_gb(order)
        spare = self.spare(order.token)
        existing = self.existing(order, pace.POLL_SECONDS)
        if existing and existing.data_center == data_center:
            if existing.size < size and not order.volume:
                self._api.change_volume(existing.id, size=size)
            return existing.id
        for volume in spare:
            if (volume.data_center, volume.size) == (data_center, size):
                return volume.id
        made = self._api.create_volume(_own_name(order) + _NEW, size, data_center)
        self._unlisted[made.id] = made
        self.made.add(made.id)
        return made.id

    def keep(self, order: Order, volume_id: str) -> None:
        """Gives the volume of a working pod the name under which it counts as data."""
        volume, name = self._api.volume(volume_id), _final_name(order)
        if not volume:
            raise CloudError(f"the pod's volume {volume_id} has vanished; run pulumi up again")
        owner = _owner(volume)
        if owner and (owner.is_new or order.volume):
            self._api.change_volume(volume_id, name=name)
            if volume_id in self._unlisted:
                self._unlisted[volume_id] = volume.model_copy(update={"name": name})

    def discard(self, token: str, with_data: bool, but: str | None = None) -> None:
        """Deletes the volumes with a node's token that its pods do not use, except `but`."""
        doomed = {_Owner(token, is_new=True), _Owner(token, is_new=not with_data)}
        found = [v for v in self._all() if _owner(v) in doomed and but not in (v.id, v.name)]
        pods = self._pods() if found else []
        for listed in found:
            users = [pod for pod in pods if pod.volume_id == listed.id]
            if any((mark := read_label(pod.name)) and mark.token == token for pod in users):
                continue
            # The list may still show a name that has been changed since.
            if (volume := self._api.volume(listed.id)) and _owner(volume) in doomed:
                self.delete(volume.id)
            self._unlisted.pop(listed.id, None)

    def delete(self, volume_id: str, report: Report | None = None) -> None:
        """RunPod may delete a volume from under a pod, so this looks for one first."""
        if user := next((pod for pod in self._pods() if pod.volume_id == volume_id), None):
            raise CloudError(
                f"the volume {volume_id} is kept, and bills, since the pod {user.id} uses it; "
                "delete that pod, and try again"
            )
        said = "it is still there"
        for _ in pace.polls(_DELETE_SECONDS):
            try:
                with contextlib.suppress(Gone):
                    self._api.delete_volume(volume_id)
            except (Retryable, Rejected) as error:
                said = error.message
            if not self._api.volume(volume_id):
                self._unlisted.pop(volume_id, None)
                return
            if report:
                report.progress(f"deleting the volume {volume_id}: {said}")
        raise CloudError(f"the volume {volume_id} is not gone yet ({said}), and bills; try again")
