"""Says what becomes of the user's steps and agents that leave or are renamed.

It follows `gpunode.node.job.handover`. A script is never quoted, since it may hold a password.
"""

from collections.abc import Iterator

from gpunode.cli.review.differences import Addresses, differences
from gpunode.cli.review.effect import Effect, Verb
from gpunode.cli.review.resources import Step
from gpunode.cli.review.steps import as_written
from gpunode.common import outlines
from gpunode.common.params.step import Outline
from gpunode.plan.steps import kinds
from gpunode.state.resources.step import ShownStep


def _name(inputs: ShownStep) -> str:
    return inputs["name"].partition(".")[2]


def _outline(inputs: ShownStep | None) -> Outline:
    return kinds.named(inputs["kind"]).outline({"context": {}, **inputs}) if inputs else {}


def _identity(inputs: ShownStep | None) -> str | None:
    return outlines.identity(_outline(inputs))


def _remove(inputs: ShownStep | None) -> str | None:
    """Returns the fingerprint of the step's `remove` script, if it has one."""
    return _outline(inputs).get("remove")


def _has_data(inputs: ShownStep) -> bool:
    return kinds.named(inputs["kind"]).has_data_folder


def _of_leaving(inputs: ShownStep) -> Iterator[Effect]:
    title = kinds.named(inputs["kind"]).title_of(inputs["name"])
    if _remove(inputs):
        yield Effect(Verb.UNDONE, title)
    elif _has_data(inputs):
        yield Effect(Verb.LOSES, f"the data folder of {title}")


def of_leaving_host(steps: list[Step]) -> list[Effect]:
    """Returns what is undone or lost when all of these steps leave their host."""
    return [effect for step in steps if step.old for effect in _of_leaving(step.old)]


def _renames(steps: list[Step]) -> Iterator[tuple[Step, Step]]:
    """Pairs each step whose work leaves it with the step that takes that work over."""
    changed = [step for step in steps if _identity(step.old) != _identity(step.new)]
    # An agent that stays keeps its data, however it was edited.
    changed = [s for s in changed if not (s.old and s.new and _has_data(s.new))]
    heirs = [step for step in changed if _identity(step.new)]
    for former in changed:
        if heir := next((h for h in heirs if _identity(h.new) == _identity(former.old)), None):
            heirs.remove(heir)
            yield former, heir


def effects(steps: list[Step], addresses: Addresses) -> tuple[list[Effect], list[Step]]:
    """Returns the renames and the removals, and the steps of which more is to be said."""
    found, told = list[Effect](), list[Step]()
    for former, heir in _renames(steps):
        assert former.old and heir.new  # both have the same identity
        names = f"{_name(former.old)} → {_name(heir.new)}"
        if _has_data(heir.new):
            found.append(Effect(Verb.RENAMED, "an agent, which restarts with its data", (names,)))
        else:
            edits = differences(as_written(former.old), as_written(heir.new), addresses)
            found.append(Effect(Verb.RENAMED, "a step", (names, *edits)))
        told += [heir] if former.new else [heir, former]
    the_rest = [step for step in steps if step not in told]
    staying = {_remove(step.new) for step in steps} - {None}
    for step in the_rest:
        if step.op == "delete" and step.old and _remove(step.old) not in staying:
            found += _of_leaving(step.old)
    return found, the_rest
