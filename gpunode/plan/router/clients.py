"""Refuses clients whose limits could not hold, or could never be met."""

import datetime

from gpunode.common.errors import suggestion
from gpunode.common.models.ollama_names import plain_name
from gpunode.plan.drafts import Draft
from gpunode.spec.loading.problems import Problems
from gpunode.spec.stack import Stack


def _check_names(stack: Stack, problems: Problems) -> None:
    seen: dict[str, str] = {}
    for name in sorted(stack.clients):
        if (first := seen.setdefault(name.lower(), name)) == name:
            continue
        if "@" in name:
            problems.add(["clients", name], f"is the same address as {first}; remove one")
        else:
            text = f"differs from {first} only in case, so their profiles may clash; rename one"
            problems.warn(["clients", name], text)


def _check_models(stack: Stack, drafts: list[Draft], problems: Problems) -> None:
    served = sorted({m["name"] for d in drafts for engine in d.engines for m in engine.models})
    known = set(map(plain_name, served))
    # The models of a group without nodes are not planned, and may come back.
    has_empty = any(group.count == 0 and group.engines for group in stack.groups.values())
    report = problems.warn if has_empty or not served else problems.add
    for name, client in stack.clients.items():
        for model in client.models or ():
            if plain_name(model) not in known:
                text = f"no group serves {model}; {suggestion(model, served)}"
                report(["clients", name, "models"], text)


def check(stack: Stack, drafts: list[Draft], problems: Problems) -> None:
    # After an error, the router or a model may be missing only because it could not be read.
    is_whole, now = not problems.has_errors, datetime.datetime.now(datetime.UTC)
    _check_names(stack, problems)
    for name, client in stack.clients.items():
        if client.has_limits and not stack.router and is_whole:
            text = "has limits, which only a router enforces; add gpunode:router: {}"
            problems.add(["clients", name], text)
        if client.expires and client.expires <= now:
            text = (
                "has passed, so the key no longer works; write a later date, or remove the client"
            )
            problems.warn(["clients", name, "expires"], text)
    if is_whole:
        _check_models(stack, drafts, problems)
    for name, group in () if stack.node_clients else stack.groups.items():
        if group.metrics:
            text = "only a client without limits may read them; add one named prometheus"
            problems.warn(["groups", name, "metrics"], text)
