"""Runs all checks of the preflight. A function's name is the check's name in the stack file."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gpunode.common.facts import Facts
from gpunode.common.host import Owner
from gpunode.models.fit import Level
from gpunode.preflight import gpu_checks, login_checks, reach_checks
from gpunode.preflight.login_checks import Forwarding
from gpunode.preflight.reach_checks import Verdicts
from gpunode.spec.agents import ARCHITECTURES
from gpunode.state.host_requirements import MODELS, HostRequirements, Load, Source

_KNOWN_RELEASES = {("ubuntu", "22.04"), ("ubuntu", "24.04"), ("debian", "12"), ("debian", "13")}
_FEW_MODEL_GB = 10
_LEAST_GB = 0.2
_CLOCK_WARNS, _CLOCK_FAILS = 120, 86_400


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    text: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.check}: {self.text}" + (f"; {self.fix}" if self.fix else "")


@dataclass(frozen=True)
class PreflightInput:
    """All that the checks read."""

    needs: HostRequirements
    facts: Facts
    owner: Owner  # who wants the host
    load: Load = field(default_factory=Load)
    clock_error: float = 0
    sudo_problem: str | None = None  # why sudo, which was tried, does not work
    has_password: bool = False
    forwarding: Forwarding = field(default_factory=Forwarding)
    is_rented: bool = False
    brings: frozenset[str] = frozenset()  # programs that the operator's side can upload
    is_node: Callable[[str], bool] = field(default=lambda name: False)


def _system(given: PreflightInput) -> Verdicts:
    facts = given.facts
    release = (facts["release"]["id"], facts["release"]["version"])
    name = f"{' '.join(release).strip()}, with {_service_manager(facts)}"
    if release in _KNOWN_RELEASES or facts["package_manager"] == "dnf":
        yield "ok", name, ""
    elif facts["system"] == "Linux" or not given.needs.start_at_boot:
        yield "warn", f"{name}, is untested", "use Ubuntu 22.04 or 24.04, or Debian 12 or 13"
    else:
        yield "fail", f"{facts['system']} is not Linux", "use a Linux host"


def _service_manager(facts: Facts) -> str:
    return "systemd" if facts["layout"]["kind"] == "systemd" else "supervisor"


def _architecture(given: PreflightInput) -> Verdicts:
    name = given.facts["architecture"]
    if name in ARCHITECTURES:
        yield "ok", name, ""
    else:
        yield "fail", f"the engines are not built for {name}", "use an x86-64 or arm64 host"
    for file, built_for in given.needs.agent_architectures.items():
        if built_for != ARCHITECTURES.get(name):
            yield "fail", f"{file} is built for {built_for}, and the host is {name}", "build it so"


def _sudo(given: PreflightInput) -> Verdicts:
    problem = given.sudo_problem
    fix = login_checks.sudo_fix(problem or "", given.has_password)
    if given.facts["layout"]["kind"] != "user":
        yield "ok", "runs as root", ""
    elif given.needs.sudo or (problem and given.has_password):
        yield (
            "fail",
            problem or "this node was set up without sudo",
            (fix if problem else "write sudo: true for the host, which sets it up again"),
        )
    elif problem:
        yield (
            "warn",
            f"{problem}, so all goes under the user's home",
            f"{fix}, or write sudo: false",
        )
    else:
        yield "ok", "not used", ""


def _owner(given: PreflightInput) -> Verdicts:
    found, wanted = given.facts["owner"], given.owner
    if given.is_rented:  # its disk may be a kept one, or come from a snapshot
        yield "ok", "it was made for this node", ""
    elif found and found["token"] != wanted["token"]:
        stack = f"{found['project']}/{found['stack']}"
        yield (
            "fail",
            f"the host is the node {found['node']} of the stack {stack}",
            "destroy that stack, or if its state is lost, take over with preflight.ignore: [owner]",
        )
    elif found and found["node"] != wanted["node"] and given.is_node(found["node"]):
        yield "fail", f"the host is already the node {found['node']}", "remove one of the two"
    else:
        yield "ok", "no other stack uses the host", ""


def _disk(given: PreflightInput) -> Verdicts:
    needs, free = given.needs, given.facts["free_bytes"]
    software, models = free["software"]["bytes"] / 1e9, free["models"]["bytes"] / 1e9
    text = f"{software:.1f} GB are free for {free['software']['path']}"
    if software < max(needs.software_gb, _LEAST_GB):
        # On a host that is ours already, much of it may be installed.
        level: Level = "warn" if given.facts["owner"] and software >= _LEAST_GB else "fail"
        yield (
            level,
            f"{text}, and {max(needs.software_gb, _LEAST_GB):g} are needed",
            "free some space",
        )
    else:
        yield "ok", text, ""
    if needs.ports and models < _FEW_MODEL_GB:
        text = f"only {models:.1f} GB are free for {free['models']['path']}"
        yield "fail" if models < _LEAST_GB else "warn", text, "free some space, or set models_dir"


def _gpu(given: PreflightInput) -> Verdicts:
    return gpu_checks.gpu(given.needs, given.facts)


def _engines(given: PreflightInput) -> Verdicts:
    return gpu_checks.engines(given.needs, given.facts)


def _fit(given: PreflightInput) -> Verdicts:
    return gpu_checks.models_fit(given.load, given.facts)


def _network(given: PreflightInput) -> Verdicts:
    return gpu_checks.network(given.needs, given.facts)


def _ports(given: PreflightInput) -> Verdicts:
    if busy := ", ".join(map(str, sorted(given.facts["busy_ports"]))):
        fix = "stop what listens there, or set access.port, engine_port or router.port"
        yield "fail", f"{busy} in use", fix
    else:
        yield "ok", "free", ""


def _guard(given: PreflightInput) -> Verdicts:
    if given.needs.guard and given.facts["layout"]["kind"] == "user":
        yield (
            "fail",
            "vLLM and SGLang open ports on all addresses, at which strangers could run code",
            "give gpunode sudo, so that it closes them, or if a firewall of yours does, "
            "write preflight: {ignore: guard}",
        )
    else:
        yield "ok", "no engine's port is left open to the network", ""


def _clock(given: PreflightInput) -> Verdicts:
    error = abs(given.clock_error)
    if error < _CLOCK_WARNS:
        yield "ok", "agrees with this machine's", ""
    else:
        text = f"{error / 60:.0f} minutes {'ahead' if given.clock_error > 0 else 'behind'}"
        yield "fail" if error > _CLOCK_FAILS else "warn", text, "set it: timedatectl set-ntp true"


def _access(given: PreflightInput) -> Verdicts:
    return reach_checks.access(given.needs, given.facts)


def _tunnel(given: PreflightInput) -> Verdicts:
    return login_checks.tunnel(given.needs.tunnel_ports, given.forwarding)


def _needed_sources(given: PreflightInput) -> list[Source]:
    facts = given.facts
    present = {facts["layout"]["kind"], *facts["programs"], *given.brings}
    return [
        source
        for source in given.needs.sources
        if source.unless not in present and source.key not in facts["spared_sources"]
    ]


def _is_sure(source: Source, given: PreflightInput) -> bool:
    """Says whether something must surely be fetched from the source.

    A volume may hold the models already, and shows that only once it is mounted.
    """
    return not (source.what == MODELS and given.load.has_volume)


def _mirror(given: PreflightInput) -> Verdicts:
    sure = [source for source in _needed_sources(given) if _is_sure(source, given)]
    places = {place for source in sure for place in source.places}
    return reach_checks.mirror(given.needs, given.facts, places)


def _control_planes(given: PreflightInput) -> Verdicts:
    return reach_checks.control_planes(given.facts)


def _sources(given: PreflightInput) -> Verdicts:
    facts = given.facts
    if "mirror" not in given.needs.ignore and any(v[0] == "fail" for v in _mirror(given)):
        return  # that is the cause, and it has been named
    if not (sources := _needed_sources(given)):
        yield "ok", "nothing must be fetched", ""
    for source in sources:
        tried = facts["unreachable"]
        reasons = {place: tried[place] or "" for place in source.places if place in tried}
        if reached := [place for place, reason in reasons.items() if not reason]:
            yield "ok", f"{source.what} from {reached[0]}", ""
        elif unknown := [place for place in source.places if place not in reasons]:
            text = f"the way to {unknown[0]} ({source.what}) was not tried"
            yield "warn", text, "its address is known once micromamba and pip are on your PATH"
        else:
            text = f"no source of {source.what} answers: {', '.join(reasons.values())}"
            level: Level = "fail" if _is_sure(source, given) else "warn"
            yield level, text, "open the way there, or give the url of a mirror"


def _boot(given: PreflightInput) -> Verdicts:
    facts = given.facts
    if not given.needs.start_at_boot:
        yield "ok", "nothing is started at boot", ""
    elif facts["layout"]["kind"] == "user" and "crontab" not in facts["programs"]:
        yield (
            "warn",
            "without cron nothing starts at boot",
            "install cron, or run pulumi up after one",
        )
    else:
        yield "ok", "services start at boot", ""


_CHECKS = (
    _system,
    _architecture,
    _sudo,
    _owner,
    _disk,
    _gpu,
    _engines,
    _fit,
    _network,
    _ports,
    _guard,
    _clock,
    _access,
    _tunnel,
    _mirror,
    _sources,
    _control_planes,
    _boot,
)


def judge(given: PreflightInput) -> list[Finding]:
    """Runs every check. One that `preflight.ignore` names passes, and says what it found."""
    findings = [
        Finding(check.__name__.lstrip("_"), *verdict)
        for check in _CHECKS
        for verdict in check(given)
    ]
    return [
        replace(finding, level="ok", text=f"ignored: {finding.text}", fix="")
        if finding.level != "ok" and finding.check in given.needs.ignore
        else finding
        for finding in findings
    ]
