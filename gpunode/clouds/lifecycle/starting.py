"""Starts a stopped machine with one call, and parks it again if it does not come up."""

from collections.abc import Callable

from gpunode.clouds import pace
from gpunode.clouds.base import Cloud, Instance, Report
from gpunode.clouds.capabilities import SupportsParking
from gpunode.clouds.errors import (
    BadKey,
    BootFailed,
    CloudError,
    Gone,
    NoMoney,
    NoStock,
    OutcomeUnknown,
    Retryable,
)
from gpunode.clouds.lifecycle.parking import Find
from gpunode.clouds.pricing import expiry

_SHARED_SECONDS = 1  # how old an answer may be that another node's thread has fetched
_QUEUE_SECONDS = 30  # a start that has no GPU by then may wait for weeks
_LAG_SECONDS = 60  # how long a cloud may take to show what it has agreed to
_ROUTE_SECONDS = 20  # how long the usual route is waited for while a slower one is there
_REPEAT_SECONDS = 5
_MOST_LOST_REPLIES = 4


def is_at_rest(instance: Instance) -> bool:
    return instance.state == "stopped" and not instance.transition


def expect_a_gpu(cloud: Cloud, instance: Instance) -> None:
    if instance.transition == "stranded":
        raise NoStock(f"the machine's GPU is taken, so {cloud.TITLE} started it without one")


class Start:
    """One wake of one machine. Another router or an `up` may be starting it at the same time."""

    def __init__(
        self,
        cloud: SupportsParking,
        find: Find,
        address: Callable[[Instance, bool], str | None],
        park: Callable[[], None],
        report: Report,
    ) -> None:
        """`address` gives that of the usual route, or if its flag is set, of any route."""
        self._cloud, self._find, self._address = cloud, find, address
        self._park, self._report = park, report
        self._since: dict[str, float] = {}  # when each thing was first seen
        self._due = pace.now()  # of the next call
        self._lost_replies = 0
        self._is_accepted = self._has_moved = self._is_reconnected = False

    def run(self, route: str, seconds: float) -> Instance:
        instance = self._existing(self._find(0))
        was_down = instance.state in ("stopped", "starting")
        try:
            for waited in pace.polls(seconds, pace.QUICK_POLL_SECONDS):
                if waited:
                    instance = self._again(instance)
                if instance.state == "running" and self._is_reachable(instance, route):
                    return instance
                self._push(instance)
                self._report.progress(f"{instance.status} ({waited:.0f} s)")
            what = "SSH" if self._address(instance, True) else "an address"
            lack = f", without {what}," if instance.state == "running" else ""
            raise BootFailed(f"the machine is still {instance.status}{lack} after timeouts.boot")
        except CloudError as error:
            if was_down and not isinstance(error, Gone):
                self._give_up(error)
            raise

    def _existing(self, instance: Instance | None) -> Instance:
        if not instance or instance.state == "deleting":
            raise Gone(f"the machine is gone from {self._cloud.TITLE}; pulumi up makes another")
        return instance

    def _again(self, last: Instance) -> Instance:
        """Outlasts a cloud's bad minute, since the machine goes on starting meanwhile."""
        try:
            found = self._find(_SHARED_SECONDS)
        except BadKey:
            raise
        except CloudError as error:
            self._report.progress(error.message)
            self._since.clear()  # nothing is known to have lasted
            self._due = max(self._due, pace.now() + _REPEAT_SECONDS)
            return last
        return self._existing(found)

    def _lasts(self, what: str, seconds: float) -> bool:
        return pace.now() - self._since.setdefault(what, pace.now()) >= seconds

    def _is_reachable(self, instance: Instance, route: str) -> bool:
        takes_any = not instance.transition or self._lasts("no route", _ROUTE_SECONDS)
        if self._address(instance, takes_any):
            return self._cloud.answers(instance)
        if not self._is_reconnected and self._lasts("no address", _LAG_SECONDS):
            self._is_reconnected = True
            try:
                self._cloud.reconnect(instance, route)
            except CloudError as error:  # the address may be on its way after all
                self._report.warn(f"it got no address: {error}")
        return False

    def _push(self, instance: Instance) -> None:
        """Does what brings the machine nearer to running, or raises why it will not run."""
        title, status = self._cloud.TITLE, instance.status
        may_have_asked = self._is_accepted or self._lost_replies > 0
        expect_a_gpu(self._cloud, instance)
        if instance.state == "broken":
            raise BootFailed(f"{title} reports the machine as {status}; see its console")
        if is_at_rest(instance):
            if self._has_moved:
                raise NoStock(f"{title} gave up starting the machine, so its GPU may be taken")
            if not self._is_accepted:
                self._ask(instance)
            elif self._lasts("no move", _LAG_SECONDS):
                raise BootFailed(f"{title} took the start, but the machine stays {status}")
            return
        self._has_moved = self._has_moved or may_have_asked
        if instance.transition == "queued":
            if self._lasts("queue", _QUEUE_SECONDS):
                raise NoStock(f"the machine's GPU is taken, so {title} only queues its start")
            return
        is_stuck = instance.state == "stopped" and self._lasts("stuck", _LAG_SECONDS)
        if is_stuck and not self._is_accepted:  # as after a crash
            self._ask(instance)

    def _ask(self, instance: Instance) -> None:
        if pace.now() < self._due:
            return
        if "asked" not in self._since:
            self._since["asked"] = pace.now()
            self._report.note("starting the machine")
        try:
            self._cloud.start(instance)
            self._is_accepted = True
        except NoStock as error:
            if instance.ends and expiry.has_passed(instance.ends):
                raise NoStock(expiry.notice(self._cloud, instance.ends)) from None
            raise NoStock(f"the machine's GPU is taken ({error.message.rstrip('.')})") from None
        except OutcomeUnknown:
            self._lost_replies += 1
            if self._lost_replies == _MOST_LOST_REPLIES:
                raise
        except Retryable as error:
            self._report.progress(error.message)
        except (BadKey, NoMoney):
            raise
        except CloudError:
            if is_at_rest(self._existing(self._find(0))):
                raise  # otherwise it was refused because another has just started it
        self._due = pace.now() + _REPEAT_SECONDS

    def _give_up(self, error: CloudError) -> None:
        """A start that stays queued, or ends late, would bill with nobody to use the machine."""
        try:
            self._park()
        except CloudError as other:
            reason = other.message.partition("; ")[0]
            raise type(error)(
                f"{error.message}. It may bill, since parking it failed too ({reason}); "
                "run gpunode park"
            ) from None
