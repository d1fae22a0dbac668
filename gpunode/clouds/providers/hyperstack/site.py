"""What a Hyperstack VM needs around it: an environment, a key pair and a volume.

All are found by name, so that a call whose reply was lost is never made twice.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from gpunode.clouds import pace
from gpunode.clouds.base import Report
from gpunode.clouds.errors import CloudError, Gone, InvalidRequest, OutcomeUnknown, Retryable
from gpunode.clouds.providers.hyperstack.api import (
    VMS,
    Attachment,
    Environment,
    HyperstackApi,
    InUse,
    Keypair,
    Volume,
)
from gpunode.common.errors import suggestion
from gpunode.keys import ssh_keys
from gpunode.spec.providers.hyperstack import HyperstackMachine
from gpunode.state.rental import PREFIX, Order, Rental, lasting_name

_SHOW_SECONDS = 60
_VOLUME_SECONDS = 600
_DESCRIPTION = f"{PREFIX}: the models of"

T = TypeVar("T")


def made_once(look: Callable[[], T | None], make: Callable[[], object], what: str) -> T:
    """Returns what `look` finds, and calls `make` only after it has been seen to be absent."""
    problem: CloudError = OutcomeUnknown(
        f"Hyperstack accepted {what} but does not show it; try again"
    )
    for _ in range(3):
        if found := look():
            return found
        accepted = False
        try:
            make()
            accepted = True
        except OutcomeUnknown as error:
            problem = error
        for _ in pace.polls(_SHOW_SECONDS):
            if found := look():
                return found
        if accepted:
            break
    raise problem


def environment_name(rental: Rental) -> str:
    machine = rental.machine_as(HyperstackMachine)
    return machine.environment or lasting_name(rental.project, rental.stack, machine.region)


def attached_to(volume: Volume) -> str | None:
    return next((str(a.instance_id) for a in volume.attachments or [] if a.is_current), None)


class Site:
    def __init__(self, api: HyperstackApi) -> None:
        self._api = api
        self._lock = threading.Lock()
        self._volumes = pace.SingleFlightCache(
            lambda: api.listed(Volume, "/core/volumes", "volumes")
        )
        self._volume_ids: dict[str, set[str]] = {}  # by name: all that this process has seen
        self.made_volumes: set[str] = set()  # their ids

    def _environments(self) -> dict[str, Environment]:
        return {
            e.name: e for e in self._api.listed(Environment, "/core/environments", "environments")
        }

    def _keypair(self, token: str) -> Keypair | None:
        name = f"{PREFIX}-{token}"
        found = self._api.listed(Keypair, "/core/keypairs", "keypairs", name)
        return next((pair for pair in found if pair.name == name), None)

    def _delete_keypair(self, token: str) -> None:
        """A VM keeps the key that it was made with."""
        if pair := self._keypair(token):
            with contextlib.suppress(Gone):
                self._api.delete(f"/core/keypair/{pair.id}")

    def expect_written_environment(self, rental: Rental) -> None:
        machine = rental.machine_as(HyperstackMachine)
        if name := machine.environment:
            region = machine.region
            there = [e.name for e in self._environments().values() if e.region.upper() == region]
            if name not in there:
                raise InvalidRequest(
                    f"{region} has no environment {name}; {suggestion(name, there)}"
                )

    def _ensure_environment(self, rental: Rental) -> str:
        machine, name = rental.machine_as(HyperstackMachine), environment_name(rental)
        if not machine.environment:
            body = {"name": name, "region": machine.region}
            made_once(
                lambda: self._environments().get(name),
                lambda: self._api.post("/core/environments", body),
                f"the environment {name}",
            )
        return name

    def prepare(self, order: Order) -> tuple[str, str]:
        """Makes sure of the environment and the key pair, and returns their names."""
        with self._lock:  # until it holds the key pair, `cleanup` would delete the environment
            environment = self._ensure_environment(order)
            body = {
                "name": f"{PREFIX}-{order.token}",
                "environment_name": environment,
                "public_key": ssh_keys.load(order.private_key).public,
            }

            def here() -> Keypair | None:
                pair = self._keypair(order.token)
                return pair if pair and pair.environment == environment else None

            def make() -> None:
                self._delete_keypair(order.token)  # an alternative in another region may have one
                self._api.post("/core/keypairs", body)

            pair = made_once(here, make, "the key pair")
        return environment, pair.name

    def cleanup(self, rental: Rental, token: str | None) -> None:
        with self._lock:
            if token:
                self._delete_keypair(token)
            if rental.machine_as(HyperstackMachine).environment:
                return
            if own := self._environments().get(environment_name(rental)):
                with contextlib.suppress(Gone, InUse):  # by other nodes, or by a kept volume
                    self._api.delete(f"/core/environments/{own.id}")

    def volumes(self) -> list[Volume]:
        return [volume for volume in self._volumes.get() if not volume.is_deleted]

    def our_volumes(self) -> list[Volume]:
        return [v for v in self.volumes() if f"{v.description or v.name}".startswith(PREFIX)]

    def note_volumes(self, attachments: list[Attachment]) -> None:
        for attachment in attachments:
            if attachment.volume and attachment.volume_id:
                self._volume_ids.setdefault(attachment.volume, set()).add(str(attachment.volume_id))

    def _unlisted(self, volume_id: str) -> Volume | None:
        """Asks about one volume, which a list may have left out."""
        try:
            volume = self._api.parse(Volume, self._api.read(f"/core/volumes/{volume_id}"), "volume")
        except CloudError as error:
            # The API declares no 404 here, so a plain refusal counts as one.
            if type(error) not in (Gone, CloudError):
                raise
            return None
        return None if volume.is_deleted else volume

    def volume(self, volume_id: str) -> Volume | None:
        listed = (volume for volume in self.volumes() if str(volume.id) == volume_id)
        return next(listed, None) or self._unlisted(volume_id)

    def volume_of(self, rental: Rental, known_id: str | None = None) -> Volume | None:
        assert rental.volume
        wanted = (rental.volume.name, environment_name(rental))
        ids = self._volume_ids.setdefault(wanted[0], set())
        there = {str(volume.id): volume for volume in self.volumes() if volume.name == wanted[0]}
        ids.update(there, filter(None, [known_id]))
        candidates = (there.get(number) or self._unlisted(number) for number in sorted(ids))
        found = [v for v in candidates if v and (v.name, v.environment) == wanted]
        if len(found) > 1:
            twins = ", ".join(str(volume.id) for volume in found)
            raise InvalidRequest(
                f"the volumes {twins} are all called {wanted[0]}; delete all but one"
            )
        return found[0] if found else None

    def attach(self, vm_id: str, order: Order, report: Report) -> str:
        assert order.volume
        name = order.volume.name
        body = {
            "name": name,
            "environment_name": environment_name(order),
            "volume_type": "Cloud-SSD",
            "size": order.volume.size_gb,
            "description": f"{_DESCRIPTION} {order.project}/{order.stack}/{order.node}",
        }

        def make() -> None:
            reply = self._api.post("/core/volumes", body)
            self.made_volumes.add(str(self._api.parse(int, reply, "volume", "id")))

        made_once(lambda: self.volume_of(order), make, f"the volume {name}")
        said = ""
        for _ in pace.polls(_VOLUME_SECONDS):
            if not (volume := self.volume_of(order)):
                raise CloudError(f"the volume {name} has vanished; run pulumi up again")
            said = volume.status.lower()
            ours = [a for a in volume.attachments or [] if str(a.instance_id) == vm_id]
            for attachment in ours:
                if attachment.status.upper() == "ATTACHED" and attachment.device:
                    return attachment.device
            if said == "error":
                raise CloudError(f"the volume {name} is in error; ask Hyperstack to reset it")
            if said == "available" and not any(attachment.is_current for attachment in ours):
                try:
                    request = {"volume_ids": [volume.id], "protected": False}
                    self._api.post(f"{VMS}/{vm_id}/attach-volumes", request)
                except CloudError as error:
                    if type(error) is not CloudError and not isinstance(
                        error, Retryable | OutcomeUnknown
                    ):
                        raise
                    said = error.message
            report.progress(f"attaching the volume {name}: {said}")
        raise CloudError(f"the volume {name} could not be attached ({said}); run pulumi up again")

    def delete_volume(self, volume_id: str, report: Report) -> None:
        said = ""
        for _ in pace.polls(_VOLUME_SECONDS):
            if not (volume := self.volume(volume_id)):
                return
            said = volume.status.lower()
            if said != "deleting":
                try:
                    self._api.delete(f"/core/volumes/{volume_id}")
                except (Retryable, Gone) as error:
                    said = error.message
            report.progress(f"deleting the volume {volume.name}: {said}")
        raise CloudError(f"the volume {volume_id} is not gone yet ({said}), and bills; try again")
