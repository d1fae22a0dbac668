"""A piece of work on a node. Its code is a module in `gpunode.node.steps`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import pulumi

from dynamic_providers._pulumi.values import is_unknown
from dynamic_providers._shared import draining, planned
from dynamic_providers._shared.handover import Plans
from dynamic_providers._shared.lifecycle import Lifecycle
from dynamic_providers._shared.parked import pending, presence, step_nodes, waking
from dynamic_providers._shared.resource import StoredResource, later, secret
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import Rollout, this_run
from gpunode.common import listings
from gpunode.common.errors import GpunodeError
from gpunode.common.params.changes import affecting_engine, affecting_service
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import StepPlan
from gpunode.remote.errors import NodeError, NoLogin
from gpunode.state.login import Connection
from gpunode.state.resources.base import Dump, load
from gpunode.state.resources.condition import IN_PLACE
from gpunode.state.resources.step import (
    ShownStep,
    StepContext,
    StepInputs,
    StepProperties,
    is_cluster,
    is_pending,
    machine_of,
    request_of,
    shown_of,
    workers_of,
)

if TYPE_CHECKING:
    from gpunode.remote.cluster import Rank

_RENTED_PATIENCE = 10  # seconds; the machine may be on its way out too


@contextlib.contextmanager
def _in_turn(group: str, title: str, row: ResourceLog) -> Iterator[None]:
    """Lets a group's nodes switch one at a time, so that a bad change stops at the first."""
    rollout = this_run().rollouts.setdefault(group, Rollout())
    while not rollout.turn.acquire(timeout=5):
        row.progress(f"waiting for another node of {group} to switch")
    try:
        if rollout.failed:
            raise GpunodeError(f"left as it is, since {rollout.failed} failed; mend that first")
        yield
    except NodeError:
        rollout.failed = title
        raise
    finally:
        rollout.turn.release()


def _reporter(props: StepInputs) -> Callable[[str, str], None]:
    row = ResourceLog(props)
    shown: dict[str, Callable[[str], None]] = {
        "note": row.note,
        "result": lambda text: row.tell(f"{props['node']}: {text}"),
        "warning": row.warn,
    }
    return lambda stream, text: shown.get(stream, row.progress)(text)


def connection_of(props: StepInputs) -> Connection:
    return load(Connection, props["connection"])


def patience_of(props: StepInputs) -> float:
    """Returns how many seconds to wait for a login."""
    written = props["context"].get("ssh")
    return this_run().patience(machine_of(props).name, connection_of(props), written)


def _run(props: StepInputs, action: str) -> Mapping[str, object]:
    from gpunode.remote import steps  # late, like all that needs paramiko

    request = planned.with_outlines(props["node"], request_of(props), action)
    result: Mapping[str, object] = steps.run(
        connection_of(props), request, action, patience_of(props), _reporter(props)
    )
    return result


def _workers(props: StepInputs) -> "list[Rank]":
    """Returns the step as each worker runs it. It bears the head's name, so the head removes it."""
    from gpunode.remote.cluster import Rank

    return [
        Rank(
            node,
            load(Connection, props["worker_connections"][node]),
            request_of(props) | {"params": worker["params"], "secrets": {}},
        )
        for node, worker in workers_of(props).items()
        if props["worker_connections"][node]  # a parked one may never have had a machine
    ]


def _leaving_workers(olds: StepInputs, news: StepInputs) -> "list[Rank]":
    """Returns the former workers on which nothing takes the place of this step."""
    workers, engine = workers_of(news), kinds.SERVE.params_of(news)["name"]
    # One whose group is renamed stays under another name.
    staying = {machine_of(worker).name for worker in workers.values()}
    return [
        rank
        for rank in _workers(olds)
        if rank.node not in workers
        and machine_of(workers_of(olds)[rank.node]).name not in staying
        # One that serves by itself now, or under another head, has been taken over.
        and engine not in this_run().engines.get(rank.node, ())
    ]


def _switch_together(news: StepInputs, leaving: "list[Rank]") -> Mapping[str, object]:
    from gpunode.remote.cluster import Rank, Ranks

    ranks = Ranks(patience_of(news), _reporter(news))
    head = Rank(news["node"], connection_of(news), request_of(news))
    result: Mapping[str, object] = ranks.switch(head, _workers(news), leaving)
    ranks.each(leaving, lambda rank: ranks.if_possible(rank, "remove"))
    return result


def _serves_the_same(olds: StepInputs, news: StepInputs) -> bool:
    before, after = (
        (props["revision"], affecting_service(props["params"]), workers_of(props))
        for props in (olds, news)
    )
    return before == after


def _engines(props: StepInputs) -> object:
    """Returns all that a cluster's engines depend on."""
    workers = workers_of(props).items()
    theirs = {node: (one["machine"], affecting_engine(one["params"])) for node, one in workers}
    return props["revision"], affecting_engine(props["params"]), theirs


def _remove(olds: StepInputs) -> None:
    if not connection_of(olds).is_rented:
        _run(olds, "remove")
        return
    try:
        _run(olds | {"context": olds["context"] | {"ssh": _RENTED_PATIENCE}}, "remove")
    except NoLogin as error:
        ResourceLog(olds).warn(f"{error}. Its work stays on the machine until its next resume.")


class StepLifecycle(Lifecycle[StepInputs, StepProperties]):
    OUTPUTS = ("result", "pending", "failure")
    SECRET_OUTPUTS = ("applied",)  # a weak secret could be guessed from it
    DECLARED = ("machine", "params", "workers")
    SECRET_INPUTS = ("secrets", "connection", "worker_connections")
    COMPARED = ("node", "machine", "revision", "params", "workers", "condition")

    def shown(self, inputs: StepInputs) -> ShownStep:
        return shown_of(inputs)

    def upgraded(self, olds: StepProperties) -> StepProperties:
        return olds | {"params": listings.upgraded(olds["params"])}

    def check(self, olds: StepInputs | None, news: StepInputs) -> None:
        if not olds:  # a new step has no diff
            waking.announce(news["node"], news)

    def changes(self, olds: StepProperties, news: StepInputs) -> list[str]:
        changed = super().changes(olds, news)
        if pending.lasting(olds["secrets"]) != pending.lasting(news["secrets"]):
            changed.append("secrets")
            ResourceLog(news).note("a key or a secret changes")  # Pulumi's diff cannot show it
        changed += step_nodes.other_connections(olds, news)
        # A node that leaves is drained for as long as the state and its own record say.
        if olds["context"].get("drain") != news["context"].get("drain"):
            changed.append("context")
        can_run = news.get("parked") is not True and news.get("machine") != ""
        if olds.get("failure") or (can_run and (is_pending(olds) or pending.is_resumed(news))):
            changed.append("pending")
        if changed and not pending.is_taken_back(olds, news):
            waking.announce(news["node"], news)
        return changed

    def identity(self, props: StepInputs) -> str | None:
        if is_unknown(props["machine"]):
            return None
        return f"{props['title']} on {machine_of(props).name}"

    def apply(self, news: StepInputs) -> Mapping[str, object]:
        """Runs the step on its own node, and returns its result."""
        if (news.get("lifecycle"), news["title"]) in this_run().replaced:
            news = news | {"context": news["context"] | {"again": True}}
        return _run(news, "apply")

    def create(self, news: StepInputs) -> StepProperties:
        if not (present := step_nodes.reached(news)):
            return pending.deferred(None, news)
        return pending.done(
            news, _switch_together(present, []) if is_cluster(news) else self.apply(present)
        )

    def update(self, olds: StepProperties, news: StepInputs) -> StepProperties:
        if pending.is_taken_back(olds, news) or not (present := step_nodes.reached(news)):
            return pending.deferred(olds, news)
        if is_cluster(olds) or is_cluster(news):
            return pending.done(news, self._update_cluster(step_nodes.followed(olds), present))
        return pending.done(news, self._update_node(olds, present))

    def _update_node(self, olds: StepProperties, news: StepInputs) -> Mapping[str, object]:
        takes_turns = news["context"].get("rollout") == "one_at_a_time"
        # On a new machine it is a first install, which serves nobody yet.
        is_first = machine_of(olds).name != machine_of(news).name
        if not takes_turns or is_first or (_serves_the_same(olds, news) and not is_pending(olds)):
            return self.apply(news)
        from gpunode.remote import pool

        row, connection = ResourceLog(news), connection_of(news)
        # A dead node must not hold up the others while it is waited for.
        pool.retry_ssh(lambda: pool.client(connection), connection, patience_of(news), row.progress)
        with _in_turn(news["context"]["group"], news["title"], row):
            return self.apply(news)

    def _update_cluster(self, olds: StepProperties, news: StepInputs) -> Mapping[str, object]:
        """Switches all ranks together, unless the change concerns only the head's proxy."""
        is_undisturbed = not (is_pending(olds) or pending.is_resumed(news)) and (
            (olds["machine"], olds["condition"]) == (news["machine"], news["condition"])
        )
        if not is_undisturbed or _engines(olds) != _engines(news):
            return _switch_together(news, _leaving_workers(olds, news))
        result = _run(news, "apply")
        if workers_of(olds) != workers_of(news):  # they only record it
            from gpunode.remote.cluster import Ranks

            ranks = Ranks(patience_of(news), _reporter(news))
            ranks.each(_workers(news), lambda rank: ranks.run(rank, "apply"))
        return result

    def drift(self, olds: StepProperties) -> list[str] | None:
        """Asks the nodes how they differ from what the step left. None means it was not asked."""
        from gpunode.remote import steps

        if is_pending(olds) or not olds["connection"]:
            return None
        spots = step_nodes.spots(olds)
        seen = {spot.node: presence.at_refresh(spot) for spot in spots}
        if any(sight.state in ("parked", "changing") for sight in seen.values()):
            return None
        olds = step_nodes.at(olds, {node: sight.address for node, sight in seen.items()})
        try:
            drift = steps.check(connection_of(olds), request_of(olds))
        except NoLogin:
            return None  # the node's Host says so, once
        for rank in _workers(olds):
            with contextlib.suppress(NoLogin):
                drift += [f"on {rank.node}: {t}" for t in steps.check(rank.connection, rank.step)]
        # This comes last, since the node may have begun to park during the check.
        return drift if not drift or all(map(presence.is_steady, step_nodes.spots(olds))) else None

    def read(self, olds: StepProperties) -> StepProperties:
        if (drift := self.drift(olds)) is None:
            return olds
        return olds | {"condition": ResourceLog(olds).drift(drift) or IN_PLACE}

    def delete(self, olds: StepProperties) -> None:
        if not olds["connection"]:
            return
        run, node = this_run(), olds["node"]
        is_used_by_clients = kinds.named(olds["kind"]).is_used_by_clients
        # With `--continue-on-error`, Pulumi also deletes what a failed step was to replace.
        if is_used_by_clients and (failed := run.failed.get(node)):
            raise GpunodeError(f"left as it is, since {failed} failed; mend that first")
        is_rented = connection_of(olds).is_rented
        if is_rented and (node, olds["name"]) in run.removed_steps:
            return
        if is_rented and step_nodes.is_left_for_the_resume(olds):
            ResourceLog(olds).warn("the node is parked, so this is undone at its resume")
            return
        if is_rented:
            latest = run.awake.get(machine_of(olds).name, olds["connection"])
            olds = step_nodes.followed(olds | {"connection": latest})
        # The gateway or the VPN of a node that leaves may go before its engines do.
        if is_used_by_clients and not is_rented and node not in run.engines:
            draining.owned_host(connection_of(olds), ResourceLog(olds))
        try:
            _remove(olds)  # first, since a cluster's head needs its workers while it drains
        finally:
            if is_cluster(olds):
                from gpunode.remote.cluster import Ranks

                ranks = Ranks(0, _reporter(olds))
                ranks.each(_workers(olds), lambda rank: ranks.if_possible(rank, "remove"))


LIFECYCLE = StepLifecycle()


class Worker(NamedTuple):
    """A further node of a cluster, on which the head's step also runs."""

    node: str
    machine: pulumi.Input[str]
    connection: pulumi.Input[Dump[Connection]]
    params: Mapping[str, object]


def _without_clients(params: Mapping[str, object]) -> dict[str, object]:
    """A worker has no proxy, so another client or web page changes nothing on it."""
    return {key: value for key, value in params.items() if key not in ("clients", "cors")}


class Step(StoredResource, module="gpunode", name="Step"):
    LIFECYCLE: ClassVar[StepLifecycle] = LIFECYCLE

    result: pulumi.Output[dict[str, Any]]  # of its kind's type
    pending: pulumi.Output[bool | None]
    failure: pulumi.Output[str | None]

    def __init__(
        self,
        node: str,
        plan: StepPlan,
        *,
        machine: pulumi.Input[str],
        connection: pulumi.Input[Dump[Connection]],
        context: StepContext,
        is_parked: pulumi.Input[bool | None],
        workers: Sequence[Worker],
        plans: Plans | None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        inputs: StepInputs = {
            "title": f"{node}: {plan.name}",
            "node": node,
            "name": plan.name,
            "kind": plan.kind,
            "revision": plan.revision,
            "params": plan.params,
            "secrets": secret(plan.secrets),
            "context": cast(StepContext, plan.context) | context,
            "machine": later(machine),
            "connection": later(connection),
            "parked": later(is_parked),
            "condition": IN_PLACE,
        }
        if workers:
            inputs["workers"] = {
                w.node: {"machine": later(w.machine), "params": _without_clients(w.params)}
                for w in workers
            }
            connections = pulumi.Output.all(**{w.node: w.connection for w in workers})
            inputs["worker_connections"] = later(connections)
        super().__init__(self.LIFECYCLE, f"{node}/{plan.name}", inputs, opts, node, plans)
