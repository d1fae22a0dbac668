"""What the changes of resources mean to someone who uses the nodes."""

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpunode.cli.review.differences import Addresses, differences
from gpunode.cli.review.preview import NODE, UNKNOWN, Resource
from gpunode.node import Json


class Verb(enum.StrEnum):
    """The gravest comes first."""

    LOSES = "Loses data"
    DELETED = "Deleted"
    REPLACED = "Replaced"
    CREATED = "Created"
    RESUMED = "Resumed"
    RESTARTED = "Restarted"
    REPAIRED = "Repaired"
    CHANGED = "Changed"
    KEPT = "Kept"
    FIT = "Fit"


class Effect(NamedTuple):
    verb: Verb
    subject: str
    details: tuple[str, ...] = ()


_VERBS = {
    "create": Verb.CREATED,
    "delete": Verb.DELETED,
    "replace": Verb.REPLACED,
    "update": Verb.CHANGED,
}
# They keep the books, and what they mean is said elsewhere.
_SILENT = {"Claim", "Disks", "Pin", "Price", "SiteClaim", "Sshd", "Volume", "VolumeClaim"}
_UNCOMPARED = {"context", "lifecycle", "title", "condition", "opened"}
_OF_THE_PROXY = {"caddy", "clients", "port", "routes"}
_RULE = "openstack:networking/secGroupRule:SecGroupRule"
_VOLUME = "openstack:blockstorage/volume:Volume"


def _without(values: Json, keys: Iterable[str]) -> Json:
    return {key: value for key, value in values.items() if key not in keys}


def _drift(resource: Resource) -> str | None:
    found = resource.old.get("condition")
    return found if found and found != resource.new.get("condition") else None


def _model_names(params: Json) -> list[str]:
    def title(model: Json) -> str:
        source = model.get("hf") or model.get("ollama") or model["name"]
        return str(source if source == model["name"] else f"{model['name']} from {source}")

    return [title(model) for model in params.get("models", [])]


def _machine_keys(inputs: Json) -> tuple[str, ...]:
    written = inputs["place"] | inputs["shape"]
    texts = {k: ", ".join(map(str, v)) if isinstance(v, list) else v for k, v in written.items()}
    return (inputs["provider"], *(f"{key}: {text}" for key, text in sorted(texts.items())))


class Effects:
    def __init__(self, addresses: Addresses) -> None:
        self._addresses = addresses

    def _differences(self, old: Json, new: Json) -> tuple[str, ...]:
        return tuple(differences(old, new, self._addresses))

    def of_node(self, resources: list[Resource]) -> list[Effect]:
        by_kind = {resource.kind: resource for resource in resources}
        machine, host = by_kind.get("Machine"), by_kind.get("Host")
        whole = by_kind.get(NODE) or host
        if whole and whole.op == "delete":
            what = (
                "the node and its machine" if machine else "the node; its models stay on the host"
            )
            return [Effect(Verb.DELETED, what)]
        steps = [resource for resource in resources if resource.kind == "Step"]
        if whole and whole.op == "create":
            keys = _machine_keys(machine.new) if machine else ()
            return [Effect(Verb.CREATED, "the node", keys), *self._of_steps(steps)]
        found = [*self._of_machine(machine)] if machine else []
        is_new = bool(machine and machine.op in ("create", "replace"))
        if (
            host
            and not is_new
            and host.new.get("machine") not in (UNKNOWN, host.old.get("machine"))
        ):
            is_new = True
            found.append(Effect(Verb.REPLACED, "the host, by another"))
        elif host and not machine:
            old, new = ({"login": inputs.get("login", {})} for inputs in (host.old, host.new))
            if details := self._differences(old, new):
                found.append(Effect(Verb.CHANGED, "the login", details))
        found += self._of_steps(steps)
        if is_new:
            found.append(
                Effect(Verb.RESTARTED, "everything, since all steps run on the new machine")
            )
        return found + self.of_others(r for r in resources if r not in (machine, host, *steps))

    def _of_machine(self, machine: Resource) -> Iterator[Effect]:
        if machine.op == "create":
            what = "another machine, since its own is gone" if machine.has_vanished else "a machine"
            yield Effect(Verb.CREATED, what, _machine_keys(machine.new))
        elif machine.op == "delete":
            yield Effect(Verb.DELETED, "the machine")
        elif machine.op != "same":
            old, new = (
                _without(inputs, {*_UNCOMPARED, "place", "shape", "token", "account"})
                | inputs["place"]
                | inputs["shape"]
                for inputs in (machine.old, machine.new)
            )
            if (details := self._differences(old, new)) or machine.op == "replace":
                yield Effect(_VERBS[machine.op], "the machine", details)
            if machine.op == "update" and (drift := _drift(machine)):
                if drift.startswith("it is "):
                    yield Effect(Verb.RESUMED, "the machine, and its billing with it", (drift,))
                else:
                    yield Effect(Verb.REPAIRED, "the machine", (drift,))

    def _of_steps(self, steps: list[Resource]) -> list[Effect]:
        found = []
        for step in sorted(steps, key=lambda step: step.name):
            inputs = step.new or step.old
            kind, name = inputs["kind"], inputs["name"].partition(".")[2]
            titles = {"serve": f"the engine {name}", "custom": f"the step {name}"}
            title = titles.get(kind, f"the step {inputs['name']}")
            is_told = kind not in ("base", "engine", "models")  # serve has their parameters too
            if step.op in ("create", "delete") and is_told:
                found.append(Effect(_VERBS[step.op], title, (*_model_names(inputs["params"]),)))
            elif step.op in ("update", "replace"):
                if drift := _drift(step):
                    found.append(Effect(Verb.REPAIRED, title, (drift,)))
                if kind not in ("engine", "models"):
                    found += self._of_step(step, title)
        return found

    def _of_step(self, step: Resource, title: str) -> Iterator[Effect]:
        old, new = (
            inputs["params"] | {key: inputs.get(key) for key in ("revision", "workers")}
            for inputs in (step.old, step.new)
        )
        details = self._differences(_without(old, ["models"]), _without(new, ["models"]))
        keys = {detail.split(":")[0].split(".")[0] for detail in details}
        before, after = _model_names(old), _model_names(new)
        if old.get("models") != new.get("models"):
            names = f": {', '.join(before) or 'none'} → {', '.join(after) or 'none'}"
            details = (f"models{names if before != after else ''}", *details)
            keys |= set() if new.get("type") == "ollama" else {"models"}  # it loads them on demand
        if not details and self._has_new_secrets(step):
            details = ("a secret",)
        if details and step.new["kind"] != "serve":
            yield Effect(Verb.CHANGED, f"{title}, which runs again", details)
        elif keys - _OF_THE_PROXY:
            others = ", ".join(step.new.get("workers", {}))
            yield Effect(Verb.RESTARTED, title + f", also on {others}" * bool(others), details)
        elif details:
            yield Effect(Verb.CHANGED, f"{title}, without a restart", details)

    @staticmethod
    def _has_new_secrets(step: Resource) -> bool:
        """They are concealed, so they are the cause where nothing else is."""
        ignored = ("context", "connection", "worker_connections")
        return _without(step.old, ignored) == _without(step.new, ignored)

    def of_others(self, resources: Iterable[Resource]) -> list[Effect]:
        found, rules = [], {"create": list[str](), "delete": list[str]()}
        for resource in sorted(resources, key=lambda resource: resource.name):
            kind, op = resource.kind, resource.op
            is_silent = kind in _SILENT or kind.startswith("pulumi:") or resource.is_component
            if op == "same" or is_silent or (kind == _VOLUME and resource.node and op != "update"):
                continue
            if kind == _RULE and op in rules:
                rules[op].append(resource.name.partition("/group-")[2] or resource.name)
            elif kind == "ApiKey":
                client = (resource.new or resource.old)["client"]
                found.append(Effect(_VERBS[op], f"the API key of {client}"))
            else:
                found += self._of_any(resource)
        come, go = self._addresses.changes(rules["delete"], rules["create"])
        if details := (*(f"+{rule}" for rule in come), *(f"-{rule}" for rule in go)):
            found.append(Effect(Verb.CHANGED, "the cloud's firewall", details))
        return found

    def _of_any(self, resource: Resource) -> Iterator[Effect]:
        titles = {"Firewall": "the cloud's firewall", "Identity": "the stack's SSH key"}
        kind, name = resource.kind.rpartition(":")[2], resource.name
        title = titles.get(resource.kind, f"{kind} {name.removeprefix(f'{resource.node}/')}")
        if resource.op == "delete" and resource.is_retained:
            yield Effect(Verb.KEPT, f"{title}, outside the stack")
        elif resource.op in ("create", "delete"):
            yield Effect(_VERBS[resource.op], title)
        else:
            if drift := _drift(resource):
                yield Effect(Verb.REPAIRED, title, (drift,))
            old, new = (_without(inputs, _UNCOMPARED) for inputs in (resource.old, resource.new))
            if (details := self._differences(old, new)) or resource.op == "replace":
                yield Effect(_VERBS[resource.op], title, details)


def of_disks(disks: Resource) -> Iterator[tuple[str, Effect]]:
    """Each with its node."""
    before, after = (inputs.get("disks", {}) for inputs in (disks.old, disks.new))
    for identity, disk in after.items():
        if identity not in before and disk["title"].startswith("the volume"):
            yield disk["node"], Effect(Verb.CREATED, f"{disk['title']}, unless it is there")
    for identity, disk in before.items():
        if identity not in after and disk["keep"]:
            yield disk["node"], Effect(Verb.KEPT, f"{disk['title']}, which goes on billing")
        elif identity not in after:
            yield disk["node"], Effect(Verb.LOSES, disk["title"])
        elif disk["keep"] != after[identity]["keep"]:
            keep = f"keep: {str(after[identity]['keep']).lower()}"
            yield disk["node"], Effect(Verb.CHANGED, disk["title"], (keep,))
