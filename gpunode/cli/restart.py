"""`gpunode restart` restarts engines without cutting an answer off."""

import sys
import time
from typing import Annotated

import typer

from gpunode.cli.options import Stack, read_state
from gpunode.cli.printer import Printer
from gpunode.common.errors import GpunodeError


def command(
    node: Annotated[str, typer.Argument(help="A node, or a group for one node after another.")],
    engine: Annotated[str | None, typer.Argument(help="All of the node's by default.")] = None,
    stack: Stack = None,
) -> None:
    """Drain an engine, restart it, and test it before requests pass again."""
    from gpunode.control import present
    from gpunode.control.nodes import restart

    state = read_state(stack)
    ranks = {r.name: r for named in state.select([node]) for r in state.cluster_of(named)}
    state = present.look(state, [rank for rank in ranks.values() if rank.claim])
    targets, parked = restart.targets(state, node, engine), []
    for target in targets:
        started, printer = time.monotonic(), Printer(target.title)
        try:
            if reason := restart.why_not(target):
                parked.append(reason)
                continue
            restart.run(target, printer.take)
        except GpunodeError as error:
            left = ", ".join(later.title for later in targets[targets.index(target) + 1 :])
            more = f". Not restarted: {left}" if left else ""
            raise GpunodeError(f"{target.title}: {error.message}{more}", error.log) from None
        except KeyboardInterrupt:
            print(f"{target.title}: a restart that has begun goes on", file=sys.stderr)
            raise
        print(f"{target.title} is restarted, after {time.monotonic() - started:.0f} s", flush=True)
    reasons = "\n".join(dict.fromkeys(parked))
    if len(parked) == len(targets):
        raise GpunodeError(reasons)
    if reasons:
        print(reasons, file=sys.stderr)
