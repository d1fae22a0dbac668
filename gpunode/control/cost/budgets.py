"""Says whether a node's budget lets it start, by all the witnesses that can be asked."""

import contextlib
import time
from collections.abc import Sequence

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import Budget, Interval
from gpunode.control.cost import estimate, keeping
from gpunode.control.cost.record import Account, Record
from gpunode.control.cost.witnesses import Witnesses, stack_file_keys
from gpunode.control.state import Node, State


def verdict(
    account: Account | None, budget: Budget, now: float, is_replaced: bool = False
) -> str | None:
    """Returns why the node must not start, as a clause with the fix, if its budget is spent."""
    if not (account and budget):
        return None
    guessed, prices = estimate.assumed(account, now, is_replaced), estimate.prices_of(account)
    if not (spent := spending.spent(budget, estimate.with_guesses(account, guessed), now, prices)):
        return None
    fix = f"wait, or raise limits.{spent.limit}"
    certain = estimate.with_guesses(account, [guess for guess in guessed if guess.is_sure])
    if spending.spent(budget, certain, now, prices):
        return f"{spent}; {fix}"
    return f"{spent} (nobody saw it stop, so it counts as having run to its limits); {fix}"


def witness(state: State, nodes: Sequence[Node]) -> Record:
    """Looks at the nodes, and keeps that in the project. Call it around a park or a start."""
    record = Record()
    with contextlib.suppress(GpunodeError):
        record = keeping.load(state, [])
        Witnesses(record, stack_file_keys(state)).ask_all(state, nodes)
        keeping.save(keeping.path_for(state), record)
    return record


def known(state: State, nodes: Sequence[Node]) -> dict[str, list[Interval]]:
    """Returns what the nodes' budgets count, by their names. It asks no cloud and no watchdog."""
    record, now = Record(), time.time()
    with contextlib.suppress(GpunodeError):
        record = keeping.load(state, [])
        Witnesses(record, stack_file_keys(state)).ask_routers(state)
    accounts = {node.name: record.account(node.first_name) for node in nodes}
    return {n: estimate.with_guesses(a, estimate.assumed(a, now)) for n, a in accounts.items()}


def refusal(state: State, nodes: Sequence[Node]) -> dict[str, str]:
    """Returns the `verdict` on each of the nodes whose budget is spent, by its name."""
    accounts, now = witness(state, nodes).nodes, time.time()
    found = {n.name: verdict(accounts.get(n.first_name), n.parking.budget, now) for n in nodes}
    return {name: reason for name, reason in found.items() if reason}
