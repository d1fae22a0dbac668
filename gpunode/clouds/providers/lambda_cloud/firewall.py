"""A node's ruleset. It can be attached only at launch, and it adds to the account's rules."""

import contextlib
import ipaddress
import threading
from collections.abc import Iterable, Iterator

from gpunode.clouds import pace
from gpunode.clouds.base import Report
from gpunode.clouds.errors import CloudError, Gone, InvalidRequest
from gpunode.clouds.providers.lambda_cloud.api import FirewallRule, LambdaApi, Ruleset, Vm
from gpunode.common import Json
from gpunode.plan.firewall import ingress
from gpunode.state.firewall import Rule, rule
from gpunode.state.rental import PREFIX, Rental

UNGUARDED = frozenset({"us-south-1"})  # the regions in which no rule applies

_PATH = "/firewall-rulesets"
_MOST_AT_LAUNCH = 20  # more have broken launches, so the rest follow once the machine runs
_OTHER_PRIVATE_NETWORK = "172.16.0.0/12"  # some regions number their machines from it


def _is_ssh(wanted: Rule) -> bool:
    return (wanted.protocol, wanted.first_port, wanted.last_port) == ("tcp", 22, 22)


def _expect_guarded(region: str, wanted: Iterable[Rule]) -> None:
    if region in UNGUARDED and not all(map(_is_ssh, wanted)):
        raise InvalidRequest(
            f"no firewall applies in Lambda's {region}, so a node there may open only SSH; write "
            "another region, or use access.mode: tunnel without a cluster or firewall.ports"
        )


def expect_guarded(region: str, rental: Rental) -> None:
    """Refuses a node that opens more than SSH, where everyone could reach that."""
    _expect_guarded(region, ingress([], rental.in_cluster, rental.opened))


def _in_force(wanted: Iterable[Rule]) -> list[Rule]:
    """Returns the rules as Lambda needs them, those for SSH first. A machine has no IPv6."""
    rules = {one for one in wanted if ":" not in one.network}
    if rules.issuperset(peers := ingress([], True, [])):
        rules |= {one._replace(network=_OTHER_PRIVATE_NETWORK) for one in peers}
    return sorted(rules, key=lambda one: (not _is_ssh(one), one))


def _bodies(rules: list[Rule]) -> list[Json]:
    return [
        {
            "protocol": one.protocol,
            "port_range": [one.first_port, one.last_port],
            "source_network": one.network,
            "description": PREFIX,
        }
        for one in rules
    ]


def _normal(found: Iterable[FirewallRule]) -> set[Rule]:
    return {rule(one.protocol, one.source_network, *(one.port_range or ())) for one in found}


def _is_within(network: str, other: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.IPv4Network(network).subnet_of(ipaddress.IPv4Network(other))
    return False


def _widened(shared: set[Rule], wanted: list[Rule]) -> Iterator[str]:
    """Names each of the node's ports that the account's rules open to further networks."""
    for protocol, first, last in sorted({(w.protocol, w.first_port, w.last_port) for w in wanted}):
        meant = [
            w.network
            for w in wanted
            if w.protocol == protocol and w.first_port <= first <= last <= w.last_port
        ]
        others = {
            one.network
            for one in shared
            if one.protocol in (protocol, "all")
            and one.first_port <= last
            and first <= one.last_port
            and not any(_is_within(one.network, network) for network in meant)
        }
        port = Rule(protocol, "", first, last)
        if others and last - first < 65534:  # a cluster's rule has all ports, and so SSH's too
            name = "SSH" if _is_ssh(port) else str(port).partition(" ")[0]
            yield f"{name} to {', '.join(sorted(others))}"


class Firewall:
    def __init__(self, api: LambdaApi) -> None:
        self._api = api
        self._rulesets = pace.SingleFlightCache(lambda: list(api.rows(Ruleset, _PATH)))
        self._shared = pace.SingleFlightCache(self._read_shared)
        self._told: set[str] = set()
        self._lock = threading.Lock()

    def _read_shared(self) -> set[Rule]:
        body = self._api.call("GET", f"{_PATH}/global", safe=True)
        return _normal(self._api.parse(list[FirewallRule], body, "data", "rules"))

    def of_node(self, token: str, oldest: float = 0) -> list[Ruleset]:
        return [found for found in self._rulesets.get(oldest) if found.name == f"{PREFIX}-{token}"]

    def prepare(self, token: str, region: str, wanted: list[Rule]) -> Ruleset | None:
        """Returns the ruleset for a launch, or None where none would apply."""
        if region in UNGUARDED:
            return None

        def look() -> Ruleset | None:
            return next((found for found in self.of_node(token) if found.region == region), None)

        rules = _bodies(_in_force(wanted)[:_MOST_AT_LAUNCH])
        if not (ruleset := look()):
            body = {"name": f"{PREFIX}-{token}", "region": region, "rules": rules}
            return self._api.make(Ruleset, _PATH, body, look)
        self._replace(ruleset, _in_force(wanted)[:_MOST_AT_LAUNCH])
        return ruleset

    def _replace(self, ruleset: Ruleset, rules: list[Rule]) -> None:
        if _normal(ruleset.rules) != set(rules):
            body = {"rules": _bodies(rules)}
            self._api.call("PATCH", f"{_PATH}/{ruleset.id}", safe=True, json=body)

    def _attached(self, vm: Vm, token: str, oldest: float) -> Ruleset:
        there = [found for found in self.of_node(token, oldest) if found.region == vm.region]
        if not there:
            raise CloudError(
                f"the machine {vm.id} has no ruleset {PREFIX}-{token}, and Lambda attaches one "
                "only at launch; give its ruleset that name again, or replace the machine"
            )
        return max(there, key=lambda found: vm.id in found.instance_ids)

    def set_rules(self, vm: Vm, token: str, wanted: list[Rule]) -> None:
        _expect_guarded(vm.region, wanted)
        if vm.region not in UNGUARDED:
            self._replace(self._attached(vm, token, 0), _in_force(wanted))

    def drift(self, vm: Vm, token: str, wanted: list[Rule]) -> list[str]:
        if vm.region in UNGUARDED:
            return []
        present, rules = _normal(self._attached(vm, token, 0).rules), set(_in_force(wanted))
        return [
            *(f"{one} is missing" for one in sorted(rules - present)),
            *(f"{one} is open" for one in sorted(present - rules)),
        ]

    def _gap(self, region: str, wanted: list[Rule]) -> str | None:
        if region in UNGUARDED:
            if any(one.network == "0.0.0.0/0" for one in wanted):
                return None
            return (
                f"no firewall applies in Lambda's {region}, so SSH is open to everyone, beyond "
                "gpunode:allow_from; it accepts only keys. To close it, write another region"
            )
        try:
            opened = " and ".join(_widened(self._shared.get(60), wanted))
        except CloudError as error:
            return f"Lambda's global firewall rules may open SSH to everyone: {error}"
        if not opened:
            return None
        return (
            f"your Lambda account's global firewall rules open {opened}, beyond allow_from; "
            "narrow them in Lambda's console, under Firewall"
        )

    def warn_of_gaps(self, region: str, wanted: list[Rule], report: Report) -> None:
        """Says what is open although the node's own rules are not, once for all nodes."""
        if text := self._gap(region, wanted):
            with self._lock:
                if text not in self._told:
                    self._told.add(text)
                    report.warn(text)

    def delete(self, ruleset: Ruleset) -> None:
        """Raises Retryable while a machine has it, which may be a while after that is gone."""
        with contextlib.suppress(Gone):
            self._api.delete(f"{_PATH}/{ruleset.id}")
