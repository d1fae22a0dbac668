"""Turns a stack's configuration into the plans of its nodes."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpunode.plan.custom import custom_steps, secret_named
from gpunode.plan.login import Login
from gpunode.plan.needs import Needs
from gpunode.plan.nodes import BASE, EndpointPlan, NodePlan, StepPlan
from gpunode.plan.ports import Ports
from gpunode.plan.renting import allowed_sources, on_a_volume, plan_rental, refuse_clashes
from gpunode.plan.serving import ResolvedEngine, download_sources, engine_steps, resolve_engine
from gpunode.plan.setting import Setting, tool_settings
from gpunode.spec.addresses import parse_destination
from gpunode.spec.engines import Engine
from gpunode.spec.hosts import Host
from gpunode.spec.load import look_up, read_stack
from gpunode.spec.problems import KeyPath, Problems
from gpunode.spec.stack import MOST_NODES, Group, Stack

_PROXY_GB = 0.3


@dataclass(frozen=True)
class FleetPlan:
    clients: list[str]
    nodes: list[NodePlan]
    warnings: list[str]
    allow_from: list[str] = field(default_factory=list)  # empty if no firewall needs it
    # The clouds' credentials, for `gpunode.clouds.connect`.
    cloud_keys: dict[str, str | None] = field(default_factory=dict, repr=False)


def plan_fleet(
    config: Mapping[str, Any], secret_keys: Collection[str], setting: Setting
) -> FleetPlan:
    """Raises a SpecError with all that is wrong."""
    problems = Problems()
    stack = read_stack(config, secret_keys, problems)
    drafts = list(_drafts(stack, problems))
    if len(drafts) > MOST_NODES:
        problems.add(["groups"], f"has {len(drafts)} nodes; split it into stacks of {MOST_NODES}")
        problems.raise_if_any()
    _refuse_doubles(drafts, problems)
    _assign_ports(drafts, setting, problems)
    nodes = [_plan_node(draft, stack, setting, problems) for draft in drafts]
    rentals = [node.rental for node in nodes if node.rental]
    refuse_clashes(rentals, problems)
    sources = allowed_sources(stack, setting, problems)
    problems.raise_if_any()
    keys = {key: value for key, value in stack if key.endswith("_api_key")}
    keys |= {key: look_up(config, key) for key in config if key.startswith("openstack:")}
    return FleetPlan(sorted(stack.clients), nodes, problems.warnings, sources, keys)


def node_names(groups: Any) -> set[str]:
    """The nodes of a `gpunode:groups` value, as far as it is valid."""
    ignored = Problems()
    stack = read_stack({"gpunode:groups": groups}, (), ignored)
    return {draft.name for draft in _drafts(stack, ignored)}


def natural_order(name: str) -> list[str]:
    """Puts chat-2 before chat-10."""
    return [part.zfill(64) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


@dataclass
class _Draft:
    name: str
    group_name: str
    group: Group
    host: Host
    engine_names: list[str] = field(default_factory=list)
    engines: list[ResolvedEngine] = field(default_factory=list)  # those without a problem
    ports: dict[tuple[str, str], int] = field(default_factory=dict)  # by engine and key

    @property
    def path(self) -> KeyPath:
        return ["groups", self.group_name]

    @property
    def host_path(self) -> KeyPath:
        return [*self.path, "machine", "hosts", self.name]

    @property
    def is_local(self) -> bool:
        return self.group.machine.ON_THIS_MACHINE


def _drafts(stack: Stack, problems: Problems) -> Iterator[_Draft]:
    for group_name, group in sorted(stack.groups.items()):
        try:
            hosts = group.machine.nodes(group_name, group.count)
        except ValueError as error:
            problems.add(["groups", group_name, "count"], str(error))
            hosts = group.machine.nodes(group_name, None)
        for name in sorted(hosts, key=natural_order):
            draft = _Draft(name, group_name, group, hosts[name])
            _resolve_engines(draft, problems)
            yield draft


def _resolve_engines(draft: _Draft, problems: Problems) -> None:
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
        if resolved := resolve_engine(name, engine, device, [*path, "engines", name], problems):
            draft.engines.append(resolved)


def _refuse_doubles(drafts: list[_Draft], problems: Problems) -> None:
    names: dict[str, _Draft] = {}
    places: dict[object, _Draft] = {}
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


def _assign_ports(drafts: list[_Draft], setting: Setting, problems: Problems) -> None:
    """Written ports come first, so that a derived one never takes theirs."""
    here, salt = Ports(), f"{setting.project}/{setting.stack}"
    waiting: list[tuple[_Draft, str, str, Ports]] = []
    counted: dict[str, int] = {}
    for draft in drafts:
        there, access = here if draft.is_local else Ports(), draft.group.access
        if draft.is_local and access.port and access.local_port not in (None, access.port):
            problems.add([*draft.path, "access"], "on local, port is local_port; keep one")
        first_local = access.local_port or (access.port if draft.is_local else None)
        for index, engine in enumerate(draft.engines):
            number = counted[draft.group_name] = counted.get(draft.group_name, -1) + 1
            wanted = {
                "local_port": (first_local and first_local + number, here, [*draft.path, "access"]),
                "port": (access.port and access.port + index, there, [*draft.path, "access"]),
                "engine_port": (engine.spec.engine_port, there, engine.path),
            }
            if draft.is_local:
                del wanted["port"]
            for key, (port, ports, path) in wanted.items():
                if not port:
                    waiting.append((draft, engine.name, key, ports))
                    continue
                draft.ports[engine.name, key] = port
                try:
                    ports.reserve(port, f"{key} of {engine.name} on {draft.name}")
                except ValueError as error:
                    problems.add([*path, key], str(error))
    for draft, name, key, ports in waiting:
        # A host's own ports follow from the engine alone, so renaming a node restarts nothing.
        scope = f"{salt}/{draft.name}" if ports is here else ""
        draft.ports[name, key] = ports.derive(f"{name}/{key}", scope)


def _login(draft: _Draft, stack: Stack, problems: Problems) -> Login | None:
    host = draft.host
    if not host.address:
        return None
    password = None
    if host.sudo_password:
        path = [*draft.host_path, "sudo_password"]
        password = secret_named(host.sudo_password, stack, path, problems).rstrip("\r\n")
        if re.search(r"[\r\n]", password):
            problems.add(path, "names a secret of several lines, which sudo cannot read; change it")
    shared = host.model_dump(include={"address", "key_file", "jump", "ssh_config", "sudo"})
    return Login(**shared, sudo_password=password)


def _plan_node(draft: _Draft, stack: Stack, setting: Setting, problems: Problems) -> NodePlan:
    group, engines = draft.group, draft.engines
    steps, endpoints, ports = [StepPlan(BASE, "base", after=())], {}, []
    for engine in engines:
        local_port = draft.ports[engine.name, "local_port"]
        port = draft.ports.get((engine.name, "port"), local_port)
        engine_port = draft.ports[engine.name, "engine_port"]
        ports += [port, engine_port]
        steps += engine_steps(engine, port, engine_port, group, stack, setting)
        endpoints[engine.name] = EndpointPlan([m["name"] for m in engine.models], port, local_port)
    variables = {**group.vars, **draft.host.vars}
    steps += custom_steps(
        draft.group_name, group, variables, draft.engine_names, stack, setting, problems
    )
    as_root = [name for name, step in group.steps.items() if step.sudo]
    for name in as_root if draft.host.sudo is False else ():
        problems.add([*draft.path, "steps", name, "sudo"], f"{draft.name} has no sudo; remove it")
    builds = [engine.rules.build(engine.spec) for engine in engines]
    needs = Needs(
        sudo=bool(as_root or draft.host.sudo),
        gpu=any(engine.spec.device == "gpu" for engine in engines),
        gpu_ids=sorted({gpu for engine in engines for gpu in engine.spec.gpu_ids}),
        oldest_driver=max((build.oldest_driver for build in builds), default=0),
        nvidia_smi=(draft.host.discovery or group.discovery).nvidia_smi,
        ports=sorted(ports),
        software_gb=round(sum(build.gigabytes + _PROXY_GB for build in builds), 1),
        models_dir=group.models_dir,
        sources=download_sources(engines, stack, setting),
        start_at_boot=bool(engines) and not draft.is_local,
        ignore=sorted(set(group.preflight.ignore)),
    )
    models = [model for engine in engines for model in engine.models]
    rental = plan_rental(draft.name, draft.group_name, needs, models, stack, setting, problems)
    if rental and rental.volume:
        steps = on_a_volume(steps, group.models_dir)
    context = {
        "timeout": group.timeouts.step,
        "github": setting.github,
        "github_api": setting.github_api,
        "hub": setting.hub,
        "tools": {
            name: tool_settings(name, getattr(stack.tools, name)) for name in ("uv", "micromamba")
        },
        "engines": draft.engine_names,
        "nvidia_smi": needs.nvidia_smi,
        "start_at_boot": not draft.is_local,
    }
    return NodePlan(
        name=draft.name,
        group=draft.group_name,
        role=group.role,
        provider=group.machine.provider,
        access=group.access.mode,
        login=_login(draft, stack, problems),
        rental=rental,
        timeouts=group.timeouts,
        needs=needs,
        steps=[dataclasses.replace(step, context=context | step.context) for step in steps],
        endpoints=endpoints,
    )
