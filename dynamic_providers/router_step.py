"""The step that runs a router on a node. Its clouds' credentials go to it, and never to the state.

The node says which members it lacks one for, so a credential lasts as long as it works.
"""

import base64
import contextlib
import copy
from collections.abc import Mapping
from typing import Any, cast

import pulumi

from dynamic_providers._pulumi.values import is_unknown
from dynamic_providers._shared import cloud, stack_config
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from dynamic_providers.step import Step, StepLifecycle, connection_of
from gpunode.clouds.capabilities import SupportsRouterKeys
from gpunode.clouds.errors import CloudError
from gpunode.clouds.lifecycle.power import Handle, Power
from gpunode.common.errors import GpunodeError
from gpunode.common.node_key import RouterKey
from gpunode.common.params.pools import Member
from gpunode.common.params.router_keys import RouterResult, rented_members
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import StepPlan
from gpunode.remote.errors import NodeError
from gpunode.spec.addresses import moved
from gpunode.spec.providers import registry
from gpunode.state.login import Connection
from gpunode.state.machine_id import MachineId
from gpunode.state.rental import node_token
from gpunode.state.resources.base import load
from gpunode.state.resources.step import StepInputs, StepProperties

_LOGIN_SECONDS = 30

# The names of this run's credentials, by their nodes' tokens. A router that moves or is renamed
# has them by the time its former step is deleted.
_in_use: dict[str, str] = {}


class _NotRunning(GpunodeError):
    """The credential is on a machine that cannot be logged in to in this run."""


def _members(props: StepInputs) -> dict[str, Member]:
    return {m["first_name"]: m for m in rented_members(kinds.ROUTER.params_of(props))}


def _handle(member: Member) -> Handle:
    return cast(Handle, member["machine"])


def _cloud(member: Member) -> SupportsRouterKeys:
    handle = _handle(member)
    return SupportsRouterKeys.of(cloud.connect(handle["provider"], handle["place"]))


def _token(props: StepInputs, member: Member) -> str:
    return node_token(connection_of(props).owner["token"], member["first_name"])


def _read(props: StepInputs, member: Member, path: str) -> str:
    """Fetches a file from a member, with the operator's login."""
    from gpunode.remote import pool  # late, like all that needs paramiko

    handle = _handle(member)
    known = this_run().awake.get(str(MachineId.rented(handle["provider"], handle["instance"])))
    if not known or not (place := Power(handle, stack_config.credential).look().place):
        raise _NotRunning("its key is on the machine, which is parked or has failed")
    connection = load(Connection, known)
    connection = connection.model_copy(update={"address": moved(connection.address, place)})
    progress = ResourceLog(props).progress
    node = pool.retry_ssh(lambda: pool.client(connection), connection, _LOGIN_SECONDS, progress)
    with contextlib.suppress(NodeError):  # the cloud's client says what its absence means
        return base64.b64decode(node.files.read_chunk(path, 0)).decode(errors="replace")
    return ""


def _new_key(props: StepInputs, member: Member) -> RouterKey:
    found, handle = _cloud(member), _handle(member)
    is_allowed = handle["provider"] in kinds.ROUTER.params_of(props).get("account_keys", ())
    if is_allowed and (key := found.account_key()):
        return key
    token = _token(props, member)
    return found.router_key(handle["instance"], token, lambda path: _read(props, member, path))


def _revoke(props: StepInputs, members: Mapping[str, Member]) -> None:
    """Revokes all of the members' credentials that no router of this run has."""
    for member in members.values():
        token = _token(props, member)
        try:
            _cloud(member).revoke_router_keys(token, but=_in_use.get(token))
        except CloudError as error:
            ResourceLog(props).warn(
                f"the router's former credential for {member['node']} may still work "
                f"({error.message.partition('; ')[0]}); delete it in the cloud's console"
            )


def _without_key(props: StepInputs, member: Member, reason: str, fix: str) -> str:
    provider = _handle(member)["provider"]
    is_allowed = provider in kinds.ROUTER.params_of(props).get("account_keys", ())
    if registry.spec_of(provider).API_KEY and not is_allowed:
        fix += f", or add {provider} to gpunode:router.account_keys"
    return f"the router has no credential that starts {member['node']} ({reason}); {fix}"


class RouterLifecycle(StepLifecycle):
    def changes(self, olds: StepProperties, news: StepInputs) -> list[str]:
        changed = super().changes(olds, news)
        before, after = (props["context"].get("mirror") for props in (olds, news))
        if not changed and not is_unknown(after) and before != after and _members(olds):
            changed.append("context")  # it calls its clouds through the proxy
        return changed

    def _run(self, news: StepInputs) -> RouterResult:
        result, members = cast(RouterResult, super().apply(news)), _members(news)
        for name, key_name in result.get("keys", {}).items():
            _in_use[_token(news, members[name])] = key_name
        return result

    def apply(self, news: StepInputs) -> Mapping[str, object]:
        """The table goes first, so that it arrives even if a cloud gives no credential."""
        result, members = self._run(news), _members(news)
        lacking = {name: members[name] for name in result.get("lacking", {})}
        keys: dict[str, RouterKey] = {}
        failures: dict[str, str] = {}
        try:
            for name, member in lacking.items():
                try:
                    keys[name] = _new_key(news, member)
                except _NotRunning as error:
                    fix = f"run gpunode resume {member['node']} and then pulumi up"
                    ResourceLog(news).warn(_without_key(news, member, error.message, fix))
                except GpunodeError as error:
                    failures[name] = error.message.partition("; ")[0]
            if keys:
                secrets = news["secrets"] | {"cloud_keys": keys}
                context = news["context"] | {"again": True}
                result = self._run(news | {"secrets": secrets, "context": context})
        finally:
            _revoke(news, lacking)
        failures |= {name: why for name, why in result.get("lacking", {}).items() if name in keys}
        for name, reason in failures.items():
            fix = "mend that, or remove gpunode:router.runs_on and run gpunode router yourself"
            raise GpunodeError(_without_key(news, members[name], reason, fix))
        return result

    def update(self, olds: StepProperties, news: StepInputs) -> StepProperties:
        updated = super().update(olds, news)
        if not news.get("parked"):  # until then, its table has them
            staying = _members(news)
            _revoke(olds, {name: m for name, m in _members(olds).items() if name not in staying})
        return updated

    def delete(self, olds: StepProperties) -> None:
        try:
            super().delete(olds)
        finally:
            if olds["connection"]:
                _revoke(olds, _members(olds))


LIFECYCLE = RouterLifecycle()


class RouterStep(Step, module="gpunode", name="Step"):
    LIFECYCLE = LIFECYCLE

    def __init__(
        self, node: str, plan: StepPlan, *, opts: pulumi.ResourceOptions, **inputs: Any
    ) -> None:
        if "pools" in plan.params:  # its credentials would outlive its machine
            opts = copy.copy(opts)
            opts.deleted_with = None
        super().__init__(node, plan, opts=opts, **inputs)
