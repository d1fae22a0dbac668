"""What is done on a rented machine ahead of its steps, so that it never bills without a purpose."""

from typing import TYPE_CHECKING

from dynamic_providers import limits
from dynamic_providers._shared import cloud
from dynamic_providers._shared.errors import NothingBills
from dynamic_providers._shared.resource_log import ResourceLog
from gpunode.clouds.lifecycle import removal
from gpunode.common.errors import GpunodeError
from gpunode.common.host import Owner
from gpunode.plan.steps import kinds
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.login import Connection, Login
from gpunode.state.machine_id import MachineId
from gpunode.state.resources.base import Inputs, context_of, dump, load
from gpunode.state.resources.condition import IN_PLACE
from gpunode.state.resources.host import HostInputs
from gpunode.state.resources.machine import Guard, MachineInputs, rental_of
from gpunode.state.resources.step import LoneStep, StepInputs

if TYPE_CHECKING:
    from gpunode.remote.examine import Report


def start_watchdog(
    step: LoneStep, connection: Connection, machine: MachineId, props: Inputs
) -> None:
    """Runs the `limits` step on behalf of the resource with these properties."""
    inputs: StepInputs = {
        "title": props["title"],
        "node": step["node"],
        "name": step["name"],
        "kind": step["kind"],
        "revision": step["revision"],
        "params": step["params"],
        "secrets": step["secrets"],
        "context": step["context"] | {"urn": context_of(props).get("urn", "")},
        "connection": dump(connection, exclude_defaults=True),
        "machine": str(machine),
        "condition": IN_PLACE,
    }
    limits.LIFECYCLE.apply(inputs)


def _examine(login: Login, needs: HostRequirements, owner: Owner, props: MachineInputs) -> "Report":
    from gpunode.remote import examine, pool  # late, like all that needs paramiko

    rental, row = rental_of(props), ResourceLog(props)
    return pool.retry_ssh(
        lambda: examine.examine(
            login, needs, owner, boot_seconds=rental.boot_seconds, progress=row.progress
        ),
        login,
        rental.ssh_seconds,
        row.progress,
    )


def defect(login: Login, props: MachineInputs) -> str | None:
    """Names a fault of a new machine's host, such as a download source that it cannot reach.

    That would show later too, but only the Machine can still move on to another host.
    """
    from gpunode.remote import foreign_use, pool

    if not (wanted := props["context"].get("way_out")):
        return None
    needs, rental = load(HostRequirements, wanted["needs"]), rental_of(props)
    kind, progress = cloud.of(props), ResourceLog(props).progress
    if kind.SHARES_HOSTS and rental.needs_gpu and "gpu" not in needs.ignore:
        problem = pool.retry_ssh(
            lambda: foreign_use.problem(pool.link(login)), login, rental.ssh_seconds, progress
        )
        if problem:
            return problem
    if not kind.IS_MARKETPLACE:  # elsewhere the next machine has the same way out
        return None
    findings = _examine(login, needs, wanted["owner"], props).findings
    return next((f.text for f in findings if (f.check, f.level) == ("sources", "fail")), None)


def guard(wanted: Guard, login: Login, machine: MachineId, props: MachineInputs) -> None:
    """Logs in to a machine that has begun to bill, and starts its watchdog.

    That cannot wait for the step's own resource, since Pulumi starts none once any has failed.
    """
    needs = HostRequirements(mirror=wanted["step"]["context"].get("mirror", {}))
    report = _examine(login, needs, wanted["owner"], props)
    start_watchdog(wanted["step"], report.connection, machine, props)


def holds_data(connection: Connection) -> bool:
    """Asks the node whether a step has left data on it. One that cannot tell is taken to."""
    from gpunode.remote import pool

    harmless = {name for name in kinds.names() if not kinds.named(name).leaves_data}
    try:
        return bool(set(pool.client(connection).step_states()) - harmless)
    except GpunodeError:
        return True


def discard(host: HostInputs, error: GpunodeError) -> GpunodeError:
    """Deletes the rented machine of a Host that failed. Returns the error to raise."""
    instance_id = MachineId.parse(host["machine"]).instance
    try:
        removal.destroy(cloud.of(host["context"]["cloud"]), instance_id, ResourceLog(host))
    except GpunodeError as second:
        return GpunodeError(f"{error.message}. It could not be deleted: {second}", error.log)
    text = f"The machine {instance_id} held no data yet, and is deleted; pulumi up rents another."
    return NothingBills(f"{error.message}\n{text}", error.log)
