"""Who may reach a group's servers. Nothing else may, and they may reach anything."""

from collections.abc import Sequence

import pulumi
from pulumi_openstack import networking

from components.errors import plainly
from components.openstack.site import Site
from gpunode.clouds.providers.openstack import replies
from gpunode.state import firewall
from gpunode.state.firewall import Rule

_PEERS = Rule("any", "its own servers", 1, 65535)


def _as_rule(found: replies.SecurityRule) -> Rule:
    if found["remote_group_id"] == found["security_group_id"] and not found["protocol"]:
        return _PEERS
    anywhere = "::/0" if found["ethertype"] == "IPv6" else "0.0.0.0/0"
    source = found["remote_group_id"] or found["remote_ip_prefix"] or anywhere
    ports = (found["port_range_min"], found["port_range_max"])
    return firewall.rule(found["protocol"] or "any", source, *ports)


class SecurityGroup(pulumi.ComponentResource):
    """Admits `rules`, as from `gpunode.plan.firewall`, and with `peers` its own servers."""

    @plainly()
    def __init__(
        self,
        name: str,
        site: Site,
        rules: Sequence[Rule],
        *,
        peers: bool = False,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("gpunode:openstack:SecurityGroup", name, None, opts)
        self.id: pulumi.Output[str] | None = None  # None on a cloud that has no groups
        self.rules: list[networking.SecGroupRule] = []
        self._own_name, self._site = name, site
        self._there: dict[Rule, replies.SecurityRule] = {}
        self._declared: set[Rule] = set()
        if "security-group" in site.survey.catalog.extensions:
            self._make(name, site, [*dict.fromkeys(rules), *([_PEERS] if peers else [])])
        self.register_outputs({"id": self.id})

    def _make(self, name: str, site: Site, wanted: list[Rule]) -> None:
        found = site.survey.find(replies.SECURITY_GROUPS, (name,))
        group = networking.SecGroup(
            name,
            name=site.cloud_name(name),
            description=site.description(name),
            opts=site.options(self, found, site.claim),
        )
        self.id = group.id
        if found:
            query = {"security_group_id": found["id"], "direction": "ingress"}
            entries = site.survey.api.listed(replies.SECURITY_RULES, **query)
            self._there = {_as_rule(entry): entry for entry in entries}
        for rule, entry in self._there.items():
            if rule not in wanted and entry.get("description") != site.description(name):
                pulumi.warn(
                    f"{name}: someone also opened {rule}; delete the rule {entry['id']}", self
                )
        self.rules += [self._rule(rule, group.id) for rule in wanted]

    def admit(self, rules: Sequence[Rule]) -> None:
        """Adds rules that are known only later. They are not among `self.rules`."""
        for rule in rules:
            if self.id is not None and rule not in self._declared:
                self._rule(rule, self.id)

    def _rule(self, rule: Rule, group_id: pulumi.Output[str]) -> networking.SecGroupRule:
        self._declared.add(rule)
        site, is_for_peers = self._site, rule == _PEERS
        return networking.SecGroupRule(
            f"{self._own_name}/{rule}".replace("::", ":0:"),  # a URN's separator
            description=site.description(self._own_name),
            security_group_id=group_id,
            direction="ingress",
            ethertype="IPv6" if ":" in rule.network else "IPv4",
            remote_group_id=group_id if is_for_peers else None,
            protocol=None if is_for_peers else rule.protocol,
            remote_ip_prefix=None if is_for_peers else rule.network,
            port_range_min=None if is_for_peers else rule.first_port,
            port_range_max=None if is_for_peers else rule.last_port,
            opts=site.options(self, self._there.get(rule), ignore_changes=["description"]),
        )
