"""A host that has passed the preflight and belongs to this stack."""

import threading
from collections.abc import Mapping
from typing import Any

import pulumi

from dynamic_providers import runtime
from dynamic_providers.lifecycle import Lifecycle
from dynamic_providers.resource import StoredResource, secret
from gpunode.errors import GpunodeError
from gpunode.node import Json
from gpunode.plan import gpu_preflight
from gpunode.plan.drafts import nodes_and_engines
from gpunode.plan.login import SECRET_FIELDS, Connection, Login
from gpunode.plan.needs import Load, Needs

_claimed: dict[tuple[str, ...], str] = {}  # in this run, when no step shows it on the host yet
_claiming = threading.Lock()
# Those that the program has declared. A refresh also asks for changes, and must not fail.
_wanted: set[str] = set()


def _place(connection: Connection) -> tuple[str, ...]:
    return (str(connection.host_key), connection.layout["root"])


def _is_node(name: str) -> bool:
    return name in nodes_and_engines(runtime.configured("gpunode:groups"))


def _load(props: Json) -> Load:
    return Load(**props["context"].get("load", {}))


def _expect_fit(news: Json, facts: Json) -> None:
    """From the facts in the state, so that a preview refuses a model without a login."""
    for verdict in gpu_preflight.models(_load(news), facts):
        if verdict.level == "fail":
            raise GpunodeError(f"the preflight fails: fit: {verdict}")
        if verdict.level == "warn":
            runtime.Row(news).warn(f"fit: {verdict}")


class HostLifecycle(Lifecycle):
    # paramiko is imported late: it takes a while, and the program that declares a Host needs none.

    OUTPUTS = ("facts", "problem")
    SECRET_OUTPUTS = ("connection",)
    COMPARED = ("machine", "login", "secrets", "needs", "owner")

    def check(self, olds: Json, news: Json) -> None:
        _wanted.add(news["title"])

    def changes(self, olds: Json, news: Json) -> list[str]:
        is_same_host = all(olds[key] == news[key] for key in ("machine", "login"))
        before, now = (Needs(**props["needs"]) for props in (olds, news))
        are_fresh = is_same_host and before.gpu and before.where_to_look == now.where_to_look
        if are_fresh and news["title"] in _wanted:
            _expect_fit(news, olds["facts"])
        # What kept the refresh out may just have been mended, and the outputs must not say failed.
        is_reopened = olds["problem"] and olds.get("opened") != news["opened"]
        return super().changes(olds, news) + (["opened"] if is_reopened else [])

    def create(self, news: Json) -> Json:
        return self._admit(news, _login(news), None)

    def update(self, olds: Json, news: Json) -> Json:
        before, login = Connection(**olds["connection"]), _login(news)
        same_machine = olds["machine"] == news["machine"]
        pins = {"jump_keys": before.jump_keys, "is_new": login.is_new and not same_machine}
        if same_machine:
            pins["host_key"] = before.host_key
        layout = before.layout if same_machine and before.sudo == login.sudo else None
        return self._admit(news, login.model_copy(update=pins), layout, before)

    def _admit(
        self, news: Json, login: Login, layout: Json | None, before: Connection | None = None
    ) -> Json:
        from gpunode.remote import examine, pool

        row, context = runtime.Row(news), news["context"]
        report = pool.patiently(
            lambda: examine.examine(
                login,
                Needs(**news["needs"]),
                news["owner"],
                layout,
                load=_load(news),
                boot_seconds=context["boot"],
                is_node=_is_node,
                progress=row.progress,
            ),
            login,
            login.patience(context.get("ssh")),
            row.progress,
        )
        for finding in report.findings:
            if finding.level == "warn":
                row.warn(str(finding))
        if failures := [str(finding) for finding in report.findings if finding.level == "fail"]:
            raise GpunodeError("the preflight fails: " + "\n  and ".join(failures))
        connection = report.connection.model_copy(update={"is_new": False})
        node = connection.owner["node"]
        with _claiming:
            first = _claimed.setdefault((report.summary["hostname"], *_place(connection)), node)
        if first != node:
            raise GpunodeError(f"the host is already the node {first}; remove one of the two")
        if before and not before.is_rented and _place(before) != _place(connection):
            try:
                _release(before, row, patience=0)
            except GpunodeError as error:
                row.warn(f"its former host may still run our services: {error}")
        pool.session(connection).call("claim", layout=connection.layout, owner=connection.owner)
        return {"connection": connection.to_json(), "facts": report.summary, "problem": ""}

    def read(self, olds: Json) -> Json:
        from gpunode.remote import examine, pool

        connection, needs, fresh = Connection(**olds["connection"]), Needs(**olds["needs"]), {}
        try:
            if needs.gpu or needs.in_cluster:
                fresh = examine.hardware(connection, needs)
            else:
                pool.session(connection, retry=False).call("ping")
            if needs.operator:
                fresh["operator"] = examine.operator_address(pool.link(connection))
        except GpunodeError as error:
            runtime.Row(olds).warn(f"{error}. It stays in the state as it was.")
            return {"problem": error.message}
        return {"problem": "", "facts": olds["facts"] | fresh}

    def delete(self, olds: Json) -> None:
        connection = Connection(**olds["connection"])
        if not connection.is_rented:
            _release(connection, runtime.Row(olds), connection.patience(olds["context"].get("ssh")))


def _login(props: Json) -> Login:
    return Login(**props["login"], **props["secrets"])


def _release(connection: Connection, row: runtime.Row, patience: float) -> None:
    from gpunode.remote import pool

    def release() -> Any:
        node, token = connection.owner["node"], connection.owner["token"]
        session = pool.session(connection)
        return session.call("release", layout=connection.layout, node=node, token=token)

    for warning in pool.patiently(release, connection, patience, row.progress):
        row.warn_untitled(f"{connection.owner['node']}: {warning}")


LIFECYCLE = HostLifecycle()


class Host(StoredResource, module="gpunode", name="Host"):
    connection: pulumi.Output[Json]
    facts: pulumi.Output[Json]
    problem: pulumi.Output[str]  # why the last refresh could not log in, or empty

    def __init__(
        self,
        node: str,
        machine: pulumi.Input[str],
        login: Mapping[str, pulumi.Input[Any]],
        opened: pulumi.Input[Any],
        needs: Needs,
        token: pulumi.Input[str],
        context: Json,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        stack = {"project": pulumi.get_project(), "stack": pulumi.get_stack()}
        inputs = {
            "machine": machine,
            "login": {key: value for key, value in login.items() if key not in SECRET_FIELDS},
            "secrets": secret({key: value for key, value in login.items() if key in SECRET_FIELDS}),
            "needs": needs.model_dump(exclude_defaults=True),
            "owner": {**stack, "node": node, "token": token},
            "opened": opened,
            "context": context,
        }
        super().__init__(LIFECYCLE, node, f"{node}: host", inputs, opts)
