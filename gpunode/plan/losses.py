"""Which changes would delete a disk, and how the stack file says that they may."""

from collections.abc import Collection

from gpunode.plan.nodes import NodePlan
from gpunode.spec.loading.problems import Problems
from gpunode.state.past import Past, PastNode
from gpunode.state.resources.fleet import DisksContext, StoredDisk, is_volume


def refuse_loss(node: NodePlan, old: PastNode, keys: Collection[str], problems: Problems) -> None:
    """Refuses an edit that would delete a node's disk. `keys` are those that cause it."""
    fix = "write disposable: true in the machine if nothing on it must be kept"
    if not node.rental:
        fix = "to give it up, remove the group in one up, and add it again in the next"
    problems.add(
        ["groups", node.group, "machine"],
        f"another {' and '.join(sorted(keys))} would delete the disk of {old.name}; "
        f"take the change back, or {fix}",
    )


def refuse_lost_entry(node: NodePlan, old: PastNode, is_edited: bool, to: Problems) -> None:
    """Refuses a list in which no entry describes a node's machine any longer."""
    assert old.rental
    keys = {"provider": old.rental.provider, **old.rental.place, **old.rental.shape}
    written = ", ".join(f"{key}: {value}" for key, value in keys.items()).replace("'", "")
    where = f"each entry on {old.rental.provider}" if is_edited else "every entry"
    to.add(
        ["groups", node.group, "machine"],
        f"has no entry for the machine of {old.name}, so its disk would be deleted; put "
        f"{{{written}}} back, or write disposable: true in {where} if nothing on it must be kept",
    )


def leaving_nodes(nodes: list[NodePlan], past: Past) -> list[PastNode]:
    staying = {node.past.name for node in nodes if node.past}
    return [old for name, old in past.nodes.items() if name not in staying]


def refuse_unasked_removal(
    old: PastNode, nodes: list[NodePlan], past: Past, problems: Problems
) -> None:
    """Refuses to drop a node with data, unless its group was removed or its count lowered."""
    heirs = [n for n in nodes if old.group in (n.group, n.renamed_from)]
    if heirs:
        if heirs[0].login:  # its group now names hosts
            refuse_loss(heirs[0], old, ["provider"], problems)
        return
    known = {node.group for node in past.nodes.values()}
    known |= {node.group for node in nodes if node.past}
    for group in dict.fromkeys(n.group for n in nodes if n.rental and n.group not in known):
        problems.add(
            ["groups", group],
            f"is new while {old.group} leaves, which looks like a rename and would delete the "
            f"disks of {old.group}; write renamed_from: {old.group} in it, or remove "
            f"{old.group} in one up and add {group} in the next",
        )


def is_kept(identity: str, disk: StoredDisk, staying: Collection[str]) -> bool:
    """Says whether a disk that leaves the stack is kept. `staying` has the nodes' first names."""
    holds_models = is_volume(disk) and "/boot/" not in identity
    return bool(disk["keep"] or (holds_models and identity.partition("/")[0] in staying))


def is_lost(identity: str, disk: StoredDisk, context: DisksContext) -> bool:
    """Says whether this `up` deletes a disk that leaves the stack."""
    is_gone = not is_volume(disk) and identity.partition("/")[0] in context.get("gone", [])
    return not (is_gone or is_kept(identity, disk, context["staying"]))
