"""A machine's rules in its cloud's firewall. A change in them touches nothing else."""

from collections.abc import Awaitable, Mapping, Sequence
from itertools import starmap

import pulumi

from dynamic_providers._shared import cloud
from dynamic_providers._shared.lifecycle import Lifecycle
from dynamic_providers._shared.resource import StoredResource, later
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from gpunode.clouds import pace
from gpunode.clouds.capabilities import SupportsFirewall
from gpunode.clouds.lifecycle import removal
from gpunode.plan.firewall import for_router, ingress
from gpunode.state.firewall import Rule, rule
from gpunode.state.machine_id import MachineId
from gpunode.state.resources.condition import IN_PLACE
from gpunode.state.resources.machine import FirewallInputs, FirewallProperties, StoredRule


def _rules(props: FirewallInputs) -> list[Rule]:
    more = [*(props.get("opened") or ()), *for_router(props.get("router_from") or ())]
    return ingress(props["allow_from"], bool(props.get("peers")), more)


def _with_former_ports(rules: list[Rule], props: FirewallInputs) -> list[Rule]:
    """Keeps former ports open to those who are still admitted, until their `OpenPort` goes."""
    former = props["context"].get("former_ports", {}).get(props["instance"], [])
    admitted = {wanted.network for wanted in rules}
    return sorted({*rules, *(old for old in starmap(rule, former) if old.network in admitted)})


class FirewallLifecycle(Lifecycle[FirewallInputs, FirewallProperties]):
    OUTPUTS = ("revision",)
    COMPARED = ("provider", "instance", "allow_from", "peers", "opened", "router_from", "condition")

    def check(self, olds: FirewallInputs | None, news: FirewallInputs) -> None:
        if news["instance"] and isinstance(news["instance"], str):
            machine = MachineId.rented(news["provider"], news["instance"])
            this_run().firewall_rules[machine] = _rules(news)

    def create(self, news: FirewallInputs) -> FirewallProperties:
        rules = _with_former_ports(_rules(news), news)
        if news["instance"]:  # a parked node may have no machine
            SupportsFirewall.of(cloud.connect(news["provider"])).set_rules(
                news["instance"], rules, ResourceLog(news)
            )
        return {**news, "revision": 0}

    def update(self, olds: FirewallProperties, news: FirewallInputs) -> FirewallProperties:
        return self.create(news) | {"revision": olds["revision"] + 1}

    def read(self, olds: FirewallProperties) -> FirewallProperties:
        if not olds["instance"]:
            return olds
        found, report = cloud.connect(olds["provider"]), ResourceLog(olds)
        if not (instance := removal.look_up(found, olds["instance"], pace.POLL_SECONDS)):
            return olds
        drift = SupportsFirewall.of(found).rule_drift(instance, _rules(olds), report)
        return olds | {"condition": report.drift(drift) or IN_PLACE}


LIFECYCLE = FirewallLifecycle()


class Firewall(StoredResource, module="gpunode", name="Firewall"):
    revision: pulumi.Output[int]

    def __init__(
        self,
        node: str,
        provider: str,
        instance: pulumi.Input[str],
        allow_from: list[str],
        opts: pulumi.ResourceOptions | None = None,
        peers: bool = False,
        opened: Sequence[StoredRule] = (),
        former_ports: Mapping[str, Sequence[StoredRule]] | None = None,
        router_from: Awaitable[list[str]] | None = None,
    ) -> None:
        """`former_ports` has, by machine, the rules of the ports that clients are leaving."""
        inputs: FirewallInputs = {
            "title": f"{node}: firewall",
            "provider": provider,
            "instance": later(instance),
            "allow_from": allow_from,
            "peers": peers or None,
            "opened": list(opened) or None,
            "router_from": later(router_from) if router_from else None,
            "condition": IN_PLACE,
            "context": {
                "former_ports": {key: list(old) for key, old in (former_ports or {}).items()}
            },
        }
        super().__init__(LIFECYCLE, f"{node}/firewall", inputs, opts, node)
