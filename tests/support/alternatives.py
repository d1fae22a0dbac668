"""A group with a `machine` list, taken through the program's decisions and the lifecycles.

It plays Pulumi's part in one process, so that thousands of interruptions can be tried. The tests in
tests/stacks show that the real engine does the same.
"""

import copy
import functools
import secrets

from dynamic_providers import choice, choice_claim, claim, machine, volume
from dynamic_providers._shared import cloud
from gpunode.clouds.alternatives.selection import selected
from gpunode.clouds.lifecycle.continuity import continued
from gpunode.clouds.pricing.forecast import forecast
from gpunode.common.errors import GpunodeError
from gpunode.keys import ssh_keys
from gpunode.plan.nodes import by_choice
from gpunode.state import properties
from gpunode.state.past import read_past
from gpunode.state.resources.base import DYNAMIC, NODE, dump
from tests.support.nodes import new_process
from tests.support.plans import plan, with_model_facts

OPERATOR = ["203.0.113.7/32"]
_LIFECYCLES = {
    "ChoiceClaim": choice_claim.LIFECYCLE,
    "Choice": choice.LIFECYCLE,
    "Volume": volume.LIFECYCLE,
    "Claim": claim.LIFECYCLE,
    "Machine": machine.LIFECYCLE,
}
_private_key = functools.cache(lambda: ssh_keys.generate().private)


def _through_pulumi(props):
    return properties.unpack(properties.pack(props))


class Group:
    """The group `chat`. `state` has the inputs and outputs of each resource, by node and kind."""

    def __init__(self, entries, stack=None, **keys):
        self.token, self.state, self.used, self.changes = secrets.token_hex(8), {}, {}, []
        self.stack = stack or {}
        self.write(entries, **keys)

    def write(self, entries, **keys):
        self.written = {"machine": entries, **keys}
        return self

    def outputs(self, kind, node="chat-0"):
        return self.state[node, kind][1]

    def provider(self, node="chat-0"):
        return self.outputs("Machine", node)["provider"]

    def _exported(self):
        for node in dict.fromkeys(node for node, _ in self.state):
            yield {"type": NODE, "urn": f"::{node}", "outputs": {}}
            inside = {"parent": f"::{node}", "urn": f"::{node}/part"}
            for kind in (kind for kind in _LIFECYCLES if (node, kind) in self.state):
                inputs, outputs = copy.deepcopy(self.state[node, kind])
                yield inside | {"type": DYNAMIC + kind, "inputs": inputs, "outputs": outputs}
            if node in self.used:
                step = {"kind": "base", "machine": f"{self.used[node]}#0"}
                yield inside | {"type": f"{DYNAMIC}Step", "inputs": step, "outputs": {}}

    def preview(self):
        """Returns the plan as the program has it when it declares the first resource."""
        new_process()
        planned = plan({"chat": self.written}, past=read_past(self._exported()), **self.stack)
        planned = planned.with_operator_ip(lambda: OPERATOR[0])
        if "environment" in self.stack:
            planned = with_model_facts(planned)
        planned = continued(selected(planned, cloud.connect), cloud.connect)
        forecast([node.rental for node in planned.nodes], self.token, cloud.connect)
        return planned

    def _apply(self, node, kind, inputs):
        lifecycle, key, news = _LIFECYCLES[kind], (node, kind), _through_pulumi(inputs)
        olds = self.state[key][1] if key in self.state else None
        if olds and lifecycle.replacements(olds, news):
            self.changes.append(f"replace {kind}")
            lifecycle.check(self.state[key][0], news)
            lifecycle.delete(olds)
            del self.state[key]
            outputs = lifecycle.create(news)
        elif olds and not lifecycle.changes(olds, news):
            outputs = olds
        else:
            self.changes.append(f"{'update' if olds else 'create'} {kind}")
            lifecycle.check(self.state[key][0] if olds else None, news)
            outputs = lifecycle.update(olds, news) if olds else lifecycle.create(news)
        self.state[key] = (news, _through_pulumi(outputs))
        return self.state[key][1]

    def _choose(self, nodes):
        members, decided = [], None
        for node in nodes:
            token = node.rental.token_in(self.token)
            claimed = self._apply(node.name, "ChoiceClaim", choice_claim.inputs_of(node, token))
            machines = {
                entry: machine.inputs_of(node.entries[entry].rental, OPERATOR, None, None)
                for entry in node.round.candidates
            }
            members.append(choice.member_of(node, claimed, machines))
        for node, member in zip(nodes, members, strict=True):
            own = members if node.round.candidates else [member]
            inputs = choice.inputs_of(node, member["token"], own, _private_key(), decided)
            decision = self._apply(node.name, "Choice", inputs)["decision"]
            decided = decision if node.round.candidates else None
        if decided and decided["failure"]:
            raise GpunodeError(decided["failure"])
        return [
            n.on_entry(int(decided["entry"])) if decided and decided["entry"] else n for n in nodes
        ]

    def _declare(self, node):
        rental = node.rental
        shared = {"title": node.name, "provider": rental.provider, "place": rental.place}
        shared["context"] = {"rental": dump(rental)}
        if rental.volume:
            self._apply(node.name, "Volume", shared | dump(rental.volume))
        claimed = self._apply(node.name, "Claim", shared | {"token": rental.token_in(self.token)})
        inputs = machine.inputs_of(rental, OPERATOR, None, None) | {"private_key": _private_key()}
        inputs |= {key: claimed[key] for key in ("token", "account")}
        if machine_id := self._apply(node.name, "Machine", inputs)["machine_id"]:
            self.used[node.name] = machine_id

    def _refresh(self):
        new_process()
        for key, (inputs, outputs) in list(self.state.items()):
            try:
                found = _LIFECYCLES[key[1]].read(outputs)
            except GpunodeError:
                continue  # the provider only warns
            if found is None:
                del self.state[key]
            else:
                self.state[key] = (inputs, _through_pulumi(found))

    def up(self):
        self.changes = []
        self._refresh()
        planned = self.preview()
        new_process()
        for nodes in by_choice(planned.nodes):
            for node in self._choose(nodes) if nodes[0].round else nodes:
                self._declare(node)
        return self

    def destroy(self):
        new_process()
        for kind in reversed(_LIFECYCLES):
            for key in [key for key in self.state if key[1] == kind]:
                _LIFECYCLES[kind].delete(self.state[key][1])
                del self.state[key]
        self.used.clear()
