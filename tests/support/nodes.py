"""One rented node's resources, taken through their lifecycles in the order that Pulumi would."""

import functools
import secrets

from dynamic_providers import claim, firewall, machine, volume
from dynamic_providers._shared import run_state
from gpunode import clouds
from gpunode.clouds.pricing import budget
from gpunode.keys import ssh_keys as keys
from gpunode.state.rental import node_token
from tests.support.plans import plan, with_model_facts

MACHINES = {
    "hyperstack": {"provider": "hyperstack", "region": "CANADA-1", "flavor": "n3-L40x1"},
    "lambda": {"provider": "lambda", "gpu": "A10"},
    "runpod": {"provider": "runpod", "gpu": "RTX 4090"},
    "vast": {"provider": "vast", "gpu": "RTX 4090"},
}
_LIFECYCLES = {
    "volume": volume.LIFECYCLE,
    "claim": claim.LIFECYCLE,
    "machine": machine.LIFECYCLE,
    "firewall": firewall.LIFECYCLE,
}
_private_key = functools.cache(lambda: keys.generate().private)


def new_process():
    run_state._current = run_state.RunState()
    clouds._clouds.clear()
    budget._promised.clear()


class Node:
    def __init__(self, provider, group=None, stack=None, index=0, stack_token=None, **keys):
        written = MACHINES.get(provider, {"provider": provider}) | keys
        machine = {key: value for key, value in written.items() if value is not None}
        planned = plan({"chat": {"machine": machine, **(group or {})}}, **(stack or {}))
        planned = planned.with_operator_ip(lambda: "203.0.113.7/32")
        self.rental = (
            (with_model_facts(planned) if stack and "environment" in stack else planned)
            .nodes[index]
            .rental
        )
        self.stack_token = stack_token or secrets.token_hex(8)
        self.allow_from, self.state = ["203.0.113.7/32"], {}

    def inputs(self, kind):
        rental = self.rental
        inputs = {"title": kind, "provider": rental.provider, "place": rental.place}
        inputs["context"] = {"rental": rental.model_dump(), "allow_from": self.allow_from}
        if kind == "volume":
            return inputs | rental.volume.model_dump()
        if kind == "firewall":
            more = {"instance": self.machine["instance"], "allow_from": self.allow_from}
            more |= {"opened": rental.opened} if rental.opened else {}
            peers = {"peers": True} if rental.in_cluster else {}
            return inputs | more | peers | {"condition": "in place"}
        inputs["token"] = node_token(self.stack_token, rental.node)
        if kind == "machine":
            inputs |= {"account": self.state["claim"]["account"], "private_key": _private_key()}
            inputs |= {"shape": rental.shape, "volume": rental.volume and rental.volume.name}
            inputs |= {
                "labels": rental.machine.own_labels,
                **machine.parking_inputs(rental.parking),
            }
            inputs["context"] |= rental.parking.context
        return inputs

    @property
    def machine(self):
        return self.state["machine"]

    def refresh(self):
        new_process()
        for kind, props in list(self.state.items()):
            if (found := _LIFECYCLES[kind].read(props)) is None:
                del self.state[kind]
            else:
                props |= found

    def up(self):
        new_process()
        needed = {"volume": self.rental.volume, "firewall": self.rental.has_firewall}
        for kind in (kind for kind in _LIFECYCLES if needed.get(kind, True)):
            lifecycle, olds, news = _LIFECYCLES[kind], self.state.get(kind), self.inputs(kind)
            if not olds:
                self.state[kind] = news | lifecycle.create(news)
            elif lifecycle.changes(olds, news):
                self.state[kind] = news | lifecycle.update(olds, news)
        return self

    def destroy(self):
        new_process()
        for kind in (kind for kind in reversed(_LIFECYCLES) if kind in self.state):
            _LIFECYCLES[kind].delete(self.state[kind])
            del self.state[kind]
