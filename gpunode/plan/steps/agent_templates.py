"""Fills in an agent's arguments, variables and files."""

import contextlib
import functools
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

import jinja2
import jinja2.meta
import jinja2.sandbox

from gpunode.common import Json, files
from gpunode.common.agent_files import JOIN_TOKEN, AgentFiles
from gpunode.common.errors import GpunodeError
from gpunode.common.facts import Gpu, HostSummary
from gpunode.common.params.agent import FilledTemplates
from gpunode.plan.nodes import AgentPlan
from gpunode.spec.addresses import SELF, in_url
from gpunode.spec.loading.problems import KeyPath

_SECRET_NAMES = {"secrets", "api_keys"}


class _Environment(jinja2.sandbox.SandboxedEnvironment):
    def getattr(self, obj: object, attribute: str) -> object:
        """Prefers a key to a method, so that `vars.items` is the user's value if there is one."""
        is_key = isinstance(obj, dict) and attribute in obj
        return self.getitem(obj, attribute) if is_key else super().getattr(obj, attribute)


_jinja = _Environment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, trim_blocks=True
)
_jinja.filters["quote"] = lambda value: shlex.quote(str(value))
_compiled = functools.cache(_jinja.from_string)


class EngineOnNode(TypedDict):
    """What templates may know of an engine once its steps have run."""

    url: str
    binary: str
    models_dir: str


@dataclass(frozen=True)
class Learned:
    """Holds what templates may use, but is known only once the node is up."""

    facts: HostSummary
    root: str
    address: str  # by which clients reach it
    engines: Mapping[str, EngineOnNode]
    secrets: Mapping[str, str] = field(repr=False)
    api_keys: Mapping[str, str] = field(repr=False)


class _Unfilled(GpunodeError):
    def __init__(self, path: KeyPath, reason: str) -> None:
        super().__init__(f"{'.'.join(map(str, path))}: {reason}")
        self.path, self.reason = path, reason


def _control_planes(plan: AgentPlan, operator: str) -> list[str]:
    itself = re.compile(rf"(^|://){SELF}(?=[:/]|$)", re.IGNORECASE)
    return [
        itself.sub(lambda found: found[1] + in_url(operator), written, 1)
        for written in plan.spec.control_planes
    ]


def _names(plan: AgentPlan, learned: Learned) -> Json:
    """Returns the variables of a template, but for the secret ones."""
    place, facts = AgentFiles(learned.root, plan.name), learned.facts
    planes = _control_planes(plan, facts.get("operator") or "")
    private = facts.get("private")
    names: Json = {
        **plan.values,
        "hostname": facts["hostname"],
        "address": learned.address,
        "private_address": private["address"] if private else learned.address,
        "gpus": facts["gpus"],
        "engines": {n: {**e, **learned.engines[n]} for n, e in plan.values["engines"].items()},
        "control_planes": planes,
        "binary": plan.spec.binary.path or str(place.program),
        "folder": str(place.folder),
        "data": str(place.data),
    }
    if plan.spec.certificate:
        names |= {"certificate": str(place.certificate), "key": str(place.key)}
    if plan.spec.certificate or plan.trust:
        names["ca"] = str(place.authority)
    return names | ({"control_plane": planes[0]} if planes else {})


def _has_secrets(template: str) -> bool:
    return bool(jinja2.meta.find_undeclared_variables(_jinja.parse(template)) & _SECRET_NAMES)


def variables(plan: AgentPlan) -> Iterator[tuple[KeyPath, str]]:
    """Yields each variable that a template uses, after the key that holds the template."""
    spec = plan.spec
    templates: list[tuple[KeyPath, str]] = []
    templates += [(("command", index), word) for index, word in enumerate(spec.command)]
    templates += [(("env", key), value) for key, value in spec.env.items()]
    templates += [(("files", path), text) for path, text in plan.templates.items()]
    for path, template in templates:
        with contextlib.suppress(jinja2.TemplateSyntaxError):  # `problems` reports it
            for name in sorted(jinja2.meta.find_undeclared_variables(_jinja.parse(template))):
                yield path, name


def _fill(template: str, names: Json, path: KeyPath) -> str:
    try:
        if _has_secrets(template) and "secrets" not in names:
            fix = "use it in a file, or read the variable that `secrets` gives the agent"
            raise _Unfilled(path, f"would show a secret to other users; {fix}")
        return _compiled(template).render(names)
    except jinja2.TemplateSyntaxError as error:
        raise _Unfilled(path, f"is no template (line {error.lineno}: {error.message})") from None
    except jinja2.UndefinedError as error:
        raise _Unfilled(path, f"{error}; the names are: {', '.join(sorted(names))}") from None
    except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        # Its own words may quote a secret.
        raise _Unfilled(path, f"cannot be filled in ({type(error).__name__})") from None


def _filled(
    plan: AgentPlan, learned: Learned, fill: Callable[[str, Json, KeyPath], str]
) -> tuple[FilledTemplates, dict[str, str]]:
    spec, names = plan.spec, _names(plan, learned)
    words = [fill(word, names, ["command", index]) for index, word in enumerate(spec.command)]
    planes = names["control_planes"]
    env = {f"GPUNODE_{k.upper()}": v for k, v in names.items() if isinstance(v, str)}
    params: FilledTemplates = {
        "arguments": words[1:] if words[:1] == [names["binary"]] else words,
        "env": env | {key: fill(value, names, ["env", key]) for key, value in spec.env.items()},
        "files": {},
    }
    if spec.join and spec.join.url:
        tried = [names | {"control_plane": plane} for plane in planes] or [names]
        urls = [fill(spec.join.url, with_plane, ["join", "url"]) for with_plane in tried]
        params["join_urls"] = list(dict.fromkeys(urls))
    hidden, with_secrets = {}, names | {"secrets": learned.secrets, "api_keys": learned.api_keys}
    for path, template in plan.templates.items():
        text, mode = fill(template, with_secrets, ["files", path]), spec.files[path].mode
        if text and _has_secrets(template):
            hidden[path] = text
            params["files"][path] = {"mode": mode, "template": files.fingerprint(template)}
        else:
            params["files"][path] = {"mode": mode, "text": text}
    return params, hidden


def filled(plan: AgentPlan, learned: Learned) -> tuple[FilledTemplates, dict[str, str]]:
    """Returns the step's further parameters, and the texts of the files that hold secrets."""
    try:
        return _filled(plan, learned, _fill)
    except _Unfilled as error:
        raise GpunodeError(f"{plan.values['node']}: agents.{plan.name}.{error}") from None


def _made_up_host() -> HostSummary:
    address = "192.0.2.1"
    gpus = [
        Gpu(index=index, uuid="0", name="0", memory_mib=1, compute_capability="0", driver="0")
        for index in range(16)
    ]
    return {
        "hostname": "host",
        "address": address,
        "operator": address,
        "ssh": {"port": 22, "user": "root", "host_key": ""},
        "gpus": gpus,
        "private": None,
        "adapters": [],
        "models_disk_bytes": 0,
    }


def problems(plan: AgentPlan, clients: list[str]) -> Iterator[tuple[KeyPath, str]]:
    """Tries the templates on a made-up node, so that a mistake shows before anything is rented."""
    facts = _made_up_host()
    engine: EngineOnNode = {"url": "/", "binary": "/", "models_dir": "/"}
    has_token = plan.spec.join and plan.spec.join.token
    secrets = dict.fromkeys([*plan.spec.secrets, *([JOIN_TOKEN] if has_token else [])], "0")
    learned = Learned(
        facts,
        "/",
        facts["address"],
        dict.fromkeys(plan.values["engines"], engine),
        secrets,
        dict.fromkeys(clients, "0"),
    )
    found: list[_Unfilled] = []

    def fill(template: str, names: Json, path: KeyPath) -> str:
        try:
            return _fill(template, names, path)
        except _Unfilled as error:
            found.append(error)
            return ""

    params, hidden = _filled(plan, learned, fill)
    yield from ((error.path, error.reason) for error in found)
    if any(url and not re.match("https?://", url) for url in params.get("join_urls", ())):
        yield ["join", "url"], "must start with https:// or http://"
    for path in hidden:
        if int(plan.spec.files[path].mode, 8) & 0o007:
            yield ["files", path, "mode"], 'lets all users read a secret; write "600"'
