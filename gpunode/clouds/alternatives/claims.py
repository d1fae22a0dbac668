"""Claims the clouds that a Choice may ask, and clears a cloud of what a node has left there."""

from collections.abc import Iterable, Mapping

from gpunode.clouds import Connect, pace
from gpunode.clouds.alternatives import prospects
from gpunode.clouds.base import Cloud, Report
from gpunode.clouds.capabilities import SupportsVolumes
from gpunode.clouds.errors import CloudError
from gpunode.clouds.lifecycle import removal
from gpunode.state.rental import Rental, dollars
from gpunode.state.resources.base import dump, load
from gpunode.state.resources.choice import CloudClaim, Survey


def claim_for(claims: Iterable[CloudClaim], rental: Rental) -> CloudClaim | None:
    where = (rental.provider, rental.place)
    return next((one for one in claims if (one["provider"], one["place"]) == where), None)


def new_claim(rental: Rental, account: str, owns_volume: bool, was_asked: bool) -> CloudClaim:
    return {
        "provider": rental.provider,
        "place": rental.place,
        "account": account,
        "rental": dump(rental, exclude={"load"}, exclude_defaults=True),
        "owns_volume": owns_volume,
        "was_asked": was_asked,
    }


def survey(
    entries: Mapping[str, Rental],
    carried: list[CloudClaim],
    volume_ids: Mapping[str, str],
    connect: Connect,
) -> Survey:
    """Claims each cloud that takes our key. One that does not is never asked for a machine."""
    found: Survey = {"claims": list(carried), "refusals": {}, "tied": []}
    for entry, rental in entries.items():
        if rental.machine.PLUGIN:  # its own resources claim it, before they ask for anything
            continue
        try:
            cloud = connect(rental.provider, rental.place)
            cloud.instances(60)  # not every cloud has an account to ask about
            account = cloud.account()
            disk = prospects.volume_of(cloud, rental, volume_ids.get(rental.provider))
            is_in_reach = prospects.is_in_reach(cloud, disk, rental)
        except CloudError as error:
            found["refusals"][entry] = error.message
            continue
        if not (claim := claim_for(found["claims"], rental)):
            found["claims"].append(claim := new_claim(rental, account, not disk, False))
        if is_in_reach and not claim["owns_volume"]:
            found["tied"].append(entry)
    return found


def cloud_of(claim: CloudClaim, connect: Connect) -> Cloud:
    cloud = connect(claim["provider"], claim["place"])
    cloud.expect_account(claim["account"])
    return cloud


def clear(cloud: Cloud, token: str, until: float, report: Report, staying: str = "") -> None:
    """Destroys each machine with the token that shows before the time `until`."""
    for _ in pace.polls(float("inf")):
        asked = pace.now()
        for instance in cloud.carrying(token):
            if instance.id != staying:
                report.warn(f"deleting the machine {instance.id} on {cloud.TITLE}")
                removal.destroy(cloud, instance.id, report)
        if asked >= until:
            return
        report.progress(f"making sure that {cloud.TITLE} has no machine left")


def drop_volume(cloud: Cloud, claim: CloudClaim, report: Report, is_choosing: bool = False) -> None:
    """Sees to a volume that a try has made. A list may have hidden it before, so `keep` holds.

    The exception is one that this run has created while it `is_choosing`, before any step.
    """
    rental = load(Rental, claim["rental"])
    if not (rental.volume and claim["owns_volume"]):
        return
    if not (disk := prospects.volume_of(cloud, rental)):
        return
    volumes = SupportsVolumes.of(cloud)
    if not rental.volume.keep or (is_choosing and volumes.has_made(disk)):
        volumes.delete_disk(disk.id, report)
    else:
        report.warn(
            f"{disk.name} on {cloud.TITLE} is kept, and bills {dollars(disk.usd_per_hour)} an "
            f"hour; gpunode audit --delete {rental.provider}:volume:{disk.id} deletes it"
        )
