"""What a router and a node's watchdog say to each other.

The watchdog takes these three requests on a loopback port. Each is a POST of JSON, with the
router's API key as its bearer token, and each is answered with a `Standing`.
"""

from __future__ import annotations

from typing import TypedDict

from gpunode.common.scaling.spending import Interval

# Takes or renews the holder's lease, which keeps `idle` and other routers from parking the node.
LEASE = "/lease"
# Ends the holder's lease and, unless there is a `refusal`, drains the node before it answers. An
# owned host is then parked. A rented one stays drained for a while, for the router to park it.
PARK = "/park"
# Takes a lease, and undoes `PARK`: it starts an owned host's services, and lets requests through.
RESUME = "/resume"


class Ask(TypedDict):
    holder: str  # names one running router
    seconds: float  # how long its lease lasts; 0 holds none
    intervals: list[Interval]  # this month's, as far as the router knows them; may be empty


class Standing(TypedDict):
    refusal: str  # why it did not park or resume, as a clause; empty if it did
    is_parked: bool  # an owned host's services are stopped
    is_leaving: bool  # it is draining or drained for its parking, and grants no lease
    is_held: bool  # `gpunode park` parked it, and `gpunode resume` has not run since
    intervals: list[Interval]  # this month's, with those of the request merged in
