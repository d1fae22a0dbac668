"""Takes a host into the stack after its preflight, and lets it go again.

`gpunode.remote` is imported late: paramiko is slow to import, and the program needs none of it.
"""

from dynamic_providers._shared import draining
from dynamic_providers._shared.joining import first_steps
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from gpunode.common.errors import GpunodeError
from gpunode.common.facts import HostSummary
from gpunode.common.host import LayoutRecord
from gpunode.preflight import gpu_checks
from gpunode.state.host_requirements import HostRequirements, Load
from gpunode.state.login import Connection, Login
from gpunode.state.machine_id import MachineId
from gpunode.state.resources.base import dump, load
from gpunode.state.resources.host import (
    HostInputs,
    HostOutputs,
    HostProperties,
    is_in_a_cloud,
)


def _place(connection: Connection) -> tuple[str, ...]:
    return (str(connection.host_key), connection.layout["root"])


def login_of(props: HostInputs) -> Login:
    return Login(**props["login"], **props["secrets"])


def needs_of(props: HostInputs) -> HostRequirements:
    return load(HostRequirements, props["needs"])


def _load(props: HostInputs) -> Load:
    return load(Load, stored) if (stored := props["context"].get("load")) else Load()


def expect_fit(olds: HostProperties, news: HostInputs) -> None:
    """Holds the models against the stored facts, so that a preview refuses one without a login."""
    is_same_host = (olds["machine"], olds["login"]) == (news["machine"], news["login"])
    before, now = needs_of(olds), needs_of(news)
    are_fresh = is_same_host and before.gpu and before.where_to_look == now.where_to_look
    if not (are_fresh and olds["facts"]):
        return
    for verdict in gpu_checks.models_fit(_load(news), olds["facts"]):
        if verdict.level == "fail":
            raise GpunodeError(f"the preflight fails: fit: {verdict}")
        if verdict.level == "warn":
            ResourceLog(news).warn(f"fit: {verdict}")


def _limit_all_the_same(news: HostInputs, connection: Connection, row: ResourceLog) -> None:
    """Starts the watchdog of a machine that has failed the preflight and goes on billing."""
    if not (step := news["context"].get("limits")):
        return
    try:
        first_steps.start_watchdog(step, connection, MachineId(news["machine"]), news)
    except GpunodeError as error:
        row.warn(f"its limits could not be set up: {error}")
    else:
        row.tell(f"{news['title']}: its limits hold all the same")


def release(connection: Connection, row: ResourceLog, patience: float) -> None:
    from gpunode.remote import pool

    def attempt() -> list[str]:
        draining.owned_host(connection, row)
        return pool.client(connection).release()

    for warning in pool.retry_ssh(attempt, connection, patience, row.progress):
        row.warn_untitled(f"{connection.owner['node']}: {warning}")


def _pass_preflight(
    news: HostInputs, login: Login, layout: LayoutRecord | None, row: ResourceLog
) -> tuple[Connection, HostSummary]:
    """Examines the host. A rented one that fails is deleted, unless it may hold data."""
    from gpunode.remote import examine, pool

    run, context = this_run(), news["context"]

    def look() -> examine.Report:
        return examine.examine(
            login,
            needs_of(news),
            news["owner"],
            layout,
            load=_load(news),
            boot_seconds=context["boot"],
            is_node=lambda name: name in run.engines,
            progress=row.progress,
        )

    try:
        patience = run.patience(news["machine"], login, context.get("ssh"))
        report = pool.retry_ssh(look, login, patience, row.progress)
    except GpunodeError as error:
        if is_in_a_cloud(news) and MachineId(news["machine"]) in run.new_machines:
            raise first_steps.discard(news, error) from None
        raise
    for finding in report.findings:
        if finding.level == "warn":
            row.warn(str(finding))
    if failures := [str(finding) for finding in report.findings if finding.level == "fail"]:
        failure = GpunodeError("the preflight fails: " + "\n  and ".join(failures))
        if is_in_a_cloud(news) and not first_steps.holds_data(report.connection):
            raise first_steps.discard(news, failure)
        _limit_all_the_same(news, report.connection, row)
        raise failure
    return report.connection.model_copy(update={"is_new": False}), report.summary


def admit(olds: HostProperties | None, news: HostInputs) -> HostOutputs:
    """Runs the preflight, claims the host, and releases the one that the node had before."""
    from gpunode.remote import pool

    row, login, layout, before = ResourceLog(news), login_of(news), None, None
    if olds and olds["connection"]:
        before, is_same = load(Connection, olds["connection"]), olds["machine"] == news["machine"]
        pins = {"jump_keys": before.jump_keys, "is_new": login.is_new and not is_same}
        if is_same:
            pins["host_key"] = before.host_key
        layout = before.layout if is_same and before.sudo == login.sudo else None
        login = login.model_copy(update=pins)
    connection, facts = _pass_preflight(news, login, layout, row)
    node = connection.owner["node"]
    first = this_run().claimed_hosts.setdefault((facts["hostname"], *_place(connection)), node)
    if first != node:
        raise GpunodeError(f"the host is already the node {first}; remove one of the two")
    if before and not before.is_rented and _place(before) != _place(connection):
        try:
            release(before, row, patience=0)
        except GpunodeError as error:
            row.warn(f"its former host may still run our services: {error}")
    pool.client(connection).claim()
    return {"connection": dump(connection, exclude_defaults=True), "facts": facts, "problem": ""}
