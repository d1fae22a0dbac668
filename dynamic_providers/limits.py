"""The step that starts a node's watchdog. The cloud's key goes to it, and never to the state."""

import contextlib
from collections.abc import Mapping
from typing import cast

from dynamic_providers._pulumi.values import is_unknown
from dynamic_providers._shared import cloud, spending
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers.step import Step, StepLifecycle, connection_of, patience_of
from gpunode.clouds.capabilities import SupportsSelfStop
from gpunode.clouds.errors import CloudError
from gpunode.common.errors import GpunodeError
from gpunode.common.node_key import Key
from gpunode.common.params.limits import LimitsResult
from gpunode.plan.steps import kinds
from gpunode.state.rental import node_token
from gpunode.state.resources.step import (
    NodeCloud,
    StepContext,
    StepInputs,
    StepProperties,
    machine_of,
)


def _token(props: StepInputs, place: NodeCloud) -> str:
    return node_token(connection_of(props).owner["token"], place.get("made_as") or props["node"])


def _new_key(props: StepInputs) -> Key:
    params, place = kinds.LIMITS.params_of(props), props["context"].get("cloud")
    if not place or params["enforced_by"] != "node":
        return {}
    return SupportsSelfStop.of(cloud.of(place)).node_key(
        machine_of(props).instance, _token(props, place), params["then"], params["keeps_address"]
    )


def _revoke(props: StepInputs, but: str | None = None) -> None:
    if place := props["context"].get("cloud"):
        with contextlib.suppress(CloudError):  # as where none could be made
            SupportsSelfStop.of(cloud.of(place)).revoke_node_keys(_token(props, place), but)


def _deliver(props: StepInputs, key: Key) -> None:
    from gpunode.remote import pool  # late, like all that needs paramiko

    connection = connection_of(props)
    pool.retry_ssh(
        lambda: pool.client(connection).deliver_key(key),
        connection,
        patience_of(props),
        ResourceLog(props).progress,
    )


def _unenforceable(reason: str) -> GpunodeError:
    return GpunodeError(
        f"the node cannot enforce its limits ({reason}); try again, or write enforced_by: watch "
        "and run gpunode watch on a machine that stays on"
    )


def _is_repriced(olds: StepInputs, news: StepInputs) -> bool:
    """Says whether a watchdog that counts money counts at a price that no longer holds."""
    before, now = olds["context"].get("usd_per_hour"), news["context"].get("usd_per_hour")
    if olds.get("parked") or news.get("parked") or is_unknown(now):
        return False
    return before != now and "usd_per_month" in kinds.LIMITS.params_of(olds).get("budget", {})


class LimitsLifecycle(StepLifecycle):
    def changes(self, olds: StepProperties, news: StepInputs) -> list[str]:
        return super().changes(olds, news) + ["context"] * _is_repriced(olds, news)

    def apply(self, news: StepInputs) -> Mapping[str, object]:
        try:
            key = _new_key(news)
        except CloudError as error:  # any key that the node has stays in use
            raise _unenforceable(error.message.partition("; ")[0]) from None
        _deliver(news, key)
        context = news["context"] | {"life": news["machine"]}  # which changes with each resume
        counted = spending.for_watchdog(news, bool(kinds.LIMITS.params_of(news).get("budget")))
        context = cast(StepContext, {**context, **counted})  # for this run only: it is not stored
        result = cast(LimitsResult, super().apply(news | {"context": context}))
        if result.get("is_unchanged", False):  # so the former key is still needed
            raise _unenforceable(f"{result['reason']}; its watchdog is left as it was")
        _revoke(news, but=key.get("name") if result["enforced_by"] == "node" else None)
        if reason := result.get("reason"):
            raise _unenforceable(reason)
        return result

    def drift(self, olds: StepProperties) -> list[str] | None:
        found = super().drift(olds)
        # The first release stored such results.
        if found is not None and cast(LimitsResult, olds["result"]).get("reason"):
            return ["the node has no key for its limits"]
        return found

    def delete(self, olds: StepProperties) -> None:
        super().delete(olds)
        if olds["connection"]:
            _revoke(olds)


LIFECYCLE = LimitsLifecycle()


class LimitsStep(Step, module="gpunode", name="Step"):
    LIFECYCLE = LIFECYCLE
