"""A stack's nodes with their engines and ports, before each gets its plan."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpunode.common.params.pools import Scale
from gpunode.plan.cluster import ClusterPlan, plan_cluster
from gpunode.plan.engines.resolved import ResolvedEngine, resolve_engine
from gpunode.plan.environment import Environment
from gpunode.plan.ports import Ports
from gpunode.spec.addresses import parse_destination
from gpunode.spec.engines import Engine
from gpunode.spec.hosts import Host
from gpunode.spec.loading.problems import KeyPath, Problems
from gpunode.spec.stack import Group, Stack
from gpunode.state.past import PastNode

GATEWAY = "_gateway"  # among the ports, where no engine can have this name
ROUTER, WATCHDOG = "_router", "_watchdog"  # likewise


def natural_order(name: str) -> list[str]:
    """Returns a sort key that puts chat-2 before chat-10."""
    return [part.zfill(64) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


@dataclass
class Draft:
    """One node while it is being planned."""

    name: str
    group_name: str
    group: Group
    host: Host
    engine_names: list[str] = field(default_factory=list)
    engines: list[ResolvedEngine] = field(default_factory=list)  # those without a problem
    ports: dict[tuple[str, str], int] = field(default_factory=dict)  # by engine and key
    cluster: ClusterPlan | None = None
    first_name: str = ""  # before any rename of its group
    past: PastNode | None = None
    runs_router: bool = False
    is_routed: bool = False  # whether a router on another node logs in to this one
    is_followed: bool = False  # whether a router asks its watchdog, for `scale` or a budget
    scale: Scale | None = None

    def is_a_worker(self, engine: str) -> bool:
        """Says whether the node serves this engine for a cluster's head, without an endpoint."""
        return bool(
            self.cluster and self.cluster.engine == engine and self.cluster.head != self.name
        )

    @property
    def path(self) -> KeyPath:
        return ["groups", self.group_name]

    @property
    def host_path(self) -> KeyPath:
        return [*self.path, "machine", "hosts", self.name]

    @property
    def is_local(self) -> bool:
        return self.group.machine.ON_THIS_MACHINE

    @property
    def served(self) -> list[str]:
        return [engine.name for engine in self.engines if not self.is_a_worker(engine.name)]

    @property
    def is_exposed(self) -> bool:
        """Whether anything is reached there without SSH."""
        mode, machine = self.group.access.mode, self.group.machine
        has_use = bool(self.served or self.runs_router or self.group.metrics or mode == "wireguard")
        return mode != "tunnel" and machine.HAS_OWN_KERNEL and has_use

    @property
    def has_gateway(self) -> bool:
        return self.group.metrics or (self.is_exposed and bool(self.served or self.runs_router))

    @property
    def watchdog_port(self) -> int | None:
        """The port on the node's loopback at which a router asks its watchdog."""
        return self.ports.get((WATCHDOG, "port"))

    def proxy_port(self, name: str) -> int:
        """Returns the port on the node of an engine's proxy, of `GATEWAY` or of `ROUTER`."""
        return self.ports.get((name, "port")) or self.ports[name, "local_port"]


def drafts_of(stack: Stack, problems: Problems) -> Iterator[Draft]:
    for group_name, group in sorted(stack.groups.items()):
        try:
            hosts = group.machine.nodes(group_name, group.count)
        except ValueError as error:
            problems.add(["groups", group_name, "count"], str(error))
            hosts = group.machine.nodes(group_name, None)
        drafts = [Draft(n, group_name, group, hosts[n]) for n in sorted(hosts, key=natural_order)]
        for draft in drafts:
            _resolve_engines(draft, stack, problems)
        _form_cluster(drafts, problems)
        yield from drafts


def _form_cluster(drafts: list[Draft], problems: Problems) -> None:
    if not drafts or any(len(draft.engines) < len(draft.engine_names) for draft in drafts):
        return  # an engine's own problem has been reported
    free = {"gpu_ids", "env", "install", "engine_port"}
    engines = {
        draft.name: {
            engine.name: engine.spec.model_dump(exclude=free) | {"gpus": len(engine.spec.gpu_ids)}
            for engine in draft.engines
            if engine.rules.TAKES_A_SHARE
        }
        for draft in drafts
    }
    cluster = plan_cluster(drafts[0].group, engines, [*drafts[0].path, "cluster"], problems)
    for draft in drafts:
        draft.cluster = cluster


def _resolve_engines(draft: Draft, stack: Stack, problems: Problems) -> None:
    device = "cpu" if draft.is_local else "gpu"
    for name in sorted({*draft.group.engines, *draft.host.engines}):
        engine, path = draft.group.engines.get(name, Engine()), draft.path
        override = draft.host.engines.get(name)
        if override is False:
            if name not in draft.group.engines:
                problems.add([*draft.host_path, "engines", name], "is not in the group; remove it")
            continue
        if override:
            engine, path = engine.overridden_by(override), draft.host_path
        draft.engine_names.append(name)
        path = [*path, "engines", name]
        if resolved := resolve_engine(name, engine, device, stack.presets, path, problems):
            draft.engines.append(resolved)


def refuse_doubles(drafts: list[Draft], problems: Problems) -> None:
    names: dict[str, Draft] = {}
    places: dict[object, Draft] = {}
    for draft in drafts:
        if (first := names.setdefault(draft.name.lower(), draft)) is not draft:
            problems.add(
                draft.path, f"{draft.name} is also a node of {first.group_name}; rename one"
            )
        elif address := draft.host.address:
            _, host, port = parse_destination(address)
            place = (host.lower(), port or 22, draft.host.jump, draft.host.ssh_config)
            if (first := places.setdefault(place, draft)) is not draft:
                fix = "make one node of them, with several engines"
                problems.add(draft.host_path, f"is the same host as {first.name}; {fix}")


def assign_ports(
    drafts: list[Draft], router_port: int | None, environment: Environment, problems: Problems
) -> int:
    """Fills in each draft's ports, and returns the port that a router would have on this machine.

    Written ones come first, so no derived one takes theirs. The router's and the watchdogs' come
    last, so that a new router, `scale` or budget moves no other.
    """
    here, salt = Ports(), f"{environment.project}/{environment.stack}"
    if router_port:
        here.reserve(router_port, "gpunode:router.port")
    routers: list[tuple[Draft, Ports]] = []
    watchdogs: list[tuple[Draft, Ports]] = []
    waiting: list[tuple[Draft, str, str, Ports]] = []
    gateways: list[tuple[Draft, str, str, Ports]] = []
    counted: dict[str, int] = {}
    for draft in drafts:
        there, access = here if draft.is_local else Ports(), draft.group.access
        first = access.proxy_port
        if draft.is_local and first and access.local_port not in (None, first):
            problems.add([*draft.path, "access"], "on local, port is local_port; keep one")
        if draft.runs_router:
            routers.append((draft, there))
        if draft.is_followed:
            watchdogs.append((draft, there))
        if draft.has_gateway:
            gateways.append((draft, GATEWAY, "local_port", here))
            gateways += [] if draft.is_local else [(draft, GATEWAY, "port", there)]
        if draft.is_exposed and access.mode == "https" and access.port:
            there.reserve(access.port, f"HTTPS on {draft.name}")
        first_local = access.local_port or (first if draft.is_local else None)
        for index, engine in enumerate(draft.engines):
            is_worker = draft.is_a_worker(engine.name)
            number = counted[draft.group_name] = counted.get(draft.group_name, -1) + (not is_worker)
            wanted = {
                "local_port": (first_local and first_local + number, here, [*draft.path, "access"]),
                "port": (first and first + index, there, [*draft.path, "access"]),
                "engine_port": (engine.spec.engine_port, there, engine.path),
            }
            if draft.is_local:
                del wanted["port"]
            elif is_worker:
                del wanted["local_port"]
            for key, (port, ports, path) in wanted.items():
                if not port:
                    waiting.append((draft, engine.name, key, ports))
                    continue
                draft.ports[engine.name, key] = port
                try:
                    ports.reserve(port, f"{key} of {engine.name} on {draft.name}")
                except ValueError as error:
                    problems.add([*path, key], str(error))
    for draft, name, key, ports in [*waiting, *gateways]:
        # A host's own ports follow from the engine alone, so renaming a node restarts nothing.
        scope = f"{salt}/{draft.first_name}" if ports is here else ""
        draft.ports[name, key] = ports.derive(f"{name}/{key}", scope)
    # It follows from no node's name, so the URL stays when the router moves.
    router_port = router_port or here.derive(f"{ROUTER}/local_port", salt)
    for draft, there in routers:
        draft.ports[ROUTER, "port"] = router_port if there is here else there.derive(ROUTER)
    for draft, there in watchdogs:
        scope = f"{salt}/{draft.first_name}" if there is here else ""
        draft.ports[WATCHDOG, "port"] = there.derive(WATCHDOG, scope)
    return router_port
