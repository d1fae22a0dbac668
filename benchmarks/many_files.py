"""How an upload's time grows with the number of its files."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.lab import PARALLEL, Lab, expect, up
from benchmarks.meter import measure
from tests.support.machines.hosts import Host

_FEW, _MANY = 2_000, 20_000
_IN_A_FOLDER = 50
_MEAN_BYTES = 4_000  # as in a tree of source code


def _contents(folder: Path) -> dict[Path, bytes]:
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def _fill(folder: Path, count: int) -> None:
    """Makes files that all differ, since equal ones would be sent only once."""
    chance = random.Random(count)
    for number in range(count):
        path = folder / f"package-{number // _IN_A_FOLDER}" / f"module-{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(chance.randbytes(16 + int(chance.expovariate(1 / _MEAN_BYTES))))


def seconds_of(lab: Lab, hosts: Sequence[Host], count: int) -> dict[str, float]:
    """Takes a folder of `count` files through its life on the hosts, and times each stage."""
    stack = lab.stack(hosts, {"steps": {"app": {"upload": {"from": "app", "to": "app"}}}})
    source, targets = stack.folder / "app", [host.root / "home/admin/app" for host in hosts]
    _fill(source, count)

    def timed(stage: str, *arguments: str) -> float:
        return measure(f"{count} files, {stage}", lambda: stack.pulumi(*arguments)).seconds

    seconds = {"preview": timed("preview", "preview", *PARALLEL)}
    seconds["up"] = measure(f"{count} files, up", lambda: up(stack, *PARALLEL)).seconds
    wanted = _contents(source)
    expect(all(_contents(target) == wanted for target in targets), "a node has other files")
    seconds["drift"] = timed("drift", "preview", "--expect-no-changes", *PARALLEL)
    seconds["destroy"] = timed("destroy", "destroy", "--yes", "--skip-preview", *PARALLEL)
    expect(not any(target.exists() for target in targets), "a node has kept files")
    return seconds


def run(lab: Lab) -> Iterator[Figure]:
    hosts = lab.start(1)
    few, many = (seconds_of(lab, hosts, count) for count in (_FEW, _MANY))
    titles = {
        "preview": f"Preview of an upload of {_MANY:,} files",
        "up": "The same: first `up`",
        "drift": "The same: preview that checks them for drift",
        "destroy": "The same: `destroy`",
    }
    for stage, title in titles.items():
        yield Figure(title, many[stage], peer=f"{_FEW:,} files", theirs=few[stage], at_most=12)
