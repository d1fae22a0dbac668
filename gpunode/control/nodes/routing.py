"""Asks the stack's router for its load, and for what it is doing with each node."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypedDict

from gpunode.common.errors import GpunodeError
from gpunode.control import clients, present
from gpunode.control.state import State

if TYPE_CHECKING:
    from gpunode.control.way import Way

_ANSWER_SECONDS = 10
_NOT_RUNNING = "it is not running; start it with gpunode router"


class Replica(TypedDict):
    node: str
    running: int


class PoolNode(TypedDict):
    node: str
    state: str  # unknown, parked, waking, running, parking or gone
    doing: str  # a clause, which may be empty


class Pool(TypedDict):
    group: str
    load: int  # the requests that run or wait
    wanted: int
    count: int
    nodes: list[PoolNode]


class PoolLoad(TypedDict):
    group: str
    load: int
    wanted: int
    count: int


class Role(TypedDict):
    """How the router sees one node."""

    running: int  # requests
    state: str | None  # these three are None outside a pool
    doing: str | None
    pool: PoolLoad | None


@dataclass(frozen=True)
class Routing:
    url: str = ""
    problem: str = ""  # why it tells nothing
    held: int = 0  # the requests that wait for a node
    replicas: list[Replica] = field(default_factory=list)
    pools: list[Pool] = field(default_factory=list)

    @property
    def running(self) -> int:
        return sum(replica["running"] for replica in self.replicas)

    def role_of(self, node: str) -> Role | None:
        own = [replica["running"] for replica in self.replicas if replica["node"] == node]
        role: Role = {"running": sum(own), "state": None, "doing": None, "pool": None}
        for pool in self.pools:
            for member in (member for member in pool["nodes"] if member["node"] == node):
                load = PoolLoad(
                    group=pool["group"],
                    load=pool["load"],
                    wanted=pool["wanted"],
                    count=pool["count"],
                )
                return role | {"state": member["state"], "doing": member["doing"], "pool": load}
        return role if own else None


class RouterLine:
    """Keeps one way to the router open for any number of questions. The caller closes it."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._way: Way | None = None

    def close(self) -> None:
        if way := self._way:
            self._way = None
            way.close()

    def _open(self) -> "Way":
        from gpunode.control.way import Way  # late, since most stacks have no router

        homes = [node for node in self._state.nodes.values() if node.router_step and node.claim]
        state = present.look(self._state, homes)
        if reason := clients.why_no_router(state):
            raise GpunodeError(reason)
        profile = clients.running_profile(state)
        assert profile.router
        profile.api_key = state.router_key if profile.router.node else state.status_key
        return Way(profile, profile.router)

    def ask(self) -> Routing | None:
        """Returns None if the stack has no router. A question wakes nothing, and is no use."""
        if not self._state.router:
            return None
        try:
            way = self._way = self._way or self._open()
        except GpunodeError as error:
            return Routing(problem=error.message)
        found = _asked(way)
        if found.problem:
            self.close()  # its node may have moved
        return found


def _asked(way: "Way") -> Routing:
    import httpx

    from gpunode.control.way import refusal_of

    url, is_here = way.endpoint.url, not way.endpoint.node
    try:
        way.origin(_ANSWER_SECONDS)
        with way.http(_ANSWER_SECONDS) as http:
            if is_here:  # while it does not run, another program may have its port
                unkeyed = http.get("/healthz", headers={"Authorization": ""})
                if unkeyed.headers.get("Server") != "gpunode":
                    return Routing(url, "another program has its port; end that program")
            answer = http.get("/_router/status", params={"cached": 1})
        if answer.status_code != 200:
            raise GpunodeError(refusal_of(answer))
        told = answer.json()
        return Routing(url, "", told.get("held", 0), told["replicas"], told.get("pools", []))
    except (httpx.HTTPError, GpunodeError, ValueError, KeyError) as error:
        if is_here and isinstance(error, httpx.ConnectError):
            return Routing(url, _NOT_RUNNING)
        return Routing(url, error.message if isinstance(error, GpunodeError) else "it is silent")
