"""Rents through a list's entries until a machine lets us in, with never two for one node.

No entry is tried before every cloud that may have been asked is known to have no machine of the
node's. So at any moment at most one cloud has any.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gpunode.clouds import Connect, pace
from gpunode.clouds.alternatives import claims, prospects
from gpunode.clouds.base import Cloud, Instance, Report
from gpunode.clouds.errors import CloudError, InvalidRequest, NoMoney, NoStock
from gpunode.spec.providers import registry
from gpunode.state.rental import Rental
from gpunode.state.resources.base import load
from gpunode.state.resources.choice import CloudClaim, Decision, Survey

_CLEAR_REFUSALS = (NoStock, NoMoney, InvalidRequest)  # no machine can show up after these


@dataclass(frozen=True)
class Member:
    """One node to rent for."""

    token: str
    survey: Survey
    rentals: dict[str, Rental]  # by entry, in the order of the list
    rent: Callable[[str, str], None]  # takes an entry and its cloud's account
    staying: str = ""  # the id of a machine that it has
    give_up: Callable[[], None] | None = None  # deletes that, if no entry describes it
    kept_on: str = ""  # the provider on which its disks hold data

    @property
    def asked(self) -> list[CloudClaim]:
        return [claim for claim in self.survey["claims"] if claim["was_asked"]]


@contextlib.contextmanager
def _stopping(claim: CloudClaim) -> Iterator[None]:
    try:
        yield
    except CloudError as error:
        raise CloudError(
            f"{error}. No other entry is tried, since {registry.spec_of(claim['provider']).TITLE} "
            "may have a machine of this node's that bills; pulumi up goes on with it, and pulumi "
            "destroy deletes it"
        ) from None


class Chooser:
    """Chooses once, for one node or for all nodes of a cluster."""

    def __init__(self, members: list[Member], connect: Connect, report: Report) -> None:
        self._members, self._connect, self._report = members, connect, report
        self._rentals = members[0].rentals
        self._started = pace.now()
        self._reasons: dict[str, str] = {}  # by entry

    def choose(self) -> Decision:
        """Returns a failure only if no new machine is left. Where that is not sure, it raises."""
        entries = self._possible()
        adopted = self._clear_up()
        entries.sort(key=lambda entry: entry != adopted)
        if has_any := bool(adopted or any(map(self._has_offers, entries))):
            for member in self._members:
                if member.give_up:
                    member.give_up()
            for entry in entries:
                if entry not in self._reasons and self._try(entry, entry == adopted):
                    provider = self._rentals[entry].provider
                    return {"entry": entry, "provider": provider, "failure": ""}
        lines = [f"{prospects.entry_name(e, r)}: {self._reasons[e]}" for e, r in self._listed()]
        if not has_any and any(member.give_up for member in self._members):
            lines.append("The old machine is kept.")
        if lines and (provider := self._members[0].kept_on):
            title = registry.spec_of(provider).TITLE
            lines.append(f"Its disk ties the node to {title}; disposable: true there gives it up.")
        return {"entry": "", "provider": "", "failure": "\n".join(lines)}

    def _listed(self) -> list[tuple[str, Rental]]:
        return sorted(self._rentals.items(), key=lambda item: int(item[0]))

    def _pass_over(self, entry: str, reason: str) -> None:
        self._reasons[entry] = " ".join(reason.split())
        name = prospects.entry_name(entry, self._rentals[entry])
        self._report.warn(f"{name} is passed over: {self._reasons[entry]}")

    def _strays(self, member: Member) -> Iterator[tuple[CloudClaim, Instance]]:
        for claim in member.asked:
            with _stopping(claim):
                found = claims.cloud_of(claim, self._connect).carrying(member.token)
            yield from ((claim, one) for one in found if one.id != member.staying)

    def _entry_of(self, member: Member, claim: CloudClaim, instance: Instance) -> str | None:
        """Returns the entry that a machine of an earlier run was rented for, if it is of use."""
        for entry, rental in member.rentals.items() if instance.state != "deleting" else ():
            is_there = (rental.provider, rental.place) == (claim["provider"], claim["place"])
            if is_there and instance.mark == (member.token, rental.shape_id):
                return None if rental.machine.PLUGIN or entry in self._reasons else entry
        return None

    def _adoptable(self) -> str | None:
        """Waits for what an earlier run has asked for, which a cloud may list late."""
        asked = [claim for member in self._members for claim in member.asked]
        if not (asked and self._rentals):
            return None
        seconds = max(self._cloud_of(claim).LISTING_SECONDS for claim in asked)
        for _ in pace.polls(seconds):
            found = [
                [*filter(None, (self._entry_of(member, *one) for one in self._strays(member)))]
                for member in self._members
            ]
            if all(found):
                break
            self._report.progress("looking for a machine that an earlier up asked for")
        return next((entries[0] for entries in found if entries), None)

    def _cloud_of(self, claim: CloudClaim) -> Cloud:
        with _stopping(claim):
            return claims.cloud_of(claim, self._connect)

    def _clear_up(self) -> str | None:
        """Deletes what earlier runs left, except on the cloud of the entry that it returns."""
        adopted = self._adoptable()
        for member in self._members:
            own = adopted and claims.claim_for(member.asked, member.rentals[adopted])
            for claim in member.asked:
                cloud = self._cloud_of(claim)
                if own and cloud is self._cloud_of(own):
                    continue  # renting there deletes all but one
                # A machine that was found proves that no later call was made.
                until = 0 if adopted else self._started + cloud.LISTING_SECONDS
                self._clear(member, claim, until)
        return adopted

    def _clear(self, member: Member, claim: CloudClaim, until: float) -> None:
        cloud = self._cloud_of(claim)
        with _stopping(claim):
            claims.clear(cloud, member.token, until, self._report, member.staying)
            if claim["provider"] != member.kept_on and not cloud.carrying(member.token, 60):
                claims.drop_volume(cloud, claim, self._report, is_choosing=True)
                cloud.cleanup(load(Rental, claim["rental"]), member.token)

    def _possible(self) -> list[str]:
        """Returns the entries that may be asked, and notes the reasons against the others."""
        tied = next(filter(None, (member.survey["tied"] for member in self._members)), None)
        for entry, rental in self._listed():
            refusals = (member.survey["refusals"].get(entry) for member in self._members)
            if refusal := next(filter(None, refusals), None):
                self._reasons[entry] = refusal  # the program has warned of it
            elif tied and entry not in tied and rental.volume:
                where = prospects.entry_name(tied[0], self._rentals[tied[0]])
                self._reasons[entry] = (
                    f"the volume {rental.volume.name} ties the node to {where}; to move it, "
                    "remove that entry, or delete the volume with gpunode audit"
                )
        return [entry for entry, _ in self._listed() if entry not in self._reasons]

    def _has_offers(self, entry: str) -> bool:
        """Only reads, so that any failure here leaves nothing to look for."""
        rental = self._rentals[entry]
        try:
            prospects.best_offer(self._connect(rental.provider, rental.place), rental)
        except CloudError as error:
            self._pass_over(entry, error.message)
        return entry not in self._reasons

    def _try(self, entry: str, is_adopted: bool) -> bool:
        if not (is_adopted or self._has_offers(entry)):
            return False
        if self._rentals[entry].machine.PLUGIN:
            return True  # the resources that follow make its parts, and then its machine
        own = [claims.claim_for(m.survey["claims"], m.rentals[entry]) for m in self._members]
        pairs = [(member, claim) for member, claim in zip(self._members, own, strict=True) if claim]
        assert len(pairs) == len(own)  # or else the survey has refused the entry
        with ThreadPoolExecutor(len(pairs)) as threads:
            tries = [threads.submit(m.rent, entry, claim["account"]) for m, claim in pairs]
        if not (errors := [error for one in tries if (error := one.exception())]):
            return True
        if faults := [error for error in errors if not isinstance(error, CloudError)]:
            raise faults[0]
        is_clear = all(isinstance(error, _CLEAR_REFUSALS) for error in errors)
        until = 0 if is_clear else pace.now() + self._cloud_of(pairs[0][1]).LISTING_SECONDS
        try:
            for member, claim in pairs:
                self._clear(member, claim, until)
        except CloudError as error:
            name = prospects.entry_name(entry, self._rentals[entry])
            raise CloudError(f"{name}: {errors[0]}. Then {error}") from None
        self._pass_over(entry, str(errors[0]))
        return False
