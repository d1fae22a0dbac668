"""The preview of a large new stack, beside the same preview by the last release."""

from collections.abc import Iterator

from benchmarks import floor
from benchmarks.figures import Figure
from benchmarks.lab import PARALLEL, RELEASE, Lab, expect
from benchmarks.many_nodes import three_steps
from benchmarks.meter import Reading, measure
from tests.support.stacks import Stack

_NODES = 250
_RESOURCES_A_NODE = 7


def _preview(title: str, stack: Stack, nodes: int) -> Reading:
    """A preview logs in to no new host, so these need not exist."""
    hosts = {f"node-{number}": f"admin@127.0.1.{number + 1}" for number in range(nodes)}
    machine = {"provider": "ssh", "hosts": hosts}
    stack.configure({"bench": {"machine": machine, "steps": three_steps(0)}})
    reading = measure(f"{title}, {nodes} nodes", lambda: stack.pulumi("preview", *PARALLEL))
    created = int(stack.printed.rpartition(" to create")[0].split()[-1])
    expect(created > _RESOURCES_A_NODE * nodes, f"{title} would create only {created} resources")
    return reading


def run(lab: Lab) -> Iterator[Figure]:
    stack = lab.empty_stack()
    few, many = (_preview("gpunode", stack, nodes) for nodes in (_NODES // 10, _NODES))
    theirs = _preview(RELEASE, lab.released(lab.empty_stack()), _NODES)
    review = measure("gpunode review", lambda: stack.gpunode("review"))
    expect(f"node-{_NODES - 1}" in stack.printed.rpartition(" to create")[2], "a node is left out")
    alone = _preview("floor", floor.running(lab.empty_stack(), f"bare({_NODES}, 4)"), _NODES)

    what = f"Preview of {_NODES} nodes"
    yield Figure(what, many.seconds, peer=RELEASE, theirs=theirs.seconds, at_most=1 / 3)
    yield Figure(what, many.seconds, peer=f"{_NODES // 10} nodes", theirs=few.seconds)
    yield Figure(what, many.seconds, peer="resources without properties", theirs=alone.seconds)
    what = "The same by `gpunode review`"
    yield Figure(what, review.seconds, peer=f"{RELEASE}'s preview", theirs=theirs.seconds)
    memory, their_memory = (sum(reading.memory.values()) for reading in (many, theirs))
    what = "The preview's memory: `pulumi`, program and provider"
    yield Figure(what, memory, "MB", at_most=1000)
    yield Figure(what, memory, "MB", RELEASE, their_memory)
