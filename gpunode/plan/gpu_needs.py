"""What a node's engines ask of its GPUs, its driver and its host."""

import math
from collections.abc import Sequence
from typing import TypedDict

from gpunode.common.params.driver import DriverContext, DriverParams
from gpunode.common.params.serve import Placement
from gpunode.models.fit import Demand
from gpunode.plan.engines import RULES, architectures, tuning
from gpunode.plan.engines.resolved import ResolvedEngine
from gpunode.plan.environment import TOOL_VERSIONS, Environment, written_tool
from gpunode.plan.nodes import Use
from gpunode.plan.steps import agents, kinds
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.engines import Engine, Installed
from gpunode.spec.loading.problems import KeyPath, Problems
from gpunode.spec.providers.rented import RentedMachine
from gpunode.spec.stack import Group, Stack
from gpunode.state.host_requirements import Version
from gpunode.state.requirements import OwnProgram, Requirement, Requirements

_WHOLE = 0.9  # the rest is for CUDA's context, and for a display


def _overlap(one: ResolvedEngine, other: ResolvedEngine) -> bool:
    mine, theirs = set(one.spec.gpu_ids), set(other.spec.gpu_ids)
    return other.spec.device == "gpu" and bool(not mine or not theirs or mine & theirs)


def memory_shares(engines: Sequence[ResolvedEngine], problems: Problems) -> dict[str, float]:
    """Returns the share of GPU memory for each vLLM or SGLang engine.

    Written shares are kept, and the other engines on a GPU split the rest evenly.
    """
    shares = {}
    for engine in (engine for engine in engines if engine.rules.TAKES_A_SHARE):
        others = [other for other in engines if other is not engine and _overlap(engine, other)]
        # Only those that share one of its GPUs with each other add up.
        crowds = [[o for o in others if _overlap(other, o)] for other in others] or [[]]
        taken = [sum(other.spec.memory_share or 0 for other in crowd) for crowd in crowds]
        even = min(
            (_WHOLE - used) / (1 + sum(not other.spec.memory_share for other in crowd))
            for crowd, used in zip(crowds, taken, strict=True)
        )
        share = shares[engine.name] = (
            engine.spec.memory_share or math.floor(even * 100 + 1e-6) / 100
        )
        if share <= 0 or share + max(taken) > 1 + 1e-6:
            names = ", ".join(other.name for other in others)
            text = f"with those of {names}, this is more than a GPU; lower one, or set gpu_ids"
            problems.add([*engine.path, "memory_share"], text)
    return shares


def sizes_itself(engine: ResolvedEngine, engines: Sequence[ResolvedEngine]) -> bool:
    """Says whether the engine chooses its own share, as SGLang does when alone on its GPUs."""
    is_alone = not any(other is not engine and _overlap(engine, other) for other in engines)
    return engine.rules.CAN_SIZE_ITSELF and is_alone and not engine.spec.memory_share


def placement(
    engine: ResolvedEngine,
    engines: Sequence[ResolvedEngine],
    share: float | None,
    adapters: list[str],
    nodes: int,
) -> Placement:
    """Returns the parameters that follow from its neighbours, for an engine that has a `share`."""
    found: Placement = {}
    if not share:
        return found
    if not sizes_itself(engine, engines):
        found["memory_share"] = share
    if "context" not in engine.spec.model_fields_set:
        found["context_may_shrink"] = True
    if adapters:
        found["adapters"] = adapters
    if nodes > 1:
        found["same_commit"] = True
    return found


def demand(
    engine: ResolvedEngine,
    engines: Sequence[ResolvedEngine],
    uses: list[Use],
    share: float | None,
    nodes: int,
) -> Demand | None:
    """Returns what the engine asks of the GPUs, or None if its models need not fit them."""
    spec = engine.spec
    if spec.device != "gpu" or spec.partial_offload or not uses:
        return None
    memory = tuning.memory_settings(spec, engine.rules.CHANGES_THE_NEED)
    return Demand(
        engine=engine.name,
        pins={use.name: use.query.key for use in uses},
        context=spec.context,
        context_may_shrink="context" not in spec.model_fields_set,
        share=share,
        sizes_itself=sizes_itself(engine, engines),
        gpu_ids=spec.gpu_ids,
        tensor=spec.tensor_parallel,
        pipeline=spec.pipeline_parallel,
        nodes=nodes,
        cache_bits=memory.cache_bits,
        window_share=memory.window_share,
        contexts=memory.contexts,
        doubt=memory.doubt,
    )


def _foreseen(group: Group) -> list[tuple[str, Engine]]:
    """Returns the engines of `preflight.engines`, which something other than gpunode installs."""
    found: list[tuple[str, Engine]] = []
    for kind, wanted in group.preflight.engines.items():
        usual = {"type": kind, "device": "gpu", "install": RULES[kind].USUAL_INSTALL}
        given = {"install": wanted} if isinstance(wanted, Installed) else {"version": wanted}
        found.append((kind, Engine().model_copy(update=usual | given)))
    return found


def _own_programs(
    engines: Sequence[ResolvedEngine], group: Group, environment: Environment
) -> list[OwnProgram]:
    if not (isinstance(group.machine, RentedMachine) and group.machine.BILLS):
        return []  # the preflight is early enough for a host that costs nothing
    built_for = agents.host_needs(group, environment)["agent_architectures"]
    return list(architectures.own_programs({e.name: e.spec for e in engines}, group, built_for))


class EngineNeeds(TypedDict):
    """Holds the fields of `HostRequirements` that follow from a node's engines."""

    gpu: bool
    gpu_ids: list[str]
    requirements: Requirements
    versions: list[Version]
    software_gb: float
    programs: dict[str, list[str]]


def host_needs(
    engines: Sequence[ResolvedEngine], group: Group, environment: Environment
) -> EngineNeeds:
    """Returns what the engines need of their host, for the preflight and for choosing offers."""
    specs = [*((engine.type, engine.spec) for engine in engines), *_foreseen(group)]
    builds = [(RULES[kind].TITLE, RULES[kind].build(spec)) for kind, spec in specs]
    required = [b.requirement(title) for title, b in builds]
    required = [one for one in required if one != Requirement(title=one.title)]
    versions = (RULES[kind].written_version(spec, environment) for kind, spec in specs)
    own_programs = _own_programs(engines, group, environment)
    return {
        "gpu": any(spec.device == "gpu" for _, spec in specs),
        "gpu_ids": sorted({gpu for engine in engines for gpu in engine.spec.gpu_ids}),
        "requirements": Requirements(builds=required, own_programs=own_programs),
        "versions": list(filter(None, versions)),
        "software_gb": sum(build.gigabytes for _, build in builds),
        "programs": {
            spec.install.path: list(RULES[kind].VERSION_ARGUMENTS)
            for kind, spec in specs
            if isinstance(spec.install, Installed)
        },
    }


def may_install_driver(group: Group, path: KeyPath, problems: Problems) -> bool:
    machine = group.machine
    if group.driver.install and not machine.HAS_OWN_KERNEL:
        problems.add([*path, "driver"], f"cannot be installed on {machine.provider}; remove it")
    usual = isinstance(machine, RentedMachine) and machine.HAS_OWN_KERNEL
    return usual if group.driver.install is None else group.driver.install


def driver_step(
    engines: Sequence[ResolvedEngine], requirements: Requirements, group: Group, stack: Stack
) -> StepPlan:
    usual, tools = isinstance(group.machine, RentedMachine), stack.tools
    params: DriverParams = {
        "drivers": requirements.drivers,
        "drivers_on_arm64": requirements.on("arm64").drivers,
        "reboot": usual if group.driver.reboot is None else group.driver.reboot,
        "toolkit": any(engine.install["method"] in ("auto", "container") for engine in engines),
    }
    context: DriverContext = {
        "boot": group.timeouts.boot,
        "nvidia_driver": written_tool(tools.nvidia_driver),
        "usual_branch": int(TOOL_VERSIONS["nvidia_driver"]),
        "nvidia_toolkit": written_tool(tools.nvidia_toolkit),
    }
    return kinds.DRIVER.plan(params, context=context)
