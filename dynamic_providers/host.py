"""A host that has passed the preflight and belongs to this stack.

`gpunode.remote` is imported late: paramiko is slow to import, and the program needs none of it.
"""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import pulumi

from dynamic_providers._shared import cloud, draining, first_steps, resuming
from dynamic_providers._shared.handover import Plans
from dynamic_providers._shared.lifecycle import Lifecycle
from dynamic_providers._shared.past import first_names
from dynamic_providers._shared.resource import StoredResource, later, secret
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from gpunode.clouds import pace
from gpunode.clouds.lifecycle import removal
from gpunode.common.errors import GpunodeError
from gpunode.common.facts import HostSummary
from gpunode.common.host import LayoutRecord, Owner
from gpunode.preflight import gpu_checks
from gpunode.state.host_requirements import HostRequirements, Load
from gpunode.state.login import SECRET_FIELDS, Connection, Login
from gpunode.state.machine_id import MachineId
from gpunode.state.parking import Event, Phase
from gpunode.state.resources.base import Dump, dump, load
from gpunode.state.resources.host import (
    HostContext,
    HostInputs,
    HostOutputs,
    HostProperties,
    generation_of,
    is_in_a_cloud,
    no_host,
)


def _place(connection: Connection) -> tuple[str, ...]:
    return (str(connection.host_key), connection.layout["root"])


def _login(props: HostInputs) -> Login:
    return Login(**props["login"], **props["secrets"])


def _needs(props: HostInputs) -> HostRequirements:
    return load(HostRequirements, props["needs"])


def _load(props: HostInputs) -> Load:
    return load(Load, stored) if (stored := props["context"].get("load")) else Load()


def _event(news: HostInputs) -> Event:
    return Event.up(news.get("park"), news["context"].get("wakes", True))


def _was_resumed(olds: HostProperties | None, news: HostInputs) -> bool:
    return olds is not None and generation_of(olds) != generation_of(news)


def _expect_fit(olds: HostProperties, news: HostInputs) -> None:
    """Holds the models against the stored facts, so that a preview refuses one without a login."""
    is_same_host = (olds["machine"], olds["login"]) == (news["machine"], news["login"])
    before, now = _needs(olds), _needs(news)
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


def _release(connection: Connection, row: ResourceLog, patience: float) -> None:
    from gpunode.remote import pool

    def release() -> list[str]:
        draining.owned_host(connection, row)
        return pool.client(connection).release()

    for warning in pool.retry_ssh(release, connection, patience, row.progress):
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
            _needs(news),
            news["owner"],
            layout,
            load=_load(news),
            boot_seconds=context["boot"],
            is_node=lambda name: name in run.engines,
            progress=row.progress,
        )

    try:
        report = pool.retry_ssh(look, login, login.patience(context.get("ssh")), row.progress)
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


def _admit(olds: HostProperties | None, news: HostInputs) -> HostOutputs:
    """Runs the preflight, claims the host, and releases the one that the node had before."""
    from gpunode.remote import pool

    row, login, layout, before = ResourceLog(news), _login(news), None, None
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
            _release(before, row, patience=0)
        except GpunodeError as error:
            row.warn(f"its former host may still run our services: {error}")
    pool.client(connection).claim()
    return {"connection": dump(connection, exclude_defaults=True), "facts": facts, "problem": ""}


def _is_parked_in_its_cloud(props: HostInputs) -> bool:
    with contextlib.suppress(GpunodeError):
        if place := props["context"].get("cloud"):
            instance_id = MachineId.parse(props["machine"]).instance
            instance = removal.look_up(cloud.of(place), instance_id, 3 * pace.POLL_SECONDS)
            return bool(instance and instance.is_parked)
    return False


class HostLifecycle(Lifecycle[HostInputs, HostProperties]):
    OUTPUTS = ("facts", "problem", "parked", "pending", "failure")
    SECRET_OUTPUTS = ("connection",)
    COMPARED = ("machine", "login", "secrets", "needs", "owner")

    def identity(self, props: HostInputs) -> str:
        return f"{props['title']} on {props['machine']}"

    def check(self, olds: HostInputs | None, news: HostInputs) -> None:
        this_run().hosts.add(news["title"])

    def changes(self, olds: HostProperties, news: HostInputs) -> list[str]:
        if news["title"] in this_run().hosts:  # a refresh also asks for changes, and must not fail
            _expect_fit(olds, news)
            if olds["connection"] and not Phase.of(olds).is_parked:
                this_run().awake.setdefault(olds["machine"], olds["connection"])
        changed = super().changes(olds, news)
        # What kept the refresh out may just have been mended, and the outputs must not say failed.
        is_reopened = olds["problem"] and olds.get("opened") != news["opened"]
        if is_reopened or _was_resumed(olds, news):
            changed.append("opened")
        if (phase := Phase.of(olds)).after(_event(news)) is not phase:
            changed.append("park")
        return changed

    def create(self, news: HostInputs) -> HostProperties:
        return self.update(None, news)

    def update(self, olds: HostProperties | None, news: HostInputs) -> HostProperties:
        from gpunode.remote import pool

        phase = Phase.of(olds) if olds else Phase.RUNNING
        is_parked = phase.after(_event(news)).is_parked
        if olds:
            this_run().awake.pop(olds["machine"], None)
        if is_parked and is_in_a_cloud(news):  # its Machine has parked it, so there is no login
            this_run().left_parked.add(news["owner"]["node"])
            known = olds if olds and olds["machine"] == news["machine"] else no_host()
            kept, facts = known["connection"], known["facts"]
            return {**news, "connection": kept, "facts": facts, "problem": "", "parked": True}
        with draining.with_its_cluster(is_parked and bool(_needs(news).in_cluster)):
            outputs = _admit(olds, news)
            connection = load(Connection, outputs["connection"])
            if is_parked:
                draining.owned_host(connection, ResourceLog(news))
        node = pool.client(connection)
        if is_parked:
            node.park()
        elif phase.is_parked or _was_resumed(olds, news) or node.is_parked():
            resuming.catch_up(connection, news["context"]["steps"], ResourceLog(news))
        if not is_parked:
            this_run().awake[news["machine"]] = outputs["connection"]
        return {**news, **outputs, "parked": is_parked}

    def read(self, olds: HostProperties) -> HostProperties:
        from gpunode.remote import examine, forwarding, pool

        phase, row = Phase.of(olds), ResourceLog(olds)
        if phase.is_parked and is_in_a_cloud(olds):
            return olds  # its Machine says when it is back
        connection, needs = load(Connection, olds["connection"]), _needs(olds)
        facts = olds["facts"]
        try:
            if needs.gpu or needs.in_cluster:
                facts = {**facts, **examine.hardware(connection, needs)}
            is_parked = pool.client(connection, retry=False).is_parked()
            if needs.operator:
                facts = facts | {"operator": examine.operator_address(pool.link(connection))}
            if problem := forwarding.problem(connection, needs):
                row.warn(f"tunnel: {problem}")
        except GpunodeError as error:
            if not _is_parked_in_its_cloud(olds):
                row.warn(f"{error}. It stays in the state as it was.")
            return olds | {"problem": error.message}
        found = olds | {"problem": "", "facts": facts}
        if phase.after(Event.found(is_parked)) is phase:
            return found
        if is_parked:
            row.tell(f"{olds['title']}: its services are stopped, so it is parked")
        return found | {"parked": is_parked}

    def delete(self, olds: HostProperties) -> None:
        if not olds["connection"]:
            return
        connection = load(Connection, olds["connection"])
        if not connection.is_rented:
            _release(connection, ResourceLog(olds), connection.patience(olds["context"].get("ssh")))


LIFECYCLE = HostLifecycle()


def owner(node: str, token: pulumi.Input[str]) -> Owner:
    """Returns the record by which a host knows that it is this node of this stack."""
    project, stack = first_names()
    return {"project": project, "stack": stack, "node": node, "token": later(token)}


def _fields(login: Mapping[str, object], are_secret: bool) -> Dump[Login]:
    chosen = {key: value for key, value in login.items() if (key in SECRET_FIELDS) == are_secret}
    return cast("Dump[Login]", chosen)


class Host(StoredResource, module="gpunode", name="Host"):
    problem: pulumi.Output[str]
    parked: pulumi.Output[bool | None]
    pending: pulumi.Output[list[str] | None]
    failure: pulumi.Output[str | None]
    if TYPE_CHECKING:  # Pulumi would take these types for classes of its own
        connection: pulumi.Output[Dump[Connection]]
        facts: pulumi.Output[HostSummary]

    def __init__(
        self,
        node: str,
        *,
        machine: pulumi.Input[str],
        login: Mapping[str, object],
        opened: object,
        needs: HostRequirements,
        token: pulumi.Input[str],
        context: HostContext,
        park: pulumi.Input[bool | None],
        plans: Plans,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        inputs: HostInputs = {
            "title": f"{node}: host",
            "machine": later(machine),
            "login": _fields(login, are_secret=False),
            "secrets": secret(_fields(login, are_secret=True)),
            "needs": dump(needs, exclude_defaults=True),
            "owner": owner(node, token),
            "opened": opened,
            "park": later(park),
            "context": context,
        }
        super().__init__(LIFECYCLE, node, inputs, opts, node, plans)
