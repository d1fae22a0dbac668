"""Starts the nodes as the last `up` left them, and waits until their models answer."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence

from gpunode.clouds.errors import NoStock
from gpunode.common.errors import GpunodeError
from gpunode.common.params.step import StepRequest
from gpunode.common.protocol import RESUMED
from gpunode.common.scaling.pauses import Pause
from gpunode.control import endpoints, parking, pausing, present
from gpunode.control.cost import budgets
from gpunode.control.machines import Machines
from gpunode.control.parallel import for_each
from gpunode.control.resuming.choice import Choice, Outcome
from gpunode.control.state import Node
from gpunode.remote import pool, steps
from gpunode.remote.client import NodeClient
from gpunode.state.rental import dollars
from gpunode.state.resources.machine import rental_of
from gpunode.state.resources.step import request_of, workers_of

_WATCHDOG_SECONDS = 60  # SSH may answer well before it starts
_PAUSING_SECONDS = 5

Tell = Callable[[str, str], None]  # takes a node's name and news of it


class _NeedsUp(Exception):
    pass


class _Unguarded(GpunodeError):
    """The node's watchdog does not work."""


class _Waking:
    """Wakes one cluster, or one node that is in none."""

    def __init__(self, machines: Machines, cluster: list[Node], choice: Choice, tell: Tell) -> None:
        self._machines, self._choice, self._tell = machines, choice, tell
        self._stored = {node.name: node for node in cluster}
        self.nodes = dict(self._stored)  # with their present addresses
        self._started: set[str] = set()
        self.culprit = cluster[0].name

    def _each(self, work: Callable[[Node], None]) -> None:
        def blaming(node: Node) -> GpunodeError | None:
            try:
                work(node)
            except GpunodeError as error:
                return error
            return None

        errors = for_each(blaming, list(self.nodes.values()))
        for name, error in zip(self.nodes, errors, strict=True):
            if error:
                self.culprit = name
                raise error

    def _start(self, node: Node) -> None:
        if is_parked := node.name in self._choice.parked:
            price = self._choice.prices.get(node.name)
            self._tell(node.name, "starting" + (f", at {dollars(price)} an hour" if price else ""))
        place = None
        if node.claim:
            # A start that fails may leave the machine on, unless its GPU is taken.
            self._started |= {node.name} if is_parked else set()
            try:
                place = self._machines.power(node).start(self._machines.report(node.name)).place
            except NoStock:
                self._started.discard(node.name)
                raise
        self.nodes[node.name] = present.at(node, place)

    def _log_in(self, node: Node) -> NodeClient:
        login, progress = node.connection, self._machines.report(node.name).progress
        seconds = rental_of(node.claim).ssh_seconds if node.claim else login.patience(None)
        return pool.retry_ssh(lambda: pool.client(login), login, seconds, progress)

    def _take_over(self, node: Node) -> None:
        """Starts an owned host's services, and makes sure that the node's limits hold."""
        self._log_in(node).wake()
        if node.name not in self._choice.parked:
            return
        self._started.add(node.name)
        if not (step := node.limits_step):
            return
        end = time.monotonic() + _WATCHDOG_SECONDS
        while problems := self._log_in(node).check(request_of(step)):
            if time.monotonic() > end:
                raise _Unguarded(f"its limits would not hold ({problems[0]})")
            time.sleep(2)

    def _park_again(self) -> None:
        for name in sorted(self._started):
            try:
                self._tell(name, f"it did not come up, so {self._machines.park(self.nodes[name])}")
            except GpunodeError as error:
                self._tell(name, f"it could not be parked again, and may bill: {error}")

    def _serving_steps(self, node: Node) -> Iterator[StepRequest]:
        head = next(iter(self.nodes.values()))
        served = {
            e.engine for e in endpoints.table(self._machines.state).endpoints if e.node == node.name
        }
        for engine, step in node.serve_steps.items():
            if engine in served:
                yield request_of(step)
        for step in head.serve_steps.values():
            if worker := workers_of(step).get(node.name):
                yield request_of(step) | {"params": worker["params"], "secrets": {}}

    def _await_answers(self, node: Node) -> None:
        row = self._machines.report(node.name)

        def report(stream: str, text: str) -> None:
            if stream == "result":
                self._tell(node.name, text)
            else:
                (row.warn if stream == "warning" else row.progress)(text)

        for request in (requests := list(self._serving_steps(node))):
            try:
                steps.run(node.connection, request, RESUMED, node.connection.patience(None), report)
            except GpunodeError as error:
                fix = "it stays on, so see gpunode logs, and run pulumi up or gpunode park"
                raise GpunodeError(
                    f"{error.message.partition('; ')[0]}; {fix}", error.log
                ) from None
        if not requests:
            self._tell(node.name, "it runs")

    def _expect_same_ways(self) -> None:
        """Hands over to an `up` where another node, or a certificate, names the former address."""
        state = self._machines.state
        has_home = any(node.router_step for node in state.nodes.values())
        for name, node in self.nodes.items():
            before = self._stored[name]
            if node.is_pooled or name not in self._choice.parked:
                continue
            assert node.host and before.host
            has_moved = node.login != before.login
            if has_home and (has_moved or before.phase.is_parked):
                raise _NeedsUp("the router's node must learn where it is now")
            if endpoints.access_of(node) != "tunnel":
                if node.host["facts"]["address"] != before.host["facts"]["address"]:
                    raise _NeedsUp("its public address has changed")
            elif has_moved:
                where = node.connection.address.rpartition("@")[2]
                self._tell(name, f"it is at {where} now, so export any client's profile again")

    def run(self) -> None:
        try:
            self._each(self._start)
            self._each(self._take_over)
        except GpunodeError as error:
            self._park_again()
            claim = self._stored[self.culprit].claim
            if isinstance(error, _Unguarded):
                raise _NeedsUp(error.message) from None
            if not isinstance(error, NoStock):
                raise
            if claim and rental_of(claim).replaces_if_taken:
                raise _NeedsUp("its GPU is taken, and the stack file lets it be replaced") from None
            fix = "try later, or give up its machine with if_taken: replace"
            raise GpunodeError(f"it stays parked ({error.message}); {fix}") from None
        finally:
            for node in self.nodes.values():
                present.note_move(self._machines.state, node)
        lift_pauses(self._machines, list(self.nodes.values()))
        self._each(self._await_answers)
        self._expect_same_ways()


def lift_pauses(machines: Machines, nodes: Sequence[Node]) -> None:
    lifts = [pause for node in nodes for pause in pausing.lifting_by_hand(node.first_name)]
    parking.tell_routers(machines, lifts, any(node.is_pooled for node in nodes))


def after_up(machines: Machines, names: Sequence[str]) -> None:
    """Gives the nodes that an `up` has woken back to their routers."""
    nodes = [node for name, node in machines.state.nodes.items() if name in names]
    lift_pauses(machines, nodes)
    for node in nodes:
        present.note_move(machines.state, node)
        if node.is_pooled and node.login:
            with contextlib.suppress(GpunodeError):  # the router may be parking it already
                pool.client(node.connection).set_held(False)


@contextlib.contextmanager
def _undisturbed(machines: Machines, nodes: Sequence[Node]) -> Iterator[None]:
    """Keeps the router from parking a pool's nodes during their test."""
    state, own = machines.state, secrets.token_hex(8)
    given: list[Pause] = [
        {
            "name": f"resume/{own}/{node.first_name}",
            "node": node.first_name,
            "reason": "gpunode resume is starting it",
            "seconds": pausing.SECONDS,
        }
        for node in nodes
        if node.is_pooled
    ]
    places = [pausing.in_folder(state.usage_folder())]
    places += [pausing.on_node(home.connection) for home in parking.router_homes(state)]
    with contextlib.ExitStack() as renewals:
        for put in places if given else ():
            renewals.callback((renewal := pausing.Renewal(put, given)).end, _PAUSING_SECONDS)
            renewal.wait(_PAUSING_SECONDS)
        yield


def wake(machines: Machines, choice: Choice, tell: Tell) -> Outcome:
    """Wakes the chosen nodes. The outcome includes those that the choice has set aside."""
    outcome = Outcome(dict(choice.for_up), dict(choice.failures))

    def one(waking: _Waking) -> None:
        try:
            waking.run()
        except _NeedsUp as why:
            outcome.for_up.update(dict.fromkeys(waking.nodes, str(why)))
        except GpunodeError as error:
            outcome.failures[waking.culprit] = error.message

    with _undisturbed(machines, [node for cluster in choice.clusters for node in cluster]):
        for_each(one, wakings := [_Waking(machines, its, choice, tell) for its in choice.clusters])
    budgets.witness(machines.state, [node for its in wakings for node in its.nodes.values()])
    return outcome
