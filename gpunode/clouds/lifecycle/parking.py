"""Parks machines. Only the cloud's own word that the GPU is given up counts."""

import contextlib
import functools
from collections.abc import Callable

from gpunode.clouds import pace
from gpunode.clouds.base import Cloud, Instance, Report
from gpunode.clouds.capabilities import SupportsParking, why_it_cannot_park
from gpunode.clouds.errors import CloudError, Gone, OutcomeUnknown, Retryable
from gpunode.clouds.lifecycle import removal
from gpunode.clouds.pricing import expiry

_SECONDS = 1800  # some clouds copy the whole disk
_REPEAT_SECONDS = 30

Find = Callable[[float], Instance | None]  # takes how many seconds old its answer may be


def park(
    cloud: Cloud, instance_id: str, keeps_address: bool, report: Report, find: Find | None = None
) -> Instance | None:
    """Parks a machine and waits for that. Returns it parked, or None if it is gone."""
    find = find or functools.partial(removal.look_up, cloud, instance_id)
    due, asked_in = 0.0, ""
    for waited in pace.polls(_SECONDS):
        instance = find(pace.POLL_SECONDS / 2 if waited else 0)
        if not instance or instance.is_parked:
            if instance and instance.ends:
                report.warn(expiry.notice(cloud, instance.ends))
            return instance
        if reason := why_it_cannot_park(cloud, instance):
            raise CloudError(f"{reason}, so it bills until it is destroyed")
        if instance.state != "deleting" and (waited >= due or instance.state != asked_in):
            due, asked_in = waited + _REPEAT_SECONDS, instance.state
            with contextlib.suppress(OutcomeUnknown, Retryable, Gone):
                SupportsParking.of(cloud).park(instance, keeps_address)
        if instance.state == "broken":
            fix = "mend it in the cloud's console, or destroy it"
            raise CloudError(f"the machine cannot be parked, since it is {instance.status}; {fix}")
        report.progress(f"parking the machine {instance_id}: {instance.status}")
    raise CloudError(f"the machine {instance_id} is not parked yet, and bills; try again")


def settled(cloud: Cloud, instance_id: str) -> Instance | None:
    """Waits for a machine that is between two states, as while it parks itself."""
    for _ in pace.polls(_SECONDS):
        instance = removal.look_up(cloud, instance_id)
        if not instance or instance.state not in ("starting", "deleting"):
            break
    return instance
