"""Many streams through the router, beside LiteLLM's proxy and the engine alone."""

from collections.abc import Iterator

from benchmarks import meter
from benchmarks.figures import Figure
from benchmarks.lab import Lab, expect
from benchmarks.streams import load, servers, stand_in

_AT_ONCE, _CROWD = 200, 2000
_EACH = 2
_IN_ALL = 10_000
_ALONE, _ROUTER, _LITELLM = "the engine alone", "the router", "LiteLLM"
_ENGINE = "the stand-in"


def _expect_usage(router: servers.Server, *results: load.Result) -> None:
    streams = 1 + sum(len(result.times) for result in results)  # with the one that warmed it up
    sent = streams * (stand_in.PROMPT_TOKENS + len(stand_in.WORDS))
    counted = servers.tokens_counted(router)
    # A lost stream may have been counted in part.
    is_right = counted >= sent if any(result.lost for result in results) else counted == sent
    expect(is_right, f"the router counted {counted} tokens of {sent}")


def beside_litellm(lab: Lab) -> Iterator[Figure]:
    engine = servers.engine(lab)
    caddy = servers.caddy(lab, engine)
    router, litellm = servers.router(lab, [caddy], stand_in.MODEL), servers.litellm(lab, caddy)
    load.warm_up(caddy.port, router.port, litellm.port)
    node = {"Caddy": caddy.pid, _ENGINE: engine.pid}
    with_router = {_ROUTER: router.pid, **node}

    alone = load.run(_ALONE, caddy.port, _AT_ONCE, _EACH, node)
    ours = load.run(_ROUTER, router.port, _AT_ONCE, _EACH, with_router)
    theirs = load.run(_LITELLM, litellm.port, _AT_ONCE, _EACH, {_LITELLM: litellm.pid, **node})
    their_memory = meter.family_peak_mb(litellm.pid)
    long = load.run("the router, for long", router.port, _AT_ONCE, _IN_ALL // _AT_ONCE, with_router)
    memory = meter.family_peak_mb(router.pid)
    _expect_usage(router, ours, long)

    what = f"{_AT_ONCE} streams through the router"
    yield Figure(what, ours.seconds, peer=_ALONE, theirs=alone.seconds, at_most=1.05)
    yield Figure(what, ours.seconds, peer=_LITELLM, theirs=theirs.seconds)
    cost, their_cost = ours.milliseconds_a_stream(_ROUTER), theirs.milliseconds_a_stream(_LITELLM)
    yield Figure("The same: CPU time a stream", cost, "ms", _LITELLM, their_cost, at_most=1 / 3)
    yield Figure("The same: memory", memory, "MB", _LITELLM, their_memory, at_most=1 / 3)
    yield Figure("The same: memory", memory, "MB", at_most=150)
    streams, lost = _IN_ALL + _AT_ONCE * _EACH, ours.lost + long.lost
    yield Figure(f"The same: lost of {streams:,}", lost, "streams", at_most=0)


def crowded(lab: Lab) -> Iterator[Figure]:
    """Leaves Caddy out. It has a node's cores in real use, and here it would fill the router's."""
    engine = servers.engine(lab)
    router = servers.router(lab, [engine], stand_in.MODEL)
    load.warm_up(router.port)

    node = {_ENGINE: engine.pid}
    alone = load.run(_ALONE, engine.port, _CROWD, _EACH, node)
    ours = load.run(_ROUTER, router.port, _CROWD, _EACH, {_ROUTER: router.pid, **node})
    _expect_usage(router, ours)

    what = f"{_CROWD:,} streams through the router"
    yield Figure(what, ours.seconds, peer=_ALONE, theirs=alone.seconds)
    for name in ours.cpu:
        share = ours.percent_of_a_core(name)
        beside = alone.percent_of_a_core(name) if name in alone.cpu else None
        yield Figure(f"The same: share of a core, {name}", share, "%", _ALONE, beside)
    yield Figure("The same: the router's memory", meter.family_peak_mb(router.pid), "MB")
    yield Figure(f"The same: lost of {_CROWD * _EACH:,}", ours.lost, "streams")
