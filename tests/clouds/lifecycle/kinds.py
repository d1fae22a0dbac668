"""What the tests of the lifecycles must know of each simulated cloud. A new cloud is one entry."""

from typing import NamedTuple

import pytest

from gpunode.spec.providers import registry


class Kind(NamedTuple):
    fixture: str
    other_shape: dict  # keys that need another machine than `nodes.MACHINES` gets
    # The cases of the interruptions: a group's keys, and its machine's.
    cases: tuple[tuple[dict, dict], ...] = (({}, {}),)
    unsure: tuple[str, ...] = ()  # switches of which either position may be the truth
    no_money: str = "no_money"
    no_money_advice: str = "add credit to the account"
    edits_labels: bool = True
    lists: int = 1  # that a refresh reads
    # Where it can park.
    prices: tuple[float, float] = (0, 0)  # running, and parked
    balance_lasts: str = ""
    wake_lag: float = 1.1  # how late its rate limit lets a start be noticed


_VOLUME = {"volume": {"size_gb": 10, "keep": False}}
KINDS = {
    "hyperstack": Kind(
        "hyperstack",
        {"flavor": "n3-H100x1"},
        cases=((_VOLUME, {}),),
        unsure=("duplicate_name_refused",),
        prices=(1.00672, 0.009677),
        balance_lasts="$50.00 lasts 2d1h",
    ),
    "lambda": Kind(
        "lambda_cloud",
        {"gpu": "H100"},
        cases=((_VOLUME, {}),),
        unsure=("duplicate_name_refused", "key_in_use_refused", "terminated_lingers"),
        no_money="quota_exceeded",
        no_money_advice="raise the account's quota",
    ),
    "runpod": Kind(
        "runpod",
        {"gpu": "L40S"},
        cases=(({}, {}), (_VOLUME, {}), ({}, {"region": "US-TX-4"})),
        unsure=(
            "deleted_pod_lingers",
            "new_pod_not_found",
            "volume_in_use_is_deleted",
            "slashes_dropped",
            "graphql_gone",
        ),
        edits_labels=False,
        lists=2,
        prices=(0.699863, 0.005753),
        balance_lasts="$25.00 lasts 1d11h",
        wake_lag=1.3,
    ),
    "vast": Kind(
        "vast", {"disk_gb": 80}, prices=(0.4125, 0.0125), balance_lasts="$25.00 lasts 2d12h"
    ),
}
PARKING = [name for name in KINDS if registry.spec_of(name).CAN_PARK]
EVERY_CLOUD = pytest.mark.parametrize("cloud", KINDS, indirect=True)
_OFF = ("HIBERNATED", "EXITED", "stopped")


def simulator(request, name):
    found = request.getfixturevalue(KINDS[name].fixture)
    found.name, found.kind = name, KINDS[name]
    return found


def status(cloud):
    """Returns that of the cloud's only machine, in the cloud's words."""
    [found] = cloud.machines()
    return found.get("status") or found["intended_status"]


def is_parked(cloud):
    return status(cloud) in _OFF
