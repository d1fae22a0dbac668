"""Plans one node: its needs, its machine and its steps."""

import dataclasses
import re

from gpunode.plan import gpu_needs
from gpunode.plan.drafts import Draft
from gpunode.plan.environment import Environment
from gpunode.plan.nodes import BASE, EndpointPlan, NodePlan, waiting_for
from gpunode.plan.renting import plan_rental
from gpunode.plan.steps import (
    access,
    agents,
    base,
    context,
    custom,
    firewall,
    gateway,
    metrics,
    router,
    volume,
    wiped_disk,
    wireguard,
)
from gpunode.plan.steps.limits import plan_parking, with_limits
from gpunode.plan.steps.protection import protected
from gpunode.plan.steps.serving import download_sources, engine_steps
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.loading.problems import Problems
from gpunode.spec.stack import Stack
from gpunode.state.host_requirements import HostRequirements, Load
from gpunode.state.login import Login
from gpunode.state.parking import Parking

_PROXY_GB = 0.3


def _login(draft: Draft, stack: Stack, problems: Problems) -> Login | None:
    host = draft.host
    if not host.address:
        return None
    password = None
    if host.sudo_password:
        path = [*draft.host_path, "sudo_password"]
        password = custom.secret_named(host.sudo_password, stack, path, problems).rstrip("\r\n")
        if re.search(r"[\r\n]", password):
            problems.add(path, "names a secret of several lines, which sudo cannot read; change it")
    shared = host.model_dump(include={"address", "key_file", "jump", "ssh_config", "sudo"})
    return Login(**shared, sudo_password=password)


def _ports(draft: Draft, engine: str) -> tuple[int, int]:
    """Returns the port of the engine's proxy, and that of the engine itself."""
    return draft.proxy_port(engine), draft.ports[engine, "engine_port"]


def _needs(
    draft: Draft, stack: Stack, environment: Environment, problems: Problems
) -> HostRequirements:
    group, host, engines = draft.group, draft.host, draft.engines
    as_root = [("steps", name) for name, step in group.steps.items() if step.sudo]
    as_root += [("agents", name) for name, agent in group.agents.items() if agent.sudo]
    for path in as_root if host.sudo is False else ():
        problems.add([*draft.path, *path, "sudo"], f"{draft.name} has no sudo; remove it")
    found, discovery = (
        gpu_needs.host_needs(engines, group, environment),
        host.discovery or group.discovery,
    )
    ours = _PROXY_GB * len(engines) + router.SOFTWARE_GB * draft.runs_router
    found["software_gb"] = round(found["software_gb"] + ours, 1)
    fabrics = group.fabrics if host.fabrics is None else host.fabrics
    has_caddy = bool(engines) or draft.has_gateway
    has_services = has_caddy or bool(group.agents) or draft.runs_router
    ports = [port for engine in engines for port in _ports(draft, engine.name)]
    ports += [*access.gateway_ports(draft), *access.router_ports(draft)]
    ports += [draft.watchdog_port] if draft.watchdog_port else []
    sources = download_sources(engines, stack, environment, has_caddy, has_services)
    return HostRequirements(
        **found,
        **access.host_needs(draft, stack, environment, problems),
        **agents.host_needs(group, environment),
        mirror=context.mirror_settings(stack),
        sudo=bool(as_root or host.sudo),
        installs_driver=gpu_needs.may_install_driver(group, draft.path, problems) and found["gpu"],
        in_cluster=bool(draft.cluster),
        guard=any(engine.rules.TAKES_A_SHARE for engine in engines),
        adapters=sorted({adapter for adapters in fabrics.values() for adapter in adapters}),
        discovery=discovery.model_dump(exclude={"nvidia_smi"}, exclude_defaults=True),
        nvidia_smi=discovery.nvidia_smi,
        ports=sorted(ports),
        models_dir=group.models_dir,
        sources=sources + router.sources(draft),
        start_at_boot=has_services and not draft.is_local,
        ignore=sorted(set(group.preflight.ignore)),
    )


def _size(draft: Draft, engine: str) -> int:
    """Returns over how many nodes the engine runs."""
    return len(draft.cluster.members) if draft.cluster and draft.cluster.engine == engine else 1


def _access_steps(draft: Draft, stack: Stack) -> list[StepPlan]:
    """Returns the steps that open the node, each of which waits for the one that guards it."""
    guard = firewall.step(draft, stack)
    last = guard.name if guard else BASE
    vpn = wireguard.step(draft, after=last)
    front = gateway.step(draft, stack, after=vpn.name if vpn else last)
    return [step for step in (guard, vpn, front, metrics.step(draft, stack)) if step]


def _steps(
    draft: Draft,
    needs: HostRequirements,
    shares: dict[str, float],
    parking: Parking,
    stack: Stack,
    environment: Environment,
    problems: Problems,
) -> list[StepPlan]:
    """Returns all steps of the node, each after those that it waits for."""
    group, proxy = draft.group, context.proxy_settings(stack)
    steps = [base.step(draft, needs, proxy, stack)]
    for engine in draft.engines:
        name = engine.name
        placement = gpu_needs.placement(
            engine, draft.engines, shares.get(name), needs.adapters, _size(draft, name)
        )
        steps += engine_steps(engine, *_ports(draft, name), group, stack, environment, placement)
    steps += router.steps(draft, stack)
    steps += _access_steps(draft, stack)
    steps += custom.steps(draft, stack, environment, problems)
    steps += agents.steps(draft, steps, stack, environment, problems)
    if group.volume:
        steps = volume.with_volume(steps, group.models_dir)
    if needs.installs_driver:  # before all others, which its reboot would cut off
        steps = waiting_for(
            gpu_needs.driver_step(draft.engines, needs.requirements, group, stack), steps
        )
    steps = with_limits(steps, draft, parking, {"mirror": proxy} if proxy else {})
    shared = context.shared_context(draft, needs.nvidia_smi, stack, environment)
    return [dataclasses.replace(step, context=shared | step.context) for step in steps]


def plan_node(draft: Draft, stack: Stack, environment: Environment, problems: Problems) -> NodePlan:
    group, engines = draft.group, draft.engines
    needs, shares = (
        _needs(draft, stack, environment, problems),
        gpu_needs.memory_shares(engines, problems),
    )
    uses = {engine.name: engine.uses(environment) for engine in engines}
    demands = [
        gpu_needs.demand(
            engine, engines, uses[engine.name], shares.get(engine.name), _size(draft, engine.name)
        )
        for engine in engines
    ]
    parking = wiped_disk.checked(draft, plan_parking(draft, environment, problems), problems)
    if rental := plan_rental(draft, needs, parking, stack, environment, problems):
        rental = rental.model_copy(update={"opened": access.cloud_rules(draft, stack)})
    login = _login(draft, stack, problems)
    steps = _steps(draft, needs, shares, parking, stack, environment, problems)
    its_agents = agents.plans(draft, stack, environment, problems)
    return NodePlan(
        name=draft.name,
        first_name=draft.first_name,
        renamed_from=group.renamed_from,
        past=draft.past,
        group=draft.group_name,
        role=group.role,
        provider=group.machine.provider,
        access=group.access.mode,
        login=login,
        rental=rental,
        timeouts=group.timeouts,
        needs=needs,
        steps=protected(steps, draft, its_agents.values()),
        endpoints={
            engine.name: EndpointPlan(
                [model["name"] for model in engine.models],
                _ports(draft, engine.name)[0],
                draft.ports[engine.name, "local_port"],
            )
            for engine in engines
            if not draft.is_a_worker(engine.name)
        },
        uses=[use for its in uses.values() for use in its],
        load=Load(demands=list(filter(None, demands))),
        parking=parking,
        cluster=draft.cluster,
        exposure=access.exposure(draft, stack),
        agents=its_agents,
        runs_router=draft.runs_router,
        is_routed=draft.is_routed,
        scale=draft.scale,
        router_port=draft.watchdog_port,
    )
