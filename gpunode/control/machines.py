"""Asks the clouds about a stack's nodes, and parks or destroys them without Pulumi."""

import contextlib
import threading
from collections.abc import Callable

from gpunode import clouds
from gpunode.clouds import capabilities
from gpunode.clouds.base import Cloud, Instance, Report
from gpunode.clouds.lifecycle import parking, power, removal
from gpunode.clouds.pricing import expiry
from gpunode.common.errors import GpunodeError
from gpunode.control.project import config_values
from gpunode.control.state import Node, State
from gpunode.plan.steps.limits import parked_bill
from gpunode.spec.loading.load import look_up
from gpunode.state.resources.machine import ClaimProperties, rental_of

ReportFor = Callable[[str], Report]  # given a node's name, it says where that node's progress goes


class Unreported:
    """Drops a node's progress, for a caller that has no use for it."""

    def __init__(self, node: str) -> None:
        pass

    def progress(self, text: str) -> None:
        pass

    note = warn = progress


class Machines:
    """Acts on the machines of one reading of the state, with the keys of the stack file."""

    def __init__(self, state: State, report: ReportFor = Unreported) -> None:
        self.state = state
        self.report = report
        self._keys: dict[str, str | None] | None = None
        self._reading = threading.Lock()

    def keys(self) -> dict[str, str | None]:
        """Returns the stack file's keys. They are read once, and only if something needs them."""
        with self._reading:
            if self._keys is None:
                self._keys = config_values(self.state.project.config())
            return self._keys

    def _configured(self, name: str) -> str | None:
        return look_up(self.keys(), name)

    def read_again(self) -> "Machines":
        """Reads the state and the keys as they are now, and fails unless both can be read."""
        fresh = Machines(State(self.state.project), self.report)
        fresh.keys()
        return fresh

    def _cloud(self, claim: ClaimProperties) -> Cloud:
        cloud = clouds.connect(claim["provider"], self._configured, claim["place"])
        cloud.expect_account(claim["account"])
        return cloud

    def _claim(self, node: Node) -> ClaimProperties:
        """Returns the claim on the cloud that has the node's machine, of which there is one."""
        assert node.claim
        having = (c for c in node.loose_claims if self._cloud(c).carrying(c["token"], 2))
        return next(having, node.claim)

    def of(self, node: Node) -> list[Instance]:
        """Lists the node's rented machines, also one that a killed `up` left out of the state."""
        if not node.claim:
            return []
        cloud = self._cloud(claim := self._claim(node))
        found = {instance.id: instance for instance in cloud.carrying(claim["token"], 2)}
        known = node.instance if claim is node.claim else None
        if known and known not in found and (instance := cloud.get(known)):
            found[known] = instance
        return list(found.values())

    def power(self, node: Node) -> power.Power:
        assert node.claim and node.machine
        self._cloud(node.claim)  # in another account, the machine would seem to be gone
        return power.Power(power.handle_of(node.machine), self._configured)

    def price(self, node: Node, is_resumed: bool) -> float:
        """Returns the dollars an hour that the node bills now, or would after a resume.

        If its cloud cannot be asked, that is what the state has.
        """
        if not (node.claim and node.machine and (rental := rental_of(node.claim)).bills):
            return 0
        try:
            cloud, found = self._cloud(self._claim(node)), self.of(node)
            if is_resumed and isinstance(cloud, capabilities.SupportsPrices):
                return sum(cloud.price_if(instance, rental, False) for instance in found)
            return sum(capabilities.price_of(cloud, instance) for instance in found)
        except GpunodeError:
            stored = node.machine["usd_per_hour"]
            return max(stored, node.prices["running"]) if is_resumed else stored

    def near_end(self, node: Node) -> str | None:
        """Warns if the node's rental ends within a week, unless its cloud cannot be asked."""
        if node.claim and clouds.kind_of(node.claim["provider"]).IS_MARKETPLACE:
            with contextlib.suppress(GpunodeError):
                ending = (i.ends for i in self.of(node) if expiry.is_near(i.ends))
                return next((expiry.notice(self._cloud(node.claim), end) for end in ending), None)
        return None

    def can_park(self, node: Node) -> bool:
        if not node.claim:
            return True
        cloud = self._cloud(self._claim(node))
        return not any(capabilities.why_it_cannot_park(cloud, found) for found in self.of(node))

    def park(self, node: Node) -> str:
        """Parks the node, and returns a clause that tells the user what became of it."""
        from gpunode.remote import pool  # late, since paramiko is slow to import

        if not node.claim:
            pool.client(node.connection).park()
            return "it is parked: its services are stopped"
        cloud, found = self._cloud(self._claim(node)), self.of(node)
        if any(instance.state == "running" for instance in found):
            with contextlib.suppress(GpunodeError):  # parking needs no SSH
                pool.client(node.connection, retry=False).expect_parking()
        keeps_address = node.parking.keeps_address
        parked = [parking.park(cloud, i.id, keeps_address, self.report(node.name)) for i in found]
        if not (prices := [capabilities.price_of(cloud, i) for i in parked if i]):
            return "it has no machine"
        if cloud.tells_prices and not any(prices):
            return "it is parked"
        return f"it is parked; {parked_bill(sum(prices) if cloud.tells_prices else None)}"

    def destroy(self, node: Node) -> str:
        """Deletes the node's machines, and returns a clause as `park` does."""
        assert node.claim  # the stack file refuses `then: destroy` on any other host
        cloud = self._cloud(self._claim(node))
        for instance in self.of(node):
            removal.destroy(cloud, instance.id, self.report(node.name))
        return "its machine is deleted; pulumi destroy deletes what else it has"
