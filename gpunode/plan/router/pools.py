"""Plans the groups that the router parks and wakes, and refuses one for which it could not."""

from gpunode.common.params.pools import Scale, Window
from gpunode.node.limits.clock import span
from gpunode.plan.drafts import Draft
from gpunode.spec.loading.problems import KeyPath, Problems
from gpunode.spec.providers.rented import RentedMachine
from gpunode.spec.scaling.scale import Scale as WrittenScale
from gpunode.spec.stack import Group, Stack


def _scale(written: WrittenScale, members: list[Draft]) -> Scale:
    """Returns the group's `scale` with its defaults filled in."""
    most = 1 if any(draft.cluster for draft in members) else len(members)
    targets = [engine.rules.TARGET for one in members for engine in one.engines]
    return {
        "min": min(written.min, most),
        "target": written.target or min(targets, default=1),
        "up_after": written.up_after,
        "down_after": written.down_after,
        "schedule": [
            Window(
                days=window.days,
                start=window.hours.start,
                end=window.hours.end,
                zone=window.zone,
                min=min(window.min, most),
            )
            for window in written.schedule
        ],
    }


def _check_numbers(path: KeyPath, group: Group, count: int, problems: Problems) -> None:
    assert group.scale
    scale = group.scale
    minimums: dict[tuple[str | int, ...], int] = {("min",): scale.min}
    minimums |= {("schedule", n, "min"): window.min for n, window in enumerate(scale.schedule)}
    for key, least in minimums.items():
        if least > count:
            more = "add hosts" if group.machine.provider == "ssh" else "raise count"
            text = f"is {least}, but the group has only {count}; lower it, or {more}"
            problems.add([*path, "scale", *key], text)
    if group.limits.idle and group.limits.idle < scale.down_after:
        problems.add(
            [*path, "limits", "idle"],
            f"is shorter than scale.down_after, {span(scale.down_after)}, and only backs that up; "
            "remove it, and write the time as down_after",
        )


def _check_keys(draft: Draft, problems: Problems) -> None:
    """Refuses the group's other keys that contradict `scale`."""
    group, path = draft.group, draft.path
    if not draft.engine_names:
        text = f"{draft.name} has no engine, so no request would wake it; add one, or remove scale"
        problems.add([*path, "scale"], text)
    if group.limits.then == "destroy":
        text = "is destroy, but the router wakes only parked nodes; remove it, or remove scale"
        problems.add([*path, "limits", "then"], text)
    if group.limits.resume == "manual":
        text = "is manual, but with scale a request wakes a node; remove it, or remove scale"
        problems.add([*path, "limits", "resume"], text)
    if group.access.mode != "tunnel":
        problems.add(
            [*path, "access", "mode"],
            f"is {group.access.mode}, but with scale only the router reaches these nodes, over "
            "SSH; move access to the group that gpunode:router.runs_on names",
        )
    if group.metrics:
        text = "cannot be read with scale, which admits only the router; remove it, and scrape that"
        problems.add([*path, "metrics"], text)


def _check_power(draft: Draft, stack: Stack, problems: Problems) -> None:
    """Refuses a machine that the router could not park or wake."""
    machine, path = draft.group.machine, [*draft.path, "scale"]
    if not isinstance(machine, RentedMachine):
        return
    if not machine.CAN_PARK:
        problems.add(path, f"a machine on {machine.provider} cannot be parked; remove scale")
    elif not (stack.router and stack.router.runs_on):
        return
    elif not machine.NODE_KEY:
        problems.add(
            path,
            f"a router on a node cannot start a machine on {machine.provider}; remove "
            "gpunode:router.runs_on and run gpunode router, or remove scale",
        )
    elif machine.provider not in stack.router.account_keys and (
        machine.NODE_KEY.scope == "account" or not machine.NODE_KEY.can_start
    ):
        problems.add(
            ["router", "account_keys"],
            f"lacks {machine.provider}, where only the key to the whole account starts a machine; "
            f"add it to put that key on the router's node, so that it can wake {draft.group_name}, "
            "or remove runs_on and run gpunode router",
        )


def _check(draft: Draft, count: int, stack: Stack, problems: Problems) -> None:
    if draft.runs_router:
        text = "would park the router, which must run to wake any node; move the router or scale"
        problems.add([*draft.path, "scale"], f"{text} to a group of its own")
        return
    _check_numbers(draft.path, draft.group, count, problems)
    _check_keys(draft, problems)
    _check_power(draft, stack, problems)


def plan(stack: Stack, drafts: list[Draft], is_whole: bool, problems: Problems) -> None:
    """Gives each draft its group's scale. Unless `is_whole`, the router may be unreadable."""
    if stack.router and stack.router.account_keys and not stack.router.runs_on:
        text = "has no effect without runs_on, since gpunode router uses your own keys; remove it"
        problems.warn(["router", "account_keys"], text)
    for name, group in stack.groups.items():
        if not group.scale:
            continue
        members = [draft for draft in drafts if draft.group_name == name]
        if not stack.router and is_whole:
            text = "needs a router, which wakes and parks the nodes; add gpunode:router: {}"
            problems.add(["groups", name, "scale"], text)
        scale = _scale(group.scale, members)
        for draft in members:
            draft.scale = scale
            _check(draft, len(members), stack, problems)
