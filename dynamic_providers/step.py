"""A piece of work on a node. Its code is a module in `gpunode.node.steps`."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping

import pulumi
from pulumi.output import Unknown

from dynamic_providers import runtime
from dynamic_providers.lifecycle import IN_PLACE, Lifecycle
from dynamic_providers.resource import StoredResource, secret
from gpunode.errors import GpunodeError
from gpunode.node import Json
from gpunode.plan.login import Connection
from gpunode.plan.nodes import StepPlan
from gpunode.remote.errors import NodeError, NoLogin

_RENTED_PATIENCE = 10

_turns: dict[str, threading.Lock] = {}
_failed: dict[str, str] = {}  # a group, and the step whose change failed first


@contextlib.contextmanager
def _in_turn(group: str, title: str, row: runtime.Row) -> Iterator[None]:
    """A group's nodes switch one at a time, and a bad change gets no further than the first."""
    turn = _turns.setdefault(group, threading.Lock())
    while not turn.acquire(timeout=5):
        row.progress(f"waiting for another node of {group} to switch")
    try:
        if group in _failed:
            raise GpunodeError(f"left as it is, since {_failed[group]} failed; mend that first")
        yield
    except NodeError:
        _failed[group] = title
        raise
    finally:
        turn.release()


def _without(values: object, key: str) -> object:
    return {k: v for k, v in values.items() if k != key} if isinstance(values, dict) else values


def _request(props: Json) -> Json:
    return {
        key: props[key]
        for key in ("name", "node", "kind", "revision", "params", "secrets", "context")
    }


def _run(props: Json, action: str) -> Json:
    from gpunode.remote import steps  # late, like all that needs paramiko

    row, connection = runtime.Row(props), Connection(**props["connection"])
    shown: dict[str, Callable[[str], None]] = {
        "note": row.note,
        "result": lambda text: row.tell(f"{props['node']}: {text}"),
        "warning": row.warn,
    }

    def report(stream: str, text: str) -> None:
        shown.get(stream, row.progress)(text)

    patience = connection.patience(props["context"].get("ssh"))
    return steps.run(connection, _request(props), action, patience, report)


class StepLifecycle(Lifecycle):
    OUTPUTS = ("result",)
    COMPARED = ("machine", "revision", "params", "condition")

    def changes(self, olds: Json, news: Json) -> list[str]:
        changed = super().changes(olds, news)
        # A new token is no reason to fetch models again, and it may come from the environment.
        if _without(olds["secrets"], "hf_token") != _without(news["secrets"], "hf_token"):
            changed.append("secrets")
        # It is unknown whenever the Host is updated. `machine` says if that means another one.
        if not isinstance(news["connection"], Unknown) and olds["connection"] != news["connection"]:
            changed.append("connection")
        return changed

    def create(self, news: Json) -> Json:
        return {"result": _run(news, "apply")}

    def update(self, olds: Json, news: Json) -> Json:
        before, after = ([p["revision"], _without(p["params"], "clients")] for p in (olds, news))
        if news["kind"] != "serve" or before == after:
            return self.create(news)
        from gpunode.remote import pool

        row, connection = runtime.Row(news), Connection(**news["connection"])
        # A dead node must not hold up the others while it is waited for.
        patience = connection.patience(news["context"].get("ssh"))
        pool.patiently(lambda: pool.session(connection), connection, patience, row.progress)
        with _in_turn(news["context"]["group"], news["title"], row):
            return self.create(news)

    def read(self, olds: Json) -> Json:
        from gpunode.remote import steps

        try:
            drift = steps.check(Connection(**olds["connection"]), _request(olds))
        except NoLogin:
            return {}  # the node's Host says so, once
        return {"condition": runtime.Row(olds).drift(drift) or IN_PLACE}

    def delete(self, olds: Json) -> None:
        if not Connection(**olds["connection"]).is_rented:
            _run(olds, "remove")
            return
        try:
            _run(olds | {"context": olds["context"] | {"ssh": _RENTED_PATIENCE}}, "remove")
        except NoLogin as error:
            runtime.Row(olds).warn(f"{error}. Its work stays on the machine.")


LIFECYCLE = StepLifecycle()


class Step(StoredResource, module="gpunode", name="Step"):
    result: pulumi.Output[Json]

    def __init__(
        self,
        node: str,
        plan: StepPlan,
        machine: pulumi.Input[str],
        connection: pulumi.Input[Json],
        api_keys: Mapping[str, pulumi.Input[str]],
        context: Json,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        inputs = {
            "node": node,
            "name": plan.name,
            "kind": plan.kind,
            "revision": plan.revision,
            "params": plan.params,
            "secrets": secret(
                plan.secrets | ({"api_keys": dict(api_keys)} if plan.takes_api_keys else {})
            ),
            "context": plan.context | context,
            "machine": machine,
            "connection": connection,
            "condition": IN_PLACE,  # a refresh puts any drift here, so that the preview names it
        }
        super().__init__(LIFECYCLE, f"{node}/{plan.name}", f"{node}: {plan.name}", inputs, opts)
