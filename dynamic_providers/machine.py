"""A rented machine, on any cloud of `gpunode.clouds`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pulumi

from dynamic_providers import cloud, runtime
from dynamic_providers.claim import Claim
from dynamic_providers.resource import StoredResource, secret
from gpunode.clouds import pace, removal, renting
from gpunode.clouds.errors import BadKey, CloudError
from gpunode.clouds.first_login import Way
from gpunode.errors import GpunodeError
from gpunode.node import Json
from gpunode.plan.rental import Order, Rental

RUNNING = "running"


class Parts(NamedTuple):
    """For a cloud on which other resources make what the machine attaches."""

    attached: Mapping[str, pulumi.Input[str] | None]  # a change in these replaces the machine
    settings: Mapping[str, pulumi.Input[Any] | None]
    cloud_config: pulumi.Input[Mapping[str, Any]] | None


def _order(props: Json) -> Order:
    known = {key: props[key] for key in ("token", "account", "private_key")}
    known |= {key: props[key] for key in Parts._fields if key in props}
    return Order(**props["context"]["rental"], **known, allow_from=props["context"]["allow_from"])


def _way(props: Json) -> Way:
    return Way(props["route"], props["address"], props["host_key"])


def _outputs(provider: str, rented: renting.Rented, generation: int) -> Json:
    return {
        **rented.way._asdict(),
        "instance": rented.id,
        "machine_id": f"{provider}:{rented.id}",
        "generation": generation,
        "usd_per_hour": rented.usd_per_hour,
        "device": rented.device,
    }


@contextlib.contextmanager
def _naming_what_bills(props: Json) -> Iterator[None]:
    try:
        yield
    except BadKey:
        raise
    except GpunodeError as error:
        left = removal.still_billing(cloud.of(props), props["token"])
        raise CloudError(f"{error.message}. {left}", error.log) from None


class MachineLifecycle(cloud.RentingLifecycle):
    OUTPUTS = (*Way._fields, "instance", "machine_id", "generation", "usd_per_hour", "device")
    REPLACED_BY = ("provider", "place", "shape", "volume", "token", "attached")
    COMPARED = (*REPLACED_BY, "labels", "settings", "condition")

    def create(self, news: Json) -> Json:
        with _naming_what_bills(news):
            rented = renting.Renter(_order(news), cloud.connect, runtime.Row(news)).obtain()
        return _outputs(news["provider"], rented, 0)

    def update(self, olds: Json, news: Json) -> Json:
        with _naming_what_bills(news):
            renter = renting.Renter(_order(news), cloud.connect, runtime.Row(news))
            rented = renter.revive(olds["instance"], _way(olds))
        return _outputs(news["provider"], rented, olds["generation"] + rented.was_resumed)

    def read(self, olds: Json) -> Json | None:
        order, found, report = _order(olds), cloud.of(olds), runtime.Row(olds)
        if not (instance := removal.look_up(found, olds["instance"], pace.POLL_SECONDS)):
            found.expect_account(order.account)
            report.warn(f"{olds['machine_id']} is gone; pulumi up makes another")
            return None
        others = [i for i in found.carrying(order.token, pace.POLL_SECONDS) if i.id != instance.id]
        drift = [
            *([] if instance.state == "running" else [f"it is {instance.status}"]),
            *found.lacks(instance, order),
            *(f"the machine {i.id} is its double" for i in others),
        ]
        way = renting.followed(found, instance, order, _way(olds))
        return {**way._asdict(), "condition": report.drift(drift) or RUNNING}

    def delete(self, olds: Json) -> None:
        found = cloud.of(olds)
        with _naming_what_bills(olds):
            found.expect_account(olds["account"])
            removal.destroy(found, olds["instance"], runtime.Row(olds))


LIFECYCLE = MachineLifecycle()


class Machine(StoredResource, module="gpunode", name="Machine"):
    instance: pulumi.Output[str]
    machine_id: pulumi.Output[str]
    address: pulumi.Output[str]
    host_key: pulumi.Output[str]
    generation: pulumi.Output[int]  # rises each time that it is started again
    usd_per_hour: pulumi.Output[float]
    device: pulumi.Output[str]

    def __init__(
        self,
        rental: Rental,
        claim: Claim,
        private_key: pulumi.Input[str],
        allow_from: list[str],
        obstacle: pulumi.Input[str],
        opts: pulumi.ResourceOptions | None = None,
        parts: Parts | None = None,
    ) -> None:
        inputs: Json = {
            "provider": rental.provider,
            "place": rental.place,
            "shape": rental.shape,
            "volume": rental.volume.name if rental.volume else "",
            "labels": rental.machine.get("labels", []),
            "token": claim.token,
            "account": claim.account,
            "private_key": secret(private_key),
            "condition": RUNNING,
            "context": {
                "rental": rental.model_dump(),
                "allow_from": allow_from,
                "obstacle": obstacle,
            },
        }
        if parts:
            hidden = None if parts.cloud_config is None else secret(parts.cloud_config)
            inputs |= parts._replace(cloud_config=hidden)._asdict()
        super().__init__(
            LIFECYCLE, f"{rental.node}/machine", f"{rental.node}: machine", inputs, opts
        )
