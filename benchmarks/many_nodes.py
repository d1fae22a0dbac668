"""How a first `up` grows with the number of nodes."""

from collections.abc import Iterator, Sequence

from benchmarks import floor
from benchmarks.figures import Figure
from benchmarks.lab import PARALLEL, RELEASE, Lab, expect, opened, up
from benchmarks.meter import PROGRAM, PROVIDER, Reading, measure
from gpunode.common import Json
from tests.support.machines.hosts import Host
from tests.support.stacks import Stack

_STEPS = ["first", "second", "third"]
_STEP_SECONDS = 30


def three_steps(seconds: int) -> Json:
    return {
        name: {"run": f"sleep {seconds}; echo {name} >>done", "after": _STEPS[:number][-1:]}
        for number, name in enumerate(_STEPS)
    }


def _install(title: str, stack: Stack, hosts: Sequence[Host]) -> Reading:
    reading = measure(f"{title}, {len(hosts)} nodes", lambda: up(stack, *PARALLEL))
    for host in hosts:
        done = (host.root / "home/admin/done").read_text().split()
        expect(done == _STEPS, f"{host.name} ran {done}")
    return reading


def beside_one_node(lab: Lab) -> Iterator[Figure]:
    one, many = (
        _install("gpunode", lab.stack(hosts, {"steps": three_steps(_STEP_SECONDS)}), hosts).seconds
        for hosts in map(lab.start, (1, 25))
    )
    what = f"25 nodes, three steps of {_STEP_SECONDS} s"
    yield Figure(what, many, peer="one node", theirs=one, at_most=1.3)


def beside_the_floor(lab: Lab) -> Iterator[Figure]:
    group = {"steps": three_steps(0)}
    with opened() as own:  # each side gets new hosts, since used ones have less to do
        hosts = own.start(100)
        ours = _install("gpunode", stack := own.stack(hosts, group), hosts)
        idle = floor.copy_of(own, stack)
        alone = measure("floor", lambda: up(idle, *PARALLEL))
        floor.expect_same_size(idle, stack)
    hosts = lab.start(100)
    released = _install(RELEASE, lab.released(lab.stack(hosts, group)), hosts)

    what = "100 nodes, three short steps"
    yield Figure(what, ours.seconds, peer=RELEASE, theirs=released.seconds)
    what, cpu = "The same: CPU time of `pulumi`, program and provider", sum(ours.cpu.values())
    yield Figure(what, cpu, peer=floor.FLOOR, theirs=sum(alone.cpu.values()), at_most=1.3)
    yield Figure(what, cpu, peer=RELEASE, theirs=sum(released.cpu.values()), at_most=0.7)
    memory = ours.memory[PROGRAM] + ours.memory[PROVIDER]
    yield Figure("The same: memory of program and provider", memory, "MB", at_most=500)
