"""The properties of the resource that keeps the record of what a stack's nodes have cost."""

from gpunode.state.resources.base import Context, Inputs


class LedgerContext(Context):
    stack: str  # its full name
    first_stack: str  # its name before any rename
    is_changing: bool  # in a preview: a machine is going to be rented or changed


class LedgerInputs(Inputs):
    nodes: dict[str, str]  # the name of each, by its first name
    context: LedgerContext


class LedgerProperties(LedgerInputs):
    record: str  # a `gpunode.control.cost.record.Record`, as JSON, which Pulumi passes on fast
