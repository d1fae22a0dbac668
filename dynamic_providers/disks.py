"""The disks of a stack's rented nodes. It is a resource only so that a preview can name a loss."""

from collections.abc import Mapping, Sequence

import pulumi

from dynamic_providers._shared.lifecycle import Record
from dynamic_providers._shared.resource import StoredResource, later
from dynamic_providers._shared.resource_log import ResourceLog
from gpunode.plan.losses import is_lost
from gpunode.state.resources.fleet import DisksContext, DisksInputs, StoredDisk


class DisksLifecycle(Record[DisksInputs]):
    COMPARED = ("disks",)

    def check(self, olds: DisksInputs | None, news: DisksInputs) -> None:
        for identity, disk in (olds["disks"] if olds else {}).items():
            if identity not in news["disks"] and is_lost(identity, disk, news["context"]):
                ResourceLog(news).warn_untitled(
                    f"{disk['node']}: this change deletes {disk['title']}, and its data is lost"
                )


LIFECYCLE = DisksLifecycle()


class Disks(StoredResource, module="gpunode", name="Disks"):
    def __init__(
        self,
        name: str,
        disks: Mapping[str, StoredDisk],
        machines: Sequence[pulumi.Input[str | None]],
        staying: Sequence[str],
        gone: Sequence[str],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        # After the machines, so that an `up` which fails early leaves the warnings standing.
        context: DisksContext = {
            "machines": [later(machine) for machine in machines],
            "staying": list(staying),
            "gone": list(gone),
        }
        inputs: DisksInputs = {"title": name, "disks": dict(disks), "context": context}
        super().__init__(LIFECYCLE, name, inputs, opts)
