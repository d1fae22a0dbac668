"""Leaves a node with exactly one working machine, whatever an earlier run left behind."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from gpunode.clouds import Connect, pace
from gpunode.clouds.base import Cloud, Instance, Offer, Report
from gpunode.clouds.capabilities import SupportsParking, SupportsVolumes
from gpunode.clouds.errors import BootFailed, CloudError, NoStock, OutcomeUnknown, Retryable
from gpunode.clouds.lifecycle import first_login, parking, removal, starting
from gpunode.clouds.lifecycle.first_login import SshEndpoint
from gpunode.clouds.pricing import budget, expiry
from gpunode.clouds.pricing.suitable import suitable
from gpunode.common.errors import GpunodeError
from gpunode.state.rental import Order, dollars

_MOST_OFFERS = 8
_MOST_LOST_REPLIES = 3
_REPEAT_START_SECONDS = 60


@dataclass(frozen=True)
class Rented:
    id: str
    way: SshEndpoint
    instance: Instance  # as it is with all its parts
    device: str
    was_resumed: bool = False


class Renter:
    """Gets one node a running machine, in one `up`."""

    def __init__(
        self,
        order: Order,
        connect: Connect,
        report: Report,
        defect: Callable[[SshEndpoint], str | None] = lambda way: None,
    ) -> None:
        """`defect` looks on a new machine for a fault that the next one may not have."""
        self._defect = defect
        self._order = order
        self._connect = connect
        self._cloud = connect(order.provider, order.place)
        self._report = report
        self._sold_out: set[str] = set()
        self._bad_hosts: set[str] = set()
        self._outgoing: str | None = None  # a parked machine, kept until its successor works
        self._started = pace.now()

    def obtain(self) -> Rented:
        """Adopts or rents a machine for a new node. One that fails is not left running."""
        self._cloud.expect_account(self._order.account)
        try:
            return self._first_that_works()
        except GpunodeError as error:
            if not isinstance(error, OutcomeUnknown):  # or a machine may yet show, with its parts
                self._cloud.settle(self._order, None, self._report)
            raise

    def _first_that_works(self) -> Rented:
        failures: list[str] = []
        while len(failures) < self._cloud.TRIES:
            instance_id = self._adopt() or self._rent()
            try:
                return self._bring_up(instance_id)
            except GpunodeError as error:
                if not isinstance(error, BootFailed) or instance_id in self._order.used:
                    self.give_up(instance_id)
                    raise
                failures.append(f"machine {instance_id}: {error}")
                self._report.warn(f"deleting {failures[-1]}")
                removal.destroy(self._cloud, instance_id, self._report)
        raise CloudError(
            f"no machine came up ({'; '.join(failures)}); try again, or choose another"
        )

    def give_up(self, instance_id: str) -> None:
        """Ends the billing of a machine that has no watchdog. One that holds data is parked."""
        cloud, order, report = self._cloud, self._order, self._report
        try:
            if instance_id in order.used:
                report.warn(f"parking the machine {instance_id}, which could not be set up")
                parking.park(cloud, instance_id, order.parking.keeps_address, report)
            else:
                report.warn(f"deleting the machine {instance_id}, which holds no data yet")
                removal.destroy(cloud, instance_id, report)
        except CloudError as error:  # the first failure is the one to report
            report.warn(str(error))

    def revive(self, instance_id: str, way: SshEndpoint) -> Rented:
        """Gets a known machine running. It is replaced only if that is harmless or allowed."""
        self._cloud.expect_account(self._order.account)
        instance = removal.look_up(self._cloud, instance_id)
        if not instance or instance.state == "deleting":
            return self.obtain()
        if instance.state == "broken" and self._order.machine.disks_outlive_machines():
            self._report.warn(f"replacing {instance_id} on the same volumes: {instance.status}")
            removal.destroy(self._cloud, instance_id, self._report)
            return self.obtain()
        try:
            running = self._await_running(instance_id, is_new=False)
        except (NoStock, BootFailed) as error:
            return self._after_failed_start(instance, error)
        self._cloud.configure(running, self._order, self._report)
        was_resumed = instance.state != "running"
        for _ in pace.polls(self._cloud.LISTING_SECONDS):  # its ports may lag behind
            if way.route in self._cloud.routes(running := self._look(instance_id), self._order):
                break
        way = followed(self._cloud, running, self._order, way)
        return self._finish(instance_id, way, was_resumed)

    def _after_failed_start(self, before: Instance, error: CloudError) -> Rented:
        cloud, machine = self._cloud, self._order.machine
        keeps_disks = machine.disks_outlive_machines()
        found = removal.look_up(cloud, before.id)
        is_taken = isinstance(error, NoStock) or bool(found and found.state == "stopped")
        if before.is_parked or is_taken:
            # A start that stays queued would begin to bill at some later time.
            with contextlib.suppress(CloudError):
                parking.park(cloud, before.id, self._order.parking.keeps_address, self._report)
        is_reclaimed = machine.is_spot and not keeps_disks
        keeps_files = keeps_disks or self._has_files_elsewhere()
        if not (self._order.replaces_if_taken and (is_taken or is_reclaimed)):
            fix = "choose another flavor, which keeps the volumes"
            if not keeps_disks:
                how = f"pulumi up --replace '**::{self._order.node}/machine'"
                what = "rent another on the same volume" if keeps_files else "give up its disk"
                fix = f"{what} with {how}" + " or if_taken: replace" * is_taken
                if is_reclaimed and not machine.when_taken:
                    fix += " or disposable: true"
            if expiry.has_passed(before.ends):
                raise CloudError(
                    f"the machine does not start ({error}): "
                    f"{expiry.notice(self._cloud, before.ends)}; "
                    f"copy its data in {cloud.TITLE}'s console, and {fix}"
                ) from None
            raise CloudError(f"the machine cannot run now ({error}); try later, or {fix}") from None
        lost = "" if keeps_files else ", and its own disk is lost"
        self._report.warn(f"{before.id} was taken away ({error}); it is replaced{lost}")
        if cloud.RENTS_BESIDE:
            self._outgoing = before.id
        else:
            self._choose()  # raises if there is no other
            removal.destroy(cloud, before.id, self._report)
        return self.obtain()

    def _has_files_elsewhere(self) -> bool:
        """Says whether all that outlasts a stop lies on a volume, which the next machine gets."""
        order = self._order
        if not order.machine.LASTING_FOLDER:
            return False
        return bool(order.volume or self._cloud.lasting_disk(order, order.token))

    def _keep_only(self, instance_id: str | None, found: list[Instance]) -> None:
        for other in found:
            if other.id != instance_id:
                if other.id != self._outgoing:
                    self._report.warn(f"deleting the machine {other.id}, which an earlier try left")
                removal.destroy(self._cloud, other.id, self._report)

    def _adopt(self) -> str | None:
        found = [i for i in self._cloud.carrying(self._order.token) if i.id != self._outgoing]
        wanted = (self._order.token, self._order.shape_id)
        usable = [i for i in found if i.mark == wanted and i.state != "deleting"]
        best = min(
            usable, key=lambda i: (i.state != "running", i.state != "starting"), default=None
        )
        self._keep_only(best.id if best else None, found)
        if best:
            self._report.note(f"adopting the machine {best.id}")
        return best.id if best else None

    def _choose(self) -> Offer:
        cloud = self._cloud
        with cloud.choosing:
            for oldest in (60, 0):
                offers = [
                    offer
                    for offer in suitable(cloud.offers(self._order, oldest), self._order)
                    if offer.id not in cloud.taken | self._sold_out
                    and offer.host not in self._bad_hosts
                ]
                if offers:
                    break
            # The next machine in the same data center is likely to land on the same bad host.
            offers.sort(key=lambda offer: offer.site in self._bad_hosts)
            offer = budget.reserve(offers, self._order, self._connect)
            if offer.host:
                cloud.taken.add(offer.id)
            return offer

    def _rent(self) -> str:
        refusals: list[str] = []
        lost_replies = 0
        while len(refusals) < _MOST_OFFERS:
            try:
                offer = self._choose()
            except NoStock as error:
                raise NoStock("; ".join([*refusals[-1:], error.message])) from None
            price = f" for {dollars(offer.usd_per_hour)} an hour" if offer.usd_per_hour else ""
            self._report.note(f"asking for {offer.text}{price}")
            try:
                return self._cloud.rent(offer, self._order)
            except NoStock as error:
                refusals.append(error.message)
                self._sold_out.add(offer.id)
                self._report.note(error.message)
                if error.leftover:
                    removal.destroy(self._cloud, error.leftover, self._report)
            except OutcomeUnknown:
                for _ in pace.polls(self._cloud.LISTING_SECONDS):
                    self._report.progress("no clear reply came; looking for the machine")
                    if adopted := self._adopt():
                        return adopted
                if (lost_replies := lost_replies + 1) == _MOST_LOST_REPLIES:
                    raise
        raise NoStock(f"{len(refusals)} offers were taken ({refusals[-1]}); try again")

    def _look(self, instance_id: str, oldest: float = pace.POLL_SECONDS / 2) -> Instance:
        for _ in pace.polls(self._cloud.LISTING_SECONDS):
            if instance := removal.look_up(self._cloud, instance_id, oldest):
                return instance
        raise BootFailed("it has vanished")

    def _await_running(self, instance_id: str, is_new: bool) -> Instance:
        due, was_down, is_accepted, has_moved = 0.0, False, False, False
        for waited in pace.polls(self._order.boot_seconds):
            instance = self._look(instance_id)
            if is_new and instance.host:
                self._bad_hosts.add(instance.host)  # should there be another try
            was_down = was_down or (instance.state != "running" and not is_new)
            if self._is_up(instance, was_down):
                return instance
            stays_down = is_new or not isinstance(self._cloud, SupportsParking)
            if instance.state in ("broken", "deleting") or (
                instance.state == "stopped" and stays_down
            ):
                raise BootFailed(f"{self._cloud.TITLE} reports {instance.status}")
            starting.expect_a_gpu(self._cloud, instance)
            if has_moved and instance.is_parked:
                raise NoStock(f"{self._cloud.TITLE} gave up starting it, so its GPU may be taken")
            has_moved = has_moved or (is_accepted and not starting.is_at_rest(instance))
            if instance.state == "stopped" and waited >= due:
                due = waited + _REPEAT_START_SECONDS
                self._report.note("starting the stopped machine, which bills again")
                with contextlib.suppress(OutcomeUnknown, Retryable):
                    SupportsParking.of(self._cloud).start(instance)
                    is_accepted = True
            self._report.progress(f"{instance.status} ({waited:.0f} s)")
        what = "SSH" if self._cloud.routes(instance, self._order) else "an address"
        lack = f", without {what}" if instance.state == "running" else ""
        raise BootFailed(f"it is still {instance.status}{lack} after timeouts.boot")

    def _is_up(self, instance: Instance, was_down: bool) -> bool:
        cloud = self._cloud
        if instance.state != "running" or not cloud.routes(instance, self._order):
            return False
        return not (was_down and isinstance(cloud, SupportsParking)) or cloud.answers(instance)

    def _bring_up(self, instance_id: str) -> Rented:
        def look() -> Instance:
            return self._await_running(instance_id, is_new=True)

        if mismatch := self._cloud.offer_mismatch(instance := look(), self._order):
            raise BootFailed(mismatch)
        self._cloud.configure(instance, self._order, self._report)
        way = first_login.find_way(self._cloud, look, self._order, self._report)
        if instance_id not in self._order.used and (defect := self._defect(way)):
            raise BootFailed(defect)
        # A killed `up` may have asked for a machine or a volume that only shows by then.
        pace.sleep(self._started + self._cloud.LISTING_SECONDS - pace.now())
        return self._finish(instance_id, way, was_resumed=False)

    def _finish(self, instance_id: str, way: SshEndpoint, was_resumed: bool) -> Rented:
        cloud, order = self._cloud, self._order
        self._keep_only(instance_id, self._cloud.carrying(self._order.token))
        cloud.settle(order, self._look(instance_id, pace.POLL_SECONDS), self._report)
        # Last, so that no volume is left billing for a machine that never worked.
        device = ""
        if order.volume:
            device = SupportsVolumes.of(cloud).attach_disk(instance_id, order, self._report)
        instance = self._look(instance_id, oldest=0 if device else pace.POLL_SECONDS)
        return Rented(instance_id, way, instance, device, was_resumed)


def followed(cloud: Cloud, instance: Instance, order: Order, way: SshEndpoint) -> SshEndpoint:
    """Returns the endpoint with the machine's present address, by the same route if it has it."""
    routes = cloud.routes(instance, order)
    if not (route := way.route if way.route in routes else next(iter(routes), None)):
        return way
    return SshEndpoint(route, first_login.address_of(cloud, instance, order, route), way.host_key)
