"""Destroys machines. Only the cloud's own word that one is gone counts."""

import contextlib

from gpunode.clouds import pace
from gpunode.clouds.base import Cloud, Instance, Report
from gpunode.clouds.capabilities import SupportsVolumes, price_of
from gpunode.clouds.errors import CloudError, Gone, Retryable
from gpunode.state.rental import dollars

_SECONDS = 900
_REPEAT_SECONDS = 30


def look_up(cloud: Cloud, instance_id: str, oldest: float = 0) -> Instance | None:
    """Finds a machine in the shared list, or else asks for it, since a page may have shifted."""
    listed = (instance for instance in cloud.instances(oldest) if instance.id == instance_id)
    return next(listed, None) or cloud.get(instance_id)


def destroy(cloud: Cloud, instance_id: str, report: Report) -> None:
    """Deletes a machine, and returns once the cloud says that it is gone."""
    said, due = "", 0.0
    for waited in pace.polls(_SECONDS):
        if waited >= due:
            try:
                with contextlib.suppress(Gone):
                    cloud.destroy(instance_id)
                said, due = "", waited + _REPEAT_SECONDS
            except Retryable as error:
                said = error.message
        if not (instance := look_up(cloud, instance_id, pace.POLL_SECONDS if waited else 0)):
            return
        said = said or instance.status
        report.progress(f"deleting the machine {instance_id}: {said}")
    raise CloudError(f"the machine {instance_id} is not gone yet ({said}); try again")


def sweep(cloud: Cloud, token: str, report: Report) -> None:
    """Destroys all that carries the token, also what a killed `up` asked for a moment ago."""
    quiet_since = pace.now()
    for _ in pace.polls(float("inf")):
        asked = pace.now()
        for instance in cloud.carrying(token):
            destroy(cloud, instance.id, report)
            quiet_since = pace.now()
        if asked - quiet_since >= cloud.LISTING_SECONDS / 3:
            return
        report.progress("making sure that no machine is left")


def still_billing(cloud: Cloud, token: str) -> str:
    """Says what is left of a node and what that bills, as the last sentence of an error."""
    try:
        left = {i.id: price_of(cloud, i) for i in cloud.carrying(token)}
        disks = cloud.disks() if isinstance(cloud, SupportsVolumes) and not left else []
    except CloudError:
        return "A machine may be left billing; see gpunode audit."
    if not left:
        own = (f"{d.name} bills {dollars(d.usd_per_hour)}" for d in disks if d.token == token)
        rest = "".join(f" The volume {text} an hour until pulumi destroy." for text in own)
        return f"No machine is left.{rest}"
    price = f" and bills {dollars(sum(left.values()))} an hour" if any(left.values()) else ""
    price = price or ("" if cloud.tells_prices else " and may bill")
    return (
        f"The machine {', '.join(left)} is still there{price}; "
        "pulumi up goes on with it, and pulumi destroy deletes it."
    )
