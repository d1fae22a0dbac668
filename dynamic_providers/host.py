"""A host that has passed the preflight and belongs to this stack.

`gpunode.remote` is imported late: paramiko is slow to import, and the program needs none of it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar, cast

import pulumi

from dynamic_providers._shared import draining, spending
from dynamic_providers._shared.handover import Plans
from dynamic_providers._shared.joining import admission
from dynamic_providers._shared.lifecycle import Lifecycle
from dynamic_providers._shared.parked import presence, resuming, waking
from dynamic_providers._shared.past import first_names
from dynamic_providers._shared.resource import StoredResource, later, secret
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import Spot, this_run
from gpunode.common.errors import GpunodeError
from gpunode.common.facts import HostSummary
from gpunode.common.host import Owner
from gpunode.remote.errors import Unreachable
from gpunode.state import notices
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.login import SECRET_FIELDS, Connection, Login
from gpunode.state.parking import Event, Phase, event_of
from gpunode.state.resources.base import Dump, dump, load
from gpunode.state.resources.host import (
    PREFLIGHT,
    HostContext,
    HostInputs,
    HostOutputs,
    HostProperties,
    ShownHost,
    generation_of,
    is_in_a_cloud,
    no_host,
    shown_of,
)

Props = TypeVar("Props", bound=HostInputs)


def _is_scaled(props: HostInputs) -> bool:
    return props["context"].get("is_scaled", False)


def _spot(props: HostInputs, login: Login) -> Spot:
    return Spot(props["owner"]["node"], props["machine"], login, props["context"])


def _stays_parked(olds: HostProperties, news: HostInputs) -> bool:
    """Says whether the node is parked after this `up`, unless a change has it started."""
    if is_in_a_cloud(news) and not _is_scaled(news):  # its Machine has decided
        return news.get("park") is True
    return Phase.of(olds).after(event_of(news)).is_parked


def _parks_or_wakes(olds: HostProperties, news: HostInputs) -> bool:
    if is_in_a_cloud(news) and not _is_scaled(news):
        return bool(olds.get("parked")) != _stays_parked(olds, news)
    return (phase := Phase.of(olds)).after(event_of(news)) is not phase


def _leaving_steps(news: HostInputs) -> list[str]:
    stored = this_run().stored_steps.get(news["owner"]["node"], ())
    return [name for name in stored if name not in news["context"]["steps"]]


def _at(props: Props, address: str) -> Props:
    return cast(Props, {**props, "login": {**props["login"], "address": address}})


def _followed(olds: HostProperties, address: str) -> HostProperties:
    """Records a rented node's present address.

    A pool's facts keep theirs, so that nothing which is made from them changes with each wake.
    """
    if address == olds["connection"]["address"]:
        return olds
    olds = olds | {
        "connection": cast("Dump[Connection]", olds["connection"] | {"address": address})
    }
    if _is_scaled(olds):
        return olds
    host, _, port = address.rpartition("@")[2].rpartition(":")
    facts = olds["facts"] | {"address": host.strip("[]")}
    return olds | {"facts": facts | {"ssh": facts["ssh"] | {"port": int(port)}}}


def _was_resumed(olds: HostProperties | None, news: HostInputs) -> bool:
    return olds is not None and generation_of(olds) != generation_of(news)


def _is_silent(problem: str) -> bool:
    return notices.NO_ANSWER in problem or notices.NO_CONNECTION in problem


def _examined(olds: HostProperties) -> HostProperties:
    """Logs in, and returns the host with what a refresh renews."""
    from gpunode.remote import examine, forwarding, pool

    connection, needs = load(Connection, olds["connection"]), admission.needs_of(olds)
    facts, row = olds["facts"], ResourceLog(olds)
    if needs.gpu or needs.in_cluster:
        facts = {**facts, **examine.hardware(connection, needs)}
    is_parked = pool.client(connection, retry=False).is_parked()
    if needs.operator:
        facts = facts | {"operator": examine.operator_address(pool.link(connection))}
    if problem := forwarding.problem(connection, needs):
        row.warn(f"tunnel: {problem}")
    if is_parked and not (olds.get("parked") or _is_scaled(olds)):
        row.tell(f"{olds['title']}: its services are stopped, so it is parked")
    return olds | {"problem": "", "facts": facts, "parked": is_parked}


def _catch_up(news: HostInputs, outputs: HostOutputs) -> None:
    """Ends a resume by this `up`, after which each step tests its work again."""
    connection = load(Connection, outputs["connection"])
    resuming.catch_up(connection, news["context"]["steps"], ResourceLog(news))
    this_run().resumed.add(news["owner"]["node"])


def _stored(news: HostInputs, outputs: HostOutputs, is_parked: bool) -> HostProperties:
    return {**news, **outputs, "parked": is_parked, "pending": None, "failure": None}


def _unvisited(olds: HostProperties | None, news: HostInputs, is_parked: bool) -> HostProperties:
    """Stores a rented host's new inputs without a login."""
    known = olds if olds and olds["machine"] == news["machine"] else no_host()
    outputs: HostOutputs = {
        "connection": known["connection"],
        "facts": known["facts"],
        "problem": "",
    }
    return _stored(news, outputs, is_parked)


def _deferred(olds: HostProperties | None, news: HostInputs, is_edited: bool) -> HostProperties:
    """Records what waits until a rented node runs again. A step that leaves cannot do that."""
    node, stored = news["owner"]["node"], _unvisited(olds, news, is_parked=True)
    this_run().left_parked.add(node)
    before = set(olds.get("pending") or ()) if olds else set()
    waiting = {*before, *_leaving_steps(news), *([PREFLIGHT] if is_edited else [])}
    if not (news["machine"] and (pending := sorted(waiting - {*news["context"]["steps"]}))):
        return stored
    return stored | {"pending": pending, "failure": waking.failure(node, waiting != before)}


def _may_resume(news: HostInputs) -> bool:
    """Holds an owned host against its budget."""
    context = news["context"]
    budget = context.get("budget")
    if reason := budget and spending.refusal(news, context["first_name"], budget):
        waking.refuse(news["owner"]["node"], waking.for_budget(reason), ResourceLog(news))
    return not reason


def _update_owned(olds: HostProperties | None, news: HostInputs) -> HostProperties:
    from gpunode.remote import pool

    phase, event = Phase.of(olds) if olds else Phase.RUNNING, event_of(news)
    is_a_member = admission.needs_of(news).in_cluster
    with draining.with_its_cluster(event is Event.HOLD and is_a_member):
        outputs = admission.admit(olds, news)
        node = pool.client(connection := load(Connection, outputs["connection"]))
        was_parked = node.is_parked()
        if event is Event.HOLD and not was_parked:
            draining.owned_host(connection, ResourceLog(news))
    if olds:  # a host that is new to the stack starts in any case
        phase = phase.after(Event.found(was_parked))
    is_parked = phase.after(event).is_parked
    if was_parked and not is_parked:
        is_parked = not _may_resume(news)
    if is_parked:
        if event is Event.HOLD:
            node.park()
    elif was_parked or _was_resumed(olds, news):
        _catch_up(news, outputs)
    return _stored(news, outputs, is_parked)


class HostLifecycle(Lifecycle[HostInputs, HostProperties]):
    OUTPUTS = ("facts", "problem", "parked", "pending", "failure")
    SECRET_OUTPUTS = ("connection",)
    DECLARED = ("machine", "login", "owner")
    SECRET_INPUTS = ("secrets",)
    COMPARED = ("machine", "login", "secrets", "needs", "owner")

    def shown(self, inputs: HostInputs) -> ShownHost:
        return shown_of(inputs)

    def identity(self, props: HostInputs) -> str:
        return f"{props['title']} on {props['machine']}"

    def check(self, olds: HostInputs | None, news: HostInputs) -> None:
        this_run().hosts.add(news["title"])

    def _edits(self, olds: HostProperties, news: HostInputs) -> list[str]:
        """Names the changes for which the preflight runs again."""
        before, after = (
            presence.without_address(props["login"], news["context"]) for props in (olds, news)
        )
        return [key for key in super().changes(olds, news) if key != "login" or before != after]

    def _work(self, olds: HostProperties, news: HostInputs) -> list[str]:
        """Names all reasons to log in to a node that runs."""
        found = self._edits(olds, news)
        # What kept the refresh out may just have been mended, and the outputs must not say failed.
        is_reopened = olds["problem"] and olds.get("opened") != news["opened"]
        return found + (["opened"] if is_reopened or _was_resumed(olds, news) else [])

    def _note(self, olds: HostProperties, news: HostInputs, changed: list[str]) -> None:
        """Tells the node's steps, whose diffs come next, what this run does to it."""
        run, node, context = this_run(), news["owner"]["node"], news["context"]
        if _is_silent(olds["problem"]) and not {"machine", "login", "opened"} & {*changed}:
            run.silent.add(olds["machine"])
        else:
            run.silent.discard(olds["machine"])
        if not (olds["connection"] and olds["machine"] == news["machine"]):
            return
        run.awake[olds["machine"]] = olds["connection"]
        is_parked = _stays_parked(olds, news)
        if is_parked and not context.get("on_demand"):
            run.left_parked.add(node)
        if not is_parked and (olds.get("parked") or olds.get("pending")):
            run.resumed.add(node)
        if context.get("on_demand"):
            run.to_announce[node] = is_parked
            if cluster := context["pool"]["cluster"]:
                spot = _spot(news, load(Connection, olds["connection"]))
                run.clusters.setdefault(cluster, {})[node] = spot

    def changes(self, olds: HostProperties, news: HostInputs) -> list[str]:
        changed, is_parked = self._work(olds, news), _stays_parked(olds, news)
        is_declared = news["title"] in this_run().hosts  # a refresh also asks, and must not fail
        if is_declared and is_in_a_cloud(news):
            can_run = news["context"].get("on_demand") or not is_parked
            is_left = (
                (is_parked or _is_scaled(news)) and olds["connection"] and _leaving_steps(news)
            )
            if is_left or olds.get("failure") or (can_run and olds.get("pending")):
                changed.append("pending")
        if is_declared:
            admission.expect_fit(olds, news)
            self._note(olds, news, changed)
            if changed and is_in_a_cloud(news):
                waking.announce(news["owner"]["node"], news)
        if _parks_or_wakes(olds, news) or _is_scaled(olds) != _is_scaled(news):
            changed.append("park")
        return changed

    def create(self, news: HostInputs) -> HostProperties:
        return self.update(None, news)

    def update(self, olds: HostProperties | None, news: HostInputs) -> HostProperties:
        run, node = this_run(), news["owner"]["node"]
        run.resumed.discard(node)  # that was the diff's forecast
        run.left_parked.discard(node)
        made = (self._update_rented if is_in_a_cloud(news) else _update_owned)(olds, news)
        if made["connection"]:
            run.awake[news["machine"]] = made["connection"]
        if made["parked"] and not news["context"].get("on_demand"):
            run.left_parked.add(node)
        return made

    def _update_rented(self, olds: HostProperties | None, news: HostInputs) -> HostProperties:
        is_edited = not olds or bool(self._edits(olds, news))
        if news.get("park") or not news["machine"]:  # its Machine has parked it, or rented none
            return _deferred(olds, news, is_edited)
        spot = _spot(news, admission.login_of(news))
        was_waiting = bool(olds and olds.get("pending"))
        has_work = not olds or self._work(olds, news) or was_waiting or _leaving_steps(news)
        if _is_scaled(news) and not has_work:
            return _unvisited(olds, news, presence.present(spot).state == "parked")
        if not (addresses := waking.reach([spot], news)):
            return _deferred(olds, news, is_edited)
        outputs = admission.admit(olds, _at(news, addresses[spot.node]))
        if was_waiting or _was_resumed(olds, news):
            _catch_up(news, outputs)
        return _stored(news, outputs, is_parked=False)

    def read(self, olds: HostProperties) -> HostProperties:
        if not olds["connection"]:
            return olds  # its Machine says when there is one
        spot = _spot(olds, load(Connection, olds["connection"]))
        seen = presence.at_refresh(spot)
        if seen.state == "parked" or (seen.state == "changing" and _is_scaled(olds)):
            return olds | {"problem": "", "parked": seen.state == "parked"}
        if seen.state == "running":
            olds = _followed(olds, seen.address) | {"parked": False}
        elif is_in_a_cloud(olds) and olds.get("parked"):
            return olds
        try:
            return _examined(olds)
        except GpunodeError as error:
            if is_in_a_cloud(olds) and presence.look(spot).state == "parked":
                return olds | {"problem": ""}
            ResourceLog(olds).warn(f"{error}. It stays in the state as it was.")
            if isinstance(error, Unreachable) and _is_scaled(olds) and is_in_a_cloud(olds):
                return olds | {"problem": ""}  # a router may have started it a moment ago
            if _is_silent(error.message):
                this_run().silent.add(olds["machine"])
            return olds | {"problem": error.message}

    def delete(self, olds: HostProperties) -> None:
        if not olds["connection"]:
            return
        connection = load(Connection, olds["connection"])
        if not connection.is_rented:
            patience = this_run().patience(olds["machine"], connection, olds["context"].get("ssh"))
            admission.release(connection, ResourceLog(olds), patience)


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
