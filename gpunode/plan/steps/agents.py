"""Plans a node's agents: their steps, and what they ask of the host."""

import contextlib
from pathlib import Path
from typing import TypedDict

from gpunode.common import files
from gpunode.common.agent_files import JOIN_TOKEN
from gpunode.common.params.agent import AgentContext, AgentParams, Binary
from gpunode.plan.drafts import Draft
from gpunode.plan.environment import GITHUB, Environment
from gpunode.plan.nodes import BASE, AgentPlan, PlannedEngine, TemplateValues, endpoint_url
from gpunode.plan.steps import kinds
from gpunode.plan.steps.custom import secret_named
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.agents import MOST_TEMPLATE_CHARACTERS, Agent, split_control_plane
from gpunode.spec.loading.problems import KeyPath, Problems
from gpunode.spec.providers.rented import RentedMachine
from gpunode.spec.stack import Group, Stack
from gpunode.state.host_requirements import ControlPlane

_WITH_TLS = ("https", "wss", "grpcs", "tls")
_ELF_MACHINES = {62: "amd64", 183: "arm64"}


def built_for(program: Path) -> str | None:
    """Returns `amd64`, `arm64` or words for another system. A script runs on any, and gets None."""
    with program.open("rb") as file:
        head = file.read(20)
    if head.startswith(b"#!"):
        return None
    if head.startswith(b"\x7fELF"):
        return _ELF_MACHINES.get(int.from_bytes(head[18:], "little"), "another architecture")
    return "another system than Linux"


def _local(path: str, environment: Environment) -> Path:
    return environment.folder / Path(path).expanduser()


class AgentNeeds(TypedDict):
    """Holds the fields of `HostRequirements` that follow from a node's agents."""

    control_planes: list[ControlPlane]
    agent_architectures: dict[str, str]


def host_needs(group: Group, environment: Environment) -> AgentNeeds:
    planes, architectures = [], {}
    for agent in group.agents.values():
        for scheme, host, port in map(split_control_plane, agent.control_planes):
            has_tls = scheme in _WITH_TLS if scheme else agent.certificate
            planes.append(ControlPlane(host=host, port=port, has_tls=has_tls))
        with contextlib.suppress(OSError):  # its step reports that
            if (file := agent.binary.file) and (found := built_for(_local(file, environment))):
                architectures[file] = found
    return {"control_planes": planes, "agent_architectures": architectures}


def written_binary(agent: Agent) -> Binary:
    """Returns what the stack file says of the agent's program, but for a `file` on this machine."""
    written = agent.binary
    binary: Binary = {}
    if written.url:
        binary["url"] = written.url
    if written.version:
        binary["version"] = written.version
    if isinstance(written.sha256, dict):
        binary["sha256"] = {str(name): digest for name, digest in written.sha256.items()}
    elif written.sha256:
        binary["sha256"] = written.sha256
    if written.checksums_url:
        binary["checksums_url"] = written.checksums_url
    if written.minisign_key:
        binary["minisign_key"] = written.minisign_key
    if written.member:
        binary["member"] = written.member
    if written.path:
        binary["path"] = written.path
    return binary


def _binary(agent: Agent, environment: Environment, path: KeyPath, problems: Problems) -> Binary:
    """Identifies the program. A local file counts by its content, wherever it lies."""
    binary = agent.binary
    if not binary.file:
        return written_binary(agent)
    try:
        return {"sha256": files.checksum(_local(binary.file, environment))}
    except OSError as error:
        problems.add([*path, "binary", "file"], f"{binary.file}: {error.strerror}; correct it")
        return {}


def _params(name: str, agent: Agent, binary: Binary) -> AgentParams:
    params: AgentParams = {"name": name, "binary": binary}
    if agent.verify:
        params["verify"] = list(agent.verify)
    if agent.log_files:
        params["log_files"] = list(agent.log_files)
    if agent.sudo:
        params["sudo"] = True
    if join := agent.join:
        params["join"] = {"name_key": join.name_key, "id_key": join.id_key}
        if join.run is not None:
            params["join"]["run"] = join.run
    return params


def steps(
    draft: Draft,
    earlier: list[StepPlan],
    stack: Stack,
    environment: Environment,
    problems: Problems,
) -> list[StepPlan]:
    """Returns the agents' steps. They come last, since a control plane may send work at once."""
    workers = {f"serve.{name}" for name in draft.engine_names if draft.is_a_worker(name)}
    after = tuple(step.name for step in earlier if step.name not in workers) or (BASE,)
    found = []
    for name, agent in draft.group.agents.items():
        path = [*draft.path, "agents", name]
        secrets = {
            variable: secret_named(secret, stack, [*path, "secrets", variable], problems)
            for variable, secret in agent.secrets.items()
        }
        params = _params(name, agent, _binary(agent, environment, path, problems))
        if agent.join and agent.join.token:
            token = secret_named(agent.join.token, stack, [*path, "join", "token"], problems)
            secrets[JOIN_TOKEN] = token.strip()
        context: AgentContext = {
            "join": draft.group.timeouts.join,
            "binary_file": agent.binary.file,
        }
        if environment.mirror.downloads:
            context["instead"] = {f"{GITHUB}/": f"{environment.mirror.downloads}/"}
        found.append(
            kinds.AGENT.plan(params, name, context=context, secrets={"env": secrets}, after=after)
        )
    return found


def _read(name: str, environment: Environment, path: KeyPath, problems: Problems) -> str:
    try:
        with _local(name, environment).open(encoding="utf-8-sig") as file:
            if len(text := file.read(MOST_TEMPLATE_CHARACTERS + 1)) <= MOST_TEMPLATE_CHARACTERS:
                return text
        most = f"{MOST_TEMPLATE_CHARACTERS:,} characters"
        problems.add(path, f"{name} has more than {most}; send it with a step's upload")
    except OSError as error:
        problems.add(path, f"{name}: {error.strerror}; correct it")
    except UnicodeError:
        problems.add(path, f"{name} is not text in UTF-8; save it so, or use a step's upload")
    return ""


def _trust(agent: Agent, environment: Environment, path: KeyPath, problems: Problems) -> str:
    from gpunode.keys import certificates

    try:
        text = _read(agent.trust, environment, path, problems) if agent.trust else ""
        return text and certificates.only_certificates(text)
    except ValueError:
        problems.add(path, f"{agent.trust} holds no PEM certificate; correct it")
        return ""


def _values(draft: Draft) -> TemplateValues:
    group, host = draft.group, draft.host
    engines: dict[str, PlannedEngine] = {
        engine.name: {
            "type": engine.type,
            "models": [model["name"] for model in engine.models],
            "local_url": endpoint_url(draft.proxy_port(engine.name)),
            "engine_url": endpoint_url(draft.ports[engine.name, "engine_port"]),
        }
        for engine in draft.engines
        if engine.name in draft.served
    }
    return {
        "node": draft.name,
        "group": draft.group_name,
        "role": group.role,
        "vars": {**group.vars, **host.vars},
        "fabrics": group.fabrics if host.fabrics is None else host.fabrics,
        "engines": engines,
    }


def _lacking_in_a_pool(draft: Draft) -> dict[str, str]:
    """Returns the variables that `scale` makes useless, each with the reason and the fix."""
    if not draft.group.scale:
        return {}
    found = {"api_keys": "no client's key works on the node; call the engine's engine_url"}
    machine = draft.group.machine
    if isinstance(machine, RentedMachine) and not machine.HAS_LASTING_ADDRESS:
        # Whoever the agent tells it to would be sent to a stranger's machine.
        found["address"] = "each wake may change it; have the agent find its own, or remove scale"
    return found


def plans(
    draft: Draft, stack: Stack, environment: Environment, problems: Problems
) -> dict[str, AgentPlan]:
    found = {}
    for name, agent in draft.group.agents.items():
        from gpunode.plan.steps import agent_templates  # only such stacks pay for importing Jinja

        path = [*draft.path, "agents", name]
        templates = {
            to: file.text
            or _read(str(file.source), environment, [*path, "files", to, "from"], problems)
            for to, file in agent.files.items()
        }
        trust = _trust(agent, environment, [*path, "trust"], problems)
        found[name] = AgentPlan(name, agent, templates, trust, _values(draft))
        if len(draft.engines) == len(draft.engine_names):  # else an engine's problem comes first
            for inner, text in agent_templates.problems(found[name], stack.node_clients):
                problems.add([*path, *inner], text)
        lacking = _lacking_in_a_pool(draft)
        for inner, variable in agent_templates.variables(found[name]) if lacking else ():
            if variable in lacking:
                problems.add(
                    [*path, *inner], f"uses {variable}, but with scale {lacking[variable]}"
                )
    return found
