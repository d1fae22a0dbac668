"""Asks the clouds, the watchdogs and the router when a stack's nodes ran. It wakes nothing."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterable, Iterator

from pydantic import TypeAdapter

from gpunode import clouds
from gpunode.clouds.base import Cloud, Configured, Instance
from gpunode.clouds.capabilities import SupportsCharges, SupportsHistory, SupportsPrices
from gpunode.clouds.lifecycle import removal, renting
from gpunode.clouds.lifecycle.first_login import SshEndpoint
from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import spending
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.common.scaling.spending import GLANCE, Interval, Prices
from gpunode.control.cost import estimate, keeping
from gpunode.control.cost.record import (
    OWN_HOST,
    Account,
    Charge,
    Life,
    Record,
    StoredInterval,
)
from gpunode.control.parallel import for_each
from gpunode.control.project import config_values
from gpunode.control.state import Node, State
from gpunode.plan.steps import kinds
from gpunode.spec.loading.load import look_up
from gpunode.state.login import Connection
from gpunode.state.machine_id import MachineId
from gpunode.state.parking import Policy
from gpunode.state.rental import Order, Rental
from gpunode.state.resources.machine import ClaimProperties, MachineProperties, rental_of

_LIST_AGE = 1  # seconds; the nodes of one look share a cloud's list
_ROUTER_SECONDS = 20


def stack_file_keys(state: State) -> Configured:
    """Reads the clouds' keys from the stack file, but only once one is asked for."""
    values = functools.cache(lambda: config_values(state.project.config()))
    return lambda name: look_up(values(), name)


def life_of(
    props: ClaimProperties | MachineProperties, prices: Prices | None, start: float
) -> Life:
    """Describes a rented machine that is there at this moment."""
    now, rental = time.time(), rental_of(props)
    return Life(
        start=min(start, now),
        seen=now,
        prices=(prices if rental.has_price else None) if rental.bills else spending.FREE,
        bills=rental.bills,
        policy=rental.parking.policy,
        provider=rental.provider,
        place=rental.place,
        account=props["account"],
        token=props["token"],
        volumes=[volume.name for volume in (rental.volume, rental.boot_volume) if volume],
    )


def _prices(cloud: Cloud, instance: Instance, rental: Rental) -> Prices | None:
    if not isinstance(cloud, SupportsPrices):
        return None
    running, parked = (round(cloud.price_if(instance, rental, p), 6) for p in (False, True))
    return {"running": running, "parked": parked} if running else None


def _limits_in_force(node: Node, account: Account) -> Policy | None:
    """Returns the limits that the node's watchdog has, which an edit reaches only as it runs."""
    step = node.limits_step
    if not step:
        return node.parking if node.group else None
    if step.get("pending"):
        return account.latest.policy if account.latest else None
    params = kinds.LIMITS.params_of(step)
    return Policy.model_validate({**params, **params.get("budget", {})})


def _add_history(cloud: Cloud, instance: Instance, account: Account, life: Life) -> None:
    """Fills the gaps in a machine's life with the times that its cloud has noted."""
    now = time.time()
    gaps = [g for g in estimate.gaps(account, now) if g.life is life and g.end - g.start > 1]
    if not (gaps and isinstance(cloud, SupportsHistory)):
        return
    switches = cloud.switches(instance)
    told = [(a.moment, b.moment, a.is_running) for a, b in itertools.pairwise(switches)]
    if switches and switches[-1].is_running != instance.is_parked:  # else its list lags behind
        told.append((switches[-1].moment, now, switches[-1].is_running))
    prices = life.prices or spending.FREE
    account.add(
        [
            spending.interval(max(start, gap.start), min(end, gap.end), is_running, prices)
            for gap in gaps
            for start, end, is_running in told
        ]
    )


def _add_charges(cloud: Cloud, account: Account, like: Life) -> None:
    """Asks what each of the node's machines in this cloud has cost since it stopped unseen."""
    now = time.time()
    doubts = {
        id(guess.gap.life): guess.gap.start
        for guess in estimate.guesses(account, now)
        if guess.gap.was_running and not guess.is_sure and guess.limit != estimate.CHARGES
    }
    for machine, life in account.lives.items():
        is_due = doubts.get(id(life), now) + estimate.CHARGE_LAG < now
        is_here = (life.provider, life.account) == (like.provider, like.account)
        if is_due and is_here and isinstance(cloud, SupportsCharges):
            since = spending.day_of(doubts[id(life)])[0]  # some clouds count whole days
            if usd := cloud.charges(since, now).get(MachineId(machine).instance):
                life.charge = Charge(since, now, usd)


def _followed(
    cloud: Cloud, instance: Instance, machine: MachineProperties, login: Connection
) -> Connection:
    """Returns the login at the machine's present address, which a wake may have changed."""
    order = Order(
        **machine["context"]["rental"],
        token=machine["token"],
        private_key="",
        settings=machine.get("settings", {}),
    )
    way = SshEndpoint(machine["route"], machine["address"], machine["host_key"])
    address = renting.followed(cloud, instance, order, way).address
    return login.model_copy(update={"address": address})


class Witnesses:
    """Adds what it learns to `record`. Whoever cannot be asked leaves a line in `notes`."""

    def __init__(self, record: Record, configured: Configured) -> None:
        self.record, self._configured = record, configured
        self.notes: list[str] = []
        self.found: dict[str, str] = {}  # by first name: running, parked or gone

    @contextlib.contextmanager
    def asking(self, whom: str) -> Iterator[None]:
        try:
            yield
        except GpunodeError as error:
            self.notes.append(f"{whom} cannot be asked: {error.message}")

    def cloud(self, life: Life) -> Cloud:
        cloud = clouds.connect(life.provider, self._configured, life.place)
        cloud.expect_account(life.account)
        return cloud

    def _ask_watchdog(self, account: Account, login: Connection) -> None:
        from gpunode.remote import pool  # late, since paramiko is slow to import

        with self.asking(f"the watchdog of {account.name}"):
            account.add(spending.until(pool.client(login, retry=False).intervals(), time.time()))

    def _loose_claim(self, node: Node, age: float) -> ClaimProperties | None:
        """Finds the cloud on which an `up` that was cut short has left the node a machine."""
        for claim in node.loose_claims:
            with self.asking(f"the cloud of {node.name}"):
                cloud = self.cloud(life_of(claim, None, time.time()))
                if any(one.id != node.instance for one in cloud.carrying(claim["token"], age)):
                    return claim
        return None

    def ask_about(self, node: Node, age: float = 0) -> None:
        """Looks at one node. Its cloud's list may be `age` seconds old."""
        if props := self._loose_claim(node, age) or node.machine or node.claim:
            rental = rental_of(props)
            account = self.record.account(rental.first_name, node.name, node.group)
            known = life_of(props, None, time.time())
            known.policy = _limits_in_force(node, account) or known.policy
            self._assume_stored(node, account, known)
            with self.asking(f"the cloud of {node.name}"):
                cloud = self.cloud(known)
                instance = next(iter(cloud.carrying(props["token"], age)), None)
                if node.instance and not (instance and instance.id == node.instance):
                    instance = removal.look_up(cloud, node.instance, _LIST_AGE) or instance
                if instance:
                    known.prices = known.prices or (
                        _prices(cloud, instance, rental) if rental.has_price else None
                    )
                    self._see_machine(node, account, cloud, instance, known)
                else:
                    account.end(known.seen)
                    is_waiting = node.phase.is_held and not node.instance
                    self.found[node.first_name] = "parked" if is_waiting else "gone"
                with self.asking(f"the billing of {node.name}"):
                    _add_charges(cloud, account, known)
        elif node.login:
            self._see_host(node, node.login)

    def _assume_stored(self, node: Node, account: Account, known: Life) -> None:
        """Takes a machine that only the state knows, in case its cloud cannot tell of it."""
        machine = node.machine
        if (
            machine
            and node.instance
            and node.created
            and machine["machine_id"] not in account.lives
        ):
            seen = max(node.changed, node.created)
            prices = known.prices or machine.get("prices")
            if not prices and machine["usd_per_hour"] and not node.phase.is_parked:
                prices = {"running": machine["usd_per_hour"], "parked": 0}
            start = min(node.changed or seen, seen)
            stored = known.model_copy(update={"start": start, "seen": seen, "prices": prices})
            account.add_life(machine["machine_id"], stored)
            account.glance(seen + GLANCE, not node.phase.is_parked, prices)

    def _see_machine(
        self, node: Node, account: Account, cloud: Cloud, instance: Instance, life: Life
    ) -> None:
        machine, is_running = (
            str(MachineId.rented(life.provider, instance.id)),
            not instance.is_parked,
        )
        life.start = min(instance.created or life.start, life.start)
        if not life.prices and (before := account.lives.get(machine)) and cloud.tells_prices:
            life.prices = before.prices
        account.add_life(machine, life)
        account.end(life.seen, but=machine)
        is_known = node.instance == instance.id and instance.state == "running"
        if is_known and life.policy.has_watchdog and node.machine and node.login:
            self._ask_watchdog(account, _followed(cloud, instance, node.machine, node.login))
        account.glance(life.seen, is_running, life.prices)
        self.found[node.first_name] = "running" if is_running else "parked"
        with self.asking(f"the cloud's history of {node.name}"):
            _add_history(cloud, instance, account, account.lives[machine])

    def _see_host(self, node: Node, login: Connection) -> None:
        from gpunode.remote import pool

        account, now = self.record.account(node.first_name, node.name, node.group), time.time()
        life = Life(start=min(node.created or now, now), seen=now, prices=spending.FREE)
        life.policy = _limits_in_force(node, account) or node.parking
        # A program may rent a machine itself, and say what that costs.
        price = node.host["context"].get("usd_per_hour", 0) if node.host else 0
        if price or login.is_rented:
            life.bills, life.prices = True, {"running": price, "parked": price} if price else None
        account.add_life(OWN_HOST, life)
        account.end(now, but=OWN_HOST)
        with self.asking(node.name):
            is_running = not pool.client(login, retry=False).is_parked()
            if node.parking.has_watchdog:
                self._ask_watchdog(account, login)
            account.glance(time.time(), is_running, life.prices)
            self.found[node.first_name] = "running" if is_running else "parked"

    def ask_routers(self, state: State) -> None:
        """Takes what the router on this machine has noted, and the one on a node."""
        told, store = [], IntervalStore(keeping.path_for(state).parent)
        with self.asking("the router on this machine"):
            told.append(store.read())
        if state.router and state.router.get("node"):
            with self.asking("the router"):
                told.append(_from_the_router(state))
        elif any(node.parking.is_scaled for node in state.nodes.values()) and not any(told):
            self.notes.append(
                "no router has run in this project; hours in which one elsewhere woke a node "
                "may be missing until that node runs again"
            )
        names = {node.first_name: node for node in state.nodes.values()}
        for first_name, intervals in (pair for one in told for pair in one.items()):
            if node := names.get(first_name):
                self.record.account(first_name, node.name, node.group)
            self.record.account(first_name).add(spending.until(intervals, time.time()))

    def ask_all(self, state: State, nodes: Iterable[Node] | None = None) -> None:
        """Asks all who know of these nodes. Without any, it also notes those that have left."""
        started = time.time()
        self.ask_routers(state)
        asked = list(state.nodes.values() if nodes is None else nodes)
        for_each(lambda node: self.ask_about(node, _LIST_AGE if nodes is None else 0), asked)
        if nodes is None:
            for first_name in self.record.nodes.keys() - {node.first_name for node in asked}:
                self.record.nodes[first_name].end(started)
                self.found[first_name] = "gone"
            self.record.looked = started


def _from_the_router(state: State) -> dict[str, list[Interval]]:
    import httpx

    from gpunode.control import clients
    from gpunode.control.way import Way, refusal_of

    if reason := clients.why_no_router(state):
        raise GpunodeError(reason)
    profile = clients.running_profile(state)
    profile.api_key = state.router_key
    assert profile.router
    with contextlib.closing(Way(profile, profile.router)) as way:
        try:
            with way.http(_ROUTER_SECONDS) as http:
                answer = http.get("/_router/intervals")
            if answer.status_code != 200:
                raise GpunodeError(refusal_of(answer))
            return TypeAdapter(dict[str, list[StoredInterval]]).validate_json(answer.content)
        except (httpx.HTTPError, GpunodeError, ValueError, TypeError, KeyError) as error:
            raise GpunodeError(way.failure(error)) from None
