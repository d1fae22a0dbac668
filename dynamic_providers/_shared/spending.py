"""Keeps the books of one run: what it starts, parks and deletes, and which budgets are spent.

The Ledger resource stores them. Nothing here fails a run, and a witness that is silent is left out.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterable

from dynamic_providers._shared import stack_config
from dynamic_providers._shared.run_state import RunState, this_run
from gpunode.common import Json
from gpunode.common.errors import GpunodeError
from gpunode.common.params.limits import LimitsContext
from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import Budget
from gpunode.control.cost import budgets, estimate, keeping
from gpunode.control.cost.record import Account, Record
from gpunode.control.cost.witnesses import Witnesses, life_of
from gpunode.control.project import Project
from gpunode.control.state import Node, State
from gpunode.state.rental import same_stack
from gpunode.state.resources.base import Inputs, context_of
from gpunode.state.resources.ledger import LedgerProperties
from gpunode.state.resources.machine import MachineProperties, rental_of
from gpunode.state.resources.step import StepInputs, machine_of


@dataclasses.dataclass
class _Books:
    run: RunState
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    record: Record = dataclasses.field(default_factory=Record)
    changed: set[str] = dataclasses.field(default_factory=set)  # whose machines this run touched
    starts: dict[str, float] = dataclasses.field(default_factory=dict)  # by first name
    full_name: str = ""  # of the stack, once the Ledger has told it
    reading: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    state: State | None = None
    tried: set[str | None] = dataclasses.field(default_factory=set)  # names of stacks
    has_asked_routers: bool = False


_current = _Books(this_run())


def _books() -> _Books:
    global _current
    if _current.run is not this_run():
        _current = _Books(this_run())
    return _current


def _take(record: Record) -> None:
    with _books().lock:
        _books().record = estimate.joined(_books().record, record)


def _copy(first_names: Iterable[str]) -> Record:
    """Returns these nodes' accounts, so that others need not wait while witnesses add to them."""
    with _books().lock:
        known = _books().record.nodes
        return Record(nodes={n: known[n].model_copy(deep=True) for n in first_names if n in known})


def _is_ours(state: State, props: Json) -> bool:
    if "record" in props:
        return bool(state.ledger == props["record"])
    owner = props.get("owner") or props.get("connection", {}).get("owner", {})
    token = props.get("token") or owner.get("token")
    return not token or same_stack(state.token, str(token))


def _state(props: Inputs) -> State | None:
    """Reads the state once. A provider is shown only the resource at hand, and no other.

    Nor is it told the stack's name. The stored one may be another stack's after a rename, and the
    selected stack is then the best guess.
    """
    books, urn = _books(), context_of(props).get("urn", "")
    name = urn.split("::")[0].rpartition(":")[2]
    with books.reading:
        for stack in (books.full_name or name, name, None) if name else ():
            if books.state or stack in books.tried:
                continue
            books.tried.add(stack)
            with contextlib.suppress(GpunodeError):
                if _is_ours(state := State(Project(stack)), dict(props)):
                    books.state = state
                    _take(keeping.load(state, []))
    return books.state


def _node(state: State | None, first_name: str) -> Node | None:
    nodes = state.nodes.values() if state else ()
    return next((node for node in nodes if node.first_name == first_name), None)


def _ask(state: State | None, nodes: list[Node]) -> None:
    with _books().reading:
        if state and not _books().has_asked_routers:
            _books().has_asked_routers = True
            (routers := Witnesses(Record(), stack_config.credential)).ask_routers(state)
            _take(routers.record)
    for node in nodes:
        witnesses = Witnesses(_copy([node.first_name]), stack_config.credential)
        witnesses.ask_about(node)
        _take(witnesses.record)


def _account(props: Inputs, first_name: str) -> Account | None:
    """Returns all that can be learnt of the node now."""
    state = _state(props)
    # Once this run has changed the node's machine, the state that it read is out of date.
    node = None if first_name in _books().changed else _node(state, first_name)
    _ask(state, [node] if node else [])
    return _copy([first_name]).nodes.get(first_name)


def _keep_copy(props: Inputs, first_stack: str) -> None:
    """Writes the project's copy, which is all that is left after a failed `up` or a `destroy`."""
    if context_of(props).get("urn"):
        with _books().lock, contextlib.suppress(GpunodeError):
            keeping.save(keeping.copy_of(Project(None), first_stack), _books().record)


def refusal(
    props: Inputs, first_name: str, budget: Budget, is_replaced: bool = False
) -> str | None:
    """Says why the node must not start, if so. Call it right before any start, which it notes."""
    account = _account(props, first_name) if budget else None
    _books().starts[first_name] = now = time.time()
    return budgets.verdict(account, budget, now, is_replaced)


def collect(olds: MachineProperties) -> None:
    """Reads what a machine knows, before it is parked or deleted."""
    rental = rental_of(olds)
    state = _state(olds) if rental.parking.has_watchdog or _books().state else None
    node = _node(state, rental.first_name) or Node(rental.node, "", first_name=rental.first_name)
    login = node.login if node.instance == olds["instance"] else None
    _ask(state, [dataclasses.replace(node, machine=olds, login=login)])
    _books().starts.pop(rental.first_name, None)


def switched(props: MachineProperties) -> None:
    """Notes that a machine has been rented, started, changed or parked."""
    rental, now, is_running = rental_of(props), time.time(), not props.get("parked")
    since = _books().starts.pop(rental.first_name, now)
    life = life_of(props, props.get("prices"), since)
    with _books().lock:
        account = _books().record.account(rental.first_name, rental.node, rental.group)
        if not is_running and (before := account.lives.get(props["machine_id"])):
            life.policy = before.policy  # its watchdog has not heard of any edit
        account.add_life(props["machine_id"], life)
        account.end(now, but=props["machine_id"])
        if is_running:  # it has billed while it booted
            account.add([spending.interval(since, now, True, life.prices or spending.FREE)])
        account.glance(now, is_running, life.prices)
        _books().changed.add(rental.first_name)
    _keep_copy(props, rental.stack)


def deleted(olds: MachineProperties) -> None:
    rental, now = rental_of(olds), time.time()
    with _books().lock:
        account = _books().record.account(rental.first_name, rental.node, rental.group)
        life = life_of(olds, olds.get("prices"), now)
        life = account.lives.get(olds["machine_id"], life)
        account.add_life(olds["machine_id"], life.model_copy(update={"seen": now, "end": now}))
        if account.intervals and (last := account.intervals[-1])["end"] >= life.seen - 1:
            account.add([last | {"end": now}])  # it has billed while it was being deleted
        _books().changed.add(rental.first_name)
    _keep_copy(olds, rental.stack)


def for_watchdog(step: StepInputs, has_budget: bool) -> LimitsContext:
    """Returns what a watchdog must know to count on from the node's former machines."""
    place = step["context"].get("cloud")
    if place:
        first_name = place.get("made_as") or step["node"]
    elif has_budget and (state := _state(step)) and step["node"] in state.nodes:
        first_name = state.nodes[step["node"]].first_name
    else:
        first_name = step["node"]
    account = _copy([first_name]).nodes.get(first_name)
    if has_budget or (place and first_name not in _books().changed):
        account = _account(step, first_name)
    life = account.lives.get(machine_of(step).name) if account else None
    found: LimitsContext = {"prices": life.prices} if life and life.prices else {}
    if not (account and has_budget):
        return found
    now = time.time()
    month = spending.month_of(now)[0]
    # A router would wake a node again and again over hours that only its watchdog assumes.
    guesses = [g for g in estimate.assumed(account, now) if not g.gap.life.policy.is_scaled]
    assumed = spending.merged(one for guess in guesses for one in guess.intervals())
    found["intervals"] = [one for one in account.intervals if one["end"] > month]
    found["assumed"] = [one for one in assumed if one["end"] > month]
    return found


def has_news() -> bool:
    return bool(_books().changed)


def open_ledger(olds: LedgerProperties) -> Record:
    """Takes the stored record into the books, and returns it. One of a later format raises."""
    _books().full_name = olds["context"]["stack"]
    _take(record := Record.parse(olds["record"]))
    return record


def look_at_all(props: Inputs) -> None:
    if state := _state(props):
        with _books().lock:
            witnesses = Witnesses(_books().record.model_copy(deep=True), stack_config.credential)
        witnesses.ask_all(state)
        _take(witnesses.record)


def see_off(props: Inputs, first_names: Iterable[str], asks: bool) -> None:
    """Closes the accounts of nodes that leave. Pulumi deletes them only after the Ledger's turn."""
    for first_name in first_names:
        if asks:
            _account(props, first_name)
        with _books().lock:
            if account := _books().record.nodes.get(first_name):
                account.end(time.time())


def stored() -> str:
    """Returns the books as the Ledger stores them."""
    with _books().lock:
        whole = _books().record.model_copy(deep=True)
    estimate.compact(whole, time.time())
    whole.written = time.time()
    return whole.text()


def hand_down(olds: LedgerProperties) -> None:
    """Leaves the record of a stack that is being destroyed in the project."""
    state, first_stack = _state(olds), olds["context"]["first_stack"]
    _keep_copy(olds, first_stack)
    if state:
        keeping.leave_pointer(state, first_stack)
